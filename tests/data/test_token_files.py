"""Megatron, nanoGPT and llm.c token files."""

import struct

import numpy as np
import pytest
from samples import OLD_RUN, examples, load

from packtrain.console import UserError
from packtrain.data import token_files

DOCUMENTS = [[[10, 11], [12]], [[13, 14, 15, 16, 17]], [[18, 19]], [[20], [21]]]


def megatron(prefix, documents=DOCUMENTS, code=8, modes=b""):
    dtype = np.dtype({8: "<u2", 4: "<i4"}[code])
    sequences = [sequence for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    index(prefix, code, lengths, dtype.itemsize, np.cumsum([0, *map(len, documents)]), modes)
    np.concatenate(sequences).astype(dtype).tofile(f"{prefix}.bin")
    return prefix


def index(prefix, code, lengths, width, boundaries, modes=b""):
    """Write a Megatron index."""
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * width
    head = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(lengths), len(boundaries))
    arrays = lengths.tobytes() + offsets.tobytes() + boundaries.tobytes()
    prefix.with_suffix(".idx").write_bytes(head + arrays + modes)


def flat(path, ids, dtype="<u2", header=()):
    """Write bare ids, or with a header of (magic, version, count), an llm.c file."""
    head = np.array(header, "<i4").tobytes().ljust(1024, b"\0") if header else b""
    path.write_bytes(head + np.array(ids, dtype).tobytes())
    return path


def pieces(data, split="train"):
    return [ids for ids, _ in examples(data.splits[split])]


@pytest.mark.parametrize(
    ("suffix", "code", "modes"), [("", 8, b""), (".bin", 4, b""), (".idx", 4, bytes(6))]
)
def test_megatron_rows_are_divided_by_document(tmp_path, suffix, code, modes):
    prefix = megatron(tmp_path / "a", code=code, modes=modes)
    data = load(tmp_path, f"{prefix}{suffix}", "--max_seq_length", 5)
    assert pieces(data) == [[10, 11, 12], [13, 14], [15, 16, 17], [18, 19], [20, 21]]
    assert len(data.splits["train"]) == 3 and not data.has_prompts


def test_megatron_split_limit_and_blend(tmp_path):
    first = megatron(tmp_path / "a")
    second = megatron(tmp_path / "b", [[[30, 31]]])
    data = load(tmp_path, first, "--split", "2,1,1", "--max_train_samples", 1)
    by_split = [pieces(data, split) for split in data.splits]
    assert by_split == [[[10, 11, 12]], [[18, 19]], [[20, 21]]]
    blend = load(tmp_path, 25, first, 75, second).splits["train"]
    assert [row["source_ids"][0] for row in blend] == [0, 1, 1, 1]


def test_nanogpt_documents_end_at_eos_and_llmc_documents_start_there(tmp_path):
    flat(tmp_path / "train.bin", [7, 8, 2, 9, 2, 7])
    flat(tmp_path / "val.bin", [8, 9])
    data = load(tmp_path, tmp_path)
    assert (pieces(data), pieces(data, "validation")) == ([[7, 8, 2], [9, 2], [7]], [[8, 9]])
    for dtype, header, top in [("<u2", (20240520, 1, 5), 9), ("<u4", (20240801, 7, 5), 70_000)]:
        path = flat(tmp_path / "shard.bin", [2, 7, 2, 8, top], dtype, header)
        assert pieces(load(tmp_path, path, vocab_size=80_000)) == [[2, 7], [2, 8, top]]


def test_bare_32_bit_ids_need_a_flag(tmp_path):
    path = flat(tmp_path / "a.bin", [70_000] * 40, "<u4")
    with pytest.raises(UserError, match="--token_dtype"):
        load(tmp_path, path, vocab_size=80_000)
    data = load(tmp_path, path, "--token_dtype", "uint32", vocab_size=80_000)
    assert pieces(data) == [[70_000] * 40]


def test_offsets_past_four_gigabytes_and_ids_that_the_scan_missed(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "_SCAN_SECONDS", 0)
    monkeypatch.setattr(token_files, "_ALWAYS_SCANNED", 2)
    index(tmp_path / "a", 8, np.array([2**30, 2**30, 2**30, 3], "<i4"), 2, np.arange(5))
    with open(tmp_path / "a.bin", "wb") as file:  # sparse
        for offset, ids in [(2**32, [999]), (6 * 2**30, [7, 8, 9])]:
            file.seek(offset)
            file.write(np.array(ids, "<u2").tobytes())
    rows = load(tmp_path, tmp_path / "a").splits["train"]
    assert rows[-1]["input_ids"].tolist() == [7, 8, 9] and rows[-1]["example_ids"] == [3 * 2**30]
    with pytest.raises(UserError, match="token id 999"):
        rows[2**31 // 256]


@pytest.mark.parametrize("name", ["a.bin", "a.idx", "llmc.bin", "bare.bin"])
def test_a_cut_off_file_is_refused(tmp_path, name):
    megatron(tmp_path / "a")
    flat(tmp_path / "llmc.bin", [7, 8, 9], header=(20240520, 1, 3))
    flat(tmp_path / "bare.bin", [7, 8, 9])
    path = tmp_path / name
    lost_bytes = 1 if name == "bare.bin" else 2
    path.write_bytes(path.read_bytes()[:-lost_bytes])
    with pytest.raises(UserError, match=f"{name} is cut off"):
        load(tmp_path, path)


@pytest.mark.parametrize("wrong", [262, -1])
def test_an_id_outside_the_vocabulary_is_refused_at_the_start(tmp_path, wrong):
    with pytest.raises(UserError, match=f"token id {wrong} is outside"):
        load(tmp_path, megatron(tmp_path / "a", [[[7, wrong]]], code=4))


@pytest.mark.parametrize(
    "flags",
    ["--template tulu", "--line_by_line", "--min_train_seq_length 3", "--token_dtype uint16"],
)
def test_flags_that_cannot_apply_are_refused(tmp_path, flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        load(tmp_path, megatron(tmp_path / "a"), *flags.split())


def test_the_fingerprint_follows_the_content(tmp_path):
    def fingerprint(name, ids):
        return load(tmp_path, flat(tmp_path / name, ids)).fingerprint

    original = fingerprint("a.bin", [7, 8])
    assert original == fingerprint("b.bin", [7, 8])
    assert original != fingerprint("c.bin", [7, 9])


def test_ids_of_a_vocabulary_of_their_own_are_refused_unless_the_model_is_said_to_share_it(
    tmp_path,
):
    path = flat(tmp_path / "train.bin", [7, 2, 8])
    (tmp_path / "meta.pkl").touch()
    with pytest.raises(UserError, match=r"meta\.pkl.*--from_scratch"):
        load(tmp_path, path)
    assert pieces(load(tmp_path, path, "--tokenizer_name", "chars")) == [[7, 2, 8]]
    assert pieces(load(tmp_path, path, start=OLD_RUN)) == [[7, 2, 8]]

"""Preference data: every shape becomes the same two examples, and nothing parts them."""

import dataclasses
import json
import tempfile
from pathlib import Path

import jobs
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import chat, load, shown, tokenizer, write

import batches
import cli
import pack_data
import parallel
import patches
import preference
from cli import UserError
from sources import open_data

GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))
ASKED = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
EARLIER = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
SYSTEM = "<|im_start|>system\ns<|im_end|>\n"
PAIR = {"prompt": "q", "chosen": "good", "rejected": "bad"}


def read(folder, records, *flags):
    path = write(folder / "a.jsonl", records) if isinstance(records, list) else records
    args = cli.parse(pack_data.Args, ["--data", path, "--preference", "--show", 1, *flags])
    return open_data(args, tokenizer(), args.max_seq_length or 256, tiny.VOCAB, folder / ".cache")


def transcript(reply):
    return f"\n\nHuman: a\n\nAssistant: b\n\nHuman: q\n\nAssistant: {reply}"


def sharegpt(speaker, text):
    return {"from": speaker, "value": text}


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": chat("q"), "chosen": [GOOD], "rejected": [BAD]}, ASKED),
        ({"prompt": chat("a", "b", "q"), "chosen": "good", "rejected": "bad"}, EARLIER + ASKED),
        ({"prompt": "q", "chosen": [GOOD], "rejected": [BAD]}, ASKED),
        ({"prompt": json.dumps(chat("q")), "chosen": json.dumps([GOOD]), "rejected": json.dumps(BAD)}, ASKED),
        ({"chosen": chat("a", "b", "q", "good"), "rejected": chat("a", "b", "q", "bad")}, EARLIER + ASKED),
        ({"chosen": transcript("good"), "rejected": transcript("bad")}, EARLIER + ASKED),
        (
            {"conversations": [sharegpt("human", "q")], "chosen": sharegpt("gpt", "good")}
            | {"rejected": sharegpt("gpt", "bad")},
            ASKED,
        ),
        ({"system": "s", "question": "q", "chosen": "good", "rejected": "bad"}, SYSTEM + ASKED),
        ({"instruction": "q", "history": [["a", "b"]], "chosen": "good", "rejected": "bad"}, EARLIER + ASKED),
        ({"input": {"messages": chat("q")}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, ASKED),
        ({"messages": chat("a", "b", "q", "good"), "rejected_response": "bad"}, EARLIER + ASKED),
        ({"query": "q", "response": "good", "rejected_response": "bad"}, ASKED),
    ],
)
def test_each_shape_gives_a_chosen_and_a_rejected_reply_to_one_prompt(tmp_path, record, prompt, capsys):
    data = read(tmp_path, [record])
    assert shown(data) == [f"{prompt}⟦{reply}<|im_end|>⟧" for reply in ("good", "bad")]
    assert data.splits["train"][0]["preference"].tolist() == [1, -1] and "unread" not in capsys.readouterr().out


def test_a_reply_that_only_looks_like_json_stays_text(tmp_path):
    assert shown(read(tmp_path, [PAIR | {"chosen": "[1]", "rejected": "{no"}])) == ["q⟦[1]</s>⟧", "q⟦{no</s>⟧"]


def test_plain_texts_labels_and_named_columns(tmp_path, capsys):
    texts = {"chosen": "the sky is blue", "rejected": "the sky is black", "source": "me"}
    expected = ["q⟦good</s>⟧", "q⟦bad</s>⟧", "the sky is⟦ blue</s>⟧", "the sky is⟦ black</s>⟧"]
    assert shown(read(tmp_path, [PAIR, texts])) == expected and "unread key 'source'" in capsys.readouterr().out
    labelled = [{"prompt": "q", "completion": "good", "label": True}]
    labelled += [{"messages": chat("a", "b", "q", "bad"), "kto_tag": "False"}]
    data = read(tmp_path, labelled)
    assert shown(data) == ["q⟦good</s>⟧", f"{EARLIER}{ASKED}⟦bad<|im_end|>⟧"]
    row = data.splits["train"][0]
    assert dict(zip(row["example_ids"], row["preference"], strict=True)) == {0: 1, 1: -1}
    named = read(tmp_path, [{"x": "q", "y": "good", "rejected": "bad"}], "--prompt_column=x", "--response_column=y")
    assert shown(named) == [f"{ASKED}⟦{reply}<|im_end|>⟧" for reply in ("good", "bad")]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "q", "chosen": "good"}, "its rejected reply is missing"),
        ({"prompt": "q", "chosen": None, "rejected": "bad"}, "its chosen reply is missing"),
        ({"prompt": chat("q"), "chosen": [GOOD], "rejected": []}, "its rejected reply is missing"),
        ({"messages": chat("q"), "rejected": BAD}, "its chosen reply is missing"),
        ({"messages": chat("q", "good")}, "its rejected reply is missing"),
        ({"prompt": "q", "completion": "a", "label": 0.5}, "'label' must be true or false"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "it has no prompt"),
        ({"chosen": "good", "rejected": "bad"}, "it has no prompt"),
    ],
)
def test_a_record_that_is_no_preference_is_named(tmp_path, record, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 2: {message}"):
        read(tmp_path, [PAIR, record])


def test_long_and_equal_pairs_are_cut_alike_or_dropped_and_counted(tmp_path, capsys):
    records = [PAIR | {"chosen": "a" * 20, "rejected": "b" * 30}, PAIR | {"chosen": "a" * 20, "rejected": "b"}]
    records += [
        PAIR | {"rejected": "good"},
        PAIR | {"prompt": "q" * 8},
        PAIR | {"chosen": "c" * 9, "rejected": "c" * 8},
    ]
    assert shown(read(tmp_path, records, "--max_seq_length", 12)) == ["q⟦aaaaa⟧", "q⟦bbbbb⟧", "q⟦aaaaaaaa⟧", "q⟦b</s>⟧"]
    said = capsys.readouterr().out
    assert "2 × truncated" in said and "1 × dropped: the chosen and the" in said and "2 × dropped: --max_seq" in said
    assert len(shown(read(tmp_path, [*records, PAIR], "--max_seq_length", 12, "--overlong", "drop"))) == 2
    assert "4 × dropped: longer" in capsys.readouterr().out
    with pytest.raises(UserError, match="line 1: the example has 54 tokens"):
        read(tmp_path, records, "--max_seq_length", 12, "--overlong", "error")


@pytest.mark.slow
def test_a_packed_folder_holds_pairs_and_only_train_dpo_reads_it(tmp_path, model_dir, capsys):
    records = [PAIR | {"prompt": f"q{i}", "w": i} for i in range(10)]
    flags, folder = ["--split", "8,2", "--extra_columns", "w", "--max_seq_length", 40], tmp_path / "packed"
    raw, packing = read(tmp_path, records, *flags), ["--model", model_dir, "--data", tmp_path / "a.jsonl"]
    jobs.run(*packing, *flags, "--preference", "--show", 1, "--output_dir", folder, script="pack_data")
    assert ", chosen: 7 tokens, 5 supervised\nq0⟦good</s>⟧" in capsys.readouterr().out
    packed = read(tmp_path, folder, *flags)
    assert packed.examples == raw.examples == {"train": 16, "validation": 4} and packed.fingerprint == raw.fingerprint
    for split in raw.splits:
        np.testing.assert_equal(list(packed.splits[split]), list(raw.splits[split]))
    assert json.loads((folder / "packtrain.json").read_text())["format_version"] == 2  # which 5b3a450 refuses
    for data in (folder, folder / "train", tmp_path / "a.jsonl"):
        with pytest.raises(UserError, match=r"for train_dpo\.py"):
            load(tmp_path, data)
    plain = ["--text_column", "prompt", "--output_dir", folder, "--overwrite_output_dir"]
    jobs.run(*packing, *plain, script="pack_data")
    with pytest.raises(UserError, match="with no preferences"):
        read(tmp_path, folder)


TEXT = st.text("ab", min_size=1, max_size=12)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(st.tuples(TEXT, TEXT, TEXT), min_size=1, max_size=12), st.integers(1, 3), st.integers(0, 2))
def test_rows_ranks_and_passes_keep_each_pair_whole_and_once(triples, ranks, way):
    records = [{"prompt": "same " + p, "chosen": c, "rejected": r + "!"} for p, c, r in triples]
    with tempfile.TemporaryDirectory() as folder:
        rows = list(read(Path(folder), records, "--max_seq_length", 64).splits["train"])
    assert all(len(row["input_ids"]) <= 64 for row in rows)
    collator, seen, counts = patches.PackingCollator(share_prefixes=way < 2), [], set()
    batcher = preference.Batcher(parallel.World(), collator, 1, grow=way == 1, one_by_one=way == 2, row_length=64)
    for rank in range(ranks):
        step = dataclasses.replace(batcher, world=parallel.World(rank=rank, size=ranks))(rows + rows[:1])
        counts.add(len(step.batches))
        for batch in step.batches:
            assert way < 2 or len(batch.example_ids) == 2  # fillers too, or FSDP's collectives would not match
            for sides in zip(batch.columns["dpo/chosen"], batch.columns["dpo/rejected"], strict=True):
                assert batch.example_ids[sides[0]] == batch.example_ids[sides[1]]
                replies = [tokenizer().decode(batch.targets[batch.examples == side][:-1]) for side in sides]
                seen.append((int(batch.example_ids[sides[0]]), *replies))
    twice = [int(example["example_ids"][0]) for example in batches.split_row(rows[0])[::2]]
    expected = [(i, records[i]["chosen"], records[i]["rejected"]) for i in [*range(len(records)), *twice]]
    assert sorted(seen) == sorted(expected) and step.terms == len(expected) and len(counts) == 1

"""Preference data: every schema becomes the same two examples, and nothing parts them."""

import csv
import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

import jobs
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import chat, load, shown, tokenizer, write

from packtrain import cli, distributed, pack_data, patches
from packtrain.console import UserError
from packtrain.data import batches
from packtrain.data.packed_folder import write_packed
from packtrain.data.preference_records import PreferenceRules
from packtrain.data.records import BadRecord, parse_cell
from packtrain.data.schemas import parse_record
from packtrain.data.sources import open_data
from packtrain.flags.data import DataArguments
from packtrain.methods import preference

GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))
ASKED = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
EARLIER = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
SYSTEM = "<|im_start|>system\ns<|im_end|>\n"
BOTH = [f"{ASKED}⟦{reply}<|im_end|>⟧" for reply in ("good", "bad")]
WEIGHTED = [message | {"weight": 0} for message in chat("a", "b")]
STORED = jobs.ROOT / "tests/stored"
JOINED = ("--template", "none")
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
        ({"prompt": "q", "chosen": [GOOD], "rejected": "bad"}, ASKED),
        ({"chosen": "good", "rejected": chat("a", "b", "q", "bad")}, EARLIER + ASKED),
        ({"messages": chat("q", "good"), "chosen": "good", "rejected": "bad"}, ASKED),
        ({"prompt": chat("q", "bad"), "chosen": [GOOD], "rejected": [BAD]}, ASKED),
        ({"prompt": None, "question": "q", "chosen": "good", "rejected": "bad"}, ASKED),
        (
            {
                "messages": chat("a", "b", "q", "good"),
                "rejected_messages": chat("a", "b", "q", "bad"),
            },
            EARLIER + ASKED,
        ),
        (
            {"chosen": [*WEIGHTED, *chat("q", "good")], "rejected": chat("a", "b", "q", "bad")},
            EARLIER + ASKED,
        ),
        (
            {"chosen": chat("a", "b", "q", "good"), "rejected": chat("a", "b", "q", "bad")},
            EARLIER + ASKED,
        ),
        ({"chosen": transcript("good"), "rejected": transcript("bad")}, EARLIER + ASKED),
        (
            {"conversations": [sharegpt("human", "q")], "chosen": sharegpt("gpt", "good")}
            | {"rejected": sharegpt("gpt", "bad")},
            ASKED,
        ),
        ({"system": "s", "question": "q", "chosen": "good", "rejected": "bad"}, SYSTEM + ASKED),
        (
            {"instruction": "q", "history": [["a", "b"]], "chosen": "good", "rejected": "bad"},
            EARLIER + ASKED,
        ),
        (
            {
                "input": {"messages": chat("q")},
                "preferred_output": [GOOD],
                "non_preferred_output": [BAD],
            },
            ASKED,
        ),
        ({"messages": chat("a", "b", "q", "good"), "rejected_response": "bad"}, EARLIER + ASKED),
        ({"query": "q", "response": "good", "rejected_response": "bad"}, ASKED),
    ],
)
def test_each_schema_gives_a_chosen_and_a_rejected_reply_to_one_prompt(
    tmp_path, record, prompt, capsys
):
    data = read(tmp_path, [record])
    assert shown(data) == [f"{prompt}⟦{reply}<|im_end|>⟧" for reply in ("good", "bad")]
    assert data.splits["train"][0]["preference"].tolist() == [1, -1]
    assert "unread" not in capsys.readouterr().out


def test_a_reply_that_only_looks_like_json_stays_text(tmp_path):
    record = PAIR | {"chosen": "[1]", "rejected": "{no"}
    assert shown(read(tmp_path, [record], *JOINED)) == ["q⟦[1]</s>⟧", "q⟦{no</s>⟧"]


def test_a_string_in_json_is_text_whatever_it_looks_like(tmp_path):
    texts = {
        "prompt": json.dumps(chat("q", system="s")),
        "chosen": json.dumps([GOOD]),
        "rejected": transcript("bad"),
    }
    expected = [f"{texts['prompt']}⟦{texts[side]}</s>⟧" for side in ("chosen", "rejected")]
    assert shown(read(tmp_path, [texts], *JOINED)) == expected


def table(folder, record):
    with (folder / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([record, record.values()])
    return folder / "a.csv"


def as_numpy(value):
    """As pandas holds a list that it read from Parquet."""
    if isinstance(value, dict):
        return {key: as_numpy(item) for key, item in value.items()}
    if isinstance(value, list):
        return np.array([as_numpy(item) for item in value], dtype=object)
    return value


@given(st.text(max_size=12) | st.sampled_from(["} {", "' 'a", 'array("x", dtype=object)']))
def test_a_cell_that_json_pandas_or_numpy_printed_is_read_back(text):
    value = [
        {"role": "user", "content": text, "parts": [{"text": text}, {"list": [text, "b"]}]},
        {"n": None, "t": True},
    ]
    for printed in (json.dumps(value), str(value), str(as_numpy(value))):
        assert parse_cell(printed) == value


@pytest.mark.parametrize("printed", [json.dumps, str, lambda value: str(as_numpy(value))])
def test_a_table_holds_messages_as_they_were_printed(tmp_path, printed):
    record = {
        "prompt": printed(chat("a", "b", "q")),
        "chosen": printed([GOOD]),
        "rejected": printed(BAD),
    }
    assert shown(read(tmp_path, table(tmp_path, record))) == [EARLIER + side for side in BOTH]
    path = table(tmp_path, {"messages": printed(chat("q", "good"))})
    assert shown(load(tmp_path, path)) == [BOTH[0] + "\n"]
    with pytest.raises(UserError, match="line 2: 'chosen' holds messages that are cut off"):
        read(tmp_path, table(tmp_path, record | {"chosen": record["chosen"][:-3]}))


def test_columns_of_other_names_and_a_label_of_minus_one(tmp_path, capsys):
    named = ["--response_column", "better", "--rejected_column", "worse"]
    path = table(tmp_path, {"Question": "q", "Better": "good", "Worse": "bad"})
    assert shown(read(tmp_path, path, *named)) == BOTH
    assert "train: 1 pair, " in capsys.readouterr().out
    with pytest.raises(UserError, match=r"--rejected_column is for train_dpo\.py"):
        load(tmp_path, tmp_path / "a.csv", *named[2:])
    labelled = [{"prompt": "q", "completion": "a", "label": label} for label in (1, -1, "-1")]
    row = read(tmp_path, labelled).splits["train"][0]
    assert dict(zip(row["example_ids"], row["preference"], strict=True)) == {0: 1, 1: -1, 2: -1}
    assert "train: 3 labelled replies, " in capsys.readouterr().out
    with pytest.raises(UserError, match="line 2: it is preference data"):
        load(tmp_path, tmp_path / "a.jsonl")


def test_every_turn_from_the_first_difference_is_scored_under_a_template_that_hides_reasoning(
    tmp_path, capsys
):
    hiding = tiny.TEMPLATE.replace(
        "{{ m.content }}", "{{ m.reasoning_content if loop.last }}{{ m.content }}"
    )
    (tmp_path / "t.jinja").write_text(hiding)

    def side(thought):
        return [*chat("a", "b", "q"), GOOD | {"reasoning_content": thought}, *chat("q", "bad")]

    records = [{"chosen": side("x"), "rejected": side("y"), "w": 3}]
    flags = ["--template", tmp_path / "t.jinja", "--extra_columns", "w"]
    data = read(tmp_path, records, *flags, "--max_seq_length", 300)
    later = f"{EARLIER}{ASKED}good<|im_end|>\n{BOTH[1]}"
    firsts = [f"{EARLIER}{ASKED}⟦{thought}good<|im_end|>⟧" for thought in "xy"]
    assert shown(data) == [firsts[0], later, firsts[1], later]
    assert "train: 1 pair, " in capsys.readouterr().out
    row = data.splits["train"][0]
    assert row["preference"].tolist() == [1, 1, -1, -1]
    assert row["w"].tolist() == [3] * 4
    assert data.examples == {"train": 4}
    truncating = ["--max_seq_length", 120, "--overlong", "truncate"]
    assert shown(read(tmp_path, records, *flags, *truncating)) == firsts
    assert "1 × truncated" in capsys.readouterr().out

    about = data.about(pack_data.Args(data="d", show=1, preference=True))
    write_packed(tmp_path / "packed", data.splits, tokenizer(), about)
    # So that a release which knows only sides of one example refuses it.
    assert json.loads((tmp_path / "packed/packtrain.json").read_text())["format_version"] == 3
    packed = read(tmp_path, tmp_path / "packed", *flags[2:], "--max_seq_length", 300)
    np.testing.assert_equal(packed.splits["train"][0], row)


def test_plain_texts_labels_and_named_columns(tmp_path, capsys):
    texts = {"chosen": "the sky is blue", "rejected": "the sky is black", "source": "me"}
    expected = [*BOTH, "the sky is⟦ blue</s>⟧", "the sky is⟦ black</s>⟧"]
    assert shown(read(tmp_path, [PAIR, texts])) == expected
    assert "unread key 'source'" in capsys.readouterr().out
    labelled = [{"prompt": "q", "completion": "good", "label": True}]
    labelled += [{"messages": chat("a", "b", "q", "bad"), "kto_tag": "False"}]
    data = read(tmp_path, labelled)
    assert shown(data) == [BOTH[0], f"{EARLIER}{ASKED}⟦bad<|im_end|>⟧"]
    row = data.splits["train"][0]
    assert dict(zip(row["example_ids"], row["preference"], strict=True)) == {0: 1, 1: -1}
    record = {"x": "q", "y": "good", "rejected": "bad"}
    named = read(tmp_path, [record], "--prompt_column=x", "--response_column=y")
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
        ({"chosen": "good", "rejected": "grim"}, "it has no prompt"),
        ({"query": None, "chosen": "so good", "rejected": "so bad"}, "'query' is missing or null"),
        (PAIR | {"prompt": ""}, "its prompt, 'prompt', is empty"),
    ],
)
def test_a_record_that_is_no_preference_is_named(tmp_path, record, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 2: {message}"):
        read(tmp_path, [PAIR, record])


def test_long_and_equal_pairs_are_cut_alike_or_dropped_and_counted(tmp_path, capsys):
    records = [
        PAIR | {"chosen": "a" * 20, "rejected": "b" * 30},
        PAIR | {"chosen": "a" * 20, "rejected": "b"},
        PAIR | {"rejected": "good"},
        PAIR | {"prompt": "q" * 8},
        PAIR | {"chosen": "c" * 9, "rejected": "c" * 8},
    ]
    flags = [*JOINED, "--max_seq_length", 12]
    expected = ["q⟦aaaaa⟧", "q⟦bbbbb⟧", "q⟦aaaaaaaa⟧", "q⟦b</s>⟧"]
    assert shown(read(tmp_path, records, *flags, "--overlong", "truncate")) == expected
    said = capsys.readouterr().out
    assert "2 × truncated" in said
    assert "1 × dropped: the chosen and the" in said
    assert "2 × dropped: --max_seq" in said
    assert len(shown(read(tmp_path, [*records, PAIR], *flags))) == 2
    assert "4 × dropped: longer" in capsys.readouterr().out
    with pytest.raises(UserError, match="line 1: the example has 54 tokens"):
        read(tmp_path, records, *flags, "--overlong", "error")


def test_a_packed_folder_holds_pairs_and_only_train_dpo_reads_it(tmp_path, model_dir, capsys):
    records = [PAIR | {"prompt": f"q{i}", "w": i} for i in range(10)]
    flags = ["--split", "8,2", "--extra_columns", "w", "--max_seq_length", 40, *JOINED]
    folder = tmp_path / "packed"
    raw = read(tmp_path, records, *flags)
    packing = ["--model", model_dir, "--data", tmp_path / "a.jsonl"]
    jobs.run(
        *packing, *flags, "--preference", "--show", 1, "--output_dir", folder, script="pack_data"
    )
    assert ", chosen: 7 tokens, 5 supervised\nq0⟦good</s>⟧" in capsys.readouterr().out
    packed = read(tmp_path, folder, *flags)
    assert packed.examples == raw.examples == {"train": 16, "validation": 4}
    assert packed.fingerprint == raw.fingerprint
    for split in raw.splits:
        np.testing.assert_equal(list(packed.splits[split]), list(raw.splits[split]))
    # So that a release which knows no preferences refuses it.
    assert json.loads((folder / "packtrain.json").read_text())["format_version"] == 2
    for data in (folder, folder / "train", tmp_path / "a.jsonl"):
        with pytest.raises(UserError, match=r"for train_dpo\.py"):
            load(tmp_path, data)
    plain = ["--text_column", "prompt", "--output_dir", folder, "--overwrite_output_dir"]
    jobs.run(*packing, *plain, script="pack_data")
    with pytest.raises(UserError, match="with no preferences"):
        read(tmp_path, folder)


def test_a_run_that_began_with_joined_string_pairs_resumes_with_them_joined(tmp_path, monkeypatch):
    """Release 1ae8065 stopped the run after step 1. losses.json is from its unbroken run."""
    monkeypatch.chdir(shutil.copytree(STORED / "v1-text-pairs", tmp_path / "stored"))
    shutil.copytree(STORED / "v1/model", "model")
    flags = (
        "--model model --data pairs.csv --optim sgd --max_seq_length 96 --global_batch_size 1 "
        "--max_steps 3 --save_steps 1 --learning_rate 0.1 --precision fp32 --cache_dir cache "
        "--output_dir dpo"
    )
    # So that a checkpoint of today's is resumed too.
    with jobs.stopping_after(2), pytest.raises(jobs.Stopped):
        jobs.run(*flags.split(), script="train_dpo")
    jobs.run(*flags.split(), script="train_dpo")
    losses = json.loads(Path("losses.json").read_text())
    assert [line["loss"] for line in jobs.records("dpo")] == pytest.approx(losses, rel=1e-5)
    assert Path("dpo/chat_template.jinja").read_text() == tiny.TEMPLATE


def test_a_stored_folder_with_sides_of_several_examples_opens(tmp_path):
    data = read(tmp_path, STORED / "v3-sides")
    assert data.splits["train"][0]["preference"].tolist() == [1, 1, -1, -1]
    assert shown(data)[::2] == [f"{ASKED}⟦{thought}a<|im_end|>⟧" for thought in "xy"]


TEXT = st.text("ab", min_size=1, max_size=12)


@settings(max_examples=30)
@given(
    st.lists(st.tuples(TEXT, TEXT, TEXT), min_size=1, max_size=12),
    st.integers(1, 3),
    st.integers(0, 2),
)
def test_rows_ranks_and_micro_batches_keep_each_pair_whole_and_once(triples, ranks, way):
    records = [{"prompt": "same " + p, "chosen": c, "rejected": r + "!"} for p, c, r in triples]
    with tempfile.TemporaryDirectory() as folder:
        rows = list(read(Path(folder), records, *JOINED, "--max_seq_length", 64).splits["train"])
    assert all(len(row["input_ids"]) <= 64 for row in rows)
    collator = patches.PackingCollator(share_prefixes=way < 2)
    seen = []
    counts = set()
    batcher = batches.Batcher(
        distributed.World(), collator, 1, grow=way == 1, one_by_one=way == 2, row_length=64
    )
    for rank in range(ranks):
        own = dataclasses.replace(batcher, world=distributed.World(rank=rank, size=ranks))
        step = preference.PairBatching().make_step(own, rows + rows[:1], 1)
        counts.add(len(step.batches))
        for batch in step.batches:
            # Dummy batches too, or FSDP's collectives would not match.
            assert way < 2 or len(batch.example_ids) == 2
            for sides in zip(
                batch.columns["dpo/chosen"], batch.columns["dpo/rejected"], strict=True
            ):
                assert batch.example_ids[sides[0]] == batch.example_ids[sides[1]]
                replies = [
                    tokenizer().decode(batch.targets[batch.examples == side][:-1]) for side in sides
                ]
                seen.append((int(batch.example_ids[sides[0]]), *replies))
    twice = [int(example["example_ids"][0]) for example in batches.split_row(rows[0])[::2]]
    expected = [
        (i, records[i]["chosen"], records[i]["rejected"]) for i in [*range(len(records)), *twice]
    ]
    assert sorted(seen) == sorted(expected)
    assert step.terms == len(expected)
    assert len(counts) == 1


def sides_of(record, old_reading=False):
    args = DataArguments().with_values(old_reading=old_reading)
    chats, _ = parse_record(record, args, preference=PreferenceRules(True, None, True))
    return [[message["content"] for message in one.messages] for one in chats]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (chat(system="s"), "sq"),
        (chat("q", system="s"), "sq"),
        (chat("a", "b", system="s"), "sabq"),
        (chat("q", "good"), "q"),
        ("q", "q"),
    ],
)
def test_sides_with_their_own_question_keep_what_the_prompt_has_before_it(prompt, expected):
    record = {"prompt": prompt, "chosen": chat("q", "good"), "rejected": chat("q", "bad")}
    assert sides_of(record) == [[*expected, "good"], [*expected, "bad"]]
    assert sides_of(record, old_reading=True) == [["q", "good"], ["q", "bad"]]


@pytest.mark.parametrize("earlier", ["", "ab"])
def test_replies_to_different_questions_are_no_pair(earlier):
    record = {"chosen": chat(*earlier, "q", "good"), "rejected": chat(*earlier, "r", "bad")}
    with pytest.raises(BadRecord, match=f"differ at message {len(earlier) + 1}"):
        sides_of(record)
    assert sides_of(record, old_reading=True)


def test_a_transcript_as_the_prompt_is_read_as_messages(tmp_path):
    record = {"prompt": transcript("").rstrip(), "chosen": " good", "rejected": " bad"}
    assert shown(read(tmp_path, [record])) == [EARLIER + side for side in BOTH]
    assert sides_of(record, old_reading=True)[0] == [record["prompt"], " good"]


def test_a_pair_keeps_its_context_and_goes_if_a_side_was_cut_off(tmp_path, capsys):
    cut = [BAD | {"finish_reason": "length"}]
    records = [
        PAIR | {"rejected": cut},
        PAIR | {"finish_reason": "length"},
        PAIR | {"context": "c"},
    ]
    assert shown(read(tmp_path, records, *JOINED)) == ["c\nq⟦good</s>⟧", "c\nq⟦bad</s>⟧"]
    assert "2 × dropped: the reply was cut off" in capsys.readouterr().out
    with pytest.raises(UserError, match="--prompt_column context prompt --response_column chosen"):
        load(tmp_path, write(tmp_path / "b.jsonl", records[2:]))

"""A reply is trained whole, or it is dropped and counted."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import OLD_RUN, chat, examples, load, render, shown, tokenizer, write

from packtrain.data.examples import tokenize_records
from packtrain.data.outcomes import reply_spans
from packtrain.data.span_encoder import unmark
from packtrain.data.tokenization_config import TokenizationConfig
from packtrain.flags.data import DataArguments

PLAIN = ("--template", "none")


def test_a_long_example_gets_a_row_of_its_own_as_far_as_the_model_allows(tmp_path, capsys):
    answers = ["a" * length for length in (100, 600, 100, 1200, 100)]
    records = [{"question": "q", "answer": answer} for answer in answers]
    path = write(tmp_path / "a.jsonl", [*records, {"text": "t" * 300}])
    data = load(tmp_path, path, *PLAIN, longest_example=1000)

    kept = [f"q⟦{answer}</s>⟧" for answer in answers if len(answer) < 1000]
    assert shown(data)[:4] == kept
    assert data.max_seq_length == 602
    # The other rows keep their usual size, and plain text is still split at it.
    rows = sorted(row["seq_lengths"].tolist() for row in data.splits["train"])
    assert rows == [[102], [102, 102, 45], [256], [602]]
    assert "1 × dropped: longer than --max_seq_length 1000" in capsys.readouterr().out

    asked = load(tmp_path, path, *PLAIN, "--max_seq_length", 256, longest_example=1000)
    assert asked.max_seq_length == 256
    assert shown(asked)[:3] == [kept[0]] * 3


def test_a_run_of_the_last_release_still_truncates_at_the_usual_length(tmp_path):
    records = [{"question": "q", "answer": "a" * 600}]
    found = render(tmp_path, records, *PLAIN, longest_example=1000, start=OLD_RUN)
    assert found == [f"q⟦{'a' * 255}⟧"]


def test_a_long_chat_keeps_the_whole_turns_that_fit(tmp_path, capsys):
    records = [{"messages": chat("a", "bb", "c", "dd", "e", "ffffff")}]
    assert render(tmp_path, records, *PLAIN, "--max_seq_length", 12) == ["a⟦bb</s>⟧c⟦dd</s>⟧"]
    assert "1 × cut to the whole turns that fit" in capsys.readouterr().out


def test_long_ready_tokens_that_are_all_supervised_are_split_like_text(tmp_path):
    ids = list(range(10, 30))
    path = write(tmp_path / "a.jsonl", [{"input_ids": ids, "labels": ids}])
    rows = load(tmp_path, path, "--max_seq_length", 8).splits["train"]
    assert [found for found, _ in examples(rows)] == [ids[:8], ids[8:16], ids[16:]]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 30), min_size=2, max_size=8), st.integers(8, 200))
def test_every_supervised_reply_is_whole_at_any_length(lengths, limit):
    texts = ["x" * length for length in lengths]
    config = TokenizationConfig(DataArguments(), tokenizer(), limit, len(tokenizer()))
    [outcome] = tokenize_records([("here", {"messages": chat(*texts)})], config)
    [example] = outcome.examples
    ids, _ = unmark(example.tokens)
    found = [tokenizer().decode(ids[start:end]) for start, end in reply_spans(example.tokens)]
    replies = [f"{text}<|im_end|>" for text in texts[1::2]]
    assert len(ids) <= limit
    assert found == replies[: len(found)]
    assert (found == replies) == (not outcome.counts)


@pytest.mark.parametrize("train_on", ["replies", "all"])
def test_a_blank_cell_is_neither_a_reply_nor_a_prompt(tmp_path, capsys, train_on):
    path = tmp_path / "a.csv"
    path.write_text("question,answer\nChad?,\nPeru?,Lima\nMali?, \n,Oslo\n")
    [example] = shown(load(tmp_path, path, "--train_on", train_on))
    assert "Lima" in example
    said = capsys.readouterr().out
    assert "2 × dropped: a reply is blank" in said and "1 × dropped: the prompt is blank" in said


@pytest.mark.parametrize("unfinished", ["", "<think>So we", "<think>So.</think> "])
def test_an_unfinished_reply_is_only_context(tmp_path, capsys, unfinished):
    [example] = render(tmp_path, [{"messages": chat("a", unfinished, "c", "d")}], *PLAIN)
    assert example.count("⟦") == 1 and example.endswith("c⟦d</s>⟧")
    assert "1 × left out of the loss: a reply" in capsys.readouterr().out

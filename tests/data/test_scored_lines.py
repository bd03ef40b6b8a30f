"""A scored file of generate.py's is preference data: each prompt's best reply against its worst."""

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import chat, shown, tokenizer, write

from packtrain import cli, pack_data
from packtrain.console import UserError
from packtrain.data import scored_lines
from packtrain.data.sources import open_data
from packtrain.flags.run import Start


def line(prompt, completion, reward, **more):
    asked = {"prompt_index": 0, "prompt": prompt, "messages": chat(prompt), "references": []}
    return asked | {"completion": completion, "finish_reason": "stop", "reward": reward} | more


def flags(*words):
    return cli.parse(pack_data.Args, ["--preference", "--show", 1, "--data", *words])


def read(folder, data, *words, **options):
    path = write(folder / "a.jsonl", data) if isinstance(data, list) else data
    opened = open_data(flags(path, *words), tokenizer(), 256, tiny.VOCAB, folder / ".c", **options)
    return shown(opened)


def side(prompt, reply, start=""):
    asked = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    return f"{asked}{start}⟦{reply}<|im_end|>⟧"


def test_a_prompts_best_and_worst_are_paired_and_the_rest_is_counted(tmp_path, capsys):
    (tmp_path / "out").mkdir()
    first = [
        line("a", "fair", 0.5),
        line("tie", "x", 1),
        line("a", "cut", 9, finish_reason="length"),
    ]
    first += [line("b", "no", -1), line("a", "bad", 0), line("lone", "x", 1)]
    second = [line("a", "good", 1), line("tie", "y", 1), line("a", "?", None), line("a", "", -9)]
    second += [line("b", "yes", 0, chosen="theirs", rejected="theirs too", weight=0)]
    write(tmp_path / "out/1.jsonl", first)
    write(tmp_path / "out/2.jsonl", second)
    write(tmp_path / "out/2.jsonl.metrics.json", [{"count": 5, "reward": 0.5}])
    pairs = [side("a", "good"), side("a", "bad"), side("b", "yes"), side("b", "no")]
    assert read(tmp_path, tmp_path / "out") == pairs
    printed = capsys.readouterr().out
    for reason in ("cut short", "without a reward", "without an answer"):
        assert f"1 × dropped: a generated reply, {reason}" in printed
    assert "2 × dropped: a generated reply that ties" in printed
    assert "1 × dropped: a generated reply that has no other" in printed
    assert "1 × left out" in printed and "unread key 'chosen'" in printed


def test_the_sources_of_one_flag_are_paired_together(tmp_path):
    good = write(tmp_path / "teacher.jsonl", [line("a", "good", 1)])
    bad = write(tmp_path / "student.jsonl", [line("a", "bad", 0)])
    assert read(tmp_path, good, bad) == [side("a", "good"), side("a", "bad")]


def test_reasoning_plain_text_and_a_begun_reply_are_paired_as_they_were_written(tmp_path):
    reasoned = [line("a", "4", 1, reasoning="Hm."), line("a", "5", 0)]
    chosen, _ = read(tmp_path, reasoned)
    assert "Hm." in chosen.partition("⟦")[2] and chosen.endswith("4<|im_end|>⟧")
    texts = [line("a", " b", 1, messages=None), line("a", " c", 0, messages=None)]
    assert read(tmp_path, texts, "--template", "none") == ["a⟦ b</s>⟧", "a⟦ c</s>⟧"]
    begun = chat("a", "First,")
    lines = [line("a", " b", 1, messages=begun), line("a", " c", 0, messages=begun)]
    assert read(tmp_path, lines) == [side("a", " b", "First,"), side("a", " c", "First,")]


def test_any_pair_goes_on_with_the_reply_that_its_prompt_begins(tmp_path):
    pair = {"prompt": chat("a", "First,"), "chosen": " b", "rejected": " c"}
    assert read(tmp_path, [pair]) == [side("a", " b", "First,"), side("a", " c", "First,")]


def test_named_columns_and_an_old_run_read_a_line_as_it_is(tmp_path):
    lines = [line("a", "mine", 1, chosen="good", rejected="bad")]
    assert read(tmp_path, lines, start=Start(old_reading=True)) == [
        side("a", "good"),
        side("a", "bad"),
    ]
    named = ["--response_column", "chosen", "--rejected_column", "completion"]
    assert read(tmp_path, lines, *named) == [side("a", "good"), side("a", "mine")]


def test_a_file_that_gives_no_pair_says_why(tmp_path):
    unscored = {"prompt_index": 0, "prompt": "a", "completion": "b"}
    with pytest.raises(UserError, match=r"without a reward \(2, first"):
        read(tmp_path, [unscored, unscored])
    with pytest.raises(UserError, match="line 2: 'reward' must be a finite number"):
        read(tmp_path, [line("a", "b", 1), line("a", "c", "high")])


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 2))), max_size=4))
def test_pairing_reads_each_file_twice_and_finds_every_prompts_extremes(files):
    reads = []

    def reader(lines):
        def read():
            reads.append(lines)
            return (("", line(prompt, "x", reward)) for prompt, reward in lines)

        return read

    readers = scored_lines.paired([reader(lines) for lines in files], lambda _: False)
    bests = [one for read in readers for _, one in read() if one.worst]
    found = sorted((one["prompt"], one["reward"], one.worst["reward"]) for one in bests)
    expected = []
    for prompt in "abc":
        rewards = {reward for lines in files for asked, reward in lines if asked == prompt}
        if len(rewards) > 1:
            expected.append((prompt, max(rewards), min(rewards)))
    assert found == expected and len(reads) <= 2 * len(files)

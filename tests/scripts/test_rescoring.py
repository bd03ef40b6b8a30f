"""generate.py without a model: an output file is scored and filtered again."""

import json
import subprocess
import sys

import jobs
import numpy as np
import pytest
import tiny
import torch
from samples import chat, write

from packtrain import console, generate
from packtrain.inference.generating import completions_file


def run(**flags):
    return generate.main(generate.Args(**flags))


def lines(path):
    def refuse(constant):
        raise ValueError(f"{constant} is no JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def line(prompt, completion, **more):
    asked = {"prompt_index": 0, "prompt": prompt, "messages": chat(prompt), "references": ["7"]}
    return asked | {"completion": completion, "finish_reason": "stop"} | more


def test_the_command_scores_text_without_importing_torch(tmp_path):
    file = write(tmp_path / "a.jsonl", [line("a", "7"), line("b", "8")])
    command = [sys.executable, "-X", "importtime", jobs.ROOT / "generate.py"]
    flags = ["--output_file", file, "--metrics", "exact_match"]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "packtrain.console" in imported and "torch" not in imported
    assert "exact_match" in done.stdout
    assert [one["scores"]["exact_match"] for one in lines(tmp_path / "a.jsonl")] == [1, 0]


def test_only_whole_good_and_distinct_replies_are_kept(tmp_path, capsys):
    first = [
        line("a", "7"),
        line("a", "8"),
        line("a", "It is 7", finish_reason="length"),
        line("a", "7", reasoning="Hm."),
    ]
    second = [
        line("b", "7"),
        line("a", " 7\n"),
        line("a", "<think>It may be 7"),
        line("a", "", reasoning="It may be 7"),
    ]
    data = [write(tmp_path / "first.jsonl", first), write(tmp_path / "second.jsonl", second)]
    out = tmp_path / "good.jsonl"
    run(data=data, output_file=out, reward_funcs=["final_number"], min_reward=1)
    scored = {"reward": 1, "scores": {"rewards/final_number": 1}}
    assert lines(out) == [kept | scored for kept in (first[0], first[3], second[0])]
    assert [lines(path) for path in data] == [first, second]
    printed = capsys.readouterr().out
    assert "Keeping 3 of 8" in printed and "2 × dropped: without an answer" in printed
    for reason in ("cut short", "a duplicate", "with a reward below 1"):
        assert f"1 × dropped: {reason}" in printed
    with pytest.raises(console.UserError, match="would be overwritten"):
        run(data=[out], output_file=out, min_reward=1, overwrite_output_file=True)


def test_rewards_are_added_in_place_and_then_filtered_by(tmp_path):
    samples = write(tmp_path / "samples.jsonl", [line("a", "7"), line("a", "8"), line("b", "9")])
    out = tmp_path / "good.jsonl"
    with pytest.raises(console.UserError, match="has no rewards"):
        run(data=[samples], output_file=out, min_reward=1)
    run(output_file=samples, metrics=["exact_match"])
    scores = run(output_file=samples, reward_funcs=[lambda completions: [None, 1, 3]])
    assert scores["reward"] == 2
    assert lines(samples)[1]["scores"] == {"exact_match": 0, "rewards/<lambda>": 1}
    run(data=[samples], output_file=out, min_reward=2)
    assert lines(out) == lines(samples)[2:]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Why?", "answer": "7"},
        {"messages": chat("Why?"), "answer": "7"},
        {"prompt": chat("Why?"), "reward": 1, "data_reward": 2, "data_source": "web"},
        {"messages": chat("Why?", "7"), "scores": [1], "prompt_index": 0},
    ],
)
def test_a_function_gets_what_it_got_when_the_model_was_there(record, model_dir, tmp_path):
    calls = tmp_path / "calls.jsonl"

    def spy(completion_ids, trainer_state, log_extra, log_metric, **columns):
        with calls.open("a") as file:
            print(json.dumps(columns), file=file)
        return [0]

    data = write(tmp_path / "data.jsonl", [record])
    flags = {"output_file": tmp_path / "out.jsonl", "reward_funcs": [spy]}
    run(model=model_dir, data=[data], max_new_tokens=3, **flags)
    with pytest.raises(console.UserError, match=r"completion_ids.*--tokenizer_name"):
        run(**flags)
    run(tokenizer_name=model_dir, **flags)
    then, now = lines(calls)
    assert now == then


def test_a_function_gets_the_reasoning_as_it_was_written_and_prompts_side_by_side(tmp_path):
    raw = "<think>\nHm.\n</think>\n\n7"
    written = line("a", "7", reasoning="Hm.", raw_completion=raw)
    records = [written, line("b", "7"), written | {"completion": "edited"}]
    out = write(tmp_path / "out.jsonl", records)

    def echo(completions, log_extra):
        log_extra("text", completions)
        return range(3)

    run(output_file=out, reward_funcs=[echo])
    seen = [(one["reward"], one["scores"]["text"]) for one in lines(out)]
    assert seen == [(0, raw), (2, "7"), (1, "<think>Hm.</think>edited")]


def test_joined_files_are_scored_by_their_prompts_and_not_by_their_indices(tmp_path):
    records = [line("a", "7"), line("a", "8", references=["9"]), line("b", "9"), line("b", "9")]
    records += [line("a", "9", prompt_index=1), line("a", "9", prompt_index=1)]
    scores = run(data=[write(tmp_path / "out.jsonl", records)], metrics=["exact_match"])
    assert scores["exact_match"] == 3 / 6
    assert scores["exact_match_pass@2"] == pytest.approx(2 / 3)


def test_a_long_file_is_rewarded_in_parts_that_hold_whole_prompts(tmp_path):
    records = [line(str(index), "7", prompt_index=index) for index in range(60) for _ in range(5)]
    out = write(tmp_path / "out.jsonl", records)
    run(output_file=out, reward_funcs=[lambda prompts: [len(prompts)] * len(prompts)])
    assert [one["reward"] for one in lines(out)] == [130] * 260 + [40] * 40


def test_token_ids_are_the_texts_with_an_end_token(tmp_path, model_dir):
    out = write(tmp_path / "out.jsonl", [line("a", "xy"), line("a", "xy", finish_reason="length")])

    def length(completion_ids):
        return [len(ids) for ids in completion_ids]

    run(output_file=out, model=model_dir, reward_funcs=[length])
    count = len(tiny.tokenizer().encode("xy", add_special_tokens=False))
    assert [one["reward"] for one in lines(out)] == [count + 1, count]


def test_what_a_reward_hands_back_is_written_as_strict_json():
    values = [np.bool_(False), np.float32(0.5), np.float32("nan"), torch.tensor([1, 2])]
    values += [{np.int64(1): (float("inf"),)}, b"x"]
    [written] = completions_file.json_lines([{"scores": values}]).splitlines()
    assert written == b"""{"scores": [false, 0.5, null, [1, 2], {"1": [null]}, "b'x'"]}"""


def test_data_that_holds_no_completions_asks_for_a_model(tmp_path):
    data = write(tmp_path / "data.jsonl", [{"question": "Why?", "answer": "7"}])
    with pytest.raises(console.UserError, match=r"line 1.*give --model"):
        run(data=[data], metrics=["f1"])
    with pytest.raises(console.UserError, match="nothing to score"):
        run(data=[write(data, [])], metrics=["f1"])

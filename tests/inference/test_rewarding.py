import asyncio
import dataclasses
import time

import numpy as np
import pytest
import tiny
from samples import chat

from packtrain import console
from packtrain.data.prompts import Prompt
from packtrain.inference.rewarding import Rewards

SUM = Prompt(
    "2 + 2?",
    [7],
    ["4"],
    columns={"prompt": "2 + 2?", "answer": 4, "level": "easy"},
    where="a.jsonl, line 1",
)
ASKED = chat("3 + 3?")
VERL = {
    "prompt": ASKED,
    "data_source": "sums",
    "reward_model": {"ground_truth": 6},
    "extra_info": {"index": 9},
}
CHAT = Prompt("3 + 3?", [8], ["6"], columns=VERL, messages=ASKED, where="a.jsonl, line 2")
TEXTS = ["4", "five", "<think>\nhm\n</think>\n6"]


def reward(*funcs, weights=()):
    rewards = Rewards(funcs, weights, tiny.tokenizer())
    return rewards([SUM, SUM, CHAT], TEXTS, [[1, 2], [3], [4, 2]], step=5)


def test_a_function_for_trl_gets_what_trl_gives():
    seen = {}

    def given(
        prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **columns
    ):
        seen.update(columns, prompts=prompts, completions=completions, ids=completion_ids)
        log_extra(column="size", values=[1, 2, 3])
        log_metric(name="step", value=trainer_state.global_step)
        return [1, None, 0.5]

    result = reward(given)
    assert seen["prompts"] == ["2 + 2?", "2 + 2?", ASKED] and seen["ids"] == [[1, 2], [3], [4, 2]]
    assert seen["completions"] == ["4", "five", [{"role": "assistant", "content": TEXTS[2]}]]
    assert seen["answer"] == [4, 4, None] and "prompt" not in seen
    assert result.total == [1, None, 0.5]
    assert result.columns == {"size": [1, 2, 3]}
    assert result.logged == {"step": 5}


def test_the_turns_before_the_last_are_in_a_chats_completion():
    earlier = [{"role": "assistant", "content": "?"}, {"role": "tool", "content": "6"}]
    seen = []
    rewards = Rewards([lambda completions: seen.extend(completions) or [0]], [], tiny.tokenizer())
    rewards([CHAT], ["6"], [[1]], earlier=[earlier])
    assert seen == [[*earlier, {"role": "assistant", "content": "6"}]]


def test_a_reply_is_read_inside_the_reasoning_that_its_prompt_opened():
    tokenizer = tiny.tokenizer()
    prompt = dataclasses.replace(CHAT, input_ids=tokenizer.encode("3 + 3? <think>"))
    call = '<tool_call>{"name": "add", "arguments": {"a": 6}}</tool_call>'
    texts = ["Maybe 6, or 6, or 6, or 6", f"Or {call}</think>7", f"No.</think>{call}"]
    seen = []

    def watch(completions):
        seen.extend(turns[-1] for turns in completions)
        return [0] * len(completions)

    rewards = Rewards(["final_number", "repetition", watch], [], tokenizer)
    found = rewards([prompt] * 3, texts, [[1]] * 3).by_function
    assert found["final_number"][:2] == [0, 0] and found["repetition"] == [1, 0, 0]
    assert [turn["content"] for turn in seen] == [f"<think>{text}" for text in texts]
    assert ["tool_calls" in turn for turn in seen] == [False, False, True]


def test_one_of_trls_own_functions_runs_unchanged():
    function = pytest.importorskip("trl.rewards").think_format_reward
    rewards = Rewards([function], [], tiny.tokenizer())
    assert rewards([CHAT, CHAT], TEXTS[1:], [[1], [2]]).total == [0, 1]


def test_a_function_for_verl_gets_one_reply_at_a_time():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {
            "score": solution_str.endswith(str(ground_truth)),
            "seen": (data_source, ground_truth, extra_info),
        }

    result = reward(
        compute_score, lambda solution_str, ground_truth, method="strict": len(solution_str)
    )
    assert result.by_function == {"compute_score": [1, 0, 1], "<lambda>": [1, 4, 21]}
    assert result.columns["seen"][1:] == [(None, "4", {}), ("sums", 6, {"index": 9})]


def test_metrics_files_and_async_functions_add_up_by_their_weights(tmp_path):
    (tmp_path / "beside_rewards.py").write_text("HALF = 0.5")
    code = "from beside_rewards import HALF\nasync def half(completions): return [HALF, None, HALF]"
    (tmp_path / "metrics.py").write_text(code)  # the name of one of ours
    half = f"{tmp_path}/metrics.py:half"
    funcs = ("final_number", half, "tool_call", half)

    async def in_a_notebook():
        return reward(*funcs, weights=[2, 1, 1, -3])

    for result in (reward(*funcs, weights=[2, 1, 1, -3]), asyncio.run(in_a_notebook())):
        assert result.total == [1, 0, 1]
        assert list(result.by_function) == ["final_number", "half", "tool_call", "half_4"]


@pytest.mark.parametrize(
    ("func", "message"),
    [
        (
            lambda answer: [1 / x for x in answer],
            r"<lambda> failed on a.jsonl, line 2, '3 \+ 3\?': TypeError.*py:\d",
        ),
        (lambda answer: [x or float("nan") for x in answer], "line 2.*finite numbers"),
        (lambda: [1], "must give 3 finite numbers"),
        (lambda: ["good"] * 3, "finite numbers or None, and gave .'good"),
        (lambda log_extra: log_extra("why", ["a"]) or [1] * 3, r"log_extra\('why'\).*3.*got 1"),
        (lambda log_metric: log_metric("judge", "ok"), r"log_metric\('judge'\) takes a number"),
        (lambda solution_str: {"acc": 1}, 'line 1.*must have a "score"'),
        (lambda: exit(), "failed twice: SystemExit"),
        ("no_such_module.f", "no_such_module can't be imported"),
        ("final_numbers", "Did you mean final_number"),
        ("bleu", "takes FILE.py:FUNCTION"),
        ("missing.py:f", "missing.py can't be imported"),
        (f"{tiny.__file__}:modle", "no function 'modle'. Did you mean model"),
    ],
)
def test_a_bad_function_is_named(func, message):
    with pytest.raises(console.UserError, match=message):
        reward(func)


def test_what_is_lacking_is_refused_at_the_start():
    with pytest.raises(console.UserError, match="--reward_weights"):
        reward("f1", weights=[1, 2])
    odd = Prompt("Is 7 odd?", [9], ["yes"], where="a.jsonl, line 3")
    with pytest.raises(console.UserError, match="line 3: --reward_funcs final_number needs a num"):
        Rewards(["final_number"], [], tiny.tokenizer()).check([SUM, odd])
    with pytest.raises(console.UserError, match="--reward_funcs f1 needs a reference"):
        Rewards(["f1"], [], tiny.tokenizer()).check([SUM, Prompt("?", [7])])


def test_a_function_gets_copies_that_share_nothing():
    def edits(prompts, completions, completion_ids, extra_info):
        for prompt, completion, ids, info in zip(
            prompts, completions, completion_ids, extra_info, strict=True
        ):
            prompt += completion
            ids.sort()
            info.pop("index")
        return [len(prompt) for prompt in prompts]

    ids = [[2, 1], [4, 3]]
    rewards = Rewards([edits, edits], [], tiny.tokenizer())
    assert rewards([CHAT, CHAT], ["a", "b"], ids).total == [4, 4]
    assert (ids, len(ASKED), VERL["extra_info"]) == ([[2, 1], [4, 3]], 1, {"index": 9})


def test_all_that_functions_hand_back_is_kept_as_plain_values():
    def by_source(data_source, solution_str):
        details = {"right": np.bool_(False), "parts": {"share": np.float32(0.5), "gap": np.nan}}
        return {"score": 1, **details} if data_source else 0.5

    def in_parts(log_extra, log_metric):
        for number in (1, 2, 6):
            log_extra("right", [np.int64(number)])
            log_metric("mean", number)
        return [0, 0, 0]

    result = reward(by_source, in_parts)
    assert repr(result.columns) == repr(
        {
            "right": [None, None, False],
            "parts": [None, None, {"share": 0.5, "gap": None}],
            "in_parts/right": [1, 2, 6],
        }
    )
    assert result.logged == {"mean": 3}


def test_a_judge_that_fails_once_is_asked_again_only_where_it_failed():
    asked = []

    async def for_verl(solution_str):
        asked.append(solution_str)
        if asked == TEXTS[:2]:
            raise TimeoutError
        return len(solution_str)

    async def for_trl(completions):
        asked.append("all")
        if asked.count("all") == 1:
            raise TimeoutError
        return [1, 1, 1]

    assert reward(for_verl, for_trl).total == [2, 5, 22]
    assert asked == [*TEXTS, "five", "all", "all"]


def test_a_failure_that_no_prompt_causes_blames_none():
    def busy(completions):
        return [1 / (len(completions) < 3)] * len(completions)

    with pytest.raises(console.UserError, match=r"busy failed twice: ZeroDivisionError.*py:\d+$"):
        reward(busy)
    hanging = Rewards([lambda: time.sleep(600)], [], tiny.tokenizer(), timeout=0.01)
    with pytest.raises(console.UserError, match=r"twice: .*0.01 seconds.*--call_timeout"):
        hanging([SUM], ["4"], [[1]])

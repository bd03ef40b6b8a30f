"""A reward function for train_grpo.py, in TRL's form: --reward_funcs examples/rewards.py:right_and_brief"""

import re


def right_and_brief(
    completions: list[str], completion_ids: list[list[int]], answer: list[str], **_: object
) -> list[float]:
    """1 for a reply of fewer than 12 tokens whose last number is the answer. `answer` is a column of the data."""
    return [
        float(len(ids) < 12 and re.findall(r"\d+", text)[-1:] == [right])
        for text, ids, right in zip(completions, completion_ids, answer, strict=True)
    ]

"""A reward function for train_grpo.py, in TRL's form.

Use it with: --reward_funcs examples/rewards.py:right_and_brief
"""

import re


def right_and_brief(
    completions: list[str], completion_ids: list[list[int]], answer: list[str], **_: object
) -> list[float]:
    """Give 1 to a reply of fewer than 12 tokens whose last number is the answer, and else 0.

    Each list has one item for each completion. `answer` is a column of the data.
    """
    rewards = []
    for text, ids, expected in zip(completions, completion_ids, answer, strict=True):
        numbers = re.findall(r"\d+", text)
        is_right = bool(numbers) and numbers[-1] == expected
        is_brief = len(ids) < 12
        rewards.append(1.0 if is_right and is_brief else 0.0)
    return rewards

"""Translates other trainers' rewards, and TRL's settings for distillation, into our flags."""

from packtrain.console import listed
from packtrain.other_trainers_names import WHY, Settings

TEACHER_KEY = "teacher_model_name_or_path"
REWARD_MODEL_KEYS = ("reward_model_name_or_path", "reward_model")  # TRL's, and LLaMA-Factory's
GKD_KEYS = ("lmbda", "seq_kd", "max_new_tokens")  # TRL's GKDTrainer has them, unlike its successor

_CHECKS_MATHEMATICS = "checks mathematics, which here is math_verify"
# Their name of a reward, the name for it here, and what differs.
_REWARDS = {
    "accuracy": (
        "math_verify",
        f"in open-r1 {_CHECKS_MATHEMATICS}. Our accuracy compares whole labels",
    ),
    "accuracy_reward": ("math_verify", f"in TRL {_CHECKS_MATHEMATICS}"),
    "reasoning_accuracy_reward": ("math_verify", f"in TRL {_CHECKS_MATHEMATICS}"),
    "think_format_reward": (
        "trl.rewards.think_format_reward",
        "is not built in, and is taken from TRL, which must be installed",
    ),
    "repetition": ("repetition", "is a rate here and no penalty, so give it a negative weight"),
}
# The other rewards that open-r1 and TRL have built in.
_NOT_BUILT_IN = (
    "format", "tag_count", "reasoning_steps", "cosine", "repetition_penalty", "length", "code",
    "binary_code", "ioi_code", "cf_code", "code_format", "soft_overlong_punishment",
    "get_soft_overlong_punishment",
)  # fmt: skip


def reward_funcs(value: object) -> Settings:
    """Our --reward_funcs for theirs. A dotted name means the same here, and stays as it is."""
    rewards: list[object] = []
    differences = []
    for reward in listed(value):
        if str(reward) in _REWARDS:
            ours, difference = _REWARDS[str(reward)]
            rewards.append(ours)
            differences.append(f"{reward} {difference}.")
        else:
            rewards.append(reward)
    lacking = [str(reward) for reward in rewards if reward in _NOT_BUILT_IN]
    if lacking:
        differences.append(
            f"Not built in: {', '.join(lacking)}. Import each in a file, and name it as "
            "FILE.py:FUNCTION."
        )
    if differences:
        return {"reward_funcs": rewards, WHY: " ".join(differences)}
    return {"reward_funcs": rewards}


def teacher(value: object, given: Settings) -> Settings:
    """Our flags for TRL's teacher, with whose text the student learns on, unless `given` says."""
    if isinstance(value, dict):
        return {WHY: "no equivalent. There is one --teacher for all the data."}
    if "lmbda" in given or "on_policy" in given:
        return {"teacher": value}
    if any(key in given for key in GKD_KEYS):
        return {"teacher": value, **student_share(0.5)}
    return {"teacher": value, "on_policy": True}


def student_share(share: float) -> Settings:
    """Our flags for GKD's `lmbda`, which is the share of steps on the student's own replies."""
    if share in (0, 1):
        return {"on_policy": bool(share)}
    why = (
        f"with a lmbda of {share:g}, GKD mixes fixed text with the student's own replies. Here a "
        "run has one or the other, and it is converted with --on_policy."
    )
    return {"on_policy": True, WHY: why}

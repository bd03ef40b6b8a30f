"""--reward_funcs in a training run, of whose reward models every process holds a whole copy."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from packtrain.flags.specs import TuningSpec
from packtrain.inference.classifying import TrainedHead
from packtrain.inference.playing.episode_results import Result
from packtrain.inference.rewarding import ModelScores, Rewards
from packtrain.model import heads, loading, quantization
from packtrain.training import costs
from packtrain.training.planning import Setup
from packtrain.training.runs import Run


def open_rewards(
    setup: Setup, funcs: Sequence[str | Callable], weights: Sequence[float], timeout: float
) -> Rewards:
    """The run's rewards. The memory plan counts their models, and a resume must have the same."""
    args = setup.args
    rewards = Rewards(funcs, weights, setup.data.tokenizer, timeout, setup.source, args.precision)
    for head in rewards.heads.values():
        setup.hold_beside(_bytes_of(head), head.load)
    for model in rewards.models.values():
        model.date = setup.start.date  # so that a resume on another day gives the same rewards
    if rewards.models and not args.dry_run:
        setup.identity["the reward model"] = rewards.model_identities
    return rewards


def _bytes_of(head: TrainedHead) -> float:
    """What its weights take. It runs between two steps, when training's activations are gone."""
    model = loading.load_model(
        head.source,
        TuningSpec(eval_only=True),
        head.config,
        head.tokenizer,
        with_weights=False,
        options=heads.load_options(),
    )
    size = costs.Size.of(model)
    unquantized = size.weights - size.in_4_bits
    return unquantized * head.world.dtype.itemsize + size.in_4_bits * quantization.BYTES


def score_on_each_rank(
    run: Run, rewards: Rewards, results: list[Result], group_size: int
) -> list[ModelScores]:
    """What the models say of a step's episodes. Each rank scores some whole groups."""
    if not rewards.models:
        return []
    places = np.arange(len(results)).reshape(-1, group_size)
    own = np.array_split(places, run.world.size)[run.world.rank].flatten()
    shares = run.call_on_each_rank(lambda: rewards.score_episodes([results[at] for at in own]))
    return list(itertools.chain(*shares))

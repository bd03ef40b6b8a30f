"""Diffusion beside a dense, padded implementation of the same model: time and working memory.

python bench.py diffusion                                 # RoBERTa-base, every case
python bench.py diffusion --cases masked --batch_size 8
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from packtrain import cli, console


@dataclass(kw_only=True)
class Args(cli.Arguments):
    """The benchmark."""

    # a RoBERTa
    model: str = "FacebookAI/roberta-base"
    # or all
    cases: list[Literal["equal", "uneven", "sample", "memory", "masked"]] = field(
        default_factory=list
    )
    # examples; the second half of each is its targets
    batch_size: int = 4
    # tokens in an example; uneven ones have from a quarter of this to all of it
    length: int = 128
    # targets at a time (default: as in training)
    chunk_size: int | None = None
    # timed runs of each side, in turn, after one that warms up
    repeats: int = 3

    def __post_init__(self) -> None:
        self.at_least(1, "batch_size", "chunk_size", "repeats")
        self.at_least(8, "length")


if __name__ == "__main__":
    cli.parse(Args)

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from packtrain import distributed, patches
from packtrain.bench.harness import clock, timed
from packtrain.data.batches import Batch, Batcher
from packtrain.flags.diffusion import DenoiserArguments, MaskedSettings, Settings, store_settings
from packtrain.flags.specs import ExecutionSpec
from packtrain.methods import masked_model
from packtrain.methods.diffusion_objectives import DiffusionExample, Specials
from packtrain.methods.simplex_model import Denoiser, extend, is_shifted
from packtrain.methods.simplex_noise import alpha_bars, derive_seed, sampling_times
from packtrain.methods.simplex_sampler import SimplexSampler, denoise
from packtrain.model import lm_head, model_files, products
from packtrain.parallel import process_groups
from packtrain.train_masked import training_mask
from packtrain.training import speedups

_K, _LEVELS = Settings.simplex_value, Settings.num_diffusion_steps
_SAMPLING_STEPS, _TOP_P = 4, 0.99


class _Dense:
    """TESS 2's published setup, written with care: no one-hot, one product with E, SDPA with a padding mask."""

    def __init__(self, model: Any, examples: list[DiffusionExample]) -> None:
        def padded(arrays: list[np.ndarray]) -> Tensor:
            return pad_sequence([torch.from_numpy(x) for x in arrays], batch_first=True).to(
                model.device
            )

        self.model, self.table = model, model.get_input_embeddings().weight
        self.ids, self.is_target = (
            padded([e.tokens for e in examples]),
            padded([e.is_target for e in examples]),
        )
        self.mask = padded([np.ones_like(e.is_target) for e in examples])
        self.t = torch.tensor(
            [derive_seed(e.seed, "time") % _LEVELS for e in examples], device=model.device
        )
        self.shares = alpha_bars(Settings.beta_schedule, _LEVELS).float().to(model.device)

    def noise(self) -> Tensor:
        return torch.randn(*self.ids.shape, len(self.table), device=self.ids.device)  # (B, L, V)

    def logits(self, tokens: Tensor, t: Tensor, noise: Tensor, previous: Tensor | None) -> Tensor:
        share = self.shares[t, None, None]
        x = noise * (_K * (1 - share).sqrt())
        x.scatter_add_(2, tokens[..., None], (2 * _K * share.sqrt()).expand(*tokens.shape, 1))
        mixed = x.softmax(-1).add_(
            1 / len(self.table) if previous is None else previous.softmax(-1)
        )
        noisy = mixed @ self.table / 2 + self.model.timestep_embed(t[:, None, None] / _LEVELS)
        inputs = torch.where(self.is_target[..., None], noisy, F.embedding(self.ids, self.table))
        return self.model(inputs_embeds=inputs, attention_mask=self.mask).logits

    def loss(self, self_conditioned: bool) -> Tensor:
        noise, labels = self.noise(), self.ids.masked_fill(~self.is_target, -100)
        with torch.no_grad():
            earlier = (self.t + 1).clamp(max=_LEVELS - 1)
            previous = self.logits(self.ids, earlier, noise, None) if self_conditioned else None
        logits = self.logits(self.ids, self.t, noise, previous)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

    @torch.no_grad()
    def sample(self, temperature: float) -> Tensor:
        first, *rest = sampling_times(_LEVELS, _SAMPLING_STEPS)
        logits = self.logits(self.ids, torch.full_like(self.t, first), self.noise(), None)
        for t in rest:
            if temperature:
                p, order = logits.softmax(-1).sort(descending=True)
                mass = p.cumsum(-1)
                kept = mass.gather(-1, (mass < _TOP_P).sum(-1, keepdim=True))
                tokens = order.gather(-1, torch.searchsorted(mass, kept * torch.rand_like(kept)))[
                    ..., 0
                ]
            else:
                tokens = logits.argmax(-1)
            logits = self.logits(tokens, torch.full_like(self.t, t), self.noise(), logits)
        return logits.argmax(-1)


def _make_examples(lengths: Any, vocab_size: int) -> list[DiffusionExample]:
    rng = np.random.default_rng(0)
    return [
        DiffusionExample.of(rng.integers(4, vocab_size, n), np.arange(n) >= n // 2, seed)
        for seed, n in enumerate(map(int, lengths))
    ]


def _peak_megabytes(work: Callable[[], object]) -> float:
    """The most that tensors made by the work hold at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [
        event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    return (
        np.cumsum(
            [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        ).max()
        / 1e6
    )


def _report(case: str, times: np.ndarray, remark: str = "") -> None:
    dense, ours = np.median(times[1:], axis=0)  # from (turns, sides)
    console.say(f"{case}: dense {dense:.2f} s, packtrain {ours:.2f} s, {dense / ours:.2f}x{remark}")


def _products_of(side: int) -> contextlib.AbstractContextManager[None]:
    """Side 0 is the dense one, on torch as it is. Side 1 gets the library that our scripts do."""
    return products.at_full_rate(distributed.pick_device()) if side else contextlib.nullcontext()


def _train(
    optimizers: list[torch.optim.AdamW], loss_of: Callable[[int, int], Tensor], repeats: int
) -> np.ndarray:
    """Each side steps in turn. Returns (3, turns, sides): the losses, and the seconds without and with the update."""
    found = np.zeros((3, repeats + 1, 2))
    for turn, side in np.ndindex(repeats + 1, 2):
        with _products_of(side):
            started, loss = clock(), loss_of(turn, side)
            loss.backward()
            passes = clock() - started
        optimizers[side].step()
        optimizers[side].zero_grad()
        found[:, turn, side] = loss.item(), passes, clock() - started
    return found


def _time_training(
    stock: Any, denoiser: Denoiser, examples: list[DiffusionExample], case: str, repeats: int
) -> None:
    """Forward and backward passes. The updates between them are not timed; they show that both sides learn."""
    dense, count = (
        _Dense(stock, examples),
        sum(int(example.is_target.sum()) for example in examples),
    )
    optimizers = [
        torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
        for model in (stock, denoiser)
    ]

    def loss(self_conditioned: bool, turn: int, side: int) -> Tensor:
        return (
            denoiser(examples, self_conditioned) if side else dense.loss(self_conditioned)
        ) / count

    for self_conditioned in (False, True):
        seen, times, _ = _train(optimizers, partial(loss, self_conditioned), repeats)
        falls = " and ".join(f"{side[0]:.2f} to {side[-1]:.2f}" for side in seen.T)
        _report(f"train, {case}{', self-conditioned' * self_conditioned}", times, f"; loss {falls}")


def _time_masked(
    stock: PreTrainedModel, examples: list[DiffusionExample], world: distributed.World, repeats: int
) -> None:
    """Whole steps of train_masked.py's kind, AdamW included, with new masks each. Both sides get the same ones."""
    settings = MaskedSettings(3, shifted=False, max_target_length=0)
    settings.store(stock.config)
    net = masked_model.MaskedLoss(copy.deepcopy(stock), lm_head.cross_entropy)
    speedups.pack_attention(net, ExecutionSpec(), world, max(len(e.tokens) for e in examples))
    batcher = Batcher(world, patches.PackingCollator(), len(examples))
    rows = [
        {
            "input_ids": e.tokens,
            "labels": np.where(e.is_target, e.tokens, -100),
            "seq_lengths": np.r_[len(e.tokens)],
        }
        | {"example_ids": np.r_[e.seed], "source_ids": np.r_[0]}
        for e in examples
    ]
    optimizers = [
        torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True) for model in (stock, net)
    ]
    steps = [
        masked_model.masked_step(batcher, rows, settings, training_mask, str(turn))
        for turn in range(repeats + 1)
    ]

    def padded(batch: Batch) -> Tensor:
        texts = batch.inputs["input_ids"][0].split(batch.inputs["host_lengths"].keys)
        ids = pad_sequence(list(texts), batch_first=True, padding_value=stock.config.pad_token_id)
        # (B, L, V)
        logits = stock(input_ids=ids, attention_mask=ids != stock.config.pad_token_id).logits
        each = F.cross_entropy(
            logits[batch.examples, batch.positions], batch.targets, reduction="none"
        )
        return (each * batch.weights).sum()

    def loss(turn: int, side: int) -> Tensor:
        return (net if side else padded)(steps[turn].batches[0]) / steps[turn].targets

    seen, _, times = _train(optimizers, loss, repeats)
    _report(
        "masked, uneven rows",
        times,
        f"; mean loss {seen[:, 0].mean():.2f} and {seen[:, 1].mean():.2f}",
    )


def main(args: Args) -> None:
    # Both sides get the trainer's process settings: without them, dense tensors would spend much on page faults.
    with process_groups.launch(float64=True) as world:
        _compare(args, dataclasses.replace(world, dtype=torch.float32))


def _compare(args: Args, world: distributed.World) -> None:
    cases, device = args.cases, world.device
    with model_files.loading(f"--model {args.model}"):
        stock = transformers.AutoModelForMaskedLM.from_pretrained(
            args.model, dtype=torch.float32, use_safetensors=True
        )
    if is_shifted(stock.config):
        raise console.UserError(
            f"--model {args.model} is not a RoBERTa, which the dense side is written for."
        )
    vocab_size, size = stock.config.vocab_size, args.batch_size
    equal = _make_examples([args.length] * size, vocab_size)
    uneven = _make_examples(np.linspace(args.length // 4, args.length, size), vocab_size)
    console.say(
        f"{args.model}, {size} x {args.length} tokens, float32, {device}, {torch.get_num_threads()} threads"
    )
    if not cases or "masked" in cases:
        _time_masked(copy.deepcopy(stock).to(device), uneven, world, args.repeats)

    store_settings(
        stock.config,
        DenoiserArguments(self_condition="logits_mean", self_condition_mix="probabilities"),
    )
    extend(stock)
    denoiser = Denoiser(copy.deepcopy(stock.to(device)), Specials(0, 2, 1, 1, [2]), args.chunk_size)
    patches.enable_packing(denoiser.model)
    if not cases or "sample" in cases:
        dense, sampler = _Dense(stock.eval(), equal), SimplexSampler(denoiser.eval(), None)
        for name, temperature in (("argmax", 0.0), (f"top-p {_TOP_P}", 1.0)):
            sides: list[Callable[[], object]] = [
                partial(dense.sample, temperature),
                partial(denoise, sampler, equal, _SAMPLING_STEPS, temperature, _TOP_P),
            ]
            times = np.zeros((args.repeats + 1, 2))
            for turn, side in np.ndindex(*times.shape):
                with _products_of(side):
                    times[turn, side] = timed(sides[side])[1]
            _report(f"sample, {_SAMPLING_STEPS} steps, {name}", times)
    for case, examples in (("equal", equal), ("uneven", uneven)):
        if not cases or case in cases:
            _time_training(stock, denoiser, examples, f"{case} rows", args.repeats)
    # Without gradients, so that the layers' activations don't hide the rest.
    if not cases or "memory" in cases:
        sizes = (denoiser.chunk_size, denoiser.chunk_size // 4)
        for examples in (equal, _make_examples([args.length] * 4 * size, vocab_size)):
            with torch.no_grad():
                peaks = [
                    f"dense {_peak_megabytes(partial(_Dense(stock.eval(), examples).loss, True)):,.0f} MB"
                ]
                for denoiser.chunk_size in sizes:
                    peak = _peak_megabytes(partial(denoiser.eval(), examples, True))
                    peaks.append(f"chunks of {denoiser.chunk_size} {peak:,.0f} MB")
            console.say(
                f"memory, {len(examples) * args.length:,} tokens, self-conditioned loss: {', '.join(peaks)}"
            )


if __name__ == "__main__":
    cli.run(main, Args)

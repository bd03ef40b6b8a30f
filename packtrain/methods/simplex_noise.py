"""The formulas of simplex diffusion (TESS): schedules, seeded noise, picking tokens, warping time.

A token y is written as a vector of logits S(y), which is +k at y and -k elsewhere. At timestep t of
T, the forward process gives the noisy simplex

    x = sqrt(ᾱ_t) S(y) + sqrt(1 - ᾱ_t) k ε,    ε ~ N(0, I),

where ᾱ_t is the signal's share of the variance. Nothing here knows about a model.

Shapes: n targets (the tokens to generate), V vocabulary entries.
"""

import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain.flags.diffusion import Settings

# This many targets share a random stream. Chunks hold whole blocks, so that the size of a chunk
# never changes the noise.
_BLOCK_SIZE = 32
# For top-p. A redraw discards half of the remaining mass on average, so these are never used up.
_MAX_DRAWS = 64

# ---------------------------------------------------------------- schedules


@cache
def alpha_bars(schedule: str, steps: int, multiply_factor: float = 1.0) -> Tensor:
    """ᾱ, the signal's share of the variance, at each timestep: (steps,), in float64."""
    if schedule == "squaredcos_improved_ddpm":
        cosine = _squared_cosine(steps)
        shares = cosine[:-1] / cosine[0]
    else:
        shares = (1 - _betas(schedule, steps)).cumprod(0)
    return (multiply_factor * shares).clamp(max=1)


def _betas(schedule: str, steps: int) -> Tensor:
    """β, the variance that each timestep adds, (steps,). ᾱ is the running product of 1 - β."""
    if schedule == "linear":
        return torch.linspace(1e-4, 0.02, steps, dtype=torch.float64)
    if schedule == "scaled_linear":
        return torch.linspace(1e-4**0.5, 0.02**0.5, steps, dtype=torch.float64) ** 2
    if schedule == "squaredcos_cap_v2":
        cosine = _squared_cosine(steps)
        return (1 - cosine[1:] / cosine[:-1]).clamp(max=0.999)
    raise KeyError(schedule)


def _squared_cosine(steps: int) -> Tensor:
    """Improved DDPM's f(t) with an offset of 1e-4, for t from 0 to `steps`: (steps + 1,)."""
    fractions = torch.arange(steps + 1, dtype=torch.float64) / steps
    return torch.cos(math.pi / 2 * (fractions + 1e-4) / (1 + 1e-4)) ** 2


def signal_shares(settings: Settings, times: Tensor) -> Tensor:
    """ᾱ at each of these times, which are rounded down to timesteps, (n,)."""
    return _alpha_bars_on(times.device, settings)[times.long()]


@cache  # a copy to the device would make the host wait, at every chunk
def _alpha_bars_on(device: torch.device, settings: Settings) -> Tensor:
    steps = settings.num_diffusion_steps
    return alpha_bars(settings.beta_schedule, steps, settings.multiply_factor).to(device)


def sampling_times(training_steps: int, steps: int) -> list[int]:
    """The timesteps that sampling visits: evenly spaced, from the noisiest one of training down."""
    return [math.ceil(i * training_steps / steps) - 1 for i in range(steps, 0, -1)]


# ---------------------------------------------------------------- seeded random numbers


class Chunk(NamedTuple):
    """Consecutive targets whose vocabulary-wide tensors exist at the same time."""

    rows: slice  # of the n targets
    blocks: list[tuple[int, int]]  # the seed and the size of each block of those rows


def derive_seed(*keys: int | str) -> int:
    """A 56-bit seed that depends on these keys alone, in every process and on every machine."""
    text = " ".join(map(str, keys))
    digest = hashlib.blake2b(text.encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def split_targets(
    seeds: Sequence[int], counts: Sequence[int], chunk_size: int | None
) -> list[Chunk]:
    """Cut the targets of examples into chunks, given each example's seed and count of targets.

    A chunk has at most `chunk_size` targets, or else one block. With no size, each example is one
    chunk. With no targets at all, there is one empty chunk.
    """
    chunks = []
    blocks: list[tuple[int, int]] = []  # of the open chunk, whose rows go from start to stop
    start = stop = 0
    for seed, count in zip(seeds, counts, strict=True):
        for offset in range(0, count, _BLOCK_SIZE):
            size = min(_BLOCK_SIZE, count - offset)
            needs_new_chunk = stop - start + size > chunk_size if chunk_size else offset == 0
            if blocks and needs_new_chunk:
                chunks.append(Chunk(slice(start, stop), blocks))
                blocks = []
                start = stop
            blocks.append((derive_seed(seed, offset), size))
            stop += size
    chunks.append(Chunk(slice(start, stop), blocks))
    return chunks


def draw(
    chunk: Chunk, width: int, purpose: str, device: torch.device, uniform: bool = False
) -> Tensor:
    """Standard normal or uniform numbers for a chunk's targets, (n, width).

    The same `purpose` gives the same numbers again, so they never need to be stored.
    """
    numbers = torch.empty(chunk.rows.stop - chunk.rows.start, width, device=device)
    if not chunk.blocks:
        return numbers
    blocks = numbers.split([size for _, size in chunk.blocks])
    seeds = [seed for seed, _ in chunk.blocks]

    def fill(block: Tensor, seed: int) -> None:
        generator = torch.Generator(device).manual_seed(derive_seed(seed, purpose))
        if uniform:
            block.uniform_(generator=generator)
        else:
            block.normal_(generator=generator)

    if numbers.is_cpu and width > 4096:  # on a CPU, one generator runs on one core
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill, blocks, seeds))
    else:
        for block, seed in zip(blocks, seeds, strict=True):
            fill(block, seed)
    return numbers


# ---------------------------------------------------------------- the forward process


def simplex(tokens: Tensor, vocab_size: int, k: float) -> Tensor:
    """S(y): +k at the token and -k elsewhere, (n, V)."""
    logits = torch.full((len(tokens), vocab_size), -k, device=tokens.device)
    return logits.scatter_(1, tokens[:, None], k)


def noisy_simplex(
    settings: Settings, tokens: Tensor | None, times: Tensor, noise: Tensor
) -> Tensor:
    """The noisy simplexes of tokens (n,) at these times (n,). See add_noise()."""
    return add_noise(settings, tokens, signal_shares(settings, times), noise)


def add_noise(settings: Settings, tokens: Tensor | None, shares: Tensor, noise: Tensor) -> Tensor:
    """x = sqrt(ᾱ) S(y) + sqrt(1 - ᾱ) k ε, given y (n,), ᾱ (n,) and ε (n, V), which it overwrites.

    Without tokens, x is k ε: the pure noise from which sampling starts.
    """
    k = settings.simplex_value
    signal = (k * shares[:, None].sqrt()).float()  # (n, 1)
    spread = (k * (1 - shares[:, None]).sqrt()).float()  # (n, 1)
    if tokens is None:
        x = noise.mul_(k)
    elif torch.compiler.is_compiling():
        # With no scatter and no write, this fuses into the kernel of the softmax that follows.
        is_token = torch.arange(noise.shape[1], device=noise.device) == tokens[:, None]
        x = torch.where(is_token, signal, -signal) + spread * noise
    else:
        x = torch.addcmul(-signal, noise, spread, out=noise)
        x.scatter_add_(1, tokens[:, None], 2 * signal)
    return x.clamp_(-k, k) if settings.clip_sample else x


# ---------------------------------------------------------------- picking tokens


def pick_tokens(
    logits: Tensor, temperature: float, top_p: float, chunk: Chunk, purpose: str
) -> Tensor:
    """Pick a token for each row of logits (n, V): the argmax at temperature 0, else a top-p draw.

    The nucleus is the tokens for which all likelier tokens together have less mass than `top_p`.
    This finds it without sorting. A draw that falls outside is repeated among the strictly likelier
    tokens, which contain the nucleus.
    """
    if temperature == 0:
        return logits.argmax(-1)
    p = (logits if temperature == 1 else logits / temperature).softmax(-1)
    tokens = torch.empty(len(p), dtype=torch.long, device=p.device)
    pending = torch.arange(len(p), device=p.device)  # the targets that p still has rows for
    uniforms = draw(chunk, _MAX_DRAWS, purpose, p.device, uniform=True)
    for uniform in uniforms.T:
        cumulative = p.cumsum(-1)
        mass = (1 - uniform[pending, None]) * cumulative[:, -1:]
        drawn = torch.searchsorted(cumulative, mass).clamp_(max=p.shape[1] - 1)  # (pending, 1)
        tokens[pending] = drawn[:, 0]
        if top_p >= 1:
            break
        p.masked_fill_(p <= p.gather(1, drawn), 0)  # only the likelier tokens are left
        is_outside = p.sum(-1) >= top_p
        pending = pending[is_outside]
        p = p[is_outside]
        if not len(pending):
            break
    return tokens


# ---------------------------------------------------------------- warping time, as in CDCD


class Curve(NamedTuple):
    """F, a rising piecewise-linear model of each target's loss against the time τ, from 0 to 1."""

    times: Tensor  # (n, bins + 1): τ at the knots
    losses: Tensor  # (n, bins + 1): F at the knots


def loss_curve(width_logits: Tensor, log_rises: Tensor) -> Curve:
    """Build F from the widths of its bins and its rise in each, both (n, bins)."""
    widths = width_logits.double().softmax(-1) + 1e-3
    rises = log_rises.double().exp() + 1e-3
    widths = widths / widths.sum(-1, keepdim=True)
    return Curve(times=F.pad(widths.cumsum(-1), (1, 0)), losses=F.pad(rises.cumsum(-1), (1, 0)))


@torch.no_grad()
def warp(times: Tensor, curve: Curve | None, steps: int) -> Tensor:
    """Move uniform timesteps (n,) so that they crowd where the loss changes fastest.

    t' = (T - 1) G⁻¹(t / (T - 1)), where G = F / F(1). Without a curve, t' = t. It is in float64.
    """
    if curve is None:
        return times.double()
    fractions = times.double() / (steps - 1)
    normalized_losses = curve.losses / curve.losses[:, -1:]
    warped, _ = _interpolate(fractions, normalized_losses, curve.times)
    # The nudge keeps a whole t' from rounding down.
    return ((steps - 1) * warped + 1e-6).clamp(0, steps - 1)


def fit_loss(curve: Curve, fractions: Tensor, losses: Tensor) -> Tensor:
    """The loss that trains F: its squared error against the losses seen at the times τ, (n,).

    Dividing by the slope F'(τ) undoes the warp's bias in which τ are seen.
    """
    fitted, slope = _interpolate(fractions, curve.times, curve.losses)
    return (1e-5 * (fitted - losses) ** 2 / slope.detach()).float()


def _interpolate(x: Tensor, xs: Tensor, ys: Tensor) -> tuple[Tensor, Tensor]:
    """For each i, the value and the slope at x[i] of the line through the knots (xs[i], ys[i])."""
    piece = (torch.searchsorted(xs, x[:, None]) - 1).clamp(0, xs.shape[1] - 2)  # (n, 1)
    slope = (ys.diff() / xs.diff()).gather(1, piece)
    value = ys.gather(1, piece) + slope * (x[:, None] - xs.gather(1, piece))
    return value[:, 0], slope[:, 0]

"""The formulas of simplex diffusion: schedules, seeded noise, picking tokens and warping time.

Shapes: n targets, V vocabulary entries. Nothing here knows about a model.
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

# Targets that share a random stream. Chunks hold whole blocks, so their size never changes the
# noise..
_BLOCK = 32
# A redraw discards half of the remaining mass on average, so these are never used up.
_MAX_DRAWS = 64

# The knots of each target's piecewise-linear loss against time, both (n, bins + 1).
Curve = tuple[Tensor, Tensor]


class Chunk(NamedTuple):
    """Consecutive targets whose vocabulary-wide tensors exist at the same time."""

    rows: slice
    blocks: list[tuple[int, int]]  # (seed, size)


@cache
def alpha_bars(schedule: str, steps: int, multiply_factor: float = 1.0) -> Tensor:
    """The signal's share of the variance at each of the timesteps, (steps,)."""
    u = torch.arange(steps + 1, dtype=torch.float64) / steps
    f = torch.cos(math.pi / 2 * (u + 1e-4) / (1 + 1e-4)) ** 2
    betas = {
        "linear": torch.linspace(1e-4, 0.02, steps, dtype=torch.float64),
        "scaled_linear": torch.linspace(1e-4**0.5, 0.02**0.5, steps, dtype=torch.float64) ** 2,
        "squaredcos_cap_v2": (1 - f[1:] / f[:-1]).clamp(max=0.999),
    }
    shares = (
        f[:-1] / f[0]
        if schedule == "squaredcos_improved_ddpm"
        else (1 - betas[schedule]).cumprod(0)
    )
    return (multiply_factor * shares).clamp(max=1)


def sampling_times(training_steps: int, steps: int) -> list[int]:
    """Evenly spaced timesteps of the training schedule, from its noisiest: that is where sampling starts."""
    return [math.ceil(i * training_steps / steps) - 1 for i in range(steps, 0, -1)]


def derive_seed(*keys: int | str) -> int:
    return int.from_bytes(
        hashlib.blake2b(" ".join(map(str, keys)).encode(), digest_size=7).digest(), "little"
    )


def split_targets(
    seeds: Sequence[int], counts: Sequence[int], chunk_size: int | None
) -> list[Chunk]:
    """Chunks over the targets of examples with these seeds and target counts. With no size, one for each example."""
    chunks = [Chunk(slice(0, 0), [])]
    for seed, count in zip(seeds, counts, strict=True):
        for start in range(0, count, _BLOCK):
            size, (rows, blocks) = min(_BLOCK, count - start), chunks[-1]
            block = (derive_seed(seed, start), size)
            if blocks and (
                rows.stop - rows.start + size > chunk_size if chunk_size else start == 0
            ):
                chunks.append(Chunk(slice(rows.stop, rows.stop + size), [block]))
            else:
                chunks[-1] = Chunk(slice(rows.start, rows.stop + size), [*blocks, block])
    return chunks


def draw(
    chunk: Chunk, width: int, purpose: str, device: torch.device, uniform: bool = False
) -> Tensor:
    """Normal or uniform numbers, (n, width). The same purpose gives the same numbers, so they need no storing."""
    numbers = torch.empty(chunk.rows.stop - chunk.rows.start, width, device=device)
    seeds, sizes = [seed for seed, _ in chunk.blocks], [size for _, size in chunk.blocks]

    def fill(block: Tensor, seed: int) -> None:
        generator = torch.Generator(device).manual_seed(derive_seed(seed, purpose))
        (block.uniform_ if uniform else block.normal_)(generator=generator)

    # On a CPU, one generator runs on one core.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(
            (pool.map if numbers.is_cpu and width > 4096 else map)(
                fill, numbers.split(sizes), seeds
            )
        )
    return numbers


def simplex(tokens: Tensor, vocab_size: int, k: float) -> Tensor:
    """S(y): +k at the token and -k elsewhere, (n, V)."""
    return torch.full((len(tokens), vocab_size), -k, device=tokens.device).scatter_(
        1, tokens[:, None], k
    )


def noisy_simplex(
    settings: Settings, tokens: Tensor | None, times: Tensor, noise: Tensor
) -> Tensor:
    """x = sqrt(ᾱ) S(y) + sqrt(1 - ᾱ) kε, or just kε without tokens. It is written over the noise, (n, V)."""
    return add_noise(settings, tokens, signal_shares(settings, times), noise)


def signal_shares(settings: Settings, times: Tensor) -> Tensor:
    """ᾱ at each of these times, (n,)."""
    return _alpha_bars_on(times.device, settings)[times.long()]


@cache  # a copy to the device would make the host wait, at every chunk
def _alpha_bars_on(device: torch.device, settings: Settings) -> Tensor:
    return alpha_bars(
        settings.beta_schedule, settings.num_diffusion_steps, settings.multiply_factor
    ).to(device)


def add_noise(settings: Settings, tokens: Tensor | None, shares: Tensor, noise: Tensor) -> Tensor:
    """noisy_simplex(), given ᾱ."""
    k = settings.simplex_value
    signal, spread = (
        (k * shares[:, None].sqrt()).float(),
        (k * (1 - shares[:, None]).sqrt()).float(),
    )
    if tokens is None:
        x = noise.mul_(k)
    # With no scatter and no write, it joins the softmax's kernel.
    elif torch.compiler.is_compiling():
        is_token = torch.arange(noise.shape[1], device=noise.device) == tokens[:, None]
        x = torch.where(is_token, signal, -signal) + spread * noise
    else:
        x = torch.addcmul(-signal, noise, spread, out=noise).scatter_add_(
            1, tokens[:, None], 2 * signal
        )
    return x.clamp_(-k, k) if settings.clip_sample else x


def pick_tokens(
    logits: Tensor, temperature: float, top_p: float, chunk: Chunk, purpose: str
) -> Tensor:
    """The argmax at temperature 0, else a draw from the tokens whose higher-ranked mass is below top_p, (n,).

    No sorting: a draw outside that set is repeated among the strictly likelier tokens, which contain the set.
    """
    if temperature == 0:
        return logits.argmax(-1)
    p = (logits if temperature == 1 else logits / temperature).softmax(-1)
    tokens = torch.empty(len(p), dtype=torch.long, device=p.device)
    rows = torch.arange(len(p), device=p.device)
    for uniform in draw(chunk, _MAX_DRAWS, purpose, p.device, uniform=True).T:
        cumulative = p.cumsum(-1)
        drawn = torch.searchsorted(
            cumulative, (1 - uniform[rows, None]) * cumulative[:, -1:]
        ).clamp_(max=p.shape[1] - 1)
        tokens[rows] = drawn[:, 0]
        if top_p >= 1:
            break
        p.masked_fill_(p <= p.gather(1, drawn), 0)
        outside = p.sum(-1) >= top_p
        rows, p = rows[outside], p[outside]
        if not len(rows):
            break
    return tokens


def loss_curve(a: Tensor, b: Tensor) -> Curve:
    """CDCD's monotone model F of loss against time: a sets the widths of its bins, and b their rises."""
    widths = a.double().softmax(-1) + 1e-3
    rises = b.double().exp() + 1e-3
    return F.pad((widths / widths.sum(-1, keepdim=True)).cumsum(-1), (1, 0)), F.pad(
        rises.cumsum(-1), (1, 0)
    )


@torch.no_grad()
def warp(times: Tensor, curve: Curve | None, steps: int) -> Tensor:
    """t' = (T - 1) G⁻¹(t / (T - 1)) with G = F / F(1): timesteps crowd where the loss changes fastest, (n,)."""
    if curve is None:
        return times.double()
    knots, losses = curve
    warped, _ = _interpolate(times.double() / (steps - 1), losses / losses[:, -1:], knots)
    # The nudge keeps a whole t' from rounding down.
    return ((steps - 1) * warped + 1e-6).clamp(0, steps - 1)


def fit_loss(curve: Curve, fractions: Tensor, losses: Tensor) -> Tensor:
    """How far F(τ) is from the losses seen, (n,). Dividing by F' undoes the warp's bias in which τ are seen."""
    fitted, slope = _interpolate(fractions, *curve)
    return (1e-5 * (fitted - losses) ** 2 / slope.detach()).float()


def _interpolate(x: Tensor, xs: Tensor, ys: Tensor) -> tuple[Tensor, Tensor]:
    """The value and slope at x[i] of the line through the points (xs[i], ys[i])."""
    piece = (torch.searchsorted(xs, x[:, None]) - 1).clamp(0, xs.shape[1] - 2)
    slope = (ys.diff() / xs.diff()).gather(1, piece)
    return (ys.gather(1, piece) + slope * (x[:, None] - xs.gather(1, piece)))[:, 0], slope[:, 0]

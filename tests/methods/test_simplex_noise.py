"""The formulas, the objectives and the settings of diffusion. No model is run here."""

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtrain import console
from packtrain.flags.diffusion import (
    DenoiserArguments,
    ObjectiveArguments,
    SamplerArguments,
    Settings,
    read_settings,
    store_settings,
)
from packtrain.methods import simplex_noise
from packtrain.methods.diffusion_objectives import (
    Objectives,
    Specials,
    room_for_text,
    span_mask,
)

CPU = torch.device("cpu")
SPECIALS = Specials(start=0, end=2, pad=1, mask=3, stops=[2])


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [  # what TESS 2 computes at t = 0, 500, 2500, 4500 and 4999 of 5000
        ("linear", [0.9999, 0.577482, 2.93786e-6, 1.54478e-18, 1.07084e-22]),
        ("scaled_linear", [0.9999, 0.865139, 4.06557e-3, 2.05934e-12, 2.14708e-16]),
        ("squaredcos_cap_v2", [1.0, 0.975387, 0.499607, 0.0243699, 9.86749e-11]),
        ("squaredcos_improved_ddpm", [1.0, 0.975485, 0.499921, 0.0244669, 9.86763e-8]),
    ],
)
def test_schedules(schedule, expected):
    shares = simplex_noise.alpha_bars(schedule, 5000)[[0, 500, 2500, 4500, 4999]]
    assert shares.tolist() == pytest.approx(expected, rel=3e-5, abs=0)


def test_multiply_factor_scales_the_signal_up_to_all_of_it():
    plain = simplex_noise.alpha_bars("linear", 100)
    assert torch.allclose(simplex_noise.alpha_bars("linear", 100, 0.5), plain / 2)
    assert torch.allclose(simplex_noise.alpha_bars("linear", 100, 2.0), (2 * plain).clamp(max=1))


@given(st.integers(2, 5000), st.integers(1, 6000))
def test_sampling_starts_at_the_noisiest_training_level(levels, steps):
    times = simplex_noise.sampling_times(levels, steps)
    assert len(times) == steps and times[0] == levels - 1 and times[-1] >= 0
    assert times == sorted(times, reverse=True) and len(set(times)) == min(steps, levels)


def test_clipping_keeps_the_signal():
    tokens = torch.arange(100)
    times = torch.full((100,), 250)
    noise = torch.randn(100, 1000)
    x = simplex_noise.noisy_simplex(Settings(clip_sample=True), tokens, times, noise)
    assert x.abs().max() == 5 and torch.equal(x.argmax(-1), tokens)


@given(
    st.lists(st.integers(0, 100), min_size=1, max_size=5), st.one_of(st.none(), st.integers(1, 200))
)
def test_noise_depends_on_neither_chunks_nor_neighbours(counts, size):
    def noise(seeds, counts, size):
        chunks = simplex_noise.split_targets(seeds, counts, size)
        assert all(c.rows.stop - c.rows.start <= max(size or 100, 32) for c in chunks)
        return torch.cat([simplex_noise.draw(chunk, 7, "x", CPU) for chunk in chunks])

    together = noise(range(len(counts)), counts, size)
    alone = [noise([seed], [count], 1000) for seed, count in enumerate(counts)]
    assert torch.equal(together, torch.cat(alone))
    assert len(together.unique(dim=0)) == sum(counts)


@pytest.mark.parametrize(
    ("temperature", "top_p"), [(1, 1), (1, 0.7), (2, 0.4), (0.5, 0.9), (1, 1e-9)]
)
def test_top_p_has_the_distribution_that_sorting_gives(temperature, top_p):
    logits = torch.randn(12, generator=torch.Generator().manual_seed(0))
    draws = 20_000
    ranked, order = (logits / temperature).softmax(-1).sort(descending=True)
    expected = torch.zeros(12).scatter(0, order, ranked * (ranked.cumsum(0) - ranked < top_p))
    (chunk,) = simplex_noise.split_targets([0], [draws], None)
    picked = simplex_noise.pick_tokens(logits.repeat(draws, 1), temperature, top_p, chunk, "x")
    seen = picked.bincount(minlength=12)
    assert torch.equal(seen > 0, expected > 0)
    assert (seen / draws - expected / expected.sum()).abs().max() < 0.012


def test_a_new_warp_changes_no_timestep():
    flat = torch.full((2500, 100), -np.log(100))
    times = torch.arange(2500)
    warped = simplex_noise.warp(times, simplex_noise.loss_curve(flat, flat), 2500)
    assert torch.equal(warped.long(), times)


def test_a_fitted_warp_spends_timesteps_where_the_loss_rises():
    widths = torch.full((100,), -np.log(100), requires_grad=True)
    rises = torch.full((100,), -np.log(100), requires_grad=True)
    optimizer = torch.optim.Adam([widths, rises], lr=0.05, eps=1e-12)
    times = torch.arange(0, 1000, 5)
    for _ in range(200):
        curve = simplex_noise.loss_curve(widths.expand(200, -1), rises.expand(200, -1))
        fractions = simplex_noise.warp(times, curve, 1000) / 1000
        losses = 3 * ((fractions - 0.2) / 0.2).clamp(0, 1)  # they rise between 0.2 and 0.4
        optimizer.zero_grad()
        simplex_noise.fit_loss(curve, fractions, losses).sum().backward()
        optimizer.step()
    assert ((fractions > 0.18) & (fractions < 0.42)).float().mean() > 0.75  # unwarped, 0.24


@given(st.integers(2, 300), st.floats(0.001, 1), st.integers(1, 50), st.integers(0, 99))
def test_spans(length, ratio, mean_span, seed):
    mask = span_mask(length, ratio, mean_span, np.random.default_rng(seed))
    targets = min(max(int(ratio * length), 1), length - 1)
    assert len(mask) == length and mask.sum() == targets and not mask[0] and mask[-1]
    spans = (np.diff(mask.astype(int)) == 1).sum()
    assert spans == min(max(targets // mean_span, 1), length - targets)


def masked(tokens, labels=None, seed=0, shifted=False, training=True, specials=SPECIALS, **flags):
    row = tiny.row([(np.array(tokens), np.array(tokens if labels is None else labels))])
    objectives = Objectives(ObjectiveArguments(**flags), specials, shifted)
    return objectives.examples([row], seed, training)[0]


def kind(mask):
    if mask.all():
        return "unconditional"
    if np.diff(mask).sum() == 1 and mask.mean() > 0.5:
        return "prefix"
    return {30: "sparse", 100: "dense"}.get(int(mask.sum()), "other")


@pytest.mark.parametrize(
    ("mode", "shares"),
    [
        (None, {"prefix": 1 / 3, "sparse": 1 / 3, "dense": 1 / 3}),
        ("ul2", {"prefix": 1 / 3, "sparse": 1 / 3, "dense": 1 / 3}),
        (
            "ul2_with_unconditional",
            {"prefix": 0.25, "sparse": 0.25, "dense": 0.25, "unconditional": 0.25},
        ),
        ("prefix_with_unconditional", {"prefix": 0.5, "unconditional": 0.5}),
        ("ul2_variable", {"prefix": 0.5, "other": 0.5}),
        ("prefix_lm", {"prefix": 1}),
        ("span_infilling", {"sparse": 1}),
        ("unconditional", {"unconditional": 1}),
    ],
)
def test_mixtures(mode, shares):
    kinds = [
        kind(masked(range(10, 210), seed=seed, conditional_generation=mode).is_target)
        for seed in range(300)
    ]
    assert {name: kinds.count(name) / 300 for name in shares} == pytest.approx(shares, abs=0.08)


MODES = st.sampled_from(
    [None, "unconditional", "span_infilling", "ul2_with_unconditional", "ul2_variable"]
)


@given(
    MODES,
    st.integers(8, 60),
    st.integers(1, 60),
    st.floats(0, 1),
    st.booleans(),
    st.integers(0, 99),
)
def test_added_tokens_fit_and_destroy_nothing(mode, limit, length, ratio, shifted, seed):
    flags = {"conditional_generation": mode, "extra_padding_ratio": ratio}
    budget = room_for_text(ObjectiveArguments(**flags), limit, shifted)
    tokens = list(range(10, 10 + min(length, budget)))
    example = masked(tokens, seed=seed, shifted=shifted, **flags)
    text = example.tokens[~example.is_padding].tolist()
    assert text in (tokens, [0, *tokens]) and len(example.tokens) <= limit
    assert example.is_padding.sum() == int(ratio * max(len(text) - 2, 0))
    assert (example.tokens[example.is_padding] == 1).all() and not example.is_padding[[0, -1]].any()
    assert not (shifted and example.is_target[0])


def test_evaluation_gives_a_prefix_and_no_extra_padding():
    example = masked(range(9), training=False, extra_padding_ratio=0.5)
    assert example.is_target.tolist() == [False] * 5 + [True] * 4
    example = masked(range(9), training=False, eval_context_size=2, truncation_length=3)
    assert example.is_target.tolist() == [False] * 2 + [True] * 4
    assert example.tokens.tolist() == list(range(6))


@pytest.mark.parametrize(
    ("pad", "reply", "fill"),
    [(1, [7, 2, 1, 1], 2), (2, [7, 2, 2, 2], 2), (2, [7, 5, 2, 2], 2), (2, [7, 8, 9, 2], 0)],
)
def test_a_reply_is_the_target_and_its_end_is_never_padding(pad, reply, fill):
    example = masked(
        [0, 6, *reply],
        [-100, -100, *reply],
        specials=Specials(0, 2, pad, 3, [2, 5]),
        mask_padding_in_loss=True,
    )
    assert example.is_target.tolist() == [False] * 2 + [True] * 4
    assert example.is_padding.tolist() == [False] * (6 - fill) + [True] * fill
    assert example.is_scored.tolist() == [False] * 2 + [True] * (4 - fill) + [False] * fill


def test_a_dummy_row_has_no_target():
    assert not masked([0, 0, 0], [-100] * 3, conditional_generation="unconditional").is_target.any()


def test_a_model_trained_further_keeps_the_settings_that_no_flag_changes():
    config = tiny.config()
    assert read_settings(config) is None
    first = DenoiserArguments(simplex_value=3, num_diffusion_steps=50, self_condition="logits_max")
    store_settings(config, first)
    store_settings(config, DenoiserArguments(num_diffusion_steps=2500))
    assert read_settings(config) == Settings(simplex_value=3, self_condition="logits_max")
    config.diffusion["version"] = 99
    with pytest.raises(console.UserError, match="version 99"):
        read_settings(config)


@pytest.mark.parametrize(
    ("cls", "flags"),
    [
        (Settings, {"self_condition_mix": "probabilities"}),
        (Settings, {"self_condition": "logits", "self_condition_mix": "logits"}),
        (Settings, {"self_condition": "logits_mean", "self_condition_mlp_projection": True}),
        (
            Settings,
            {"self_condition": "logits_multiply", "self_condition_zeros_after_softmax": True},
        ),
        (Settings, {"self_condition_zeros_after_softmax": True}),
        (Settings, {"deepmind_conditional": True}),
        (DenoiserArguments, {"multiply_factor": 0}),
        (ObjectiveArguments, {"mask_ratio": 0.3}),
        (ObjectiveArguments, {"conditional_generation": "seq2seq", "extra_padding_ratio": 0.1}),
        (SamplerArguments, {"gumbel_softmax": "hard"}),
        (SamplerArguments, {"num_inference_diffusion_steps": [10, 0]}),
    ],
)
def test_combinations_with_no_meaning_are_refused(cls, flags):
    with pytest.raises(console.UserError, match=list(flags)[-1]):
        cls(**flags)

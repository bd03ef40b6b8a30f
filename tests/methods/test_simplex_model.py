"""The packed, chunked denoiser and sampler against the dense formulas on stock attention."""

import copy
import weakref

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from packtrain.flags.diffusion import (
    DenoiserArguments,
    SamplerArguments,
    read_settings,
    store_settings,
)
from packtrain.methods import simplex_noise
from packtrain.methods.diffusion_objectives import DiffusionExample, Specials
from packtrain.methods.simplex_model import Denoiser, extend
from packtrain.methods.simplex_sampler import SimplexSampler, denoise
from packtrain.patches import enable_packing, why_not_packable

SPECIALS = Specials(start=0, end=2, pad=1, mask=3, stops=[2])
V = tiny.VOCAB
CPU = torch.device("cpu")
STEPS = 50  # of the noise schedule
MEAN = {"self_condition": "logits_mean", "self_condition_mix": "probabilities"}
SETTINGS = [
    {},
    {
        "simplex_value": 3.0,
        "beta_schedule": "linear",
        "multiply_factor": 1.5,
        "disable_timestep_embed": True,
    },
    {"clip_sample": True},
    {"self_condition": "logits"},
    {
        "self_condition": "logits",
        "self_condition_mlp_projection": True,
        "self_condition_zeros_after_softmax": True,
    },
    {"self_condition": "logits_with_projection", "deepmind_conditional": True},
    {"self_condition": "logits_mean", "self_condition_zeros_after_softmax": True},
    *(
        {"self_condition": f"logits_{mode}", "self_condition_mix": mix}
        for mode in ("addition", "with_projection_addition", "mean", "max", "multiply")
        for mix in ("embeddings", "probabilities", "logits")
    ),
    *(
        MEAN | {"classifier_free_uncond_input": kind}
        for kind in ("empty_token", "mask_token", "empty_simplex", "mask_simplex", "noisy_simplex")
    ),
    MEAN | {"use_model": "cdcd"},
    MEAN | {"use_model": "tokenwise_cdcd"},
]


def name(flags):
    return "-".join(key if value is True else str(value) for key, value in flags.items())


def build(family, flags, **changes):
    """A stock model with the diffusion modules, and a packed denoiser with the same weights."""
    stock = tiny.model(family, **changes)
    store_settings(stock.config, DenoiserArguments(num_diffusion_steps=STEPS, **flags))
    known = set(stock.state_dict())
    extend(stock)
    for key, weight in stock.state_dict().items():
        if key not in known:
            weight += 0.2 * torch.randn_like(weight)
    packed = copy.deepcopy(stock)
    enable_packing(packed)
    return stock, Denoiser(packed, SPECIALS, chunk_size=32)


def is_dropped(seed):
    """Whether classifier-free training drops the context of an example with this seed."""
    return simplex_noise.derive_seed(seed, "drop") % 1000 < 100


def batch(mask_padding=False):
    """The last example is one whose context classifier-free training drops."""
    rng = np.random.default_rng(0)
    dropped = next(seed for seed in range(3, 99) if is_dropped(seed))
    examples = []
    for seed, length in [(0, 60), (1, 2), (dropped, 21)]:
        is_target = (rng.random(length) < 0.7) & (np.arange(length) > 0) | (np.arange(length) == 1)
        is_padding = np.arange(length) > 15
        is_scored = is_target & ~(is_padding & mask_padding)
        examples.append(
            DiffusionExample(rng.integers(6, V, length), is_target, is_scored, is_padding, seed)
        )
    return examples


MIXES = {
    "addition": torch.add,
    "mean": lambda a, b: (a + b) / 2,
    "max": torch.maximum,
    "multiply": torch.mul,
}


class Dense:
    """The method's formulas for one example, with every position as wide as the vocabulary."""

    def __init__(self, model, example):
        self.model = model
        self.example = example
        self.settings = read_settings(model.config)
        self.ids = torch.tensor(example.tokens)
        self.is_target = torch.tensor(example.is_target)
        self.is_decoder = model.config.model_type != "roberta"
        self.k = self.settings.simplex_value
        self.lookup = model.get_input_embeddings()
        self.E = self.lookup(torch.arange(V)).detach() if self.is_decoder else self.lookup.weight

    def noise(self, purpose, where):
        (chunk,) = simplex_noise.split_targets([self.example.seed], [int(where.sum())], None)
        numbers = simplex_noise.draw(chunk, V, purpose, CPU)
        return torch.zeros(len(where), V).index_put((where,), numbers)

    def simplex(self, ids):
        return 2 * self.k * F.one_hot(ids, V) - self.k

    def noisy_simplex(self, ids, t, purpose):
        settings = self.settings
        shares = simplex_noise.alpha_bars(settings.beta_schedule, STEPS, settings.multiply_factor)
        share = shares[t.long(), None]
        x = self.k * self.noise(purpose, self.is_target)
        if ids is not None:
            x = (share.sqrt() * self.simplex(ids) + (1 - share).sqrt() * x).float()
        return x.clamp(-self.k, self.k) if settings.clip_sample else x

    def empty_context(self):
        kind = self.settings.classifier_free_uncond_input
        if kind == "noisy_simplex":
            return (self.k * self.noise("empty", ~self.is_target)).softmax(-1) @ self.E
        blank = SPECIALS.mask if "mask" in kind else SPECIALS.pad
        ids = torch.tensor([SPECIALS.start, *[blank] * (len(self.ids) - 2), SPECIALS.end])
        return self.lookup(ids) if "token" in kind else self.simplex(ids).softmax(-1) @ self.E

    def run(self, inputs, module):
        """The logits of the whole model, or the states of its base model, that predict each id."""
        length = len(inputs)
        mask = torch.full((length, length), -1e9).triu(1) * self.settings.is_causal
        output = module(
            inputs_embeds=inputs[None], attention_mask=mask[None, None], use_cache=False
        )
        output = (output.logits if module is self.model else output.last_hidden_state)[0]
        return output.roll(1, 0) if self.is_decoder else output

    def logits(self, x, t, previous, context):
        settings = self.settings
        mode = settings.self_condition
        E = self.E
        mask = self.is_target[:, None]
        z = torch.zeros_like(x) if previous is None else previous
        if previous is not None and "with_projection" in mode:
            z = self.simplex(z.argmax(-1))
        p = x.softmax(-1)
        q = z.softmax(-1)
        if previous is None and settings.self_condition_zeros_after_softmax:
            q = torch.zeros_like(q)
        time = 0
        if not settings.disable_timestep_embed:
            time = self.model.timestep_embed((mask * t[:, None] / STEPS).float())

        if settings.deepmind_conditional:
            parts = [mask * (p @ E), ~mask * context, mask * (q @ E), mask.expand_as(context)]
            inputs = self.model.project_to_hidden_size(torch.cat(parts, -1)) + time
            return self.run(inputs, self.model)
        mix = MIXES.get(mode.split("_")[-1])
        if mode == "none":
            noisy = p @ E
        elif mix is None:
            noisy = self.model.project_to_hidden_size(torch.cat([p @ E, q @ E], -1))
        else:
            ways = {
                "logits": mix(x, z).softmax(-1) @ E,
                "probabilities": mix(p, q) @ E,
                "embeddings": mix(p @ E, q @ E),
            }
            noisy = ways[settings.self_condition_mix]
        return self.run(torch.where(mask, noisy + time, context), self.model)

    def curve(self):
        if "cdcd" not in self.settings.use_model:
            return None
        masked = self.ids.masked_fill(self.is_target, SPECIALS.mask)
        states = self.run(self.lookup(masked), self.model.base_model).detach()
        return simplex_noise.loss_curve(*(bins(states) for bins in self.model.time_warp.values()))

    def warped(self, timestep):
        return simplex_noise.warp(torch.full_like(self.ids, timestep), self.curve(), STEPS)

    def loss(self, self_conditioned, training):
        timestep = simplex_noise.derive_seed(self.example.seed, "time") % STEPS
        context = self.lookup(self.ids)
        previous = None
        if self_conditioned:
            earlier = self.warped(min(timestep + training, STEPS - 1))
            x = self.noisy_simplex(self.ids, earlier, "noise")
            previous = self.logits(x, earlier, None, context).detach()
        is_classifier_free = self.settings.classifier_free_uncond_input != "none"
        if training and is_classifier_free and is_dropped(self.example.seed):
            context = self.empty_context()

        t = self.warped(timestep)
        logits = self.logits(self.noisy_simplex(self.ids, t, "noise"), t, previous, context)
        losses = F.cross_entropy(logits, self.ids, reduction="none")
        scored = torch.tensor(self.example.is_scored)
        if self.curve() is None or not training:
            return losses[scored].sum()

        if self.settings.use_model == "cdcd":
            seen = losses[scored].mean()
            fitted = scored
        else:
            seen = losses
            fitted = self.is_target & ~torch.tensor(self.example.is_padding)
        errors = simplex_noise.fit_loss(self.curve(), t / STEPS, seen.detach())
        return losses[scored].sum() + errors[fitted].sum()

    def sample(self, steps, guide=None):
        tokens = None
        previous = None
        for step, timestep in enumerate(simplex_noise.sampling_times(STEPS, steps)):
            t = self.warped(timestep)
            if self.settings.use_model == "confidence" and previous is not None:
                confidence = previous.softmax(-1).amax(-1)
                t = torch.where(confidence > 0.99, t.minimum(STEPS * (1 - confidence)), t)
            x = self.noisy_simplex(tokens, t, f"noise {step}")
            logits = self.logits(x, t, previous, self.lookup(self.ids))
            guided = logits
            if guide:
                guided = guide(logits, self.logits(x, t, previous, self.empty_context()))
            tokens = guided.argmax(-1)
            previous = logits
        simplex_loss = F.cross_entropy(x, self.ids, reduction="none")
        return tokens[self.is_target], simplex_loss[self.is_target]


def assert_same_loss(stock, denoiser, self_conditioned=True, mask_padding=False):
    examples = batch(mask_padding)
    expected = 0
    for example in examples:
        expected += Dense(stock, example).loss(self_conditioned, denoiser.training)
    if denoiser.training:
        loss = denoiser(examples, self_conditioned)
    else:
        loss = denoiser.eval_losses(examples, self_conditioned).sum()
    assert tiny.error(loss, expected) < 1e-5
    if not denoiser.training:
        return
    stock.zero_grad()
    denoiser.zero_grad()
    expected.backward()
    loss.backward()
    assert tiny.error(tiny.gradient(denoiser), tiny.gradient(stock)) < 1e-4
    if hasattr(stock, "time_warp"):  # too small to show in the whole
        warp_gradient = tiny.gradient(denoiser.bare.time_warp)
        assert tiny.error(warp_gradient, tiny.gradient(stock.time_warp)) < 1e-3


@pytest.mark.parametrize("flags", SETTINGS, ids=name)
@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_loss_and_gradient(family, flags):
    stock, denoiser = build(family, flags)
    assert_same_loss(stock, denoiser, self_conditioned=False)
    assert_same_loss(stock, denoiser)
    assert_same_loss(stock, denoiser, mask_padding=True)
    assert_same_loss(stock, denoiser.eval())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_of_decoder(family):
    changes = {}
    if "sliding_window" in tiny.FAMILIES[family]:
        changes["sliding_window"] = 100  # Dense has no window
    if family == "mixtral":
        changes["output_router_logits"] = False
    if reason := why_not_packable(tiny.config(family)):
        pytest.skip(reason)
    assert_same_loss(*build(family, MEAN, **changes))


def test_is_causal_keeps_one_way_attention():
    stock, denoiser = build("llama", {"is_causal": True})
    assert_same_loss(stock, denoiser)
    assert tiny.error(denoiser(batch()), build("llama", {})[1](batch())) > 1e-4


@pytest.mark.parametrize(
    "flags", [MEAN, {"self_condition": "logits", "deepmind_conditional": True}], ids=name
)
@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_bf16_autocast_reaches_every_weight(family, flags):
    stock, denoiser = build(family, flags | {"use_model": "tokenwise_cdcd"})
    with torch.autocast("cpu", torch.bfloat16):
        loss = denoiser(batch(), True)
    loss.backward()
    sum(Dense(stock, example).loss(True, True) for example in batch()).backward()
    assert all(weight.grad is not None for weight in denoiser.parameters())
    assert tiny.error(tiny.gradient(denoiser), tiny.gradient(stock)) < 0.2


@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_a_batch_without_targets_gives_every_weight_a_zero_gradient(family):
    flags = {
        "self_condition": "logits",
        "use_model": "tokenwise_cdcd",
        "classifier_free_uncond_input": "noisy_simplex",
    }
    _, denoiser = build(family, flags)
    denoiser([DiffusionExample.of(np.array([0]), np.array([False]), 0)], True).backward()
    for weight in denoiser.parameters():
        assert weight.grad is not None and not weight.grad.any()


def test_no_tensor_is_wider_than_a_chunk():
    class Largest(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.size = 0
            self.wide = []  # weak references to the vocabulary-wide tensors

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
                if result.dim() == 2 and result.shape[1] == 3000:
                    self.wide.append(weakref.ref(result))
            return result

    _, denoiser = build("roberta", MEAN, vocab_size=3000)
    with Largest() as largest:
        loss = denoiser(batch() * 4, True)
        kept = sum(reference().numel() for reference in largest.wide if reference() is not None)
        loss.backward()
        denoise(SimplexSampler(denoiser, None), batch() * 4, 2, temperature=1, top_p=0.9)
    assert largest.size == 32 * 3000  # a chunk, or E
    assert 0 < kept <= 32 * 3000


def assert_same_sample(stock, sampler, guide=None):
    with torch.no_grad():
        expected = [Dense(stock, example).sample(4, guide) for example in batch()]
    tokens, simplex_loss = denoise(sampler, batch(), 4)
    assert torch.equal(tokens, torch.cat([each for each, _ in expected]))
    assert tiny.error(simplex_loss, torch.cat([each for _, each in expected])) < 1e-4
    return simplex_loss


@pytest.mark.parametrize("flags", SETTINGS[:7] + SETTINGS[-2:], ids=name)
@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_sampling(family, flags):
    stock, denoiser = build(family, flags)
    assert_same_sample(stock, SimplexSampler(denoiser.eval(), None))


def test_confident_tokens_lose_their_noise():
    results = []
    for variant in ("confidence", "base"):
        stock, denoiser = build("llama", {"use_model": variant})
        for model in (stock, denoiser.bare):
            model.model.norm.weight.data *= 30
        results.append(assert_same_sample(stock, SimplexSampler(denoiser.eval(), None)))
    assert not torch.equal(*results)


@pytest.mark.parametrize("on_probabilities", [True, False])
def test_classifier_free_guidance(on_probabilities):
    def guide(conditional, unconditional):
        if on_probabilities:
            conditional = conditional.softmax(-1)
            unconditional = unconditional.softmax(-1)
        return unconditional + 4 * (conditional - unconditional)

    stock, denoiser = build("llama", MEAN | {"classifier_free_uncond_input": "empty_token"})
    args = SamplerArguments(guidance_scale=4, guidance_softmax_combination=on_probabilities)
    guided = assert_same_sample(stock, SimplexSampler(denoiser.eval(), None, args), guide)
    assert not torch.equal(guided, denoise(SimplexSampler(denoiser, None), batch(), 4)[1])


def test_top_p_samples_are_the_same_in_a_batch_as_alone():
    sampler = SimplexSampler(build("roberta", MEAN)[1].eval(), None)
    together = denoise(sampler, batch(), 5, 1.5, 0.9)[0]
    alone = [denoise(sampler, [example], 5, 1.5, 0.9)[0] for example in batch()]
    assert torch.equal(together, torch.cat(alone))
    assert not torch.equal(together, denoise(sampler, batch(), 5)[0])


@pytest.mark.parametrize("family", ["roberta", "llama"])
@pytest.mark.parametrize(
    "options", [{}, {"gumbel_softmax": "soft"}, {"gumbel_softmax": "hard"}], ids=name
)
def test_reward_guidance_raises_the_reward(family, options):
    _, denoiser = build(family, MEAN)
    config = tiny.config(
        family, num_labels=1, initializer_range=0.1 if family == "roberta" else 0.02
    )
    classifier = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    examples = [DiffusionExample.of(np.arange(6, 18), np.arange(12) > 3, seed) for seed in range(8)]

    def reward(**flags):
        args = SamplerArguments(classifier_model_name_or_path="given", **options, **flags)
        tokens, _ = denoise(SimplexSampler(denoiser.eval(), None, args, classifier), examples, 3)
        texts = torch.cat([torch.arange(6, 10).expand(8, -1), tokens.view(8, 8)], 1)
        return classifier(texts).logits.mean().item()

    unguided = reward(guidance_scale=0)
    guided = reward(guidance_scale=1000)
    assert unguided < guided < reward(guidance_scale=1000, num_guidance_steps=4)

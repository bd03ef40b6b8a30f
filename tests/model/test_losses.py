"""The whole fast path against stock code: packing, shared prefixes, chunked loss, fused layers."""

import dataclasses

import pytest
import tiny
import torch
import torch.nn.functional as F
from exactness import ARGS, check, fast, with_prefixes
from torch.utils._python_dispatch import TorchDispatchMode

from packtrain import distributed, patches, train
from packtrain.model import families, fused, lm_head, losses
from packtrain.training import speedups


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("shared", [False, True])
def test_loss_and_gradients_equal_stock(family, shared):
    net, batcher = fast(tiny.model(family), size=3)
    assert not net.why_not_packed or "Falcon" in net.why_not_packed
    step = check(tiny.model(family), net, batcher, with_prefixes() if shared else tiny.examples())
    assert (step.shared > 60) == (shared and not net.why_not_packed)


LONGROPE = {
    "original_max_position_embeddings": 16,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
    },
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [("bloom", {}), ("falcon", {"alibi": True}), ("phi3", tiny.FAMILIES["phi3"] | LONGROPE)],
)
def test_other_models_run_one_example_at_a_time(family, changes, capsys):
    net, batcher = fast(tiny.model(family, **changes))
    assert "one example at a time" in capsys.readouterr().err
    assert len(check(tiny.model(family, **changes), net, batcher, tiny.examples()).batches) == 6


@pytest.mark.parametrize("family", ["granite", "lfm2"])
def test_the_start_up_check_catches_a_model_that_is_wrongly_on_the_list(
    family, monkeypatch, capsys
):
    monkeypatch.setattr(patches, "EXACT_FAMILIES", {family})
    monkeypatch.setattr(lm_head, "_fit_ramp", lambda model: lm_head.AfterHead())
    monkeypatch.setattr(families, "is_mixer", lambda module: False)
    changes = {"intermediate_size": 48, "num_key_value_heads": 2}
    if family == "granite":
        changes["logits_scaling"] = 1.1
    else:
        changes["layer_types"] = ["conv", "full_attention"]
    net, batcher = fast(tiny.model(family, **changes))
    assert "gave different losses" in capsys.readouterr().err
    check(tiny.model(family, **changes), net, batcher, tiny.examples())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_dropout": 0.1}),
        ("gpt2", {"resid_pdrop": 0.1}),
        ("starcoder2", {"embedding_dropout": 0.1}),
        ("mixtral", {"router_jitter_noise": 0.1}),
    ],
)
def test_dropout_turns_sharing_off(family, changes):
    net = losses.CausalLoss(tiny.model(family, **changes), train.token_loss)
    assert "dropout" in speedups.why_not_shared(net)


@pytest.mark.parametrize("family", ["mistral", "mixtral", "gpt2", "bloom"])
def test_activation_checkpointing_recomputes_and_changes_nothing(family):
    model = tiny.model(family)
    calls = []
    net, batcher = fast(model, size=3, args=dataclasses.replace(ARGS, gradient_checkpointing=True))
    families.layers(model)[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    step = check(tiny.model(family), net, batcher, with_prefixes())
    assert len(calls) == 2 * len(step.batches)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_fused_layers_keep_less_for_the_backward_pass(family):
    def kept(model):
        sizes = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.update({x.data_ptr(): x}) or x, lambda x: x
        ):
            model.model.layers[0].mlp(model.model.norm(torch.ones(1, 500, 32, requires_grad=True)))
        return sum(x.numel() for x in sizes.values())

    model = tiny.model(family)
    stock = kept(model)
    fused.fuse(model)
    assert kept(model) < 0.6 * stock


@pytest.mark.parametrize("family", ["phi", "gemma2", "cohere", "roberta"])
@pytest.mark.parametrize("chunk_size", [1, 7, 100])
def test_the_chunker_differentiates_any_token_loss(family, chunk_size):
    def z_loss(logits, targets):
        return F.cross_entropy(logits, targets, reduction="none") + 0.1 * logits.logsumexp(-1) ** 2

    stock = tiny.model(family)
    model = tiny.model(family)
    ids = torch.arange(10, 40)[None]
    targets = torch.arange(50, 80)
    weights = torch.rand(30)
    expected = z_loss(stock(ids).logits[0], targets)
    total, each = lm_head.chunked_loss(
        model, model.base_model(ids)[0][0], targets, z_loss, weights, chunk_size
    )
    (0.3 * total + 0.3 * expected @ weights).backward()
    assert tiny.error(each, expected) < 1e-5
    assert tiny.error(tiny.gradient(model), tiny.gradient(stock)) < 1e-5


def test_logit_memory_follows_the_chunk_and_not_the_tokens():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model = tiny.model(vocab_size=5000)
    with Largest() as largest:
        hidden = torch.ones(2000, 32, requires_grad=True)
        lm_head.chunked_loss(model, hidden, torch.arange(2000), chunk_size=64)[0].backward()
    assert largest.size == 64 * 5000


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
# Near ties flip experts.
@pytest.mark.parametrize(("family", "tolerance"), [("llama", 3e-2), ("mixtral", 0.15)])
def test_half_precision_is_close(dtype, family, tolerance):
    net, batcher = fast(tiny.model(family), distributed.World(dtype=dtype))
    check(tiny.model(family), net, batcher, with_prefixes(), tolerance)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_long_example_beside_short_ones(family):
    stock, model = (tiny.model(family, max_position_embeddings=2048) for _ in range(2))
    check(stock, *fast(model), tiny.examples((1100, 5, 30), prefix=40))


def test_a_large_chunk_of_one_target_does_not_overflow_fp16():
    gradients = []
    for dtype in (torch.float32, torch.float16):
        model = tiny.model()
        hidden = torch.eye(32)[:1].repeat(4000, 1) * 100
        with distributed.World(dtype=dtype).autocast():
            total, _ = lm_head.chunked_loss(model, hidden, torch.full((4000,), 7), chunk_size=4000)
            total.backward()
        gradients.append(model.lm_head.weight.grad)
    assert gradients[0].abs().max() > 65504 and tiny.error(gradients[1], gradients[0]) < 2e-2


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.15)])
def test_on_a_gpu(family, dtype, tolerance):
    net, batcher = fast(
        tiny.model(family).cuda(), distributed.World(torch.device("cuda", 0), dtype)
    )
    check(tiny.model(family), net, batcher, with_prefixes(), tolerance)

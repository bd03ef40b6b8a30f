"""Weights cast once a step and gradients added in place, under whatever a fork may do."""

import fake_gpu
import peft
import pytest
import tiny
import torch
from compiled_nets import compiled_net
from exactness import check, fast, with_prefixes

from packtrain import distributed
from packtrain.model import families, token_rows
from packtrain.training import optimization

BF16 = distributed.World(dtype=torch.bfloat16)
PAIRS = tiny.examples()


def loss_of(net, batcher):
    step = batcher([tiny.row(PAIRS)])
    with batcher.world.autocast():
        return sum(net(batch) for batch in step.batches) / step.targets


def in_a_step(family="qwen2", world=BF16):
    net, batcher = fast(tiny.model(family), world)
    net.weights = net.named_weights()
    optimization.clear_gradients(net, world)
    return net, batcher


def stock_gradient(net, family="qwen2"):
    stock = tiny.model(family)
    stock.load_state_dict(net.model.state_dict())
    tiny.stock_loss(stock, PAIRS).backward()
    return tiny.gradient(stock)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "phi"])
def test_joined_products_give_stock_autocasts_gradients(family):
    net, batcher = in_a_step(family)
    stock = tiny.model(family)
    with BF16.autocast():
        expected = tiny.stock_loss(stock, PAIRS)
    for _ in range(2):
        loss_of(net, batcher).backward()
        expected.backward(retain_graph=True)
    assert tiny.error(tiny.gradient(net), tiny.gradient(stock)) < 2e-2
    attention = net.model.model.layers[0].self_attn
    owner = attention.q_proj if family == "phi" else attention
    assert owner.projection.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("change", ["in place", "unseen, then zero_grad", "unseen, after clipping"])
def test_changed_weights_are_cast_again(change):
    net, batcher = in_a_step()
    loss_of(net, batcher).backward()
    if change == "unseen, after clipping":
        optimization.clip_gradients(net, BF16, 1.0)
    with torch.no_grad():
        for weight in families.layers(net.model).parameters():
            (weight if change == "in place" else weight.data).mul_(-1)
    net.zero_grad(set_to_none="zero_grad" in change)
    loss_of(net, batcher).backward()
    assert tiny.error(tiny.gradient(net), stock_gradient(net)) < 5e-2


@pytest.mark.parametrize(("world", "tolerance"), [(distributed.World(), 1e-5), (BF16, 5e-2)])
def test_autograd_grad_gets_the_gradients_and_leaves_grad_alone(world, tolerance):
    net, batcher = in_a_step("llama", world)
    gradients = torch.autograd.grad(loss_of(net, batcher), list(net.parameters()))
    assert not tiny.gradient(net).any()
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    assert tiny.error(flat, stock_gradient(net, "llama")) < tolerance


@pytest.mark.compile
def test_compiled_layers_add_in_place_and_refuse_autograd_grad():
    with fake_gpu.pretending() as gpu:
        net, batcher = compiled_net(tiny.model("qwen2"), torch.bfloat16)
        net.step_weights.begin_step()
        for _ in range(2):
            loss_of(net, batcher).backward()
        assert tiny.error(tiny.gradient(net), 2 * stock_gradient(net)) < 5e-2
        with pytest.raises(RuntimeError, match="--compile false"):
            torch.autograd.grad(loss_of(net, batcher), net.model.get_input_embeddings().weight)
    assert not net.compiler.failed and not gpu.report()["breaks"]


def test_hooks_on_layers_and_weights_still_run():
    net, batcher = in_a_step("llama")
    layer = net.model.model.layers[0]
    table = net.model.get_input_embeddings().weight
    calls = []
    layer.self_attn.k_proj.register_forward_hook(lambda *_: calls.append(1))
    for weight in (layer.mlp.up_proj.weight, table):
        weight.register_hook(torch.zeros_like)
    loss_of(net, batcher).backward()
    assert calls and layer.mlp.gate_proj.weight.grad.any()
    assert not layer.mlp.up_proj.weight.grad.any() and not table.grad.any()


def test_a_projections_output_can_be_changed_in_place():
    net, batcher = in_a_step("phi")
    net.model.model.layers[0].mlp.activation_fn = torch.nn.ReLU(inplace=True)
    loss_of(net, batcher).backward()
    assert net.model.model.layers[0].mlp.fc1.weight.grad.any()


def test_checkpointing_keeps_no_cast_weights():
    net, batcher = in_a_step()
    for checkpointing in (False, True):
        net.layer_options.checkpointing = checkpointing
        loss_of(net, batcher).backward()
        assert (net.model.model.layers[0].mlp.projection.weight is None) == checkpointing
    assert tiny.error(tiny.gradient(net), 2 * stock_gradient(net)) < 5e-2


def test_gradients_that_another_optimizer_reads_are_clipped_at_once():
    net, batcher = in_a_step(world=distributed.World())
    loss_of(net, batcher).backward()
    optimizer = torch.optim.AdamW(families.layers(net.model).parameters(), fused=True)
    optimization.clip_gradients(net, batcher.world, 0.01, optimizer=optimizer)
    assert tiny.gradient(net).norm() == pytest.approx(0.01, rel=1e-3)


def test_the_padding_tokens_row_is_not_trained():
    pairs = [(ids.clip(max=9), labels) for ids, labels in PAIRS]
    stock, model = (tiny.model("mistral", pad_token_id=9) for _ in range(2))
    check(stock, *fast(model), pairs)
    assert not model.get_input_embeddings().weight.grad[9].any()


@pytest.mark.parametrize(("max_norm", "loss_scale"), [(1e-2, 1.0), (1e3, 1.0), (1e-2, 8.0)])
def test_adamw_clips_as_the_multiplication_would(max_norm, loss_scale):
    results = []
    for hands_over in (False, True):
        net, batcher = in_a_step(world=distributed.World())
        optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2, eps=1e-3, fused=True)
        for limit in (1e-3, max_norm):  # the first step's factor must not stay
            optimization.clear_gradients(net, batcher.world)
            (loss_of(net, batcher) * loss_scale).backward()
            optimization.clip_gradients(
                net, batcher.world, limit, loss_scale, optimizer if hands_over else None
            )
            optimizer.step()
        results.append(net.state_dict())
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("family", ["llama", "gemma", "phi"])  # tied; scaled; untied, with a bias
def test_token_rows_give_pefts_logits_and_gradients(family):
    tokens = [int(PAIRS[0][0][3]), int(PAIRS[0][1][-1]), 1, 9]

    def adapted():
        model = tiny.model(family)
        tables = ["embed_tokens"]
        if not model.config.tie_word_embeddings:
            tables.append("lm_head")
        rows = dict.fromkeys(tables, tokens)
        config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=rows)
        model = peft.get_peft_model(model, config)
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
        return model

    def logits_and_gradients(model):
        ids = torch.tensor([[*tokens, 20, 21]])
        logits = model(ids).logits
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(logits.sin().sum(), trained)
        with model.disable_adapter():
            base_logits = model(ids).logits
        return [logits, *gradients, base_logits]

    stock = adapted()
    ours = adapted()
    token_rows.install(ours)
    torch.testing.assert_close(
        logits_and_gradients(ours), logits_and_gradients(stock), atol=1e-4, rtol=1e-4
    )
    check(stock, *fast(ours), with_prefixes() + PAIRS)

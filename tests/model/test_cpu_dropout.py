"""The CPU's own dropout, against what torch's does."""

import classifiers
import pytest
import tiny
import torch
import torch.nn.functional as F
from test_heads import collate, examples, fast, loss_of

from packtrain.model import cpu_dropout


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_it_drops_independently_at_its_rate_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    x = torch.ones(401, 499, requires_grad=True)
    dropped = cpu_dropout.dropout(x, rate)
    is_zero = (dropped == 0).flatten()
    assert is_zero.float().mean().item() == pytest.approx(rate, abs=0.004)
    assert (is_zero[1:] & is_zero[:-1]).float().mean().item() == pytest.approx(rate**2, abs=0.004)
    assert dropped.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    dropped.sum().backward()
    assert torch.equal(x.grad, dropped)

    assert not torch.equal(cpu_dropout.dropout(x, rate), dropped)
    torch.manual_seed(0)
    assert torch.equal(cpu_dropout.dropout(x, rate), dropped)
    assert torch.equal(cpu_dropout.dropout(x, rate, training=False), x)


def test_attention_is_sdpa_with_some_weights_dropped():
    torch.manual_seed(0)
    query, key = torch.randn(2, 1, 4, 50, 8)
    value = torch.eye(50).expand(1, 4, -1, -1)  # so the output is the weights
    weights = F.scaled_dot_product_attention(query, key, value, scale=0.2)
    dropped = cpu_dropout.attention(query, key, value, None, 0.25, scale=0.2)
    is_kept = dropped != 0
    assert is_kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert tiny.error(dropped, weights * is_kept / 0.75) < 1e-5


def test_an_encoder_draws_all_its_layers_dropout_here_and_again_when_recomputed(monkeypatch):
    net = fast(classifiers.model("roberta"), dropout=True)
    batch = collate(examples("roberta"))
    shapes = []
    dropout = cpu_dropout.dropout

    def recorded(x, *args, **kwargs):
        shapes.append(x.dim())
        return dropout(x, *args, **kwargs)

    def gradient(checkpointing):
        net.layer_options.checkpointing = checkpointing
        net.zero_grad()
        torch.manual_seed(0)
        loss_of(net(batch)).backward()
        return tiny.gradient(net)

    monkeypatch.setattr(cpu_dropout, "dropout", recorded)
    plain = gradient(checkpointing=False)
    assert (shapes.count(3), shapes.count(4)) == (2 * 2, 2 * 5)  # after two blocks; in attention
    assert tiny.error(gradient(checkpointing=True), plain) < 1e-5

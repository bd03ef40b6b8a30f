"""A net on its fast path, and a check of it against stock code."""

import numpy as np
import tiny

from packtrain import distributed, patches, train
from packtrain.data import batches
from packtrain.flags.run import RunArguments
from packtrain.model import losses
from packtrain.training import speedups

ARGS = RunArguments(model="unused", dry_run=True)


def fast(model, world=None, size=2, args=ARGS):
    """The model as a packed and fused net, and its batcher. `args` say how its layers run."""
    world = world or distributed.World()
    net = losses.CausalLoss(model, train.token_loss)
    speedups.pack_attention(net, ARGS.execution, world, 256)
    speedups.check_packing(net, world, ARGS.execution)
    collator = patches.PackingCollator(share_prefixes=not speedups.why_not_shared(net))
    batcher = batches.Batcher(world, collator, size, one_by_one=bool(net.why_not_packed))
    speedups.wrap_layers(net, args.execution, world)
    return net, batcher


def check(stock, net, batcher, pairs, tolerance=1e-5):
    """Assert that the net has the stock model's loss and gradients on these (ids, labels) pairs."""
    step = batcher([tiny.row(pairs[start : start + 3]) for start in range(0, len(pairs), 3)])
    net.step_weights.begin_step()
    with batcher.world.autocast():
        loss = sum(net(batch) for batch in step.batches) / step.targets
    expected = tiny.stock_loss(stock, pairs)
    loss.backward()
    expected.backward()
    assert tiny.error(loss.cpu(), expected) < tolerance
    assert tiny.error(tiny.gradient(net).cpu(), tiny.gradient(stock)) < tolerance
    return step


def with_prefixes():
    """Examples that share two prefixes, which are partly supervised.

    Among them are a duplicate, an example inside another, and a reply right after its prefix.
    """
    first = tiny.examples((5, 14, 1), prefix=11, seed=1)
    second = tiny.examples((7, 2), prefix=6, seed=2)
    ids = np.r_[first[0][0][:11], 9, 10, 11]
    reply = (ids, np.r_[[-100] * 11, ids[11:]])
    inside = tuple(part[:15] for part in first[1])
    mixed = [first[0], second[0], first[1], reply, first[0], inside, second[1], first[2]]
    return [*mixed, *tiny.examples((13,))]

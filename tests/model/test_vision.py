"""Packed examples with images, against stock eager attention on one example at a time."""

import copy
import functools
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import vision_models

from packtrain import distributed, patches
from packtrain.data import batches, images
from packtrain.flags.run import RunArguments
from packtrain.model import losses, packed_layers, vision
from packtrain.training import speedups

CPU = torch.device("cpu")
SIZES = [(24, 40), (24, 40), (48, 16), (32, 32)]
RECORDS = [  # the prompt, the answer and the images
    ("Look at {} What colour?", " Red.", [0]),
    ("Look at {} How many?", " Three.", [0]),
    ("Look at {} What colour?", " Red.", [1]),  # the first, with another image
    ("Look at no image.", " I can't.", []),
    ("Is {} like {}?", " Taller.", [2, 0]),
    ("Is {} like {}?", " No.", [2, 3]),
    ("Twice: {} and {}.", " The same.", [3, 3]),
]


def image_file(seed, height=24, width=40):
    buffer = io.BytesIO()
    vision_models.picture(seed, height, width).save(buffer, "PNG")
    return images.ImageFile.from_bytes(buffer.getvalue())


class Case:
    """A model, the records as rows, and what the stock processor and model make of them."""

    def __init__(self, kind):
        config, stock = vision_models.build(kind)
        self.model = vision_models.random_model(config)
        self.processor = images.Processor.of(stock)
        self.rows, self.stock_inputs, self.held = [], [], []
        for prompt, answer, used in RECORDS:
            files = [image_file(seed, *SIZES[seed]) for seed in used]
            text = prompt.replace("{}", self.processor.placeholder) + answer
            pictures = [[file.open() for file in files]] if files else None
            inputs = stock(
                text=[text], images=pictures, return_tensors="pt", add_special_tokens=False
            )
            shown = self.processor.images(files)
            ids = images.keyed_ids(inputs["input_ids"][0].numpy(), shown)
            labels = np.where(np.arange(len(ids)) < len(ids) - len(answer), -100, ids)
            self.rows.append(batches.example(ids, labels, example_ids=len(self.rows)))
            self.stock_inputs.append(inputs)
            self.held += shown

    def stock_losses(self, model):
        each = []
        for row, inputs in zip(self.rows, self.stock_inputs, strict=True):
            logits = model(**inputs, use_cache=False).logits[0, :-1]
            each.append(F.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum"))
        return torch.stack(each)

    @functools.cached_property
    def expected(self):
        model = copy.deepcopy(self.model)
        return results(model, self.stock_losses(model).sum())

    def net(self, kernel="sdpa"):
        model = copy.deepcopy(self.model)
        packed_layers.pack(model, packed_layers.Packing(), kernel, CPU, torch.float32)
        return losses.CausalLoss(model)

    def batch(self, share=True, rows=None):
        collator = patches.PackingCollator(share_prefixes=share)
        return batches.Batcher(distributed.World(), collator, 1).collate(rows or self.rows)

    def error(self, net, batch):
        return worst_error(results(net.bare, net(batch)), self.expected)


case_of = functools.cache(Case)


def results(model, loss):
    model.zero_grad()
    loss.backward()
    weights = model.parameters()
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in weights]
    return [loss.detach(), *gradients]


def worst_error(found, expected):
    """The largest relative error of the loss and of any one gradient."""
    floor = 1e-4 * torch.stack([each.norm() for each in expected[1:]]).norm()
    pairs = zip(found, expected, strict=True)
    return max(float((one - other).norm() / (other.norm() + floor)) for one, other in pairs)


@pytest.mark.parametrize("kind", vision_models.KINDS)
def test_the_loss_and_all_gradients_are_the_stock_ones(kind):
    case = case_of(kind)
    net = case.net()
    assert case.error(net, case.batch(share=False)) < 2e-4
    tower, projector = vision.parts(net.model)
    for part in (tower, projector):
        assert any(weight.grad is not None and weight.grad.any() for weight in part.values())

    args = RunArguments(model="unused", dry_run=True, gradient_checkpointing=True)
    speedups.wrap_layers(net, args.execution, distributed.World())
    shared = case.batch()
    assert "key_index" in shared.inputs
    assert case.error(net, shared) < 2e-4


# ---------------------------------------------------------------- the checks at the start


@pytest.mark.parametrize("kind", vision_models.KINDS)
def test_the_checks_at_the_start_pass_each_known_family(kind):
    case = case_of(kind)
    net = checked(copy.deepcopy(case.model), case.processor)
    assert not net.why_not_packed and not speedups.why_not_shared(net)


def checked(model, processor):
    net, world = losses.CausalLoss(model), distributed.World()
    execution = RunArguments(model="unused", dry_run=True).execution
    speedups.pack_attention(net, execution, world, 256, processor)
    speedups.check_packing(net, world, execution, processor=processor)
    return net

"""Checks that a model packs exactly, on a tiny copy of it.

The copy's loss and gradients on packed examples are compared with those of stock eager attention on
one example at a time. A probe of the real model would be too short to reach a window or a chunk.
The copy's windows and chunks are a few tokens long. If the data has images, so have some examples.
"""

import copy
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from packtrain import patches
from packtrain.data import images
from packtrain.data.batches import Batcher
from packtrain.data.rows import Row
from packtrain.distributed import World
from packtrain.model import families, lm_head, losses, packed_layers, pooling, tiny_copy, vision
from packtrain.model.packed_layers import Packing

_TOLERANCE = 2e-3  # of a tensor's norm. Rounding is about 1e-5, and a fault 1e-1
_LOSS = "the loss"


def how_to_pack(
    model: PreTrainedModel, max_length: int, processor: images.Processor | None = None
) -> Packing | str:
    """The way of packing that is exact for this model, or the reason that there is none.

    Given a processor, it must be exact with images too.
    """
    config = model.config
    reason = patches.inexact_settings(config, max_length)
    if reason:
        return reason
    if processor and config.model_type not in vision.KNOWN_FAMILIES:
        return f"{config.model_type} is not among the families whose images are known to pack"
    # The list in patches.py vouches for a family only in its usual role.
    is_masked_diffusion = families.kind(config) == "masked"
    is_encoder_as_decoder = families.is_roberta(config) and model.can_generate()
    has_other_role = is_masked_diffusion or is_encoder_as_decoder or families.is_classifier(model)
    if has_other_role or patches.why_not_packable(config, max_length):
        return try_tiny_copy(model, processor)
    return Packing()


def try_tiny_copy(
    model: PreTrainedModel, processor: images.Processor | None = None
) -> Packing | str:
    """The fastest way of packing that is exact on a tiny copy, or the reason that there is none.

    Only the model's code and config are read, so its weights may be anywhere.
    """
    family = model.config.model_type
    # Where transformers does not say, the copy will tell.
    can_replace = getattr(families.text_model(model), "_can_set_attn_implementation", None)
    if can_replace and not can_replace():
        return f"transformers has no way to replace the attention of {family}"
    try:
        if not families.is_classifier(model):
            lm_head.after_head(model)
    except ValueError as error:
        return f"the head of {family} can't be run apart: {error}"

    problems = []
    with tiny_copy.quietly(), tiny_copy.without_gpu_kernels(model):
        try:
            stock = tiny_copy.make_tiny_copy(model)
            examples = _examples(stock)
            if processor:
                trial = vision.with_stand_in_tower(stock, processor)
                examples += trial.examples
            expected = _stock_results(copy.deepcopy(stock), examples)
        except Exception as error:  # an unknown model can fail in any way
            return f"no tiny copy of this {family} could be tried ({tiny_copy.brief(error)})"
        attention = model.config.get_text_config()._attn_implementation
        for attention_apart in (False, True):  # the faster way first
            try:
                packed = _packed_copy(stock, attention, Packing(attention_apart))
                _compare(packed, examples, expected, share_prefixes=False)
            except Exception as error:
                problems.append(tiny_copy.brief(error))
            else:
                return Packing(attention_apart, _can_share_prefixes(packed, examples, expected))
    return f"packing was not exact on a tiny copy of this {family} ({problems[0]})"


def _packed_copy(stock: PreTrainedModel, attention: str, how: Packing) -> PreTrainedModel:
    """A packed copy of `stock`. What runs example by example uses the real model's `attention`."""
    packed = copy.deepcopy(stock)
    patches.use_attention(packed, attention)
    packed_layers.pack(packed, how, "sdpa", torch.device("cpu"), torch.float32)
    return packed


def _can_share_prefixes(
    packed: PreTrainedModel, examples: list[np.ndarray], expected: dict[str, Tensor]
) -> bool:
    try:
        _compare(packed, examples, expected, share_prefixes=True)
    except Exception:  # an unknown model can fail in any way
        return False
    return True


# ---------------------------------------------------------------- comparing


def _examples(tiny: PreTrainedModel) -> list[np.ndarray]:
    """Four examples, some longer and some shorter than the copy's windows and chunks."""
    config = tiny.config.get_text_config()
    vocab_size = families.setting(config, "vocab_size", default=tiny_copy.VOCABULARY)
    high = min(vocab_size, tiny_copy.VOCABULARY // 2)
    low = min(8, high // 2)  # the first ids are special
    tokens = np.random.RandomState(0).randint(low, high, size=(4, 29))
    # Three of them share a prefix, and two of those a longer one.
    tokens[1, :18] = tokens[0, :18]
    tokens[2, :7] = tokens[0, :7]
    return [ids[:length] for ids, length in zip(tokens, (29, 21, 12, 3), strict=True)]


def _loss_and_gradients(tiny: PreTrainedModel, loss: Tensor) -> dict[str, Tensor]:
    """The loss and each weight's gradient, under the names that a message gives them."""
    weights = {}
    for name, weight in tiny.named_parameters():
        if weight.requires_grad and not weight.is_meta:
            weights[name] = weight
    gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    results = {_LOSS: loss.detach()}
    for name, gradient in zip(weights, gradients, strict=True):
        results[f"the gradient of {name}"] = gradient
    return results


def _stock_results(stock: PreTrainedModel, examples: list[np.ndarray]) -> dict[str, Tensor]:
    """The summed loss and its gradients, by the stock code on one example at a time."""
    if families.is_classifier(stock):
        logits = [stock(input_ids=torch.tensor(ids)[None]).logits for ids in examples]
        return _loss_and_gradients(stock, _loss_of_logits(torch.cat(logits)))
    total = torch.zeros(())
    for example in examples:
        ids = torch.tensor(example)[None]
        is_image = images.is_image(ids)
        inputs = vision.of(stock).stock_inputs(example) if is_image.any() else {"input_ids": ids}
        labels = ids.masked_fill(is_image, -100)
        output = stock(**inputs, labels=labels, use_cache=False)
        if output.get("aux_loss") is None:
            # Not the model's own loss, since a few of those shift no labels.
            mean_loss = F.cross_entropy(output.logits[0, :-1].float(), labels[0, 1:])
        else:
            mean_loss = output.loss  # with the router loss
        total = total + mean_loss * (labels[0, 1:] != -100).sum()
    return _loss_and_gradients(stock, total)


def _loss_of_logits(logits: Tensor) -> Tensor:
    """A loss for any classifier, in which no two logits' gradients are alike."""
    return (logits + 1).square().sum()


class _AnyLoss(losses.CausalLoss):
    """The next-token loss, also for a masked model. It compares two implementations as well."""

    two_way = True


def _compare(
    packed: PreTrainedModel,
    examples: list[np.ndarray],
    expected: dict[str, Tensor],
    share_prefixes: bool,
) -> None:
    """Raise ValueError unless the trainer's own loss and each of its gradients are as expected."""
    rows = [
        {"input_ids": ids, "labels": ids, "seq_lengths": np.array([len(ids)])} for ids in examples
    ]
    collator = patches.PackingCollator(share_prefixes=share_prefixes)
    batch = Batcher(World(), collator, len(rows)).collate(rows)
    if families.is_classifier(packed):
        loss = _loss_of_logits(pooling.packed(packed, batch).logits)
    else:
        loss = _AnyLoss(packed, lm_head.cross_entropy).summed_loss(batch)
    results = _loss_and_gradients(packed, loss)

    # Some gradients are zero but for rounding, so the tolerance has a floor.
    gradient_norms = [tensor.norm() for name, tensor in expected.items() if name != _LOSS]
    floor = 1e-4 * torch.stack(gradient_norms).norm()
    for name, wanted in expected.items():
        is_close = (results[name] - wanted).norm() <= _TOLERANCE * (wanted.norm() + floor)
        if not is_close:  # which it never is with a NaN
            raise ValueError(f"{name} differed")


# ---------------------------------------------------------------- probing the real model


def probe_rows(
    vocab_size: int, image: images.Image | None = None, banned_ids: Sequence[int] = ()
) -> list[Row]:
    """Three short examples of random tokens, with a prefix to share. The last shows any `image`."""
    tokens = np.random.RandomState(0).randint(vocab_size, size=(3, 12))
    tokens[:, :4] = tokens[0, :4]
    tokens[np.isin(tokens, banned_ids)] = 0
    examples = list(np.array(sorted(tokens.tolist())))  # the order in which the collator lays them
    if image:
        examples[-1] = np.insert(examples[-1], 4, image.row_ids)
    rows = []
    for ids in examples:
        labels = ids.copy()
        labels[:-7] = -100
        rows.append({"input_ids": ids, "labels": labels, "seq_lengths": np.array([len(ids)])})
    return rows


def results_differ(packed: Tensor, stock: Tensor, dtype: torch.dtype) -> bool:
    """Whether the losses, or the pooled states, of those rows differ by more than rounding."""
    # Attention that leaks between examples moves the losses by about their whole spread.
    spread = (stock - stock.mean()).norm()
    tolerance = 1e-3 if dtype == torch.float32 else 0.25
    distance = (packed - stock).norm()
    return bool(distance > tolerance * spread + 1e-5 * stock.norm())

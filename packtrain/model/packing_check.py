"""Evidence that packing is exact: a shrunken twin of a model, packed, against stock eager on one example at a time.

A probe of the real model would be too short to reach a window or a chunk. The twin's are a few tokens long.
"""

import contextlib
import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from packtrain import patches
from packtrain.data.batches import Batcher
from packtrain.distributed import World
from packtrain.model import families, lm_head, losses, packed_layers
from packtrain.model.families import text_model
from packtrain.model.packed_layers import Packing
from packtrain.model.tiny_copy import VOCABULARY, brief, quietly, shrunken, without_gpu_kernels

_TOLERANCE = 2e-3  # of a tensor's norm. Rounding is about 1e-5, and a fault 1e-1


def how_to_pack(model: PreTrainedModel, max_length: int) -> Packing | str:
    """The way that is exact for this model, or the reason that there is none."""
    config = model.config
    if reason := patches.inexact_settings(config, max_length):
        return reason
    unusual = families.kind(config) == "masked" or (
        families.is_encoder(config) and model.can_generate()
    )
    if not (unusual or patches.why_not_packable(config, max_length)):
        return Packing()
    return try_tiny_copy(model)


def try_tiny_copy(model: PreTrainedModel) -> Packing | str:
    """Only the model's code and config are read, so its weights may be anywhere."""
    family, reason = model.config.model_type, ""
    # Else the twin will tell.
    if not getattr(text_model(model), "_can_set_attn_implementation", lambda: True)():
        return f"transformers has no way to replace the attention of {family}"
    try:
        lm_head.after_head(model)
    except ValueError as error:
        return f"the head of {family} can't be run apart: {error}"
    with quietly(), without_gpu_kernels(model):
        try:
            stock = shrunken(model)
            expected = _stock_gradients(copy.deepcopy(stock))
        except Exception as error:  # an unknown model can fail in any way
            return f"no small twin of this {family} could be tried ({brief(error)})"
        for apart in (False, True):  # the faster first
            try:
                twin = copy.deepcopy(stock)
                patches.use_attention(twin, model.config.get_text_config()._attn_implementation)
                packed_layers.pack(twin, Packing(apart), "sdpa", torch.device("cpu"), torch.float32)
                _compare(twin, expected, share=False)
            except Exception as error:
                reason = reason or brief(error)
                continue
            with contextlib.suppress(Exception):
                _compare(twin, expected, share=True)
                return Packing(apart)
            return Packing(apart, shares_prefixes=False)
    return f"packing was not exact on a small twin of this {family} ({reason})"


# ---------------------------------------------------------------- comparing


def _examples(twin: PreTrainedModel) -> list[np.ndarray]:
    """Longer than any of the twin's lengths, and shorter. Three start alike, two of them for longer."""
    size = min(
        families.setting(twin.config.get_text_config(), "vocab_size", default=VOCABULARY),
        VOCABULARY // 2,
    )
    # The first ids are special.
    tokens = np.random.RandomState(0).randint(min(8, size // 2), size, size=(4, 29))
    tokens[1, :18], tokens[2, :7] = tokens[0, :18], tokens[0, :7]
    return [ids[:length] for ids, length in zip(tokens, (29, 21, 12, 3), strict=True)]


def _gradients(twin: PreTrainedModel, loss: Tensor) -> dict[str, Tensor]:
    weights = {name: p for name, p in twin.named_parameters() if p.requires_grad and not p.is_meta}
    found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return {"the loss": loss.detach()} | {
        f"the gradient of {name}": x for name, x in zip(weights, found, strict=True)
    }


def _stock_gradients(twin: PreTrainedModel) -> dict[str, Tensor]:
    total = torch.zeros(())
    for ids in (torch.tensor(example)[None] for example in _examples(twin)):
        output = twin(input_ids=ids, labels=ids, use_cache=False)
        # A few stock losses shift no labels.
        plain = F.cross_entropy(output.logits[0, :-1].float(), ids[0, 1:])
        total = total + (plain if output.get("aux_loss") is None else output.loss) * (
            ids.shape[1] - 1
        )
    return _gradients(twin, total)


class _AnyLoss(losses.CausalLoss):
    two_way = True  # the next token's loss compares a masked model's two codes just as well


def _compare(twin: PreTrainedModel, expected: dict[str, Tensor], share: bool) -> None:
    """Raises ValueError unless the trainer's own loss, and each of its gradients, are as expected."""
    rows = [
        {"input_ids": ids, "labels": ids, "seq_lengths": np.array([len(ids)])}
        for ids in _examples(twin)
    ]
    batch = Batcher(World(), patches.PackingCollator(share_prefixes=share), len(rows)).collate(rows)
    got = _gradients(twin, _AnyLoss(twin, lm_head.cross_entropy).summed_loss(batch))
    # Some are zero but for rounding.
    floor = 1e-4 * torch.stack([x.norm() for x in expected.values()])[1:].norm()
    for name, x in expected.items():
        if not (got[name] - x).norm() <= _TOLERANCE * (x.norm() + floor):
            raise ValueError(f"{name} differed")

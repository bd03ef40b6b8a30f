"""A stock classifier's logits for each example of a packed micro-batch.

The stock class pools one token a row. Here its body runs on the packed row, each example is pooled,
and the class's own code runs on the pooled states. So no head is written out for any family.

Shapes: T tokens are computed for the K tokens of E examples, and the model's width is d.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from packtrain import patches
from packtrain.data.batches import Batch
from packtrain.model import configs, families, packed_layers


class Pooled(NamedTuple):
    """What a classifier computes for each example, in float32."""

    states: Tensor  # what its head reads, (E, d)
    logits: Tensor  # (E, outputs)


def method(config: PreTrainedConfig) -> Literal["first", "last", "mean"]:
    """Which of an example's states the head reads. packing_check.py confirms it on a tiny copy."""
    if getattr(config, "classifier_pooling", None) == "mean":
        return "mean"
    return "first" if families.is_masked_lm(config) else "last"


def packed(model: PreTrainedModel, batch: Batch, skips_unread: bool = False) -> Pooled:
    """Run a model that has packed attention on the whole micro-batch.

    With `skips_unread`, the last layer leaves out the tokens that the head does not read. That
    waits for the device, and is only for layers that are neither compiled nor recomputed.
    """
    inputs = batch.inputs | _token_types(model, batch)
    tokens = _pooled_tokens(model.config, inputs)
    with contextlib.ExitStack() as hooks:
        if skips_unread and tokens is not None:
            read = tokens.unique()  # examples that end in pad tokens may pool a shared one
            for linear in _after_keys_and_values(families.layers(model)[-1]):
                _run_only_on(linear, read, inputs["input_ids"].shape[1], hooks)
        output = model.base_model(**inputs)
    states = _pool(output.last_hidden_state[0], tokens, inputs)
    return Pooled(states, _head_logits(model, output, states))


def one_by_one(model: PreTrainedModel, batch: Batch) -> Pooled:
    """Run the stock code on each example alone."""
    lengths = batch.inputs["host_lengths"].keys
    per_token = {"input_ids": batch.inputs["input_ids"]} | _token_types(model, batch)
    parts = {name: values.split(lengths, 1) for name, values in per_token.items()}
    examples = [{name: parts[name][index] for name in parts} for index in range(len(lengths))]
    states, logits = zip(*(_alone(model, inputs) for inputs in examples), strict=True)
    return Pooled(torch.cat(states), torch.cat(logits))


def _alone(model: PreTrainedModel, inputs: patches.Inputs) -> Pooled:
    if model.config.is_encoder_decoder:
        inputs = inputs | {"input_ids": _with_end_token(model.config, inputs["input_ids"])}
    length = inputs["input_ids"].shape[1]
    bodies: list[ModelOutput] = []
    options = {"use_cache": False} if _takes(model, "use_cache") else {}
    with model.base_model.register_forward_hook(lambda *call: bodies.append(call[-1])):
        logits = model(**inputs, **options).logits.float()
    if not bodies or bodies[-1][0].shape[:2] != (1, length):  # no state for each token
        return Pooled(logits, logits)
    bounds = torch.arange(2, device=logits.device) * length
    inputs = inputs | {"cu_seq_lens_k": bounds}
    return Pooled(_pool(bodies[-1][0][0], _pooled_tokens(model.config, inputs), inputs), logits)


def _with_end_token(config: PreTrainedConfig, ids: Tensor) -> Tensor:
    """T5 and BART read their end token, and raise without one. A filler or a chat may have none."""
    if (ids == config.eos_token_id).any():
        return ids
    room = configs.longest_example(config) - 1
    return F.pad(ids[:, :room], (0, 1), value=config.eos_token_id)


def _takes(model: PreTrainedModel, argument: str) -> bool:
    return argument in inspect.signature(type(model).forward).parameters


def _token_types(model: PreTrainedModel, batch: Batch) -> patches.Inputs:
    """The input that tells BERT a pair's first text from its second. DistilBERT takes none."""
    if batch.token_types is None or not _takes(model, "token_type_ids"):
        return {}
    return {"token_type_ids": batch.token_types}


# ---------------------------------------------------------------- pooling


def _pool(states: Tensor, tokens: Tensor | None, inputs: patches.Inputs) -> Tensor:
    """From each token's state, (T, d), to each example's, (E, d). No step waits for the device."""
    if tokens is not None:
        return states.index_select(0, tokens).float()
    lengths = inputs["cu_seq_lens_k"].diff().long()
    if "key_index" in inputs:
        states = states.index_select(0, inputs["key_index"])
    owners = torch.repeat_interleave(lengths, output_size=len(states))
    sums = states.new_zeros(len(lengths), states.shape[1], dtype=torch.float32)
    return sums.index_add(0, owners, states.float()) / lengths[:, None]


def _pooled_tokens(config: PreTrainedConfig, inputs: patches.Inputs) -> Tensor | None:
    """Which of the T tokens the head reads for each example, (E,). None if it reads their mean."""
    how = method(config)
    if how == "mean":
        return None
    ids = inputs["input_ids"][0]
    key_index = inputs.get("key_index", torch.arange(len(ids), device=ids.device))  # (K,)
    bounds = inputs["cu_seq_lens_k"].long()
    firsts, lasts = bounds[:-1], bounds[1:] - 1
    pad_id = getattr(config.get_text_config(), "pad_token_id", None)
    if how == "first":
        return key_index[firsts]
    if pad_id is None:
        return key_index[lasts]
    # Stock code reads the last token that is not the pad token, whatever the mask says.
    places = torch.arange(len(key_index), device=ids.device)
    latest_real = (places * (ids[key_index] != pad_id)).cummax(0).values
    return key_index[latest_real[lasts].maximum(firsts)]


# ---------------------------------------------------------------- the last layer

# What families call the linear layers of the queries, of attention's output and of the MLP. Unlike
# with keys and values, no other token depends on what these give for a token.
_FOR_OWN_TOKEN = (families.INTO_BLOCK | families.OUT_OF_BLOCK) - {"k_proj", "v_proj"}
_FOR_OWN_TOKEN |= {"query", "q_lin", "out_lin", "lin1", "lin2", "Wi", "Wo"}


def _after_keys_and_values(layer: nn.Module) -> list[nn.Module]:
    """Those of a layer's linear layers. A recurrence might carry any of them to the next token."""
    if packed_layers.runs_apart(layer):
        return []
    named = layer.named_modules()
    return [module for name, module in named if name.rpartition(".")[2] in _FOR_OWN_TOKEN]


def _run_only_on(
    linear: nn.Module, tokens: Tensor, token_count: int, hooks: contextlib.ExitStack
) -> None:
    """Until `hooks` is closed, have a linear layer compute these tokens, and give others zeros."""
    is_narrowed = False

    def narrow(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        nonlocal is_narrowed
        is_narrowed = len(args) == 1 and args[0].shape[:-1] == (1, token_count)  # an expert's isn't
        return (args[0].index_select(1, tokens),) if is_narrowed else args

    def widen(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not is_narrowed:
            return output
        return output.new_zeros(1, token_count, output.shape[-1]).index_copy_(1, tokens, output)

    hooks.enter_context(linear.register_forward_pre_hook(narrow))
    hooks.enter_context(linear.register_forward_hook(widen))


# ---------------------------------------------------------------- the head


class _FinishedBody(nn.Module):
    """Stands in for a model's body, and returns an output that is already computed."""

    def __init__(self, output: ModelOutput) -> None:
        super().__init__()
        self.output = output

    def forward(self, *args: object, **kwargs: object) -> ModelOutput:
        return self.output


@contextlib.contextmanager
def _with_finished_body(model: PreTrainedModel, output: ModelOutput) -> Iterator[None]:
    """Lend the model such a body, and a pad token, without which stock code refuses a batch."""
    body = model.base_model
    config = model.config.get_text_config()
    pad_id = getattr(config, "pad_token_id", None)
    setattr(model, model.base_model_prefix, _FinishedBody(output))
    config.pad_token_id = pad_id or 0
    try:
        yield
    finally:
        setattr(model, model.base_model_prefix, body)
        config.pad_token_id = pad_id


def _head_logits(model: PreTrainedModel, output: ModelOutput, states: Tensor) -> Tensor:
    """Run the class's own code after its body, in float32, as if each example were one token."""
    # With one token to choose from, stock code pools it whatever its id.
    ids = torch.zeros(len(states), 1, dtype=torch.long, device=states.device)
    with torch.autocast(states.device.type, enabled=False):
        output["last_hidden_state"] = states[:, None]
        if output.get("pooler_output") is not None:  # BERT keeps a part of its head in its body
            output["pooler_output"] = model.base_model.pooler(states[:, None])
        with _with_finished_body(model, output):
            # Not model(), whose hooks would prepare a packed batch.
            return type(model).forward(model, input_ids=ids).logits

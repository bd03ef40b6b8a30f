"""Classifiers and reward models: a stock model with a head that gives each example its logits."""

from typing import Self

import torch
import transformers
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from packtrain import console, patches
from packtrain.data.batches import Batch, Batcher, to_device
from packtrain.data.labels import Labels
from packtrain.data.rows import Row
from packtrain.distributed import World
from packtrain.flags.specs import ModelSource
from packtrain.model import (
    configs,
    cpu_dropout,
    families,
    fused,
    kinds,
    loading,
    packed_layers,
    packing_check,
    pad_token,
    pooling,
    products,
)
from packtrain.model.loading import LoadOptions
from packtrain.model.nets import AttentionMode, Net

# ---------------------------------------------------------------- what a head means


def stored_labels(source: ModelSource, config: PreTrainedConfig) -> Labels | None:
    """What the outputs of the source's head mean. None if it has no trained head."""
    if not kinds.has_trained_head(source, config):
        return None
    if config.problem_type == "regression" and config.num_labels > 1:
        raise console.UserError(
            f"{source.name} predicts {config.num_labels} numbers at once, and packtrain's "
            "regression has one. Name the model that it was made from."
        )
    return _labels_of(config)


def trained_labels(source: ModelSource, config: PreTrainedConfig) -> Labels:
    """Like stored_labels(), for a caller that can't do without a trained head."""
    labels = stored_labels(source, config)
    if labels is None:
        raise console.UserError(
            f"{source.name} has no trained head, so its scores would be random. Name a classifier "
            "or a reward model, or train one with train_classifier.py."
        )
    return labels


def _labels_of(config: PreTrainedConfig) -> Labels:
    names = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    if config.problem_type == "multi_label_classification":
        return Labels("multi_label_classification", names)
    if len(names) > 1:
        return Labels("single_label_classification", names)
    is_reward = getattr(config, kinds.TASK, None) == "preference"
    return Labels("preference" if is_reward else "regression")


def load_options(
    labels: Labels | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    template: str | None = None,
    for_adapter: bool = False,
) -> LoadOptions:
    """How to open a model with a head for `labels`, or without them with the head that it has.

    Opening it also gives `tokenizer` the model's pad token. That depends on the `template` of the
    data's chats, and on whether the result will be an adapter.
    """

    def configure(config: PreTrainedConfig) -> None:
        if tokenizer is not None:
            pad_token.settle(config, tokenizer, template, for_adapter)
        if labels:
            _store_labels(labels, config)

    return LoadOptions(transformers.AutoModelForSequenceClassification, configure=configure)


def _store_labels(labels: Labels, config: PreTrainedConfig) -> None:
    """Write into the config all that another program needs to read the logits rightly."""
    is_reward = labels.problem_type == "preference"
    names = labels.names or ("reward" if is_reward else "score",)
    if families.names_classifier(config) and config.num_labels == labels.outputs == 1:
        names = labels.names or (config.id2label[0],)  # a trained output keeps its name
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
    # Without a problem_type, pipeline would put a lone output through a sigmoid.
    config.problem_type = "regression" if is_reward else labels.problem_type
    setattr(config, kinds.TASK, labels.problem_type)
    families.name_classifier(config)


# ---------------------------------------------------------------- the net


class Classifier(Net):
    """net(batch) gives float32 logits, (E, outputs), in the order of batch.example_ids."""

    def __init__(self, model: PreTrainedModel, dropout: bool | None = None) -> None:
        """By default a reward model has no dropout, which would blur the margin of a pair."""
        super().__init__(model)
        self.labels = _labels_of(model.config)
        self.dropout = self.labels.problem_type != "preference" if dropout is None else dropout
        if not self.dropout:
            families.zero_dropout(self)
        if families.has_dropout(self.bare):
            cpu_dropout.install(families.layers(self.bare))
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not self.dropout:
            self.model.eval()  # some models read their dropout from the config
        return self

    def forward(self, batch: Batch) -> Tensor:
        logits = self._pooled(batch).logits
        lacks_other_side = self.labels.problem_type == "preference" and len(logits) == 1
        if lacks_other_side and self.why_not_packed and isinstance(self, FSDPModule):
            # This is a filler. Other ranks call the model twice, and each call is a collective.
            logits = logits + 0 * self._pooled(batch).logits
        return logits

    def eval_losses(self, batch: Batch) -> Tensor:
        """A classifier has no target tokens, so the check of packing compares all that it pools."""
        return self.call(lambda: torch.cat(self._pooled(batch), 1).flatten())

    @property
    def shares_prefixes(self) -> bool:
        """Whether it is exact, without dropout, to compute a prefix once for several examples."""
        return not self.why_not_packed and self.bare.packing.shares_prefixes

    def _pooled(self, batch: Batch) -> pooling.Pooled:
        if self.why_not_packed:
            return pooling.one_by_one(self.bare, batch)
        options = self.layer_options
        runs_once = not (options.compiler.enabled or options.checkpointing or options.tiled_mlp)
        is_on_cpu = batch.example_ids.is_cpu
        return pooling.packed(self.bare, batch, skips_unread=runs_once and is_on_cpu)


# ---------------------------------------------------------------- for inference


def open_trained(source: ModelSource, device: torch.device, dtype: torch.dtype) -> Classifier:
    """A classifier or a reward model, whole on the device, and packed if that is exact."""
    trained_labels(source, configs.load_config(source))
    model = loading.load_for_inference(source, device, dtype, load_options())
    net = Classifier(model, dropout=False).eval()
    stock = model.config.get_text_config()._attn_implementation
    problem = _pack(net, World(device=device, dtype=dtype))
    net.attention = AttentionMode(stock=stock, why_not_packed=problem)
    if problem:
        patches.use_attention(model, stock)
        console.notice(f"{problem}, so {source.name} runs one example at a time on its stock code.")
    return net


@torch.no_grad()
def _pack(net: Classifier, world: World) -> str | None:
    """Pack and fuse the model, and compare it with its stock code. Returns why it can't be."""
    model = net.bare
    packing = packing_check.how_to_pack(model, configs.longest_example(model.config))
    if isinstance(packing, str):
        return packing

    def results(rows: list[Row]) -> Tensor:
        collator = patches.PackingCollator(share_prefixes=packing.shares_prefixes)
        batch = Batcher(world, collator, len(rows)).collate(rows)
        return net.eval_losses(to_device(batch, world.device))

    rows = packing_check.probe_rows(model.config.get_text_config().vocab_size)
    net.attention = AttentionMode(why_not_packed="it is being checked")
    expected = torch.cat([results([row]) for row in rows])

    net.attention = AttentionMode()
    kernel = products.best_attention(world.device)
    packed_layers.pack(model, packing, kernel, world.device, world.dtype)
    if packed_layers.runs_apart(model):
        packed_layers.join_mixers(model, world.device, world.dtype)
    fused.fuse(model)
    if packing_check.results_differ(results(rows), expected, world.dtype):
        return "packed and separate examples gave different scores"
    return None

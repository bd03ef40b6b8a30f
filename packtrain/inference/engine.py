"""The sampler's decoding loop: continuous batching on a stock transformers model.

Each reply under way has a slot (slots.py), with its own part of the KV cache (kv_cache.py).
`Engine.run` repeats three things until no request is left:

1. Prefill. Waiting prompts get the free slots, and run packed to fill their part of the cache.
2. Decode. A step runs the newest token of every slot, and draws the next one (draws.py).
   On CUDA, fast_steps.py compiles that step and replays it as a graph.
3. Collect. The host reads which replies have ended, yields them, and frees their slots.

The engine takes it on trust that it is exact for the model. sampling.py checks that first.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Iterator
from unittest.mock import patch

import numpy as np
import psutil
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from packtrain import patches, stopping
from packtrain.inference import cpu_weights, draws, fast_steps, kv_cache, sampled_model
from packtrain.inference.kv_cache import CacheAccess, Span
from packtrain.inference.replies import Options, ReplyStream, Request, cut_reply
from packtrain.inference.slots import Admitted, Slots
from packtrain.model import families

# The values of --attention that allow torch's flash attention in a decoding step.
ALLOWS_FLASH = ("auto", "flash", "varlen")
# On a CPU, one more product in attention takes about as long as reading this many keys.
_KEYS_PER_PRODUCT = 128
_STEPS_TO_COMPILE = 10_000  # by estimate, compiling takes 20 seconds, and saves 2 ms a step


def generate(model: PreTrainedModel, requests: list[Request], options: Options) -> ReplyStream:
    """Yield a reply to each request, as it ends."""
    # Every slot is as long as the longest request, so far shorter ones get a cache of their own.
    while requests:
        longest = max(request.max_length for request in requests)
        cutoff = longest // 4 if longest > 1024 else 0
        long_requests = [request for request in requests if request.max_length > cutoff]
        yield from _engine_for(model, long_requests, options).run(long_requests)
        requests = [request for request in requests if request.max_length <= cutoff]


def _engine_for(model: PreTrainedModel, requests: list[Request], options: Options) -> "Engine":
    """An engine whose slots suit these requests, and which compiles if that will pay."""
    longest = max(request.max_length for request in requests)
    slot_length = math.ceil(longest / 64) * 64
    slots_that_fit = _slots_that_fit(model, slot_length)
    slot_count = min(len(requests), options.batch_size or slots_that_fit)

    findings = sampled_model.findings_of(model)
    findings.steps += _estimated_steps(requests, slot_count)
    if not _has_static_shapes(model.device) or options.compile is False:
        findings.compiler.enabled = False
    elif options.compile or findings.steps > _STEPS_TO_COMPILE:
        findings.compiler.enable()
    return Engine(model, slot_count, slot_length, options)


def _slots_that_fit(model: PreTrainedModel, slot_length: int) -> int:
    """How many slots fit the free memory, up to the number beyond which more don't pay."""
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes = 0.7 * torch.cuda.mem_get_info(model.device)[0]
        max_slots = 512
    else:
        free_bytes = psutil.virtual_memory().available / 2
        max_slots = 64
    cache_bytes = sampled_model.findings_of(model).bytes_per_token * slot_length
    logits_bytes = 40 * model.config.get_text_config().vocab_size  # with their copies
    return max(1, min(max_slots, int(free_bytes / (cache_bytes + logits_bytes))))


def _estimated_steps(requests: list[Request], slot_count: int) -> int:
    return sum(request.budget for request in requests) // slot_count


def _has_static_shapes(device: torch.device) -> bool:
    """Whether every step runs all slots at full length, so that it can be compiled and replayed.

    Otherwise a step runs only the slots that are in use, and only as far as they are filled.
    """
    return device.type == "cuda"


class Engine:
    """Samples replies in `slot_count` slots of `slot_length` tokens."""

    def __init__(
        self, model: PreTrainedModel, slot_count: int, slot_length: int, options: Options
    ) -> None:
        self.model = model
        self.options = options
        self.findings = sampled_model.findings_of(model)
        self.dtype = sampled_model.compute_dtype(model.device.type, model.dtype)
        self.on_cpu = model.device.type == "cpu"
        self.static_shapes = _has_static_shapes(model.device)
        self.slots = Slots(model, slot_count, slot_length)
        self.fast_steps = fast_steps.FastSteps(self.slots, options, self.dtype, self.static_shapes)
        # -1 is no token. It keeps the tensor from being empty.
        self.eos_ids = torch.tensor([-1, *options.ends], device=model.device)
        self.eager = True  # whether the layers of the forward pass under way run uncompiled

    def run(self, requests: list[Request]) -> ReplyStream:
        """Yield a reply to each request, as it ends."""
        # Sorted, each prompt has the most in common with the one before it.
        order, _ = patches.sort_by_prefix([np.array(request.prompt) for request in requests])
        waiting = collections.deque(requests[index] for index in order)
        prefill_budget = 1024 if self.on_cpu else 8192  # tokens in one forward pass
        with self._installed(_estimated_steps(requests, self.slots.count)):
            while waiting or self.slots.requests:
                while waiting and not self.slots.are_full:
                    stopping.check()
                    self._prefill(self.slots.admit(waiting, prefill_budget))
                stopping.check()
                start_positions = self._decode()
                self._measure_cache()
                yield from self._collect(start_positions)

    # ------------------------------------------------------------ running the model

    @contextlib.contextmanager
    def _installed(self, steps: int) -> Iterator[None]:
        """Fit the model out for about this many steps. Afterwards it is as it was."""
        model = self.model
        with contextlib.ExitStack() as undo:
            undo.callback(patches.use_attention, model, sampled_model.stock_attention(model))
            patches.use_attention(model, kv_cache.ATTENTION)
            # Training wraps the layers' forward too, to compile it for other shapes.
            for layer in families.layers(model):
                forward = functools.partial(self._run_layer, layer)
                undo.enter_context(patch.object(layer, "forward", forward))
            undo.callback(kv_cache.free, model)
            if self.on_cpu and not self.static_shapes:
                undo.enter_context(cpu_weights.for_few_rows(model, self.slots.count, steps))
            yield

    def _run_layer(self, layer: nn.Module, /, *args: object, **kwargs: object) -> object:
        if self.eager:
            return _layer_forward(layer, args, kwargs)
        return self.findings.compiler.run(fast_steps.LAYERS, _layer_forward, layer, args, kwargs)

    def _forward(
        self, module: nn.Module, access: CacheAccess, eager: bool
    ) -> transformers.utils.ModelOutput:
        """Run the model, or its body, on the tokens that `access` points at, as one row."""
        self.eager = eager
        return module(
            input_ids=self.slots.tokens[access.slots, access.positions][None],
            position_ids=access.positions[None],
            attention_mask=access.as_attention_mask(),
            use_cache=False,
            **sampled_model.no_router_loss(self.model),
        )

    def _measure_cache(self) -> None:
        """Note what a token takes in the cache, so that later calls know how many slots fit."""
        if not self.findings.bytes_per_token:
            cache_bytes = sum(cache.nbytes for cache in kv_cache.tensors(self.model))
            self.findings.bytes_per_token = cache_bytes // (self.slots.count * self.slots.length)

    # ------------------------------------------------------------ 1. prefill

    def _prefill(self, admitted: list[Admitted]) -> None:
        """Fill the cache for new prompts: compute what is their own, and copy what they share."""
        unshared = [prompt for prompt in admitted if prompt.shared < prompt.length]
        if unshared:
            self._compute_keys(unshared)
        shared = [prompt.addresses()[:, : prompt.shared] for prompt in admitted]
        slots, positions, sources = self._on_device(shared)
        for cache in kv_cache.tensors(self.model):
            cache[slots, :, positions] = cache[sources, :, positions]

    def _compute_keys(self, prompts: list[Admitted]) -> None:
        """Run the tokens that the prompts don't share, packed. That needs no logits."""
        own = [prompt.addresses()[:, prompt.shared :] for prompt in prompts]
        slots, positions, _ = self._on_device(own)
        # Shared keys are not copied yet, so attention reads each key where it is computed.
        _, key_positions, key_slots = self._on_device([prompt.addresses() for prompt in prompts])
        lengths = patches.Lengths(
            queries=[prompt.length - prompt.shared for prompt in prompts],
            keys=[prompt.length for prompt in prompts],
        )
        packed = kv_cache.PackedPrompts(
            lengths=lengths,
            cu_q=patches.cu_seqlens_of(torch.tensor(lengths.queries, device=slots.device)),
            cu_k=patches.cu_seqlens_of(torch.tensor(lengths.keys, device=slots.device)),
            key_slots=key_slots,
            key_positions=key_positions,
            kernel="sdpa" if self.options.attention == "stock" else self.options.attention,
        )
        access = CacheAccess(
            self.slots.count, self.slots.length, slots, positions, self.dtype, prompts=packed
        )
        self._forward(self.model.base_model, access, eager=True)

    def _on_device(self, addresses: list[np.ndarray]) -> Tensor:
        """Several prompts' addresses end to end, (3, tokens), in one copy to the device."""
        return torch.from_numpy(np.concatenate(addresses, 1)).to(self.slots.device)

    # ------------------------------------------------------------ 2. decode

    def _decode(self) -> list[int]:
        """Take a few steps without waiting for the device. Returns the positions before them."""
        slots = self.slots
        # A look at the slots makes the host wait for a GPU. On a CPU it costs nothing.
        max_steps = 1 if self.on_cpu and not self.static_shapes else 16
        if self.static_shapes:
            start_positions = slots.positions.tolist()
            widths = [slots.length] * slots.count
        else:
            slots.close_gaps()
            start_positions = slots.positions[: len(slots.requests)].tolist()
            widths = [min(position + max_steps, slots.length) for position in start_positions]
        spans = kv_cache.group_slots(widths, _KEYS_PER_PRODUCT if self.on_cpu else math.inf)
        steps_left = int((slots.final_positions - slots.positions).max())
        for _ in range(min(max_steps, steps_left)):
            self.fast_steps.take(functools.partial(self._step, spans))
        return start_positions

    def _step(self, spans: list[Span], *, eager: bool = False) -> None:
        """Add a token to each slot of the spans. Nothing here may wait for the device."""
        slots = self.slots
        count = spans[-1].stop
        rows = torch.arange(count, device=slots.device)
        # These two are views, so writing to them moves the slots on.
        positions = slots.positions[:count]
        final_positions = slots.final_positions[:count]

        flash = self.findings.flash and self.options.attention in ALLOWS_FLASH
        access = CacheAccess(
            slots.count, slots.length, rows, positions, self.dtype, spans=spans, flash=flash
        )
        logits = self._forward(self.model, access, eager).logits[0].float()  # (count, vocabulary)
        if self.static_shapes:
            slots.keep_some_logits(logits)
        if self.options.repetition_penalty != 1:
            logits = self._penalize_repetition(logits, positions, spans)

        columns = positions[:, None].to(slots.uniforms.device)
        uniforms = slots.uniforms[:count].gather(1, columns)[:, 0]
        tokens, log_probs = self.findings.compiler.run(
            fast_steps.DRAWS, draws.next_tokens, logits, uniforms, self.options
        )
        slots.tokens[rows, positions + 1] = tokens
        slots.log_probs[rows, positions + 1] = log_probs

        # A finished slot stays where it is, and what it draws is never read.
        unfinished = positions < final_positions
        ends_now = unfinished & (tokens[:, None] == self.eos_ids).any(-1)
        final_positions.copy_(torch.where(ends_now, positions + 1, final_positions))
        positions += unfinished

    def _penalize_repetition(self, logits: Tensor, positions: Tensor, spans: list[Span]) -> Tensor:
        """Apply transformers' repetition penalty for the tokens that each slot holds so far."""
        width = max(span.width for span in spans)
        # Past its newest token a slot holds stale ones, so the newest is read in their place.
        columns = torch.arange(width, device=positions.device).minimum(positions[:, None])
        history = self.slots.tokens[: len(positions)].gather(1, columns)
        penalty = float(self.options.repetition_penalty)
        return transformers.RepetitionPenaltyLogitsProcessor(penalty)(history, logits)

    # ------------------------------------------------------------ 3. collect

    def _collect(self, start_positions: list[int]) -> ReplyStream:
        """Yield the replies that have ended since `start_positions`, and free their slots."""
        slots = self.slots
        positions = slots.positions.tolist()  # the host waits here
        final_positions = slots.final_positions.tolist()
        for slot, request in list(slots.requests.items()):
            is_finished = positions[slot] == final_positions[slot]
            if not is_finished and not self.options.stop:
                continue
            written = slice(len(request.prompt), positions[slot] + 1)
            ids = slots.tokens[slot, written].tolist()
            log_probs = slots.log_probs[slot, written].tolist()
            checked = start_positions[slot] + 1 - len(request.prompt)
            reply = cut_reply(request, ids, log_probs, self.options, checked)
            if is_finished or reply.finish_reason == "stop":
                slots.final_positions[slot] = positions[slot]
                del slots.requests[slot]
                yield request.index, reply


def _layer_forward(layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """The forward of the layer's class. All layers run this one function, and share its graphs."""
    return type(layer).forward(layer, *args, **kwargs)

"""The sampler: token ids in; ids, log-probabilities and why each reply ended, out.

It runs the stock model, in place, with an attention function that owns the cache. The cache has a slot for each reply
under way. Prompts are run packed, each step adds a token to every slot, and a finished slot goes to the next prompt.
"""

import bisect
import collections
import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, cast
from unittest.mock import patch

import numpy as np
import psutil
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig, PreTrainedModel

from packtrain import console, patches
from packtrain.inference import cpu_weights
from packtrain.model import families, products, tiny_copy
from packtrain.model.compiling import Compiler, is_out_of_memory

# On a CPU, one more product in attention takes about as long as reading this many keys.
_KEYS_A_PRODUCT = 128
_STEPS_TO_COMPILE = 10_000  # by estimate, compiling takes 20 seconds, and saves 2 ms a step
_STEPS_TO_CAPTURE = 16  # by then all is compiled, and a short job is over
_LAYERS, _DRAWS = "the sampler's layers", "the draws"  # the parts that are compiled
# The values of --attention that allow torch's flash attention in a step.
_WITH_FLASH = ("auto", "flash", "varlen")


@dataclass
class Reply:
    ids: list[int]  # with its end token, if it has one
    # Under the distribution that each was drawn from; if greedy, the model's. Beams have none.
    log_probs: list[float]
    finish_reason: Literal["stop", "length"]


@dataclass
class Options:
    ends: Sequence[int] = ()  # the tokens that end a reply
    temperature: float = 0.0  # 0 is greedy
    # From logits (rows, vocabulary), in place of temperature.
    probabilities: Callable[[Tensor], Tensor] | None = None
    repetition_penalty: float = 1.0
    num_beams: int = 1
    # Replies at a time (default: as many as pay, and fit the free memory).
    batch_size: int | None = None
    # On CUDA (default: once the model's steps have added up to enough to repay it).
    compile: bool | None = None
    # (a prompt's index, its reply so far): whether it ends here
    stop: Callable[[int, list[int]], bool] | None = None
    on_reply: Callable[[int, Reply], object] | None = None  # gets each as it ends, in any order
    top_k: int | None = None  # with a temperature: draw from this many tokens
    top_p: float | None = None  # and from the likeliest that hold this much probability
    attention: str = "auto"  # the kernel, as --attention names it


@dataclass
class _Request:
    index: int
    prompt: list[int]
    budget: int
    seed: Sequence[int]

    @property
    def length(self) -> int:
        return len(self.prompt) + self.budget

    def uniforms(self) -> Tensor:
        return torch.from_numpy(np.random.default_rng(self.seed).random(self.budget))


# The slots from one to before another, and a width that none of their positions reaches.
_Span = tuple[int, int, int]
_Replies = Generator[tuple[int, Reply], None, None]


@torch.no_grad()
def sample(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int | Sequence[int],
    seeds: Sequence[Sequence[int]],
    options: Options,
) -> list[Reply]:
    """A reply to each prompt, whose draws depend on its seed alone: a few whole numbers, such as (42, step, place).

    For several replies to a prompt, repeat it. Under autocast, the arithmetic is in its dtype. If the model is
    sharded, all ranks call this, each with prompts of its own or none.
    """
    # LoRA's layers are inside it
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    most = [max_new_tokens] * len(prompts) if isinstance(max_new_tokens, int) else max_new_tokens
    limit = context_length(model.config)
    requests = [
        _Request(index, list(prompt), min(budget, limit - len(prompt)) if limit else budget, seed)
        for index, (prompt, budget, seed) in enumerate(zip(prompts, most, seeds, strict=True))
    ]
    # Some may have no room.
    replies = {request.index: Reply([], [], "length") for request in requests}
    finished = _replies(model, [request for request in requests if request.budget > 0], options)
    with (
        whole_weights(model),
        on_stock_attention(model),
        products.at_full_rate(model.device),
        contextlib.closing(finished),
    ):
        for index, replies[index] in finished:
            if options.on_reply:
                options.on_reply(index, replies[index])
    return list(replies.values())


def _reply(
    request: _Request, ids: list[int], log_probs: list[float], options: Options, seen: int = 0
) -> Reply:
    """Cut after the first end token, or where options.stop first holds. It did not for the first `seen` tokens."""
    length = next((at + 1 for at, token in enumerate(ids) if token in options.ends), len(ids))
    stop = options.stop or (lambda index, ids: False)
    if stopped := stop(request.index, ids[:length]):
        length = bisect.bisect_left(
            range(length), True, seen + 1, key=lambda n: stop(request.index, ids[:n])
        )
    check_finite(torch.tensor(log_probs[:length]))
    return Reply(
        ids[:length],
        log_probs[:length],
        "stop" if stopped or ids[length - 1] in options.ends else "length",
    )


def context_length(config: PreTrainedConfig) -> int | None:
    config = config.get_text_config()
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)


# ---------------------------------------------------------------- the model, for the length of a call


def _arithmetic(device_type: str, otherwise: torch.dtype) -> torch.dtype:
    return (
        torch.get_autocast_dtype(device_type)
        if torch.is_autocast_enabled(device_type)
        else otherwise
    )


@contextlib.contextmanager
def whole_weights(model: nn.Module) -> Iterator[None]:
    """Gather and cast the weights once, and set aside the hooks that would at each step. Ranks may then differ."""

    @functools.cache  # tied weights stay one
    def whole(weight: Tensor, lower: bool) -> Tensor:
        device = (
            weight.device_mesh.device_type if isinstance(weight, DTensor) else weight.device.type
        )
        # It may be offloaded.
        value = weight.to(device, _arithmetic(device, weight.dtype) if lower else weight.dtype)
        value = value.full_tensor() if isinstance(value, DTensor) else value
        return weight if value is weight else nn.Parameter(value.detach(), requires_grad=False)

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            for name, weight in list(
                module.named_parameters(recurse=False, remove_duplicate=False)
            ):
                lower = (
                    weight.dim() > 1
                    and weight.dtype == torch.float32
                    and not isinstance(module, nn.Embedding)
                )
                undo.callback(setattr, module, name, weight)
                setattr(module, name, whole(weight, lower))
            for name, hooks in vars(module).items():
                if name.endswith("_hooks") and isinstance(hooks, dict) and hooks:
                    kept = (
                        x
                        for x in hooks.items()
                        if "torch.distributed" not in getattr(x[1], "__module__", "")
                    )
                    undo.enter_context(patch.object(module, name, collections.OrderedDict(kept)))
        yield


def attention_for(model: PreTrainedModel) -> str:
    """A stock attention that is exact. SDPA has no softcap: it refuses one or, in transformers 5.17, ignores it."""
    softcap = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if getattr(model, "_supports_sdpa", False) and not softcap else "eager"


@contextlib.contextmanager
def on_stock_attention(model: PreTrainedModel) -> Iterator[None]:
    """Set aside training mode, packed attention and generation_config.json, whose defaults would change decoding."""
    attention = getattr(model.config, "_attn_implementation", "eager")
    use = (
        functools.partial(patches.use_attention, model)
        if attention == "packed"
        else model.set_attn_implementation
    )
    with contextlib.ExitStack() as undo:
        if attention != attention_for(model):
            undo.callback(use, attention)
            use(attention_for(model))
        undo.callback(model.train, model.training)
        model.eval()
        if hasattr(model, "generation_config"):  # an encoder has none
            undo.enter_context(
                patch.object(model, "generation_config", transformers.GenerationConfig())
            )
        yield


def _no_router_loss(model: PreTrainedModel) -> dict[str, bool]:
    return {"output_router_logits": False} if hasattr(model.config, "output_router_logits") else {}


# ---------------------------------------------------------------- drawing


def _choose(logits: Tensor, uniforms: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Each row's next token and its log-probability, from float32 logits (rows, vocabulary) that it overwrites."""
    if options.probabilities:
        chances = options.probabilities(logits)
    elif options.temperature:  # from the largest down, so that a tiny temperature can't overflow
        logits = logits.sub_(logits.amax(-1, keepdim=True)).div_(max(options.temperature, 1e-30))
        logits = (
            transformers.TopKLogitsWarper(options.top_k)(None, logits) if options.top_k else logits
        )
        logits = (
            transformers.TopPLogitsWarper(options.top_p)(None, logits) if options.top_p else logits
        )
        # On a CPU, fresh memory costs more than the arithmetic.
        chances = torch.softmax(logits, -1, out=logits)
    else:
        return logits.argmax(-1), logits.log_softmax(-1).amax(-1)
    tokens = pick(chances, uniforms)
    return tokens, chances.gather(1, tokens[:, None])[:, 0].log()


def pick(chances: Tensor, uniforms: Tensor, size: int = 256) -> Tensor:
    """The token at which each row's running sum passes its uniform number: first its block, then the token in it.

    Running sums are in float64, or they would lose the rare tokens. They are where `uniforms` is: MPS has no float64.
    """
    spare = -chances.shape[1] % size
    blocks = (
        (F.pad(chances, (0, spare)) if spare else chances)
        .to(uniforms.device)
        .unflatten(1, (-1, size))
    )
    edges = F.pad(blocks.sum(-1, dtype=torch.float32).double().cumsum(-1), (1, 0))
    point, rows = uniforms[:, None] * edges[:, -1:], torch.arange(len(blocks), device=blocks.device)
    block = (edges[:, 1:-1] <= point).sum(-1)
    inside = edges[rows, block, None] + blocks[rows, block].double().cumsum(-1)
    return (block * size + ((inside <= point) & (inside < inside[:, -1:])).sum(-1)).to(
        chances.device
    )


def check_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise console.UserError(
            "The model's logits are not finite. Try --precision fp32, or an earlier checkpoint."
        )


# ---------------------------------------------------------------- attention


@dataclass
class _Work:
    """What attention gets for a mask: T new tokens, and where in the cache each belongs."""

    cache_size: tuple[int, int]  # slots, and tokens in each
    slots: Tensor  # (T,)
    positions: Tensor  # (T,)
    dtype: torch.dtype  # of the arithmetic
    spans: Sequence[_Span] = ()  # in a step
    flash: bool = False
    # Their boundaries; each key's slot and position.
    prompts: "tuple[patches.Inputs, Tensor, Tensor] | None" = None
    kernel: str = "auto"  # for prompts
    window: int | None = None
    # For each span, (slots, 1, 1, width): 0 for a key that is seen, and else -inf.
    masks: Sequence[Tensor] = ()


def _mask(
    attention_mask: Tensor, config: PreTrainedConfig, local_size: int | None = None, **_: object
) -> _Work:
    """transformers' mask function, which it calls once for all the layers of a kind."""
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        raise ValueError("it attends in chunks")
    work: _Work = vars(attention_mask)["work"]
    window = local_size if local_size and local_size < work.cache_size[1] else None
    masks = []
    for start, stop, width in work.spans:
        behind = work.positions[start:stop, None, None, None] - torch.arange(
            width, device=work.positions.device
        )
        unseen = (behind < 0) | (behind >= window) if window else behind < 0
        masks.append(torch.zeros_like(unseen, dtype=work.dtype).masked_fill_(unseen, -torch.inf))
    return replace(work, window=window, masks=masks)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Work, scaling: float | None = None,
    softcap: float | None = None, s_aux: Tensor | None = None, **_: object,
) -> tuple[Tensor, None]:  # fmt: skip
    """transformers' attention function: (1, heads, T, dim) in, (1, T, heads, dim) out."""
    work, scale, dtype = attention_mask, scaling or query.shape[3] ** -0.5, attention_mask.dtype
    q, k, v = (x[0].transpose(0, 1).to(dtype) for x in (query, key, value))
    (slots, length), (rows, heads, dim), sinks = (
        work.cache_size,
        k.shape,
        None if s_aux is None else s_aux.float(),
    )
    if not hasattr(module, "slot_cache"):
        vars(module)["slot_cache"] = [x.new_zeros(slots, heads, length, x.shape[2]) for x in (k, v)]
    keys, values = cast(list[Tensor], module.slot_cache)
    keys[work.slots, :, work.positions], values[work.slots, :, work.positions] = k, v
    window = work.window

    if work.prompts:
        bounds, homes, places = work.prompts
        call = patches.AttentionCall(
            **bounds,
            causal=True,
            scale=scale,
            window=window,
            softcap=softcap,
            dropout=0,
            sinks=sinks,
        )
        uses = bool(softcap), False, sinks is not None
        kernel = patches.kernel_for(work.kernel, q.device, dtype, dim, v.shape[2], *uses)
        return patches.run_kernel(
            kernel, q, keys[homes, :, places], values[homes, :, places], call
        )[None], None

    # The heads of one key-value head are its queries, so its keys are read once.
    q = q.reshape(rows, heads, -1, dim)
    if work.flash and not (window or softcap) and sinks is None and dim == v.shape[2]:
        starts, each = (
            torch.arange(rows * heads + 1, dtype=torch.int32, device=q.device),
            q.shape[2],
        )
        operands = (
            *(x.reshape(-1, 1, dim) for x in (q, keys, values)),
            starts * each,
            starts * length,
            each,
            length,
        )
        used = (work.positions + 1).int().repeat_interleave(heads)
        output = torch.ops.aten._flash_attention_forward(
            *operands, 0.0, False, False, scale=scale, seqused_k=used
        )[0]
        return output.reshape(1, rows, -1, dim), None
    outputs = []
    for (start, stop, width), mask in zip(work.spans, work.masks, strict=True):
        seen = q[start:stop], keys[start:stop, :, :width], values[start:stop, :, :width]
        if softcap or sinks is not None:
            outputs.append(_attention_by_hand(*seen, mask, scale, softcap, sinks))
        else:
            outputs.append(F.scaled_dot_product_attention(*seen, mask, scale=scale))
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return output.reshape(1, rows, -1, v.shape[2]), None


def _attention_by_hand(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """What SDPA lacks. Each of q, keys and values is (slots, key-value heads, queries or keys, dim)."""
    scores = patches.attention_scores(q, keys, scale)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, q.shape[1], -1, 1).expand(len(q), -1, -1, 1)], -1)
    return scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values


def _spans(widths: list[int], worth: float) -> list[_Span]:
    """Neighboring slots share a product, unless that would read over `worth` more keys that are masked."""
    spans = [(0, 1, widths[0])]
    for slot, own in enumerate(widths[1:], 1):
        start, _, width = spans[-1]
        if max((own - width) * (slot - start), width - own) > worth:
            spans.append((slot, slot + 1, own))
        else:
            spans[-1] = start, slot + 1, max(width, own)
    return spans


transformers.AttentionInterface.register("sampling", _attention)
transformers.AttentionMaskInterface.register("sampling", _mask)

# ---------------------------------------------------------------- the slots


@dataclass
class _Known:
    """What has been learned of a model, and is kept between calls."""

    # Of each way to run it that was checked.
    problems: dict[str, str | None] = field(default_factory=dict)
    flash: bool = False
    graphs: bool = True
    token_bytes: int = 0  # in the cache
    steps: int = 0
    compiler: Compiler = field(default_factory=Compiler)

    def once(self, what: str, check: Callable[[], str | None]) -> str | None:
        if what not in self.problems:
            self.problems[what] = check()
        return self.problems[what]


_KNOWN = weakref.WeakKeyDictionary[PreTrainedModel, _Known]()


class _Slots:
    """The replies under way. A step reads and writes only tensors that stay in place, so a graph can replay it."""

    def __init__(
        self, model: PreTrainedModel, count: int, length: int, options: Options, known: _Known
    ) -> None:
        self.model, self.size, self.options, self.known = model, (count, length), options, known
        zeros = functools.partial(torch.zeros, dtype=torch.long, device=model.device)
        self.tokens, self.log_probs = (
            zeros(count, length + 1),
            zeros(count, length + 1, dtype=torch.float32),
        )
        self.uniforms = zeros(
            count, length, dtype=torch.float64, device=_with_float64(model.device)
        )
        # The newest token's position, and the reply's final one.
        self.at, self.last = (zeros(count), zeros(count))
        self.ends = torch.tensor([-1, *options.ends], device=model.device)
        self.dtype = _arithmetic(model.device.type, model.dtype)
        self.fixed = _keeps_shapes(model.device)
        # (slots, a few hundred) of the last step's, on CUDA, for the checks
        self.some_logits: Tensor | None = None
        self.busy: dict[int, _Request] = {}
        # The slot that was filled last, and the tokens whose keys it got.
        self.newest, self.held = (0, np.zeros(0))
        self.steps, self.eager = 0, True
        self.replay: Callable[[], None] | None = None

    def run(self, requests: list[_Request]) -> _Replies:
        order, _ = patches.sort_by_prefix([np.array(request.prompt) for request in requests])
        waiting = collections.deque(requests[i] for i in order)
        fixed = self.fixed
        # Between the host's waits for the device.
        steps = 1 if self.tokens.is_cpu and not fixed else 16
        with self._installed(steps=sum(request.budget for request in requests) // self.size[0]):
            while waiting or self.busy:
                while waiting and len(self.busy) < self.size[0]:
                    self._admit(waiting)
                before = self.at.tolist() if fixed else self._close_gaps()
                widths = [self.size[1] if fixed else min(at + steps, self.size[1]) for at in before]
                spans = _spans(widths, _KEYS_A_PRODUCT if self.tokens.is_cpu else math.inf)
                for _ in range(min(steps, int((self.last - self.at).max()))):
                    self._advance(spans, fixed and self.known.graphs)
                yield from self._finished(before)

    @contextlib.contextmanager
    def _installed(self, steps: int) -> Iterator[None]:
        """Our attention, and the layers' own forward: training wraps that, to compile it for other shapes."""
        with contextlib.ExitStack() as undo:
            undo.callback(patches.use_attention, self.model, attention_for(self.model))
            patches.use_attention(self.model, "sampling")
            for layer in families.layers(self.model):
                undo.enter_context(
                    patch.object(layer, "forward", functools.partial(self._run_layer, layer))
                )
            for module in self.model.modules():
                undo.callback(vars(module).pop, "slot_cache", None)
            if self.tokens.is_cpu and not self.fixed:
                undo.enter_context(cpu_weights.for_few_rows(self.model, self.size[0], steps))
            yield

    def _run_layer(self, layer: nn.Module, /, *args: object, **kwargs: object) -> object:
        if self.eager:
            return _layer(layer, args, kwargs)
        return self.known.compiler.run(_LAYERS, _layer, layer, args, kwargs)

    def _call(
        self, model: nn.Module, tokens: Tensor, work: _Work, eager: bool
    ) -> transformers.utils.ModelOutput:
        # As in patches.py.
        mask = torch.ones(1, 1, 1, 1, len(tokens), dtype=torch.bool, device=tokens.device)
        vars(mask)["work"] = work
        self.eager = eager
        inputs = {
            "input_ids": tokens[None],
            "position_ids": work.positions[None],
            "attention_mask": mask,
        }
        return model(**inputs, use_cache=False, **_no_router_loss(self.model))

    def caches(self) -> list[Tensor]:
        return [
            cache for module in self.model.modules() for cache in vars(module).get("slot_cache", ())
        ]

    def _admit(self, waiting: collections.deque[_Request]) -> None:
        """Fill free slots. What a prompt shares with the one before is copied; its last token is left to a step."""
        # The newest slot goes first, so that its keys are not overwritten before they are read.
        free = sorted(
            set(range(self.size[0])) - self.busy.keys(), key=lambda slot: slot != self.newest
        )
        home, parts, room = (
            np.full(len(self.held), self.newest),
            [],
            1024 if self.tokens.is_cpu else 8192,
        )
        while free and waiting and room > 0:
            slot, request = free.pop(0), waiting.popleft()
            ids, end = np.array(request.prompt[:-1]), len(request.prompt) - 1
            shared = int(np.cumprod(ids[: len(self.held)] == self.held[:end]).sum())
            # The slot in which each of its keys is computed.
            home = np.r_[home[:shared], np.full(end - shared, slot)]
            parts.append((np.stack([np.full(end, slot), np.arange(end), home]), shared))
            self.busy[slot], self.newest, self.held, room = (
                request,
                slot,
                ids,
                room - (end - shared),
            )
            self.tokens[slot, : end + 1] = torch.tensor(request.prompt)
            self.uniforms[slot, end : end + request.budget] = request.uniforms()
            self.at[slot], self.last[slot] = end, end + request.budget

        def joined(columns: list[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(columns, 1)).to(self.tokens.device)

        if computed := [(part, shared) for part, shared in parts if shared < part.shape[1]]:
            slots, positions, _ = joined([part[:, shared:] for part, shared in computed])
            _, places, homes = joined([part for part, _ in computed])
            n_q, n_k = (
                [part.shape[1] - shared for part, shared in computed],
                [part.shape[1] for part, _ in computed],
            )
            cu_q, cu_k = (
                torch.tensor([0, *n], device=slots.device).cumsum(0).int() for n in (n_q, n_k)
            )
            bounds = {"cu_q": cu_q, "cu_k": cu_k, "max_q": max(n_q), "max_k": max(n_k)}
            bounds["lengths"] = patches.Lengths(n_q, n_k)
            kernel = "sdpa" if self.options.attention == "stock" else self.options.attention
            work = _Work(
                self.size,
                slots,
                positions,
                self.dtype,
                prompts=(bounds, homes, places),
                kernel=kernel,
            )
            self._call(self.model.base_model, self.tokens[slots, positions], work, eager=True)
        slots, places, homes = joined([part[:, :shared] for part, shared in parts])
        for cache in self.caches():
            cache[slots, :, places] = cache[homes, :, places]

    def _close_gaps(self) -> list[int]:
        """Once no prompt is waiting, move the last slots into the empty ones. Returns the positions of those in use."""
        for gap in set(range(len(self.busy))) - self.busy.keys():
            self.busy[gap] = self.busy.pop(source := max(self.busy))
            for values in (
                self.tokens,
                self.log_probs,
                self.uniforms,
                self.at,
                self.last,
                *self.caches(),
            ):
                values[gap] = values[source]
            self.last[source] = self.at[source]
        return self.at[: len(self.busy)].tolist()

    def _advance(self, spans: list[_Span], graph: bool) -> None:
        """Take one step. Compiled code and a graph are each compared with the way before, when they are first used."""
        step = functools.partial(self._step, spans)
        if self.steps == 0:
            self._check_draws()
            step(eager=True)  # it may have to make the cache
        elif self.steps == 1 and self.known.compiler.compiles(_LAYERS):
            if not self._take_checked_step(
                functools.partial(step, eager=True), step, same_kernels=False
            ):
                self._stop_compiling(_LAYERS)
        elif self.steps == _STEPS_TO_CAPTURE and graph:
            self._start_replaying(step)
        else:
            (self.replay or step)()
        self.steps += 1

    def _check_draws(self) -> None:
        if not self.known.compiler.compiles(_DRAWS):
            return
        count, vocabulary = self.size[0], self.model.config.get_text_config().vocab_size
        # A few tokens have all the probability, so that rounding can't change a draw.
        random, device = np.random.default_rng(0), self.at.device
        likely = torch.tensor(random.integers(vocabulary, size=(count, 1)), device=device)
        likely = (likely + torch.arange(8, device=device) * (vocabulary // 8)) % vocabulary
        values = torch.tensor(random.random((count, 8)), dtype=torch.float32, device=device)
        logits = torch.full((count, vocabulary), -100.0, device=device).scatter_(1, likely, values)
        uniforms = torch.tensor(random.random(count), device=device)
        tokens, log_probs = _choose(logits.clone(), uniforms, self.options)
        compiled = self.known.compiler.run(_DRAWS, _choose, logits, uniforms, self.options)
        if not (
            torch.equal(compiled[0], tokens) and torch.allclose(compiled[1], log_probs, atol=1e-3)
        ):
            self._stop_compiling(_DRAWS)

    def _stop_compiling(self, part: str) -> None:
        self.known.compiler.failed.add(part)
        console.notice(
            f"compiling {part} gave a wrong result here, so the sampler goes on without, more slowly."
        )

    def _start_replaying(self, step: Callable[[], None]) -> None:
        """Take a step, and capture the next. The graph then does the first again, so a value frozen into it shows."""
        graph = torch.cuda.CUDAGraph()
        start = self.at.clone(), self.last.clone()
        try:
            if self._take_checked_step(
                step, graph.replay, same_kernels=True, between=lambda: _capture(graph, step)
            ):
                self.replay = graph.replay
                return
            problem = "its result was wrong"
        # Such as a mixture's, which reads on the host which experts were chosen.
        except Exception as error:
            problem = tiny_copy.brief(error)
            self._rewind(*start)
            step()
        self.known.graphs = False
        console.notice(
            f"the sampler's step can't be replayed as a graph, so it is slower: {problem}."
        )

    def _take_checked_step(
        self,
        plain: Callable[[], None],
        fast: Callable[[], None],
        same_kernels: bool,
        between: Callable[[], None] = lambda: None,
    ) -> bool:
        """Take one step both ways, and say whether they agree. If they don't, it is the plain one's that stays."""
        start = self.at.clone(), self.last.clone()
        plain()
        expected = self._outcome()
        between()
        self._rewind(*start)
        fast()
        if self._outcome().agrees_with(expected, self.dtype, same_kernels):
            return True
        self._rewind(*start)
        plain()
        return False

    def _outcome(self) -> "_Outcome":
        assert self.some_logits is not None
        newest = self.at[:, None]
        drawn = self.tokens.gather(1, newest)[:, 0], self.log_probs.gather(1, newest)[:, 0]
        return _Outcome(self.at.clone(), self.some_logits.clone(), *drawn)

    def _rewind(self, at: Tensor, last: Tensor) -> None:
        """Go back to where the slots were, and wipe what the next step must write."""
        assert self.some_logits is not None
        self.at.copy_(at)
        self.last.copy_(last)
        self.some_logits.zero_()
        for values in (self.tokens, self.log_probs):
            values.scatter_(1, at[:, None] + 1, 0)
        for cache in self.caches():  # (slots, heads, length, dim)
            cache.scatter_(2, at.view(-1, 1, 1, 1).expand(-1, cache.shape[1], 1, cache.shape[3]), 0)

    def _step(self, spans: list[_Span], eager: bool = False) -> None:
        count, width = spans[-1][1], max(width for _, _, width in spans)
        at, last, rows = (
            self.at[:count],
            self.last[:count],
            torch.arange(count, device=self.at.device),
        )
        flash = self.known.flash and self.options.attention in _WITH_FLASH
        work = _Work(self.size, rows, at, self.dtype, spans, flash)
        logits = self._call(self.model, self.tokens[rows, at], work, eager).logits[0].float()
        if self.fixed:
            some = logits[:, :: logits.shape[1] // 256 + 1]
            self.some_logits = (
                some.clone() if self.some_logits is None else self.some_logits.copy_(some)
            )
        if (penalty := float(self.options.repetition_penalty)) != 1:
            history = self.tokens[:count].gather(
                1, torch.arange(width, device=at.device).minimum(at[:, None])
            )
            logits = transformers.RepetitionPenaltyLogitsProcessor(penalty)(history, logits)
        uniforms = self.uniforms[:count].gather(1, at[:, None].to(self.uniforms.device))[:, 0]
        drawn, log_probs = self.known.compiler.run(_DRAWS, _choose, logits, uniforms, self.options)
        self.tokens[rows, at + 1], self.log_probs[rows, at + 1] = drawn, log_probs
        going = at < last  # a finished slot stays where it is, and what it draws is never read
        last.copy_(torch.where(going & (drawn[:, None] == self.ends).any(-1), at + 1, last))
        at += going

    def _finished(self, before: list[int]) -> _Replies:
        ats, lasts = self.at.tolist(), self.last.tolist()  # the host waits here
        for slot, request in list(self.busy.items()):
            if ats[slot] == lasts[slot] or self.options.stop:
                start = len(request.prompt)
                ids, log_probs = (
                    x[slot, start : ats[slot] + 1].tolist() for x in (self.tokens, self.log_probs)
                )
                reply = _reply(request, ids, log_probs, self.options, seen=before[slot] + 1 - start)
                if ats[slot] == lasts[slot] or reply.finish_reason == "stop":
                    self.last[slot] = ats[slot]
                    yield self.busy.pop(slot).index, reply


def _layer(layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return type(layer).forward(layer, *args, **kwargs)


@dataclass
class _Outcome:
    """What a step left in each slot."""

    at: Tensor
    logits: Tensor
    tokens: Tensor
    log_probs: Tensor

    def agrees_with(self, expected: "_Outcome", dtype: torch.dtype, same_kernels: bool) -> bool:
        # That is the model's fault, and is reported as such.
        if not expected.logits.isfinite().all():
            return True
        tolerance = 0.01 if dtype == torch.float32 else 0.25  # as for the training step
        spread = (expected.logits - expected.logits.mean(1, keepdim=True)).norm()
        if not (
            torch.equal(self.at, expected.at)
            and (self.logits - expected.logits).norm() <= tolerance * spread
        ):
            return False
        # Or else rounding may change a draw.
        if same_kernels and torch.equal(self.logits, expected.logits):
            return torch.equal(self.tokens, expected.tokens) and torch.allclose(
                self.log_probs, expected.log_probs
            )
        return True


def _keeps_shapes(device: torch.device) -> bool:
    """Whether every step runs all slots at their full length, so that it can be compiled and replayed."""
    return device.type == "cuda"


def _with_float64(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "mps" else device


def _capture(graph: torch.cuda.CUDAGraph, step: Callable[[], None]) -> None:
    """Takes a step, and captures the next."""
    mode = torch.cuda.get_sync_debug_mode()
    # A step that waits for the GPU fails here, and not inside the capture.
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()


def _in_slots(model: PreTrainedModel, requests: list[_Request], options: Options) -> _Replies:
    known = _KNOWN.setdefault(model, _Known())
    length = math.ceil(max(request.length for request in requests) / 64) * 64
    free, most = psutil.virtual_memory().available / 2, 64
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        free, most = 0.7 * torch.cuda.mem_get_info(model.device)[0], 512
    # With copies of its logits.
    each = known.token_bytes * length + 40 * model.config.get_text_config().vocab_size
    count = min(len(requests), options.batch_size or max(1, min(most, int(free / each))))
    known.steps += sum(request.budget for request in requests) // count
    if not _keeps_shapes(model.device) or options.compile is False:
        known.compiler.enabled = False
    elif options.compile or known.steps > _STEPS_TO_COMPILE:
        known.compiler.enable()
    slots = _Slots(model, count, length, options, known)
    for finished in slots.run(requests):
        known.token_bytes = known.token_bytes or sum(cache.nbytes for cache in slots.caches()) // (
            count * length
        )
        yield finished


# ---------------------------------------------------------------- transformers' generate, for what the slots can't do


def _in_batches(
    model: PreTrainedModel, requests: list[_Request], options: Options, padded: bool = True
) -> _Replies:
    """Of like lengths; the longest first, so that a lack of memory shows at once."""
    ordered = sorted(requests, key=lambda request: (request.budget, -len(request.prompt)))
    for _, group in itertools.groupby(
        ordered, key=lambda request: (request.budget, padded or len(request.prompt))
    ):
        while batch := list(itertools.islice(group, options.batch_size or 8)):
            yield from _generate(model, batch, options)


def _generate(model: PreTrainedModel, batch: list[_Request], options: Options) -> _Replies:
    width, device, log_probs = len(batch[0].prompt), model.device, list[Tensor]()
    # A prompt is padded with a token of its own, which the repetition penalty has seen anyway.
    input_ids = torch.tensor(
        [x.prompt[:1] * (width - len(x.prompt)) + x.prompt for x in batch], device=device
    )
    mask = torch.arange(width) >= width - torch.tensor([[len(request.prompt)] for request in batch])
    uniforms = torch.stack([request.uniforms() for request in batch]).to(_with_float64(device))

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        drawn, its = _choose(logits.float(), uniforms[:, len(log_probs)], options)
        log_probs.append(its)
        return torch.full_like(logits, -torch.inf).scatter_(-1, drawn[:, None], 0.0)

    # (rows, or rows x beams; width + new)
    def stops(ids: Tensor, _: Tensor, **__: object) -> Tensor:
        assert options.stop
        owners = np.repeat([request.index for request in batch], len(ids) // len(batch)).tolist()
        return torch.tensor(list(map(options.stop, owners, ids[:, width:].tolist())), device=device)

    output = model.generate(
        input_ids=input_ids,
        attention_mask=mask.long().to(device),  # positions are counted from this, row by row
        max_new_tokens=batch[0].budget,
        num_beams=options.num_beams,
        eos_token_id=list(options.ends) or None,
        pad_token_id=next(iter(options.ends), 0),
        use_cache=True,
        repetition_penalty=float(options.repetition_penalty),
        logits_processor=[choose] if options.num_beams == 1 else None,
        stopping_criteria=[stops] if options.stop else None,
        **_no_router_loss(model),
    )
    by_row = torch.stack(log_probs, 1).tolist() if log_probs else [[]] * len(batch)
    for request, ids, own in zip(batch, output[:, width:].tolist(), by_row, strict=True):
        yield request.index, _reply(request, ids, own, options)


# ---------------------------------------------------------------- choosing a way that is exact

_Way = Callable[[PreTrainedModel, list[_Request], Options], _Replies]


def _replies(model: PreTrainedModel, requests: list[_Request], options: Options) -> _Replies:
    if not requests:
        return
    once = _KNOWN.setdefault(model, _Known()).once
    reason = patches.inexact_settings(model.config, max(request.length for request in requests))
    # As dynamic RoPE is.
    by_length = reason if reason != patches.inexact_settings(model.config, 0) else None
    if options.num_beams == 1:
        if not (
            reason := reason or once("slots", lambda: _why_not_slots(model, options.attention))
        ):
            # Every slot is as long as the longest, so far shorter ones get a cache of their own.
            while requests:
                least = longest // 4 if (longest := max(x.length for x in requests)) > 1024 else 0
                yield from _in_slots(model, [x for x in requests if x.length > least], options)
                requests = [request for request in requests if request.length <= least]
            return
        note = f"this model is sampled by transformers' generate, which is slower: {reason}."
        once(note, lambda: console.notice(note))
    alone = options.batch_size == 1 or len(requests) == 1
    if (
        reason := None
        if alone
        else by_length or once("padding", lambda: _problem(model, _in_batches, twin=True))
    ):
        if once("batches", lambda: _problem(model, _in_batches, lengths=(5, 5))):
            options = replace(options, batch_size=1)
        sharing = "no prompts" if options.batch_size == 1 else "only prompts of equal length"
        once(sharing, lambda: console.notice(f"{sharing} share a batch: {reason}."))
    yield from _in_batches(model, requests, options, padded=not reason)


def _why_not_slots(model: PreTrainedModel, attention: str) -> str | None:
    if families.has_mixers(model):
        return "it has recurrent or convolutional layers"
    if problem := _problem(model, _in_slots, twin=True, attention=attention):
        return problem
    in_half = _arithmetic(model.device.type, model.dtype) != torch.float32
    if model.device.type == "cuda" and in_half and attention in _WITH_FLASH:
        _KNOWN[model].flash = True
        if problem := _problem(model, _in_slots, attention=attention):
            _KNOWN[model].flash = False
            console.notice(f"the sampler does without flash attention, more slowly: {problem}.")
    return None


@console.working("Comparing the sampler with stock code")
def _problem(
    model: PreTrainedModel,
    way: _Way,
    twin: bool = False,
    lengths: Sequence[int] = (10, 5),
    attention: str = "auto",
) -> str | None:
    """A trial of the model is too short to reach a window. So a family that is not known is tried on a twin too."""
    try:
        _compare(model, way, lengths, attention)
        if twin and patches.why_not_packable(model.config, 0):
            with tiny_copy.quietly():
                small = tiny_copy.shrunken(model)
            with torch.autocast("cpu", enabled=False), on_stock_attention(small):
                _compare(small, way, (29, 21, 12, 1), "auto")  # on the CPU
    except Exception as error:  # an unknown model can fail in any way
        if isinstance(error, console.UserError) or is_out_of_memory(error):
            raise
        return f"it failed a trial against stock code ({tiny_copy.brief(error)})"
    return None


def _compare(model: PreTrainedModel, way: _Way, lengths: Sequence[int], attention: str) -> None:
    """Raises ValueError unless replies to prompts that start alike have stock code's log-probabilities."""
    tokens = np.random.RandomState(0).randint(8, 48, (len(lengths), max(lengths)))
    tokens[:, :3] = tokens[0, :3]
    tokens %= model.config.get_text_config().vocab_size
    requests = [
        _Request(i, tokens[i, :length].tolist(), 3, [i]) for i, length in enumerate(lengths)
    ]
    exact = _arithmetic(model.device.type, model.dtype).itemsize >= 4
    options = Options(temperature=1.0, batch_size=len(lengths), compile=False, attention=attention)
    for index, reply in list(way(model, requests, options)):
        ids = torch.tensor(requests[index].prompt + reply.ids, device=model.device)
        with torch.compiler.set_stance("force_eager"):  # training may have wrapped the layers
            logits = (
                model(input_ids=ids[None, :-1], use_cache=False, **_no_router_loss(model))
                .logits[0, -3:]
                .float()
            )
        gap = -F.cross_entropy(logits, ids[-3:], reduction="none").cpu() - torch.tensor(
            reply.log_probs
        )
        if not gap.abs().mean() < (5e-4 if exact else 0.4):
            raise ValueError("the log-probabilities differed")

"""Setting a paged engine up: how much memory it takes, and what it leaves for the next one."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import psutil
import torch
from torch import Tensor
from transformers import PreTrainedModel

from packtrain.inference.sampler import fast_steps
from packtrain.inference.sampler.fast_steps import FastSteps
from packtrain.inference.sampler.findings import findings_of
from packtrain.inference.sampler.paged_engine import PagedEngine
from packtrain.inference.sampler.paged_model import PagedModel
from packtrain.inference.sampler.pages import Pages

# The values of --attention that allow torch's flash attention in a decoding step.
ALLOWS_FLASH = ("auto", "flash", "varlen")
STEPS_TO_COMPILE = 10_000  # by estimate, compiling takes 20 seconds, and saves 2 ms a step
_MOST_ROWS = {"cuda": 512, "other": 64}  # more don't pay
_LOGIT_BYTES = 40  # for each token of the vocabulary in a row, with the copies that a draw makes
_FIRST_TOKENS = 1024  # that a GPU's cache starts with for each row. Growing means new graphs.


@dataclass
class Workspace:
    """What an engine on CUDA leaves for the next one on the same model: its graphs, and the cache
    and the copies of the weights that they read. It is kept only if it fits in `max_bytes`.
    """

    max_bytes: float = 0.0
    weight_copies: dict[str, Tensor] = field(default_factory=dict)
    steps: FastSteps | None = None

    @property
    def bytes(self) -> int:
        tensors = list(self.weight_copies.values())
        if self.steps:
            tensors += self.steps.paged.cache.tensors() + self.steps.paged.mixers.tensors()
            tensors += [
                size.logits for size in self.steps.sizes.values() if size.logits is not None
            ]
        return sum(tensor.nbytes for tensor in tensors)

    def release(self) -> None:
        self.weight_copies.clear()
        if self.steps:
            self.steps.release()
        self.steps = None


@dataclass(frozen=True)
class Settings:
    """`sampling.open_engine` says what these are."""

    rows: int  # the requests at a time
    compile: bool | None = None
    attention: str = "auto"
    kept_bytes: float | None = None
    expected_steps: int = 0
    kept_tokens: int | None = None


def default_batch_size(model: PreTrainedModel) -> int:
    """As many requests as pay, and as a quarter of the free memory has logits and states for."""
    most = _MOST_ROWS["cuda" if model.device.type == "cuda" else "other"]
    row_bytes = _LOGIT_BYTES * model.config.get_text_config().vocab_size
    row_bytes += 2 * findings_of(model).state_bytes  # a prefill or a check makes a copy
    return max(1, min(most, int(_usable_bytes(model.device) / 4 / row_bytes)))


@contextlib.contextmanager
def open_paged_engine(
    model: PreTrainedModel, settings: Settings, workspace: Workspace
) -> Iterator[PagedEngine]:
    """A paged engine on a model that has its whole weights and stock attention."""
    _choose_compiling(model, settings)
    rows = settings.rows
    flash = findings_of(model).flash and settings.attention in ALLOWS_FLASH
    steps = workspace.steps
    if not steps or steps.paged.rows < rows or steps.flash != flash:
        if steps:  # or its cache might stay beside the new one
            steps.release()
        steps = workspace.steps = FastSteps(PagedModel(model, rows), flash)
    with contextlib.ExitStack() as undo:
        fittings = undo.enter_context(_Fittings(steps, settings))
        fittings.put_on()
        steps.begin()
        pages = _pages_for(steps, settings)
        engine = PagedEngine(steps, pages, rows, settings.attention, fittings.taken_off)
        yield undo.enter_context(contextlib.closing(engine))


class _Fittings(contextlib.ExitStack):
    """All that a paged engine changes on its model."""

    def __init__(self, steps: FastSteps, settings: Settings) -> None:
        super().__init__()
        self._steps = steps
        self._settings = settings

    def put_on(self) -> None:
        paged, settings = self._steps.paged, self._settings
        self.enter_context(paged.installed())
        if paged.device.type == "cpu" and not self._steps.static_shapes:
            self.enter_context(paged.tuned_for_cpu(settings.rows, settings.expected_steps))

    @contextlib.contextmanager
    def taken_off(self) -> Iterator[None]:
        """A context in which stock code can run the model. The keys and the states stay."""
        self.close()
        try:
            yield
        finally:
            self.put_on()


def _choose_compiling(model: PreTrainedModel, settings: Settings) -> None:
    findings = findings_of(model)
    will_pay = findings.steps + settings.expected_steps > STEPS_TO_COMPILE
    if not fast_steps.has_static_shapes(model.device) or settings.compile is False:
        findings.compiler.enabled = False
    elif settings.compile or will_pay:
        findings.compiler.enable()


def _pages_for(steps: FastSteps, settings: Settings) -> Pages:
    paged = steps.paged
    cache = paged.cache
    max_bytes = 0.75 * _usable_bytes(paged.device) + cache.capacity * cache.page_bytes
    kept_bytes = settings.kept_bytes
    if kept_bytes is None:  # a GPU has nothing else to do with its memory
        kept_bytes = max_bytes if paged.device.type == "cuda" else max_bytes / 4
    if steps.static_shapes and cache.page_bytes:
        wanted = max(paged.rows, 32) * _FIRST_TOKENS // cache.page_size
        first_capacity = min(wanted, int(max_bytes / 8 / cache.page_bytes))
        if first_capacity > 2 * cache.capacity:
            cache.grow(first_capacity)
    return Pages(cache, max_bytes, kept_bytes, paged.findings.state_bytes, settings.kept_tokens)


def _usable_bytes(device: torch.device) -> float:
    """The part of the device's free memory that an engine may take."""
    if device.type != "cuda":
        return psutil.virtual_memory().available / 2
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return 0.85 * (torch.cuda.mem_get_info(device)[0] + unused)

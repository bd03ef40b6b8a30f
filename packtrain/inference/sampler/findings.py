"""What the sampler has found out about a model, so that later calls need not again."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from transformers import PreTrainedModel

from packtrain import console
from packtrain.inference.sampler.kv_cache import LayerShape
from packtrain.model.compiling import Compiler


@dataclass
class Findings:
    """The findings about one model. They hold no reference to it."""

    # For each check that was made, what went wrong in it, or None.
    problems: dict[str, str | None] = field(default_factory=dict)
    flash: bool = False  # whether decoding may use flash attention
    graphs: bool = True  # until a CUDA graph fails
    layer_shapes: dict[str, LayerShape] | None = None  # by the attention modules' names
    state_bytes: int = 0  # of a hybrid's recurrent state, for one sequence
    steps: int = 0  # the decoding steps of all calls
    compiler: Compiler = field(default_factory=Compiler)

    def once(self, name: str, check: Callable[[], str | None]) -> str | None:
        """The problem that `check` finds. It runs only the first time that `name` is asked for."""
        if name not in self.problems:
            self.problems[name] = check()
        return self.problems[name]

    def has_passed(self, name: str) -> bool:
        return name in self.problems and self.problems[name] is None

    def notice_once(self, topic: str, note: str) -> None:
        self.once(topic, lambda: console.notice(note))


_FINDINGS = weakref.WeakKeyDictionary[PreTrainedModel, Findings]()


def findings_of(model: PreTrainedModel) -> Findings:
    """The findings about this model, which last as long as it does."""
    return _FINDINGS.setdefault(model, Findings())

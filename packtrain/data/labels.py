"""What the outputs of a classifier's head mean."""

import dataclasses

from packtrain.flags.labels import ProblemType

SINGLE_LABEL: ProblemType = "single_label_classification"
MULTI_LABEL: ProblemType = "multi_label_classification"
REGRESSION: ProblemType = "regression"
PAIRS: ProblemType = "preference"


@dataclasses.dataclass(frozen=True)
class Labels:
    """A task, with the names of its classes in the order of the head's outputs."""

    problem_type: ProblemType
    names: tuple[str, ...] = ()  # the data gives none for a number or a preference

    @property
    def has_classes(self) -> bool:
        return self.problem_type in (SINGLE_LABEL, MULTI_LABEL)

    @property
    def outputs(self) -> int:
        """The width of the head."""
        return len(self.names) if self.has_classes else 1

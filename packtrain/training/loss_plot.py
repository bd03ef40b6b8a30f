"""Draw loss.png: a run's loss or reward, its learning rate and its speed, step by step."""

import io
import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A line of metrics.jsonl, whose values are any JSON. An evaluation's has a "split".
Record = dict[str, Any]


def draw(records: list[Record], title: str) -> bytes | None:
    """Return the PNG, or None if no step was logged or matplotlib is not installed."""
    training = [record for record in records if "loss" in record and "split" not in record]
    if not training:
        return None
    try:
        from matplotlib.figure import Figure  # not pyplot, which looks for a screen
    except ImportError:
        return None

    figure = Figure(figsize=(8, 7), layout="constrained")
    score_panel, rate_panel, speed_panel = figure.subplots(3, sharex=True, height_ratios=[3, 1, 1])

    score = next(key for key in ("reward", "divergence", "loss") if key in training[0])
    _draw_training(score_panel, training, score)
    _draw_evaluations(score_panel, records, f"eval_{score}")
    score_panel.set_title(title, parse_math=False)
    score_panel.legend()

    _draw_training(rate_panel, training, "learning_rate")
    rate_panel.ticklabel_format(axis="y", scilimits=(0, 0))

    _draw_training(speed_panel, training, "tokens_per_second")
    _, top_speed = speed_panel.get_ylim()
    speed_panel.set(xlabel="step", ylim=(0, top_speed * 1.1))
    speed_panel.locator_params(axis="x", integer=True)

    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    return image.getvalue()


def _draw_training(panel: "Axes", training: list[Record], key: str) -> None:
    style = ".-" if len(training) < 30 else "-"
    panel.plot(*_curve(training, key), style, linewidth=1, label="training")
    panel.set_ylabel(key.replace("_per_", " / ").replace("_", " "))
    panel.grid(alpha=0.3)


def _draw_evaluations(panel: "Axes", records: list[Record], key: str) -> None:
    for split, style in (("validation", "o-"), ("test", "s")):
        scored = [record for record in records if record.get("split") == split and key in record]
        if scored:
            panel.plot(*_curve(scored, key), style, markersize=4, label=split)


def _curve(records: list[Record], key: str) -> tuple[list[int], list[float]]:
    """The steps and their values. A missing value is NaN, which leaves a gap in the line."""
    steps = [record["step"] for record in records]
    values = [math.nan if record.get(key) is None else record[key] for record in records]
    return steps, values

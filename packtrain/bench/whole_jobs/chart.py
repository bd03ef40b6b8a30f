"""Draws packtrain's lead in each job."""

import io
from collections.abc import Mapping

from matplotlib.figure import Figure

_BLUE = "#3b76af"


def draw(leads: Mapping[str, Mapping[str, float]], title: str) -> bytes:
    """Return a PNG. `leads` has, for each size, the peer's seconds over packtrain's in each job."""
    figure = Figure(figsize=(8, 1.2 + 0.17 * max(map(len, leads.values()))), layout="constrained")
    axes = figure.subplots()
    if large := leads.get("large"):
        axes.barh(list(large), list(large.values()), color=_BLUE, label="large input")
        for place, lead in enumerate(large.values()):
            axes.text(0.05, place, f"{lead:.2f}×", color="white", fontsize=8, va="center")
    if small := leads.get("small"):
        values = list(small.values())
        axes.scatter(values, list(small), s=16, c="white", edgecolors="black", label="small input")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.03, y=0.01)
    axes.tick_params(labelsize=8)
    axes.set_xlabel("times as fast as the peer, for the whole job", fontsize=9)
    axes.set_title(title, fontsize=9)
    axes.legend(fontsize=8, loc="center right")
    axes.spines[["top", "right"]].set_visible(False)

    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return image.getvalue()

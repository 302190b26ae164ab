"""The package's figures. They are plain Matplotlib figures, which a notebook shows and `savefig` writes."""

import io
from collections.abc import Mapping, Sequence

import numpy as np

from strata_jax.base.errors import StrataError
from strata_jax.base.paths import Pathlike, user_path
from strata_jax.base.writing import staged

try:
    import matplotlib.figure
    from matplotlib.axes import Axes
except ImportError:
    raise StrataError("plots need Matplotlib: install it, or strata-jax with the extra `plot`") from None

_COLOURS = {"prefill": "tab:gray", "window": "tab:blue", "guess": "tab:green", "discarded": "tab:red"}


class Figure(matplotlib.figure.Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a figure by itself only once pyplot has been used."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def new(height: float, xlabel: str, ylabel: str = "") -> tuple[Figure, Axes]:
    figure = Figure(figsize=(9, height), layout="constrained")
    return figure, figure.add_subplot(xlabel=xlabel, ylabel=ylabel)


def save(figure: Figure, path: Pathlike) -> None:
    kind = user_path(path).suffix[1:].lower() or "png"
    if kind not in ("png", "svg", "pdf"):
        raise StrataError(f"cannot write {path}: a plot is .png, .svg or .pdf")
    with staged(path) as partial:
        figure.savefig(partial, format=kind)


def lanes(spans: Sequence[tuple[int, str, float, float]]) -> Figure:
    stages = sorted({stage for stage, *_ in spans})
    figure, axes = new(1.5 + 0.5 * len(stages), "seconds")
    for kind, colour in _COLOURS.items():
        if own := [(stage, end - begin, begin) for stage, name, begin, end in spans if name == kind]:
            lane, width, left = zip(*own, strict=True)
            axes.barh(lane, width, left=left, color=colour, edgecolor="white", linewidth=0.3, label=kind)
    axes.set_yticks(stages, [f"stage {stage}" for stage in stages])
    axes.invert_yaxis()
    if spans:
        figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    return figure


def stacked_bars(
    names: Sequence[str], parts: Mapping[str, Sequence[float]], limits: Sequence[float | None]
) -> Figure:
    figure, axes = new(1.5 + 0.5 * len(names), "GiB on each device")
    left = np.zeros(len(names))
    for label, sizes in parts.items():
        axes.barh(names, sizes, left=left, label=label)
        left += sizes
    for i, limit in enumerate(limits):
        if limit:
            axes.vlines(limit, i - 0.5, i + 0.5, color="black")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(parts), frameon=False)
    return figure


def heat_map(shares: np.ndarray) -> Figure:
    figure, axes = new(4.5, "expert", "layer")
    figure.colorbar(axes.imshow(shares, aspect="auto", interpolation="nearest"), label="share of tokens")
    return figure

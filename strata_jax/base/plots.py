"""The package's figures. They are plain Matplotlib figures, which a notebook shows and `savefig` writes."""

import io
from collections.abc import Mapping, Sequence

import numpy as np

from strata_jax.base.errors import StrataError
from strata_jax.base.files import Pathlike, user_path
from strata_jax.base.writing import staged

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure as AnyFigure
    from matplotlib.ticker import MaxNLocator
except ImportError:
    raise StrataError("plots need Matplotlib: install it, or strata-jax with the extra `plot`") from None

_COLOURS = {"prefill": "tab:gray", "window": "tab:blue", "guess": "tab:green", "discarded": "tab:red"}
_NARROW_LEGEND = 4  # columns, for axes that may be one of several


class Figure(AnyFigure):
    def _repr_png_(self) -> bytes:
        """Draw for a notebook, which shows a figure by itself only once pyplot has been used."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def new(height: float, xlabel: str, ylabel: str = "", ax: Axes | None = None) -> tuple[AnyFigure, Axes]:
    """Return labelled axes and their figure: a new one, unless the caller has axes of their own."""
    if ax is None:
        ax = Figure(figsize=(9, height), layout="constrained").add_subplot()
    elif not isinstance(ax, Axes):
        raise StrataError(f"ax must be one Matplotlib Axes, not {type(ax).__name__}")
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax.figure.figure, ax  # past a subfigure, which cannot be saved


def _legend(axes: Axes, columns: int) -> None:
    """Put a legend above the axes. It is theirs and not the figure's, which may have other plots."""
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, frameon=False)


def save(figure: AnyFigure, path: Pathlike) -> None:
    kind = user_path(path).suffix[1:].lower() or "png"
    if kind not in ("png", "svg", "pdf"):
        raise StrataError(f"cannot write {path}: a plot is .png, .svg or .pdf")
    with staged(path) as partial:
        figure.savefig(partial, format=kind)


def lanes(spans: Sequence[tuple[int, str, float, float]], ax: Axes | None) -> AnyFigure:
    """Draw spans of (stage, kind, begin, end), with a lane for each stage."""
    stages = sorted({stage for stage, *_ in spans})
    figure, axes = new(1.5 + 0.5 * len(stages), "seconds", ax=ax)
    for kind, colour in _COLOURS.items():
        if own := [(stage, end - begin, begin) for stage, name, begin, end in spans if name == kind]:
            lane, width, left = zip(*own, strict=True)
            axes.barh(lane, width, left=left, color=colour, edgecolor="white", linewidth=0.3, label=kind)
    axes.set_yticks(stages, [f"stage {stage}" for stage in stages])
    axes.yaxis.set_inverted(True)
    if spans:
        _legend(axes, len(_COLOURS))
    return figure


def stacked_bars(
    names: Sequence[str],
    parts: Mapping[str, Sequence[float]],
    limits: Sequence[float | None],
    ax: Axes | None,
) -> AnyFigure:
    """Draw a bar of parts for each device, with a line at its limit."""
    figure, axes = new(1.5 + 0.5 * len(names), "GiB on each device", ax=ax)
    left = np.zeros(len(names))
    for label, sizes in parts.items():
        axes.barh(names, sizes, left=left, label=label)
        left += sizes
    for i, limit in enumerate(limits):
        if limit:
            axes.vlines(limit, i - 0.5, i + 0.5, color="black")
    axes.yaxis.set_inverted(True)
    _legend(axes, len(parts) if ax is None else _NARROW_LEGEND)
    return figure


def heat_map(values: np.ndarray, label: str, ax: Axes | None, *, is_signed: bool = False) -> AnyFigure:
    """Draw a row of experts for each layer. Signed values are red above zero and blue below."""
    figure, axes = new(4.5, "expert", "layer", ax)
    image = axes.imshow(values, aspect="auto", interpolation="nearest")
    if is_signed:
        reach = np.abs(values).max() or 1
        image.set(cmap="RdBu_r", clim=(-reach, reach))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    axes.figure.colorbar(image, ax=axes, label=label)
    return figure

"""A record's decode rates as a picture."""

from typing import Any

from bench.study.record import Json

_COLOURS = 10  # in Matplotlib's cycle


def draw(found: Json) -> Any:
    from strata_jax.base import plots  # `verify` needs no Matplotlib

    cells = [cell for cell in found["cells"] if cell["rates"]]
    height = 1 + 0.25 * len(cells)
    figure, axes = plots.new(height, "decode tok/s: median and range (hatched: observation only)")
    colours = {arm: f"C{i % _COLOURS}" for i, arm in enumerate(found["arms"])}
    for cell in cells:
        rate = cell["rates"]["decode_tok_s"]
        axes.barh(
            f"{cell['prompt']}  {cell['arm']}",
            rate["median"],
            xerr=[[rate["median"] - rate["least"]], [rate["most"] - rate["median"]]],
            color=colours[cell["arm"]],
            hatch="//" if cell["objection"] else None,
        )
    axes.invert_yaxis()
    return figure

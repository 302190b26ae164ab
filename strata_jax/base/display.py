"""Values as people read them: counts of bytes, help texts, and escaped HTML for notebooks."""

import html
import textwrap
from collections.abc import Iterable, Sequence

PROGRAM = "strata-jax"


def section(title: str, lines: Sequence[str]) -> str:
    """Return a part of a help text: a title, and indented lines."""
    return f"{title}:\n" + textwrap.indent("\n".join(lines), "  ")


def format_size(size: float) -> str:
    """Write bytes in binary units, as memory is counted."""
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def format_gb(size: float) -> str:
    """Write bytes in decimal units, as disks and downloads are counted."""
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def table(rows: Iterable[Sequence[object]]) -> str:
    """Return an HTML table in which the first cell of each row is its heading."""

    def row(name: object, *cells: object) -> str:
        rest = "".join(f"<td>{html.escape(str(cell))}</td>" for cell in cells)
        return f"<tr><th>{html.escape(str(name))}</th>{rest}</tr>"

    return f"<table>{''.join(row(*cells) for cells in rows)}</table>"


def quote(text: str, caption: str) -> str:
    """Return HTML that shows a text as it is, with a small caption."""
    return (
        f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre><small>{html.escape(caption)}</small>'
    )

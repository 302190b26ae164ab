"""HTML for notebooks. Everything shown is escaped."""

import html
from collections.abc import Iterable, Sequence


def table(rows: Iterable[Sequence[object]]) -> str:
    def row(name: object, *cells: object) -> str:
        rest = "".join(f"<td>{html.escape(str(cell))}</td>" for cell in cells)
        return f"<tr><th>{html.escape(str(name))}</th>{rest}</tr>"

    return f"<table>{''.join(row(*cells) for cells in rows)}</table>"


def bar(label: str, share: float | None) -> str:
    """With no share, it only shows that something is under way."""
    value = "" if share is None else f' value="{share:.3f}"'
    return f"<progress{value}></progress> {html.escape(label)}"


def quote(text: str, caption: str) -> str:
    return (
        f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre><small>{html.escape(caption)}</small>'
    )

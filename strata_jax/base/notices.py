"""Notices on standard error, and progress bars when someone is watching."""

import contextlib
import importlib
import sys
import time
import traceback
from collections.abc import Callable, Iterator

from strata_jax.base import display
from strata_jax.base.errors import StrataError, for_stream, one_line

Advance = Callable[[float], None]
_REDRAW_S = 0.2  # each drawing in a notebook is a message to the browser


def say(text: str) -> None:
    # In one piece, so that the lines of two threads do not mix.
    print(f"strata-jax: {one_line(text)}\n", end="", file=sys.stderr, flush=True)


def show_traceback(error: BaseException) -> None:
    """Another library's message may quote a file's or a user's text."""
    print(for_stream("".join(traceback.format_exception(error)), sys.stderr), end="", file=sys.stderr)


class Notices:
    """How a run differs from what was asked."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self.lines: list[str] = []

    def differs(self, text: str) -> None:
        """Report a difference, or refuse it under `strict`."""
        if self._strict:
            raise StrataError(f"{text} (an error, since strict is on)")
        self.mention(text)

    def mention(self, text: str) -> None:
        if text not in self.lines:
            self.lines.append(text)
            say(text)


def _in_notebook() -> bool:
    """Whether a Jupyter kernel runs this. IPython is looked for, and never imported."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def is_watched() -> bool:
    return sys.stderr.isatty() or _in_notebook()


@contextlib.contextmanager
def progress(label: str, total: float | None, *, show: bool = True) -> Iterator[Advance]:
    """A bar that is moved by calling what this yields, and goes at the end. It prints nothing into a pipe."""
    if not (show and is_watched()):
        yield lambda _: None
        return
    with (_notebook_bar if _in_notebook() else _terminal_bar)(label, total) as advance:
        yield advance


@contextlib.contextmanager
def _terminal_bar(label: str, total: float | None) -> Iterator[Advance]:
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextlib.contextmanager
def _notebook_bar(label: str, total: float | None) -> Iterator[Advance]:
    """An output that is updated in place. Rich's own would need ipywidgets."""
    done, drawn_at = 0.0, time.monotonic()

    def drawing() -> dict[str, str]:
        share = min(done / total, 1) if total else None
        text = label if share is None else f"{label} {share:.0%}"
        return {"text/plain": text, "text/html": display.bar(text, share)}

    def advance(amount: float) -> None:
        nonlocal done, drawn_at
        done += amount
        if time.monotonic() - drawn_at >= _REDRAW_S:
            output.update(drawing(), raw=True)
            drawn_at = time.monotonic()

    output = importlib.import_module("IPython.display").display(drawing(), raw=True, display_id=True)
    try:
        yield advance
    finally:
        output.update({"text/plain": ""}, raw=True)

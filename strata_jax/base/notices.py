"""Notices on standard error, and progress bars when someone is watching."""

import contextlib
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator

from strata_jax.base.display import PROGRAM
from strata_jax.base.errors import StrataError, for_stream, one_line

Advance = Callable[[float], None]


def say(text: str) -> None:
    """Write one line to standard error, in one piece so that the lines of two threads do not mix."""
    print(f"{PROGRAM}: {one_line(text)}\n", end="", file=sys.stderr, flush=True)


def show_traceback(error: BaseException) -> None:
    """Print a traceback with terminal codes spelled out, since its message may quote a file or a user."""
    print(for_stream("".join(traceback.format_exception(error)), sys.stderr), end="", file=sys.stderr)


class Notices:
    """The notices of one engine. Each is printed once, and kept in `lines` for the record of what ran."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self.lines: list[str] = []

    def differs(self, text: str) -> None:
        """Report that the run differs from what was asked, or refuse that under `strict`."""
        if self._strict:
            raise StrataError(f"{text} (an error, since strict is on)")
        self.mention(text)

    def mention(self, text: str) -> None:
        """Report something that `strict` allows, since the run is still what was asked."""
        if text not in self.lines:
            self.lines.append(text)
            say(text)


def is_watched() -> bool:
    """Say whether standard error is a terminal or a notebook. IPython is looked for, and never imported."""
    ipython = sys.modules.get("IPython")
    return sys.stderr.isatty() or (ipython is not None and hasattr(ipython.get_ipython(), "kernel"))


@contextlib.contextmanager
def progress(label: str, total: float | None, *, show: bool = True) -> Iterator[Advance]:
    """Show a bar that is moved by calling what this yields, and goes at the end. It prints nothing into a pipe."""
    if not (show and is_watched()):
        yield lambda _: None
        return
    with warnings.catch_warnings(action="ignore"):  # that a notebook with no ipywidgets gets a bar of text
        from tqdm.auto import tqdm

    layout = "{l_bar}{bar}| {elapsed}<{remaining}" if total else "{desc}..."
    stream = sys.stderr if sys.stderr.isatty() else sys.stdout  # a notebook shows standard error in red
    with tqdm(desc=label, total=total, leave=False, bar_format=layout, file=stream) as bar:

        def advance(amount: float) -> None:
            # tqdm warns of a count past the total, which shares and estimates can reach.
            bar.update(min(amount, total - bar.n) if total else amount)

        yield advance

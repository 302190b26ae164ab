"""What goes to standard error: notices, and progress bars when someone is watching."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from strata_jax.base.errors import StrataError, one_line


def say(text: str) -> None:
    # In one piece, so that the lines of two threads do not mix.
    print(f"strata-jax: {one_line(text)}\n", end="", file=sys.stderr, flush=True)


class Notes:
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


def is_watched() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


@contextlib.contextmanager
def progress(label: str, total: float | None, *, show: bool = True) -> Iterator[Callable[[float], None]]:
    """A bar that is moved by calling what this yields. It prints nothing into a pipe."""
    if not (show and is_watched()):
        yield lambda _: None
        return
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)

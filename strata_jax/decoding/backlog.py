"""Windows that the main model has run and a drafter has not, joined so that one program enters them."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from strata_jax.decoding.batch import Tokens
from strata_jax.ops.rows import WINDOW, Rows, Run


class Backlog(NamedTuple):
    """One window's worth, on the host."""

    tokens: Tokens
    hidden: Float[np.ndarray, "W *C d"]
    rows: Rows

    def joined(self, later: Self) -> Self | None:
        """None unless the two make one run. Rows that `later` runs again were rejected, and are dropped."""
        first, second = _only_run(self.rows), _only_run(later.rows)
        if not (first and second and first.sequence == second.sequence):
            return None
        kept = second.start - first.start
        if not 0 <= kept <= min(first.length, WINDOW - second.length):
            return None
        pages = self.rows.page_table
        if not np.array_equal(np.asarray(pages), np.asarray(later.rows.page_table)):
            return None
        return type(self)(
            np.concatenate([self.tokens[:kept], later.tokens[: WINDOW - kept]]),
            np.concatenate([self.hidden[:kept], later.hidden[: WINDOW - kept]]),
            Rows.of([first._replace(length=kept + second.length)], pages=pages),
        )


def join(windows: Iterable[Backlog]) -> list[Backlog]:
    """As few as have the same effect, in the same order."""
    backlogs: list[Backlog] = []
    for window in windows:
        if backlogs and (joined := backlogs[-1].joined(window)):
            backlogs[-1] = joined
        else:
            backlogs.append(window)
    return backlogs


def _only_run(rows: Rows) -> Run | None:
    fields = rows.on_host
    count = int(fields.count)
    if not count or fields.sequence[0] != fields.sequence[count - 1]:
        return None
    return Run(int(fields.position[0]), count, int(fields.settled[0]), int(fields.sequence[0]))

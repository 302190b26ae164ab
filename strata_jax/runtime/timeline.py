"""Which stage ran which rows, and when."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from strata_jax.base.files import Pathlike
from strata_jax.base.writing import write_text
from strata_jax.scheduling.request import Work


class Interval(NamedTuple):
    stage: int
    begin_s: float
    end_s: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Span:
    stage: int
    kind: str  # prefill, window, guess (a window started early, and kept) or discarded
    position: int
    rows: int
    begin_s: float
    end_s: float


@dataclasses.dataclass(frozen=True, repr=False)
class Timeline:
    """The work of this process's stages in one request."""

    spans: tuple[Span, ...]

    @classmethod
    def of(cls, work: Iterable[Work], intervals: Mapping[int, list[Interval]]) -> Self:
        """Join a sequence's work with the intervals of each batch. Time counts from the first."""
        pairs = [(own, interval) for own in work for interval in intervals.get(own.batch, ())]
        zero = min((interval.begin_s for _, interval in pairs), default=0)
        spans = (
            Span(
                stage=interval.stage,
                kind=own.kind,
                position=own.position,
                rows=own.rows,
                begin_s=interval.begin_s - zero,
                end_s=interval.end_s - zero,
            )
            for own, interval in pairs
        )
        return cls(tuple(spans))

    def __repr__(self) -> str:
        return f"Timeline({len(self.spans)} spans)"

    def save_trace(self, path: Pathlike) -> None:
        """Write a trace that ui.perfetto.dev opens."""
        names = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": stage, "args": {"name": f"stage {stage}"}}
            for stage in sorted({span.stage for span in self.spans})
        ]
        events = [
            {
                "ph": "X",
                "name": span.kind,
                "pid": 0,
                "tid": span.stage,
                "ts": 1e6 * span.begin_s,  # in microseconds
                "dur": 1e6 * (span.end_s - span.begin_s),
                "args": {"position": span.position, "rows": span.rows},
            }
            for span in self.spans
        ]
        write_text(path, json.dumps({"traceEvents": names + events}))

    def plot(self, ax: Any = None) -> Any:
        """Draw one lane for each stage, on `ax` if given, and return the Matplotlib figure."""
        from strata_jax.base import plots

        return plots.lanes([(span.stage, span.kind, span.begin_s, span.end_s) for span in self.spans], ax)

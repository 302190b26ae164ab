"""The engine's runs in `bench.gpu_check`, as rows of tables."""

from collections.abc import Iterator, Sequence

from bench.gpu_engine import Outcome
from bench.kernel_times import KernelTime

_LISTED_KERNELS = 12
_LONGEST_CELL = 200

Row = list[object]


def engine_header(bandwidth: float) -> list[str]:
    return [
        "Engine, random weights",
        "Result",
        "Layers",
        "Prefill, tok/s",
        "Decode, tok/s",
        "A window, ms",
        f"Of {bandwidth:.0f} GB/s measured",
        "Drafts accepted",
        "Expert hits",
    ]


def engine_row(outcome: Outcome, bandwidth: float) -> Row:
    result = "ok"
    if outcome.error:
        result = f"FAILED: {outcome.error}"
    elif outcome.skipped:
        result = f"not run: {outcome.skipped}"
    row: Row = [f"{outcome.layout}: {outcome.arm}", result[:_LONGEST_CELL]]
    figures = outcome.figures
    if figures is None:
        return row + [""] * (len(engine_header(bandwidth)) - len(row))
    counters = figures.counters
    return [
        *row,
        figures.layers,
        f"{figures.prefill_tok_s:.0f}",
        f"{figures.decode_tok_s:.1f}",
        f"{figures.window_ms:.2f}",
        "" if figures.weights_gb_s is None else f"{figures.weights_gb_s / bandwidth:.0%}",
        f"{counters['accepted']} of {counters['drafted']}",
        f"{counters['expert_hits'] / (counters['expert_hits'] + counters['expert_misses']):.0%}",
    ]


def _kernel_rows(times: Sequence[KernelTime], repeats: int) -> list[Row]:
    total = sum(time.seconds for time in times)
    if not total:
        return [["the profiler saw no kernel", "", "", ""]]

    def row(name: str, some: Sequence[KernelTime]) -> Row:
        launches, seconds = sum(time.launches for time in some), sum(time.seconds for time in some)
        return [
            name[:_LONGEST_CELL],
            f"{launches / repeats:.0f}",
            f"{1e3 * seconds / repeats:.3f}",
            f"{seconds / total:.0%}",
        ]

    return [*(row(time.name, [time]) for time in times[:_LISTED_KERNELS]), row("all kernels", times)]


def kernel_tables(outcomes: Sequence[Outcome]) -> Iterator[tuple[list[str], list[Row]]]:
    """The longest kernels of each layout's first run. The record has them all, for every run."""
    shown = set()
    for outcome in outcomes:
        figures = outcome.figures
        if figures and outcome.layout not in shown:
            shown.add(outcome.layout)
            title, columns = f"Random weights, {outcome.layout}: {outcome.arm}", ["Launches", "ms", "Share"]
            yield (
                [f"{title}; a window", *columns],
                _kernel_rows(figures.decode_kernels, figures.traced_windows),
            )
            yield [f"{title}; the prompt", *columns], _kernel_rows(figures.prefill_kernels, 1)

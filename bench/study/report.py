"""A record's figures as a page and a plot."""

import itertools
from collections.abc import Iterator
from typing import Any

from bench import measure
from bench.study import figures
from bench.study.record import HASHES, Json, Record
from strata_jax.base.writing import write_text

_FILES_SHOWN = 8  # a checkpoint has hundreds


def _range(spread: Json | None, form: str) -> str:
    return (
        f"{spread['median']:{form}} ({spread['least']:{form}}-{spread['most']:{form}})" if spread else "none"
    )


def _verdict(cell: Json) -> str:
    if cell["objection"]:
        return f"observation only: {cell['objection']}"
    return (
        " / ".join(f"{ratio:.2f}" for ratio in cell["speed_up"].values()) if cell["speed_up"] else "baseline"
    )


def _cells(found: Json) -> str:
    header = ["Prompt", "Arm", "Prefill, s", "Decode, s", "Request, s", "Drafts accepted", "Guesses held"]
    rows = [
        [
            cell["prompt"],
            cell["arm"],
            *(_range(cell["times"].get(phase), ".2f") for phase in figures.PHASES),
            "{accepted} of {drafted}".format(**cell["counters"]),
            "{guesses_held} of {guesses}".format(**cell["counters"]),
            _verdict(cell),
        ]
        for cell in found["cells"]
    ]
    return measure.markdown([*header, "Speed-up: prefill / decode / request"], rows)


def _arms(found: Json) -> str:
    shown = {
        "commit": "Commit",
        "jax": "JAX",
        "kernels": "Kernels",
        "devices": "Devices",
        "resident_hash": "Resident set",
    }
    rows = [
        [
            name,
            *(", ".join(arm[key]) for key in shown),
            _range(arm["page_cache"], ".0%"),
            *(arm["counters"].get(key, 0) for key in ("rollbacks", "expert_misses", "expert_swaps")),
        ]
        for name, arm in found["arms"].items()
    ]
    return measure.markdown(
        ["Arm", *shown.values(), "Files in page cache", "Rollbacks", "Misses", "Swaps"], rows
    )


def _flags(found: Json, repetitions: int) -> Iterator[tuple[str, str]]:
    baseline = next(iter(found["arms"].values()))
    for name, arm in found["arms"].items():
        yield from ((name, f"`{feature}` was asked for, but never ran") for feature in arm["not_run"])
        yield from ((name, note) for note in arm["notes"])
        if arm["resident_hash"] and arm["resident_hash"] != baseline["resident_hash"]:
            yield name, "its resident experts are not the baseline's"
        if arm["starts"] > repetitions:
            yield name, f"its {repetitions} repetitions took {arm['starts']} starts"
    for cell in found["cells"]:
        if (position := cell["repetitions_differ_at"]) is not None:
            yield cell["arm"], f"the repetitions of {cell['prompt']} differ from token {position}"
        if cell["failed"]:
            yield cell["arm"], f"{cell['failed']} request(s) for {cell['prompt']} failed"


def page(record: Record, found: Json) -> str:
    plan, hardware = record.plan, record.manifest["hardware"]
    on_gpu = any("gpu" in arm["platform"] for arm in found["arms"].values())
    facts = [
        ["Ran on", "; ".join(hardware["gpus"]) if on_gpu else "**the CPU, with virtual devices; no GPU**"],
        ["Host", "{cpu}, {cores} cores, {memory_gib} GiB".format(**hardware)],
        [
            "Files",
            ", ".join(
                f"{file['name']} ({file['bytes']:,} bytes)"
                for file in record.manifest["files"][:_FILES_SHOWN]
            ),
        ],
        *(["Draft head, SHA-256", digest] for digest in record.manifest.get("draft_heads", ())),
        [
            "Requests",
            f"{found['requests']} with the warm-ups, of up to {plan.max_tokens} tokens; {found['failed']} failed",
        ],
        ["Same tokens as the baseline", f"{found['equal_to_baseline']} of {found['requests']}"],
        ["Page cache before each start", plan.page_cache],
    ]
    flags = list(_flags(found, plan.repetitions))
    parts = [
        f"# {measure.escape(plan.title)}",
        measure.markdown(["Date", record.manifest["date"]], facts),
        "## Times",
        f"The median and range of {plan.repetitions} repetition(s). A speed-up is the baseline's median over the "
        "arm's, and is given only where all their outputs are token-identical.",
        _cells(found),
        "![Decode time of each arm](plot.png)",
        "## Arms",
        _arms(found),
        "## Flags",
        measure.markdown(["Arm", "Flag"], flags) if flags else "None.",
    ]
    return "\n\n".join(parts) + "\n"


def _plot(found: Json) -> Any:
    from strata_jax.base import plots

    cells = [cell for cell in found["cells"] if cell["times"]]
    figure, axes = plots.new(
        1 + 0.25 * len(cells), "decode seconds: median and range (hatched: observation only)"
    )
    colours = dict(zip(found["arms"], itertools.cycle(f"C{i}" for i in range(10)), strict=False))
    for cell in cells:
        median, least, most = (cell["times"]["decode_s"][key] for key in ("median", "least", "most"))
        style: Json = {"color": colours[cell["arm"]], "hatch": "//" if cell["objection"] else None}
        axes.barh(
            f"{cell['prompt']}  {cell['arm']}", median, xerr=[[median - least], [most - median]], **style
        )
    axes.invert_yaxis()
    return figure


def publish(record: Record) -> None:
    from strata_jax.base import plots

    found = figures.compute(record.plan, record.starts())
    record.write("figures.json", found, indent=1)
    write_text(record.folder / "report.md", page(record, found))
    plots.save(_plot(found), record.folder / "plot.png")
    record.write(HASHES, record.hashes(), indent=1)

"""A record's figures as a page. `version1` shares the public functions, so their words must not change."""

from collections.abc import Sequence

from bench import measure
from bench.study import conclusion, findings, flags
from bench.study.plan import MIN_REPETITIONS, Plan
from bench.study.record import Json, Record

_FILES_SHOWN = 8  # a checkpoint has hundreds
_ARM_COLUMNS = {
    "commit": "Commit",
    "jax": "JAX",
    "kernels": "Kernels",
    "devices": "Devices",
    "resident_hash": "Resident set",
}
_ARM_COUNTERS = {"rollbacks": "Rollbacks", "expert_misses": "Misses", "expert_swaps": "Swaps"}


def spread(values: Json | None, form: str) -> str:
    if not values:
        return "none"
    return f"{values['median']:{form}} ({values['least']:{form}}-{values['most']:{form}})"


def facts(record: Record, found: Json) -> list[list[str]]:
    plan, hardware = record.plan, record.manifest["hardware"]
    on_gpu = findings.ran_on_gpu(found)
    files = [f"{file['name']} ({file['bytes']:,} bytes)" for file in record.manifest["files"]]
    requests = f"{found['requests']} with the warm-ups, of up to {plan.max_tokens} tokens"
    return [
        ["Ran on", "; ".join(hardware["gpus"]) if on_gpu else "**the CPU, with virtual devices; no GPU**"],
        ["Host", "{cpu}, {cores} cores, {memory_gib} GiB".format(**hardware)],
        ["Files", ", ".join(files[:_FILES_SHOWN])],
        *(["Draft head, SHA-256", digest] for digest in record.draft_heads),
        ["Requests", f"{requests}; {found['failed']} failed"],
        ["Same tokens as the baseline", f"{found['equal_to_baseline']} of {found['requests']}"],
        ["Page cache before each start", plan.page_cache],
    ]


def arms_table(found: Json) -> str:
    rows = [
        [
            name,
            *(", ".join(arm[key]) for key in _ARM_COLUMNS),
            spread(arm["page_cache"], ".0%"),
            *(arm["counters"].get(key, 0) for key in _ARM_COUNTERS),
        ]
        for name, arm in found["arms"].items()
    ]
    header = ["Arm", *_ARM_COLUMNS.values(), "Files in page cache", *_ARM_COUNTERS.values()]
    return measure.markdown(header, rows)


def flags_table(raised: Sequence[flags.Flag]) -> str:
    return measure.markdown(["Arm", "Flag"], raised) if raised else "None."


def _instruction_sets(found: Json) -> str:
    """Arms are named only if they differ, as those of two checkouts can."""
    sets = {name: ", ".join(arm["instruction_set"]) for name, arm in found["arms"].items()}
    sets = {name: text for name, text in sets.items() if text}
    if len(set(sets.values())) > 1:
        return "; ".join(f"{name}: {text}" for name, text in sets.items())
    return next(iter(sets.values()), "none")


def _verdict(plan: Plan, cell: Json, phase: str) -> str:
    if cell["objection"]:
        return f"observation only: {cell['objection']}"
    if cell["arm"] == plan.baseline:
        return "baseline"
    if plan.repetitions < MIN_REPETITIONS:
        return "too few repetitions to tell"
    compared = cell["against_baseline"][phase]
    if compared["verdict"] == "overlap":
        return "no difference measured"
    return f"**{compared['verdict']}**: {compared['speed_up']:.2f}"


def _decode_table(plan: Plan, found: Json) -> str:
    rows = [
        [
            cell["prompt"],
            cell["arm"],
            spread(cell["rates"].get("decode_tok_s"), ".1f"),
            _verdict(plan, cell, "decode_s"),
            findings.drafts(cell),
            findings.guesses(cell),
        ]
        for cell in found["cells"]
    ]
    header = ["Prompt", "Arm", "Decode, tok/s", "Against the baseline", "Drafts accepted", "Guesses held"]
    return measure.markdown(header, rows)


def _request_table(plan: Plan, found: Json) -> str:
    rows = [
        [
            cell["prompt"],
            cell["arm"],
            spread(cell["rates"].get("prefill_tok_s"), ".1f"),
            _verdict(plan, cell, "prefill_s"),
            spread(cell["times"].get("total_s"), ".2f"),
            _verdict(plan, cell, "total_s"),
        ]
        for cell in found["cells"]
    ]
    header = ["Prompt", "Arm", "Prefill, tok/s", "Against the baseline", "Request, s", "Against the baseline"]
    return measure.markdown(header, rows)


def page(record: Record, found: Json) -> str:
    plan = record.plan
    conditions = [
        ["Model", plan.keys.get("model", "the default")],
        ["Instruction set", _instruction_sets(found)],
        *facts(record, found),
    ]
    parts = [
        f"# {measure.escape(plan.title)}",
        *conclusion.paragraphs(plan, found),
        "## Conditions",
        measure.markdown(["Date", record.manifest["date"]], conditions),
        "## Decode",
        f"Each figure is the median and range of {plan.repetitions} repetition(s); a count is their sum. "
        "A ratio is the arm's median speed over the baseline's. It is given only where all their outputs are "
        "token-identical and their ranges do not overlap.",
        _decode_table(plan, found),
        "![Decode speed of each arm](plot.png)",
        "## Prefill and the whole request",
        _request_table(plan, found),
        "## Arms",
        arms_table(found),
        "## Flags",
        flags_table([*flags.of_the_run(plan, found), *flags.of_the_comparison(plan, found)]),
    ]
    return "\n\n".join(parts) + "\n"

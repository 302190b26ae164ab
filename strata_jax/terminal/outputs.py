"""The files that a command writes beside its answer. They are checked before the model loads."""

from pathlib import Path
from typing import Any

from strata_jax.base.config import Config
from strata_jax.base.errors import StrataError
from strata_jax.base.paths import user_path
from strata_jax.decoding.timeline import Timeline
from strata_jax.placement import profile


def check_outputs(args: Any, config: Config) -> None:
    if args.record_profile:
        profile.read_if_there(args.record_profile)
    if not args.trace:
        return
    if Path(args.trace).suffix.lower() not in (".json", ".png", ".svg", ".pdf"):
        raise StrataError(f"trace must end in .json, .png, .svg or .pdf, not {args.trace!r}")
    trace = user_path(args.trace).resolve()
    others = {name: getattr(args, name) for name in ("config", "prompt_file", "record_profile")}
    for name, path in (others | {"expert_profile": config.expert_profile}).items():
        if path and user_path(path).resolve() == trace:
            raise StrataError(f"--trace would overwrite {path}, which is also the {name}")
    for model in filter(None, [config.model, config.mtp]):
        if _is_other_json(trace) and user_path(model).resolve() in trace.parents:
            raise StrataError(f"--trace would overwrite {args.trace}, which is in the model's folder")


def _is_other_json(path: Path) -> bool:
    """Any but an earlier trace."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b'"traceEvents"' not in file.read(64)


def write_trace(timeline: Timeline, path: str) -> None:
    if path.lower().endswith(".json"):
        timeline.save_trace(path)
    else:
        from strata_jax.base import plots  # Matplotlib is optional

        plots.save(timeline.plot(), path)

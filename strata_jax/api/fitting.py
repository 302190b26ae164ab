"""Fitting a draft head, from the checks on what was asked to the written file."""

import contextlib
from pathlib import Path

import jax

from strata_jax.api.teacher import Teacher
from strata_jax.base import jax_settings, writing
from strata_jax.base.config import Config
from strata_jax.base.errors import StrataError
from strata_jax.base.notes import progress, say
from strata_jax.base.paths import Pathlike, user_path
from strata_jax.models import fitted
from strata_jax.placement.layout import read_weights
from strata_jax.training.drafts import sidecar, trainer
from strata_jax.training.drafts.assessment import Assessment, assess
from strata_jax.training.drafts.gathering import gather
from strata_jax.training.drafts.material import Material
from strata_jax.training.drafts.recipe import Recipe
from strata_jax.training.drafts.trace import Role, Trace
from strata_jax.training.drafts.workspace import Workspace
from strata_jax.weights.shard import read_shard

_GATHERING_SHARE = 0.6  # of the time


def _is_a_head(path: Path) -> bool:
    try:
        return path.is_file() and read_shard(path).metadata.get("general.architecture") == fitted.ARCHITECTURE
    except StrataError:
        return False


def _check_replaceable(output: Path) -> None:
    """Only an earlier head is, which rules out the model and every input."""
    if output.exists() and not _is_a_head(output):
        raise StrataError(
            f"{output} exists and is not a fitted head, so it is not replaced; choose another output"
        )


def fit(config: Config, material: Material, output: Pathlike, seconds: float, recipe: Recipe) -> Assessment:
    """`seconds` are for gathering and training, with those of the runs that this one resumes."""
    _check_replaceable(user_path(output))
    config = config.replace(mtp=None)  # a config file may already name the head that is to be made
    with writing.workroom(output) as room:
        file, model = read_weights(config)
        if model.mtp:
            raise StrataError(f"{file.path} has an MTP block of its own, so it needs no fitted head")
        workspace = Workspace(room.target, model, material.digest())
        if workspace.manifest.parts:
            say(f"resuming from {workspace.folder}")
        with contextlib.closing(Teacher(config, material)) as teacher:
            if not workspace.has_state:
                gather(teacher, workspace, _GATHERING_SHARE * seconds)
        data, held_out = Trace.joined(workspace.training()), workspace.held_out()
        role = Role.READ if material.is_text else Role.WRITTEN
        if not (held_out.roles == role).any():
            raise StrataError(
                f"what is held out has too few tokens; remove {workspace.folder} and raise context"
            )
        say(f"training on {data.length:,} tokens, on {teacher.device}")
        left_s = seconds - min(workspace.manifest.seconds, _GATHERING_SHARE * seconds)
        with jax_settings.pinned(), jax.default_device(teacher.device):
            params = jax.device_get(trainer.train(model, data, recipe, workspace, left_s).params)
            with progress("assessing", None):
                found = assess(params, recipe, model, held_out, role)
        params["output_norm.weight"] = found.sharpening * params["output_norm.weight"]
        _check_replaceable(room.target)  # much time has passed
        sidecar.write(room.folder / "head", params, recipe, data.ranked_tokens(), model, file.path.name)
        writing.publish(room.folder / "head", room.target)
        workspace.remove()
    return found

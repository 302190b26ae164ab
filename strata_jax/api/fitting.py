"""Fitting a draft head, from the checks on what was asked to the written file."""

import collections
import contextlib
import itertools
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np

from strata_jax.api.generation import Generation
from strata_jax.api.options import Options
from strata_jax.api.prompts import prompt_ids, text_ids
from strata_jax.api.runtime import start
from strata_jax.base import jax_settings, writing
from strata_jax.base.errors import StrataError
from strata_jax.base.files import Pathlike, user_path
from strata_jax.base.notices import progress, say
from strata_jax.config import Config
from strata_jax.models import draft_head
from strata_jax.planning.planner import read_weights
from strata_jax.runtime.loop import Ticket
from strata_jax.scheduling.batch import Readout
from strata_jax.scheduling.request import Update
from strata_jax.training import head, trainer
from strata_jax.training.head import Recipe
from strata_jax.training.material import Material
from strata_jax.training.recording import Recordings, gather
from strata_jax.training.trainer import Assessment, assess
from strata_jax.training.workspace import Recording, Role, Workspace
from strata_jax.weights.model_file import read_shard

_ANSWER_TOKENS = 224  # many short answers vary more than a few long ones
_SAMPLING = Options(max_tokens=_ANSWER_TOKENS, temperature=0.7, min_p=0.05)
_GREEDY = Options(max_tokens=_ANSWER_TOKENS)
_QUEUED_PER_SLOT = 3  # answers end out of order, and only the oldest is waited for
_GATHERING_SHARE = 0.6  # of the time


class Teacher:
    """The model that a head is fitted to. It answers prompts or reads text, and gives the rows that it made."""

    def __init__(self, config: Config, material: Material) -> None:
        # A readout takes nothing from the prefix cache, and a window's rows are better spent on more sequences.
        self._text, self._runtime = start(config.replace(draft="none", prefix_cache=0))
        self._material, self.device = material, self._runtime.devices[-1][0]
        self._check_prompts()

    def _check_prompts(self) -> None:
        """Try the longest prompt now, since it is the likeliest not to fit."""
        longest = max(self._material.held_out + self._material.training, key=len)
        try:
            self._ticket(longest, _GREEDY)
        except StrataError as error:
            raise StrataError(f"cannot use the prompt {longest[:40]!r}: {error}") from None

    def run_held_out(self) -> Recordings:
        """The rows of the held-out material, answered greedily, as a request is by default."""
        return self._run(self._ticket(item, _GREEDY) for item in self._material.held_out)

    def run_training(self, start: int) -> Recordings:
        """The rows of the training material from `start` on, sampled, since greedy answers repeat themselves."""
        items = enumerate(self._material.training[start:], start)
        return self._run(self._ticket(item, _SAMPLING.replace(seed=seed)) for seed, item in items)

    def _ticket(self, item: str, options: Options) -> Ticket:
        text = self._text
        if self._material.is_text:
            ids = text_ids(text, item)[: text.context - 1]
            options = Options(max_tokens=1)
        else:
            ids = prompt_ids(text, item, options)
        return Generation(
            text, self._runtime, ids, options, streamed=False, readout=Readout("features")
        ).ticket

    def _run(self, tickets: Iterable[Ticket]) -> Recordings:
        """Yield each ticket's rows as it ends. Enough are queued behind it that no slot stands empty."""
        runtime, tickets = self._runtime, iter(tickets)
        queued: collections.deque[Ticket] = collections.deque()
        try:
            while True:
                more = list(itertools.islice(tickets, _QUEUED_PER_SLOT * runtime.plan.slots - len(queued)))
                queued += more
                runtime.submit(more)
                if not queued:
                    return
                last = runtime.last_update(queued[0])
                yield _recording(queued.popleft().request.prompt, last)
        finally:
            for ticket in queued:
                runtime.cancel(ticket)

    def close(self) -> None:
        self._runtime.close()


def _recording(prompt: np.ndarray, last: Update) -> Recording:
    """The rows of a finished request. A prompt's last token runs in a window, and an answer's last is never run."""
    assert last.summary
    hidden = np.concatenate(last.summary.arrays)
    tokens = np.array([*prompt, *(token.id for token in last.tokens)], np.int32)[: len(hidden)]
    roles = np.where(np.arange(len(hidden)) < len(prompt) - 1, Role.PROMPT, Role.GENERATED).astype(np.int8)
    return Recording(tokens, hidden, roles)


def _is_a_head(path: Path) -> bool:
    try:
        return (
            path.is_file()
            and read_shard(path).metadata.get("general.architecture") == draft_head.ARCHITECTURE
        )
    except StrataError:
        return False


def _check_replaceable(output: Path) -> None:
    """Let only an earlier head be replaced, which rules out the model and every input."""
    if output.exists() and not _is_a_head(output):
        raise StrataError(
            f"{output} exists and is not a fitted head, so it is not replaced; choose another output"
        )


def fit(config: Config, material: Material, output: Pathlike, seconds: float, recipe: Recipe) -> Assessment:
    """Fit a head and write it. `seconds` are for gathering and training, in this run and those it resumes."""
    _check_replaceable(user_path(output))
    config = config.replace(mtp=None)  # a config file may already name the head that is to be made
    with writing.staging(output) as area:
        file, model = read_weights(config)
        if model.mtp:
            raise StrataError(f"{file.path} has an MTP block of its own, so it needs no fitted head")
        workspace = Workspace(area.target, model, material.digest())
        if workspace.manifest.parts:
            say(f"resuming from {workspace.folder}")
        with contextlib.closing(Teacher(config, material)) as teacher:
            if not workspace.has_state:
                gather(teacher, workspace, _GATHERING_SHARE * seconds)
        data, held_out = Recording.joined(workspace.training()), workspace.held_out()
        role = Role.PROMPT if material.is_text else Role.GENERATED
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
        _check_replaceable(area.target)  # much time has passed
        head.write(area.folder / "head", params, recipe, data.ranked_tokens(), model, file.path.name)
        writing.publish(area.folder / "head", area.target)
        workspace.remove()
    return found

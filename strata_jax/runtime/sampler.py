"""Reading the last stage's rows: choosing a window's tokens, and the readouts that inspection gets."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Float16, Int, Int32

from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError
from strata_jax.drafting.drafters import Propose
from strata_jax.drafting.policy import Tokens
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.reference.sampling import (
    IN_ANSWER,
    IN_PROMPT,
    SamplerSettings,
    draw_table,
    open_masks,
)
from strata_jax.kernels.rows import WINDOW, Rows
from strata_jax.models.layers.block import Connection, Residual
from strata_jax.models.model import Output
from strata_jax.runtime.draws import HostDraw
from strata_jax.runtime.pipeline import Handover
from strata_jax.runtime.programs import jit_for
from strata_jax.runtime.stage import Stage, first_copy
from strata_jax.scheduling.batch import Entry, Finish, Sampled, Texts, Token, TopLogprobs
from strata_jax.text.guide import Guide


class Sampling(NamedTuple):
    """How one sequence's tokens are drafted, chosen and turned into text. The scheduler never sees it."""

    settings: SamplerSettings
    seed: int
    prompt_length: int
    detokenize: Callable[[int], tuple[Texts | None, Finish | None]]  # gets each final token once, in order
    top: int = 0  # how many of the likeliest tokens to give at each step
    processor: Callable[[list[int], Array], Array] | None = None
    guide: Guide | None = None
    drafters: Mapping[str, Propose] = {}


def first_rows(entries: Sequence[Entry]) -> Iterator[tuple[int, Entry]]:
    """Pair the index of each entry's first row in the batch with that entry."""
    return zip(itertools.accumulate((entry.length for entry in entries), initial=0), entries, strict=False)


def top_logprobs(logits: Float[np.ndarray, " V"], token: int, logprob: float, count: int) -> TopLogprobs:
    """The likeliest tokens, measured from one whose log-probability is known, so that the two agree."""
    count = min(count, len(logits))
    least = np.partition(logits, -count)[-count]
    ids = np.flatnonzero(logits >= least)
    ids = ids[np.argsort(-logits[ids], kind="stable")[:count]]  # ties go by id
    logprobs = logits[ids].astype(float) - float(logits[token]) + logprob
    return tuple(zip(ids.tolist(), logprobs.tolist(), strict=True))


@jax.jit
def _logprobs(logits: Float[Array, "T V"], following: Int[Array, " T"]) -> Float[Array, " T"]:
    return logits[jnp.arange(len(logits)), following] - jax.nn.logsumexp(logits, axis=1)


@functools.cache
def _features_program(kernels: Kernels) -> Any:
    def features(connection: Connection, hidden: Residual, rows: Rows) -> Float16[Array, "T d"]:
        x, _ = connection(hidden, rows, kernels)
        largest = np.finfo(np.float16).max
        return x.clip(-largest, largest).astype(np.float16)

    return jit_for(kernels, features)


def read_features(hidden: Residual, rows: Rows, last: Stage) -> Float16[np.ndarray, "T d"]:
    """What the output matrix takes for each row of a batch."""
    head, hidden = first_copy((last.head, hidden))
    return np.asarray(_features_program(last.kernels)(head.connection, hidden, rows))


def read_chunk(entry: Entry, rows: Rows, handover: Handover, last: Stage) -> Any:
    """The readout of a prefill chunk's live rows, as host arrays."""
    readout = entry.readout
    assert readout
    if readout.kind == "hidden":
        return np.stack(handover.kept)
    if readout.kind == "routing":
        return [np.concatenate(layers) for layers in zip(*handover.routing, strict=True)]
    logits = last.logits(handover.hidden, rows)
    if readout.kind == "logits":
        return np.asarray(logits)[: entry.length].copy()
    following = entry.tokens.take(entry.start + 1 + np.arange(len(logits)), mode="clip")
    logprobs = np.asarray(_logprobs(logits, following))[: entry.length].copy()
    if not readout.top:
        return logprobs, [()] * len(logprobs)
    live = zip(np.asarray(logits), following, logprobs.tolist(), strict=False)
    return logprobs, [top_logprobs(*row, readout.top) for row in live]


def seen_counts(sampling: Sampling, tokens: Tokens, vocabulary: int) -> Int32[np.ndarray, " V"]:
    """What the penalties know of each token, as `Draw.seen`."""
    seen = np.zeros(vocabulary, np.int32)
    seen[tokens[: sampling.prompt_length]] = IN_PROMPT
    np.add.at(seen, tokens[sampling.prompt_length :], np.int32(IN_ANSWER))
    return seen


class Sampler:
    """Chooses the tokens of a window's sequences, together for all that have no logits processor."""

    def __init__(self, stage: Stage, vocabulary: int) -> None:
        self._stage, self._vocabulary = stage, vocabulary

    def _draw(self, sampling: Sampling, tokens: Tokens, start: int, row: int) -> HostDraw:
        """The request for the token after each of `tokens[start:]`, whose logits begin at `row`.

        The noise is counted by a token's index in its sequence, whatever its rotary position.
        """
        window, settings, allowed = tokens[start:].tolist(), sampling.settings, None
        if sampling.guide:
            masks = open_masks(self._vocabulary)
            allowed = masks if sampling.guide.restrict(tokens, masks[: len(window)].view(np.uint32)) else None
        seen = seen_counts(sampling, tokens[: start + 1], self._vocabulary) if settings.penalize else None
        table = draw_table(
            settings, seed=sampling.seed, first=row, start=start, window=window, is_masked=allowed is not None
        )
        return HostDraw(table, seen, allowed)

    def _draws(
        self, entries: Sequence[Entry], samplings: Mapping[int, Sampling]
    ) -> Iterator[tuple[int, HostDraw]]:
        """The index and the draw of each entry that samples with no logits processor."""
        for index, (row, entry) in enumerate(first_rows(entries)):
            if entry.samples and not samplings[entry.sequence].processor:
                yield index, self._draw(samplings[entry.sequence], entry.tokens, entry.start, row)

    def fused(self, entries: Sequence[Entry], samplings: Mapping[int, Sampling]) -> dict[int, HostDraw]:
        """The draws that the stage's own program takes, by the index of their entry."""
        return dict(self._draws(entries, samplings)) if self._stage.samples else {}

    def sample(
        self,
        entries: Sequence[Entry],
        samplings: Mapping[int, Sampling],
        output: Output,
        fused: Iterable[int],
    ) -> dict[int, Sampled]:
        """The final tokens of each of a window's entries that samples, by its sequence."""
        assert output.logits is not None
        logits = self._stage.own_copy(output.logits)
        drawn: dict[int, Any] = {} if output.drawn is None else dict(zip(fused, output.drawn, strict=False))
        if not self._stage.samples:
            drawn = {
                i: self._stage.sample(logits, logits, draw) for i, draw in self._draws(entries, samplings)
            }
        sampled = {}
        for index, (row, entry) in enumerate(first_rows(entries)):
            if not entry.samples:
                continue
            sampling = samplings[entry.sequence]
            choices: Iterable[Sequence[float]]
            if sampling.processor:
                choices = self._processed_choices(entry, sampling, logits, row)
            else:
                choices = zip(*drawn[index][:, : entry.length].tolist(), strict=True)
            sampled[entry.sequence] = _accept(entry, sampling, choices, logits, row)
        return sampled

    def _processed_choices(
        self, entry: Entry, sampling: Sampling, raw: Float[Array, "T V"], first: int
    ) -> Iterator[Sequence[float]]:
        """Each row's token and log-probability, made on demand so that a processor never sees a rejected draft."""
        if len(raw) > WINDOW:  # each step copies all the rows
            skipped = min(first, len(raw) - WINDOW)
            raw, first = lax.dynamic_slice_in_dim(raw, skipped, WINDOW), first - skipped
        for row, position in enumerate(range(entry.start, entry.stop), first):
            tokens = entry.tokens[: position + 1]
            logits = raw.at[row].set(_processed(sampling, tokens, raw[row]))
            drawn = self._stage.sample(raw, logits, self._draw(sampling, tokens, position, row))
            yield drawn[:, 0].tolist()


def _accept(
    entry: Entry,
    sampling: Sampling,
    choices: Iterable[Sequence[float]],
    logits: Float[Array, "T V"],
    first: int,
) -> Sampled:
    """Take an entry's choices as far as serial decoding would get, and turn them into text."""
    tokens: list[Token] = []
    try:
        for row, (chosen, logprob) in enumerate(choices):
            token, position = int(chosen), entry.start + row + 1
            if token < 0:
                return Sampled(tokens, _why_no_token(sampling.guide, position))
            top = (
                top_logprobs(np.asarray(logits)[first + row], token, logprob, sampling.top)
                if sampling.top
                else ()
            )
            tokens.append(Token(token, logprob, top, *sampling.detokenize(token)))
            if tokens[-1].finish or position == entry.stop or token != entry.tokens[position]:
                break
    except BaseException as error:  # of a logits processor, which must not end other sequences
        return Sampled(tokens, error)
    return Sampled(tokens)


def _why_no_token(guide: Guide | None, position: int) -> BaseException | None:
    """The error for a position that got no token, or None if its mask was only late."""
    if guide and guide.missing and guide.missing.position == position:
        return guide.missing.error
    return StrataError(
        f"the logits for position {position} are not finite: the model file may hold a NaN, "
        "a Steer may be too large, or a logits_processor left no token"
    )


def _processed(
    sampling: Sampling, tokens: Tokens, logits: Float[Array, " V"]
) -> Float[Array | np.ndarray, " V"]:
    assert sampling.processor
    with jax_settings.unpinned():
        changed = sampling.processor(tokens.tolist(), logits)
    if getattr(changed, "shape", None) != logits.shape:
        raise StrataError(
            f"logits_processor must return an array of shape {logits.shape}, not {changed!r:.60}"
        )
    return changed if changed.dtype == logits.dtype else np.asarray(changed, logits.dtype)

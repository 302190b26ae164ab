"""Reading the last stage's rows: choosing a window's tokens, and what inspection gets for a chunk."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError
from strata_jax.kernels.reference.sampling import IN_ANSWER, IN_PROMPT, Draw, Masks, open_masks
from strata_jax.kernels.rows import Rows
from strata_jax.models.model import Output
from strata_jax.runtime.pipeline import Parcel
from strata_jax.runtime.stage import Stage, first_copy
from strata_jax.scheduling.batch import Entry, Readout, SampledTokens, Sampling, Tokens, TopLogprobs
from strata_jax.text.guide import Missing


@jax.jit
def _log_chances(logits: Float[Array, "T V"], following: Int[Array, " T"]) -> Float[Array, " T"]:
    return logits[jnp.arange(len(logits)), following] - jax.nn.logsumexp(logits, axis=1)


def likeliest(logits: Float[np.ndarray, " V"], token: int, logprob: float, count: int) -> TopLogprobs:
    """They are measured from a token whose log-probability is known, so that the two agree. Ties go by id."""
    count = min(count, len(logits))
    least = np.partition(logits, -count)[-count]
    ids = np.flatnonzero(logits >= least)
    ids = ids[np.argsort(-logits[ids], kind="stable")[:count]]
    logprobs = logits[ids].astype(float) - float(logits[token]) + logprob
    return tuple(zip(ids.tolist(), logprobs.tolist(), strict=True))


def read_out(readout: Readout, entry: Entry, rows: Rows, parcel: Parcel, last: Stage) -> Any:
    """Host arrays, for the live rows."""
    if readout.kind == "hidden":
        return np.stack(parcel["kept"])
    if readout.kind == "routing":
        return [np.concatenate(layers) for layers in zip(*parcel["routing"], strict=True)]
    logits = last.logits(parcel["hidden"], rows)
    if readout.kind == "logits":
        return np.asarray(logits)[: entry.run.length].copy()
    following = entry.tokens.take(entry.run.start + 1 + np.arange(len(logits)), mode="clip")
    logprobs = np.asarray(_log_chances(logits, following))[: entry.run.length].copy()
    if not readout.top:
        return logprobs, [()] * len(logprobs)
    live = zip(np.asarray(logits), following, logprobs.tolist(), strict=False)
    return logprobs, [likeliest(*row, readout.top) for row in live]


class Sampler:
    def __init__(self, stage: Stage, vocabulary: int) -> None:
        self._stage, self._vocabulary = stage, vocabulary
        idle = Draw.of_no_row(vocabulary)
        self._nothing_seen, self._all_allowed = jax.device_put((idle.seen, idle.allowed), stage.device)

    def _seen(self, sampling: Sampling, tokens: Tokens) -> Int[Array, " V"]:
        if not sampling.settings.penalize:
            return self._nothing_seen
        seen = np.zeros(self._vocabulary, np.int32)
        seen[tokens[: sampling.prompt_length]] = IN_PROMPT
        np.add.at(seen, tokens[sampling.prompt_length :], IN_ANSWER)
        return jax.device_put(seen, self._stage.device)

    def _masks(self, sampling: Sampling, tokens: Tokens, rows: int) -> Masks | None:
        """For the token after each of the last `rows` tokens."""
        if not sampling.guide:
            return None
        masks = open_masks(self._vocabulary)
        is_narrowed = sampling.guide.restrict(tokens, masks[:rows].view(np.uint32))
        return jax.device_put(masks, self._stage.device) if is_narrowed else None

    def _draw(self, sampling: Sampling, tokens: Tokens, start: int, row: int) -> Draw:
        """For the token after each of `tokens[start:]`, whose logits begin at `row`."""
        seen, window = self._seen(sampling, tokens[: start + 1]), tokens[start:].tolist()
        masks = self._masks(sampling, tokens, len(window))
        return Draw.of(
            sampling.settings,
            seen,
            self._all_allowed if masks is None else masks,
            seed=sampling.seed,
            first=row,
            start=start,
            window=window,
            is_masked=masks is not None,
        )

    def fused(self, first: Entry) -> Draw | None:
        """What lets the stage's own program choose for a window's first entry, if it can."""
        if first.sampling is None or first.sampling.processor or not self._stage.samples:
            return None
        return self._draw(first.sampling, first.tokens, first.run.start, 0)

    def choose(self, entries: Sequence[Entry], output: Output) -> dict[int, SampledTokens]:
        """For each of a window's entries that samples, by its sequence."""
        assert output.logits is not None
        logits = first_copy(output.logits)
        rows = itertools.accumulate((entry.run.length for entry in entries), initial=0)
        sampled = {row: entry for entry, row in zip(entries, rows, strict=False) if entry.sampling}
        drawn: dict[int, Any] = {} if output.drawn is None else {0: output.drawn}  # by way of `fused`
        draws = {
            row: self._draw(entry.sampling, entry.tokens, entry.run.start, row)
            for row, entry in sampled.items()
            if entry.sampling and not entry.sampling.processor and row not in drawn
        }
        if draws:
            drawn |= zip(draws, self._stage.sample(logits, logits, list(draws.values())), strict=True)
        return {
            entry.sequence: self._choices(entry, logits, row, drawn.get(row))
            for row, entry in sampled.items()
        }

    def _choices(
        self, entry: Entry, logits: Float[Array, "W V"], row: int, drawn: Float[np.ndarray, "2 W"] | None
    ) -> SampledTokens:
        """For an entry whose rows begin at `row`."""
        sampling = entry.sampling
        assert sampling
        if drawn is None:
            choices = self._one_by_one(entry, logits, row)
        else:
            tokens, logprobs = drawn[:, : entry.run.length]
            choices = SampledTokens(tokens.astype(int).tolist(), logprobs.tolist())
        if sampling.guide and not choices.error:
            choices = _explained(choices, entry.run.start, sampling.guide.missing)
        if sampling.top:
            rows = zip(np.asarray(logits)[row:], choices.tokens, choices.logprobs, strict=False)
            choices = choices._replace(likeliest=[likeliest(*each, sampling.top) for each in rows])
        return choices

    def _one_by_one(self, entry: Entry, raw: Float[Array, "W V"], first: int) -> SampledTokens:
        """So a logits processor never sees a draft that is rejected."""
        assert entry.sampling
        choices = SampledTokens([], [])
        for row, position in enumerate(range(entry.run.start, len(entry.tokens)), first):
            tokens = entry.tokens[: position + 1]
            if choices.tokens and choices.tokens[-1] != tokens[-1]:
                break
            try:
                logits = raw.at[row].set(_processed(entry.sampling, tokens, raw[row]))
                (drawn,) = self._stage.sample(
                    raw, logits, [self._draw(entry.sampling, tokens, position, row)]
                )
            except BaseException as error:  # the user's code, which must not end other sequences
                return SampledTokens([*choices.tokens, -1], choices.logprobs, error)
            token, logprob = drawn[:, 0].tolist()
            choices.tokens.append(int(token))
            choices.logprobs.append(logprob)
        return choices


def _explained(choices: SampledTokens, start: int, missing: Missing | None) -> SampledTokens:
    """Where the guide left a row with no token, they get its error, or end before that row if its mask is late."""
    row = missing.position - start - 1 if missing else -1
    if not (missing and 0 <= row < len(choices.tokens)) or -1 in choices.tokens[:row]:
        return choices
    if missing.error:
        return choices._replace(error=missing.error)
    return SampledTokens(choices.tokens[:row], choices.logprobs[:row])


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

"""What inspection gets for the rows of a chunk."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.decoding.batch import Entry, Readout, TopLogprobs
from strata_jax.decoding.pipeline import Parcel
from strata_jax.decoding.stage import Stage
from strata_jax.ops.rows import Rows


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

"""What inspection gets for the rows of a chunk."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.decoding.batch import Entry, Readout
from strata_jax.decoding.pipeline import Parcel
from strata_jax.decoding.stage import Stage
from strata_jax.ops.rows import Rows


@jax.jit
def _log_chances(logits: Float[Array, "T V"], following: Int[Array, " T"]) -> Float[Array, " T"]:
    return logits[jnp.arange(len(logits)), following] - jax.nn.logsumexp(logits, axis=1)


def read_out(readout: Readout, entry: Entry, rows: Rows, parcel: Parcel, last: Stage) -> Any:
    """Host arrays, for the live rows."""
    if readout.kind == "hidden":
        return np.stack(parcel["kept"])
    if readout.kind == "routing":
        return [np.concatenate(layers) for layers in zip(*parcel["routing"], strict=True)]
    found = last.logits(parcel["hidden"], rows)
    if readout.kind == "logprobs":
        following = entry.tokens.take(entry.run.start + 1 + np.arange(len(found)), mode="clip")
        found = _log_chances(found, following)
    return np.asarray(found)[: entry.run.length].copy()

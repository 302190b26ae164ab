"""The log-probabilities of several continuations of one prompt."""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from strata_jax.api.inspection import on_device
from strata_jax.api.prompts import continuation_ids, listed
from strata_jax.api.runtime import Runtime
from strata_jax.api.turn import Snapshot
from strata_jax.base.errors import StrataError
from strata_jax.decoding.batch import Readout
from strata_jax.decoding.edits import Edits
from strata_jax.scheduling.request import Export, Origin, Request


def _joined(runtime: Runtime, prompt: list[int], continuation: Any, index: int) -> np.ndarray:
    try:
        ids = continuation_ids(runtime, continuation)
    except StrataError as error:
        raise StrataError(f"continuation {index}: {error}") from None
    if not ids:
        raise StrataError(f"continuation {index} is empty")
    length = len(prompt) + len(ids)
    if length > runtime.context:
        raise StrataError(
            f"the prompt and continuation {index} have {length} tokens, but context is {runtime.context}; "
            "shorten them or raise context"
        )
    return np.array(prompt + ids, np.int32)


def _state_of(runtime: Runtime, prompt: list[int], edits: Edits | None) -> Origin | None:
    """Before the last token, whose row scores a continuation's first.

    It is held here, since the prefix cache may be off, and may drop anything.
    """
    length = len(prompt) - 1
    if length == 0:
        return None
    summary = runtime.run(Request(prompt=np.array(prompt, np.int32), task=Export(length), edits=edits))
    snapshot = Snapshot(parent=None, length=length, saved=summary.arrays[0])
    return Origin(snapshot.number, length, snapshot.whole)


def score(runtime: Runtime, prompt: list[int], continuations: Any, edits: Edits | None) -> Float[Array, " n"]:
    each = listed(continuations, "continuations")
    texts = [_joined(runtime, prompt, continuation, index) for index, continuation in enumerate(each)]
    origin = _state_of(runtime, prompt, edits) if texts else None
    readout = Readout("logprobs")
    requests = [
        Request(prompt=text, task=readout, label=repr(readout), origin=origin, edits=edits) for text in texts
    ]
    rows = (np.concatenate([own for own, _ in summary.arrays]) for summary in runtime.run_all(requests))
    # Nothing follows the last row.
    return on_device(np.array([logprobs[:-1].sum(dtype=float) for logprobs in rows], np.float32))

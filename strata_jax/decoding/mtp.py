"""Running the MTP block, on the first device of the last stage."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from strata_jax.decoding.stage import Stage, first_copy, jit_for, zeros
from strata_jax.models import state as states
from strata_jax.models.block import Head, Residual
from strata_jax.models.mtp import Mtp, MtpState
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows, Run
from strata_jax.placement.devices import sharding


@functools.cache
def _programs(kernels: Kernels) -> tuple[Any, Any]:
    def follow(mtp: Mtp, state: MtpState, tokens: QuantizedArray, main: Residual, rows: Rows) -> MtpState:
        return mtp.follow(tokens, main, state, rows, kernels)[1]

    def draft(
        mtp: Mtp,
        state: MtpState,
        head: Head,
        tokens: QuantizedArray,
        own: Residual,
        chained: Array,
        rows: Rows,
        wanted: Rows,
    ) -> tuple[MtpState, Residual, Array]:
        h, state = mtp.draft(tokens, own, chained, state, rows, kernels)
        return state, h, mtp.logits(h, head, wanted, kernels)[0]

    return jit_for(kernels, follow, donate_argnames="state"), jit_for(kernels, draft, donate_argnames="state")


@jax.jit
def _best(logits: Array) -> tuple[Array, Array]:
    return jnp.argmax(logits), 1 / jnp.exp(logits - logits.max()).sum()


class MtpRunner:
    """Drafts write entries ahead of the main model. `follow` overwrites them as it gets there."""

    def __init__(self, mtp: Mtp, table: QuantizedArray, stage: Stage) -> None:
        self._mtp, self._table, self._head = mtp, table, first_copy(stage.part.head)
        self._follow, self._draft = _programs(stage.kernels)
        self._where = sharding([stage.device])
        self._nothing = jax.device_put(np.zeros((1, *mtp.hidden_norm.weight.shape), np.float32), self._where)
        self.state: Any = None

    def allocate(self, capacity: states.Capacity) -> None:
        self.state = None
        self.state = zeros(jax.eval_shape(functools.partial(self._mtp.new_state, capacity)), self._where)

    def follow(self, tokens: Int[np.ndarray, " T"], hidden: Residual, rows: Rows) -> None:
        self.state = self._follow(self._mtp, self.state, self._table[tokens], first_copy(hidden), rows)

    def logits(
        self, token: int, position: int, own: Residual | None, *, wanted: bool = True
    ) -> tuple[Residual, Array]:
        """Enter one token, after the main model's last row or after this block's `own`."""
        rows, head_rows = (Rows.of([Run(position, count, position)], 1) for count in (1, int(wanted)))
        before = self._nothing if own is None else own
        self.state, own, logits = self._draft(
            self._mtp,
            self.state,
            self._head,
            self._table[[token]],
            before,
            np.bool_(own is not None),
            rows,
            head_rows,
        )
        return own, logits

    def propose(
        self, tokens: Int[np.ndarray, " length"], verified: int, limit: int, floor: float
    ) -> list[int]:
        """Up to `limit` tokens after `tokens`, of which the main model has run the first `verified`."""
        own, drafts = None, []
        for position in range(verified, len(tokens) - 1):  # windows in flight: their tokens are given
            own, _ = self.logits(tokens[position], position, own, wanted=False)
        token = tokens[-1]
        for position in range(len(tokens) - 1, len(tokens) - 1 + limit):
            own, logits = self.logits(token, position, own)
            token, chance = jax.device_get(_best(logits))
            if not chance >= floor:
                break
            drafts.append(int(token))
        return drafts

    def save(self, since: int, length: int) -> states.Saved:
        return states.save(self.state, "mtp", since, length)

    def load(self, saved: states.Saved, length: int) -> None:
        """A state that was saved without MTP leaves stale entries, which only make worse drafts."""
        if any(key.startswith("mtp") for key in saved):
            self.state = jax.device_put(states.load(self.state, "mtp", saved, length), self._where)

"""Running the MTP block, on the first device of the last stage."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from strata_jax.decoding.device_state import DeviceState
from strata_jax.decoding.flat import Flat
from strata_jax.decoding.programs import jit_for
from strata_jax.decoding.stage import Stage, first_copy
from strata_jax.models.block import Head, Residual
from strata_jax.models.mtp import Mtp, MtpState
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import PageTable, Rows, Run
from strata_jax.placement.devices import sharding

_State = Flat[list[MtpState]]  # of the one block


@functools.cache
def _programs(kernels: Kernels) -> tuple[Any, Any]:
    def follow(mtp: Mtp, state: _State, tokens: QuantizedArray, main: Residual, rows: Rows) -> _State:
        _, after = mtp.follow(tokens, main, state.tree[0], rows, kernels)
        return Flat.of([after])

    def draft(
        mtp: Mtp,
        state: _State,
        head: Head,
        tokens: QuantizedArray,
        own: Residual,
        chained: Array,
        rows: Rows,
        wanted: Rows,
    ) -> tuple[_State, Residual, Array]:
        h, after = mtp.draft(tokens, own, chained, state.tree[0], rows, kernels)
        return Flat.of([after]), h, mtp.logits(h, head, wanted, kernels)[0]

    return jit_for(kernels, follow, donate_argnames="state"), jit_for(kernels, draft, donate_argnames="state")


@jax.jit
def _best(logits: Array) -> tuple[Array, Array]:
    return jnp.argmax(logits), 1 / jnp.exp(logits - logits.max()).sum()


class MtpRunner:
    """Drafts write entries ahead of the main model. `follow` overwrites them as it gets there."""

    def __init__(self, mtp: Mtp, table: QuantizedArray, stage: Stage) -> None:
        self._mtp, self._table, self._head = mtp, table, first_copy(stage.part.head)
        self._follow, self._draft = _programs(stage.kernels)
        where = sharding([stage.device])
        self._nothing = jax.device_put(np.zeros((1, *mtp.hidden_norm.weight.shape), np.float32), where)
        self.state = DeviceState({"mtp": mtp}, [stage.device], stage.kernels)

    def follow(self, tokens: Int[np.ndarray, " T"], hidden: Residual, rows: Rows) -> None:
        operands = self._table[tokens], first_copy(hidden), rows
        self.state.arrays = self._follow(self._mtp, self.state.arrays, *operands)

    def logits(
        self,
        token: int,
        position: int,
        own: Residual | None,
        slot: int,
        pages: PageTable,
        *,
        wanted: bool = True,
    ) -> tuple[Residual, Array]:
        """Enter one token, after the main model's last row or after this block's `own`."""
        rows = Rows.of([Run(position, 1, position, slot)], 1, pages=pages)
        head_rows = Rows.of([Run(position, int(wanted), position)], 1)
        before = self._nothing if own is None else own
        self.state.arrays, own, logits = self._draft(
            self._mtp,
            self.state.arrays,
            self._head,
            self._table[[token]],
            before,
            np.bool_(own is not None),
            rows,
            head_rows,
        )
        return own, logits

    def propose(
        self,
        tokens: Int[np.ndarray, " length"],
        verified: int,
        limit: int,
        floor: float,
        slot: int,
        pages: PageTable,
    ) -> list[int]:
        """Up to `limit` tokens after `tokens`, of which the main model has run the first `verified`.

        `pages` must have the sequence's own pages for the first `len(tokens) + limit - 1` positions.
        """
        own, drafts = None, []
        for position in range(verified, len(tokens) - 1):  # windows in flight: their tokens are given
            own, _ = self.logits(tokens[position], position, own, slot, pages, wanted=False)
        token = tokens[-1]
        for position in range(len(tokens) - 1, len(tokens) - 1 + limit):
            own, logits = self.logits(token, position, own, slot, pages)
            token, chance = jax.device_get(_best(logits))
            if not chance >= floor:
                break
            drafts.append(int(token))
        return drafts

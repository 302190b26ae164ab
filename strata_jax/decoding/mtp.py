"""The MTP block as a source of drafts, on the first device of the last stage."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from strata_jax.decoding.device_state import DeviceState
from strata_jax.decoding.drafters import Lead, Proposal, Source
from strata_jax.decoding.flat import Flat
from strata_jax.decoding.programs import jit_for
from strata_jax.decoding.stage import Stage, first_copy
from strata_jax.models.block import Head, Residual
from strata_jax.models.model import Model
from strata_jax.models.mtp import Mtp, MtpState
from strata_jax.models.state import DRAFTING
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows, Run
from strata_jax.placement import weights
from strata_jax.placement.devices import sharding
from strata_jax.placement.sizes import active_bytes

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


class MtpDrafter(Source):
    """Drafts write entries ahead of the main model. `follow` overwrites them as it gets there."""

    state: DeviceState

    def __init__(self, model: Model, stage: Stage, floor: float) -> None:
        """It stops at a draft to which it gives a chance below `floor`."""
        assert model.mtp
        self._mtp = mtp = weights.place(model.mtp, [stage.device], stage.kernels)
        self._table, self._head = model.mtp_tokens or model.tokens, first_copy(stage.part.head)
        self._stage, self._floor = stage, floor
        # A draft reads the head and one layer; a window reads the head and all of them.
        head, layer = model.head.output.weight.nbytes, active_bytes(model.blocks[-1])
        self.cost = (head + layer) / (head + len(model.blocks) * layer)
        self._follow, self._draft = _programs(stage.kernels)
        where = sharding([stage.device])
        self._nothing = jax.device_put(np.zeros((1, *mtp.hidden_norm.weight.shape), np.float32), where)
        self.state = DeviceState({DRAFTING: mtp}, [stage.device], stage.kernels)

    def follow(self, tokens: Int[np.ndarray, " T"], hidden: Residual, rows: Rows) -> None:
        operands = self._table[tokens], first_copy(hidden), rows
        self.state.arrays = self._follow(self._mtp, self.state.arrays, *operands)

    def _enter(
        self, token: int, position: int, own: Residual | None, lead: Lead, *, wanted: bool = True
    ) -> tuple[Residual, Array]:
        """One token, after the main model's last row or after this block's `own`. Gives its logits if `wanted`."""
        rows = Rows.of([Run(position, 1, position, lead.slot)], 1, pages=lead.pages)
        head_rows = Rows.of([Run(position, int(wanted), position)], 1)
        before = self._nothing if own is None else own
        operands = self._head, self._table[[token]], before, np.bool_(own is not None), rows, head_rows
        self.state.arrays, own, logits = self._draft(self._mtp, self.state.arrays, *operands)
        return own, logits

    def propose(self, lead: Lead, limit: int) -> Proposal:
        own, drafts, last = None, [], len(lead.tokens) - 1
        with self._stage.running():
            for position in range(lead.verified, last):  # windows in flight: their tokens are given
                own, _ = self._enter(lead.tokens[position], position, own, lead, wanted=False)
            token = lead.tokens[last]
            for position in range(last, last + limit):
                own, logits = self._enter(token, position, own, lead)
                token, chance = jax.device_get(_best(logits))
                if not chance >= self._floor:
                    break
                drafts.append(int(token))
        return Proposal(drafts, "mtp")

"""The MTP block as a source of drafts, on the first device of the last stage."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from strata_jax.drafting.drafters import DraftSource, Lead, Proposal
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.rows import WINDOW, Rows, Run
from strata_jax.models.draft_vocabulary import Ids, Shortlist
from strata_jax.models.layers.basic import Linear
from strata_jax.models.layers.block import Head, Residual
from strata_jax.models.layers.mtp import Mtp, MtpState
from strata_jax.models.model import Model
from strata_jax.models.state import DRAFTING
from strata_jax.planning.devices import Device, bandwidth, sharding
from strata_jax.planning.footprint import active_bytes, nbytes
from strata_jax.residency import placement
from strata_jax.runtime.programs import Flat, jit_for
from strata_jax.runtime.stage import Stage, first_copy
from strata_jax.runtime.state import DeviceState
from strata_jax.scheduling.batch import Tokens


class Backlog(NamedTuple):
    """One window's worth, on the host."""

    tokens: Tokens
    hidden: Float[np.ndarray, "W *C d"]
    rows: Rows

    def joined(self, later: Self) -> Self | None:
        """None unless the two make one run. Rows that `later` runs again were rejected, and are dropped."""
        first, second = _only_run(self.rows), _only_run(later.rows)
        if not (first and second and first.sequence == second.sequence):
            return None
        kept = second.start - first.start
        if not 0 <= kept <= min(first.length, WINDOW - second.length):
            return None
        pages = self.rows.page_table
        if not np.array_equal(np.asarray(pages), np.asarray(later.rows.page_table)):
            return None
        return type(self)(
            np.concatenate([self.tokens[:kept], later.tokens[: WINDOW - kept]]),
            np.concatenate([self.hidden[:kept], later.hidden[: WINDOW - kept]]),
            Rows.of([first._replace(length=kept + second.length)], pages=pages),
        )


def join(windows: Iterable[Backlog]) -> list[Backlog]:
    """As few as have the same effect, in the same order."""
    backlogs: list[Backlog] = []
    for window in windows:
        if backlogs and (joined := backlogs[-1].joined(window)):
            backlogs[-1] = joined
        else:
            backlogs.append(window)
    return backlogs


def _only_run(rows: Rows) -> Run | None:
    fields = rows.on_host
    count = int(fields.count)
    if not count or fields.sequence[0] != fields.sequence[count - 1]:
        return None
    return Run(int(fields.position[0]), count, int(fields.settled[0]), int(fields.sequence[0]))


_NONE = np.zeros(0, np.int32)


class Scored(NamedTuple):
    ids: Ids  # of each logit
    context: Linear | None  # on the device: the rows that come after the common ones
    rare: Ids = _NONE  # the sequence's tokens that they were chosen from


class ScoredTokens:
    """Rows are gathered and uploaded only when a sequence has gained or lost a token."""

    def __init__(self, shortlist: Shortlist | None, vocabulary: int, stage: Stage) -> None:
        self._shortlist, self._stage = shortlist, stage
        self._by_slot: dict[int, Scored] = {}
        self.common = Scored(np.arange(vocabulary), None)  # for a sequence with no other tokens
        if shortlist:
            self.common = Scored(shortlist.ids(_NONE), self._upload(shortlist.context(_NONE)))

    def _upload(self, rows: Linear) -> Linear:
        placed: Linear = jax.device_put(self._stage.kernels.arrange(rows), sharding([self._stage.device]))
        return placed

    def of(self, lead: Lead) -> Scored:
        if not self._shortlist:
            return self.common
        rare, held = self._shortlist.rare(lead.tokens), self._by_slot.get(lead.slot, self.common)
        if not np.array_equal(rare, held.rare):
            own = self._shortlist.context_ids(rare)
            if not np.array_equal(own, self._shortlist.context_ids(held.rare)):
                held = Scored(self._shortlist.ids(own), self._upload(self._shortlist.context(own)))
            held = held._replace(rare=rare)
            self._by_slot[lead.slot] = held
        return held


_LAUNCH_S = 0.5e-3  # to start a program and fetch its result, once a window has emptied the caches

_Weights = Flat[tuple[Mtp, Head]]
_State = Flat[list[MtpState]]  # of the one block


class _Followed(NamedTuple):
    """Rows that the main model has run."""

    tokens: QuantizedArray
    hidden: Residual | np.ndarray
    rows: Rows


class _Ahead(NamedTuple):
    """One row that it has not."""

    tokens: QuantizedArray
    own: Residual
    chained: Bool[Array, ""]
    rows: Rows
    wanted: Rows  # live if the row is to be scored
    context: Linear | None


class _Entered(NamedTuple):
    own: Residual
    logits: Float[Array, " scored"]
    best: Float[Array, " 2"]  # its index among the logits, and its chance: one array, for one transfer


class _Step(NamedTuple):
    token: int
    own: Residual
    draft: tuple[int, float] | None  # the next token and its chance, if they were wanted


@functools.cache
def _programs(kernels: Kernels) -> tuple[Any, Any]:
    def follow(weights: _Weights, state: _State, followed: _Followed) -> _State:
        mtp, _ = weights.tree
        tokens, hidden, rows = followed
        _, after = mtp.follow(tokens, jnp.asarray(hidden), state.tree[0], rows, kernels)
        return Flat.of([after])

    def draft(weights: _Weights, state: _State, window: _Followed, ahead: _Ahead) -> tuple[_State, _Entered]:
        """Either part may have no live row."""
        mtp, head = weights.tree
        (before,) = follow(weights, state, window).tree
        h, after = mtp.draft(ahead.tokens, ahead.own, ahead.chained, before, ahead.rows, kernels)
        scorers = [mtp, mtp.replace(output=ahead.context)] if ahead.context else [mtp]
        logits = jnp.concatenate([scorer.logits(h, head, ahead.wanted, kernels)[0] for scorer in scorers])
        best = jnp.stack([jnp.argmax(logits), 1 / jnp.exp(logits - logits.max()).sum()])
        return Flat.of([after]), _Entered(h, logits, best)

    return jit_for(kernels, follow, donate_argnums=1), jit_for(kernels, draft, donate_argnums=1)


def _cost(model: Model, mtp: Mtp, context: Linear | None, device: Device) -> float:
    """The bytes that a draft reads, over those of a one-row window. Each also has a program to launch."""
    launch = _LAUNCH_S * 1e9 * bandwidth(device)  # as the bytes that could be read in that time
    output = mtp.output or model.head.output
    draft = active_bytes(mtp.block) + nbytes((mtp.join, mtp.connection, output, context))
    window = sum(map(active_bytes, model.blocks)) + nbytes(model.head)
    return (launch + draft) / (launch + window)


class MtpDrafter(DraftSource):
    """Drafts write entries ahead of the main model. `follow` overwrites them as it gets there."""

    state: DeviceState

    def __init__(self, model: Model, shortlist: Shortlist | None, stage: Stage, floor: float) -> None:
        """It stops at a draft to which it gives a chance below `floor`."""
        assert model.mtp
        self.on_host = model.mtp.replace(output=shortlist.common) if shortlist else model.mtp
        mtp = placement.place_layer(self.on_host, [stage.device], stage.kernels)
        self._weights: _Weights = Flat.sharing((mtp, first_copy(stage.part.head)))
        self._table = model.mtp_tokens or model.tokens
        self._scored = ScoredTokens(shortlist, model.tokens.shape[0], stage)
        self._stage, self._floor = stage, floor
        self.cost = _cost(model, self.on_host, self._scored.common.context, stage.device)
        self._follow, self._draft = _programs(stage.kernels)
        self.state = DeviceState({DRAFTING: mtp}, [stage.device], stage.kernels)

        # Operands that stand for nothing, and flags, are made once.
        final = model.head.connection.norm
        assert final
        self._no_tokens = self._table[np.zeros(WINDOW, np.int32)]
        self._no_hidden = np.zeros((WINDOW, *final.weight.shape), np.float32)
        where = sharding([stage.device])
        own = np.zeros((1, *mtp.hidden_norm.weight.shape), np.float32)  # a fitted head has just one stream
        self._no_own = jax.device_put(own, where)
        self._chained = jax.device_put({False: np.False_, True: np.True_}, where)
        dead, live = Rows.of([Run(0, 0, 0)], 1), Rows.of([Run(0, 1, 0)], 1)
        self._wanted = jax.device_put({False: dead, True: live}, where)

        self._waiting: list[tuple[Tokens, Residual, Rows]] = []  # windows that are still to be followed
        # The entries ahead of the main model, by slot and first position. A guess goes on from the last drafts.
        self._steps: dict[tuple[int, int], list[_Step]] = {}

    def follow(self, tokens: Tokens, hidden: Residual, rows: Rows) -> None:
        """Windows wait for the next draft, or until there are enough to share a program."""
        self._steps.clear()
        if rows.prefill:
            self.catch_up()
            chunk = _Followed(self._table[tokens], first_copy(hidden), rows)
            self.state.arrays = self._follow(self._weights, self.state.arrays, chunk)
            return
        self._waiting.append((tokens, hidden, rows))
        if len(self._waiting) == WINDOW:
            self.catch_up()

    def catch_up(self) -> None:
        if self._waiting and self.state.is_intact:
            self._follow_all(self._take_backlogs())
        self._waiting.clear()

    def _take_backlogs(self) -> list[Backlog]:
        waiting, self._waiting = self._waiting, []
        return join(Backlog(tokens, self._stage.fetch(hidden), rows) for tokens, hidden, rows in waiting)

    def _follow_all(self, backlogs: Sequence[Backlog]) -> None:
        for backlog in backlogs:
            no_row = Rows.of([], 1, pages=backlog.rows.page_table)
            self._run(backlog, 0, None, no_row, self._scored.common, wanted=False)

    def _run(
        self,
        backlog: Backlog | None,
        token: int,
        own: Residual | None,
        rows: Rows,
        scored: Scored,
        *,
        wanted: bool,
    ) -> _Entered:
        if backlog:
            window = _Followed(self._table[backlog.tokens], backlog.hidden, backlog.rows)
        else:
            window = _Followed(self._no_tokens, self._no_hidden, Rows.of([], pages=rows.page_table))
        ahead = _Ahead(
            tokens=self._table[token : token + 1],
            own=self._no_own if own is None else own,
            chained=self._chained[own is not None],
            rows=rows,
            wanted=self._wanted[wanted],
            context=scored.context,
        )
        entered: _Entered
        self.state.arrays, entered = self._draft(self._weights, self.state.arrays, window, ahead)
        return entered

    def _enter(
        self, token: int, position: int, own: Residual | None, lead: Lead, scored: Scored, *, wanted: bool
    ) -> _Entered:
        """One token, after the main model's last row or after this block's `own`. It is scored if `wanted`."""
        backlogs = self._take_backlogs()
        self._follow_all(backlogs[:-1])
        rows = Rows.of([Run(position, 1, position, lead.slot)], 1, pages=lead.pages)
        return self._run(backlogs[-1] if backlogs else None, token, own, rows, scored, wanted=wanted)

    def _best(self, entered: _Entered, scored: Scored) -> tuple[int, float]:
        index, chance = self._stage.fetch(entered.best).tolist()
        return int(scored.ids[int(index)]), chance

    def propose(self, lead: Lead, limit: int) -> Proposal:
        steps = self._steps.setdefault((lead.slot, lead.verified), [])
        tokens: list[int] = lead.tokens[lead.verified :].tolist()  # of windows in flight, and then the drafts
        given = len(tokens)
        with self._stage.running():
            scored = self._scored.of(lead)
            for i in range(given - 1 + limit):
                wanted = i >= given - 1
                is_entered = i < len(steps) and steps[i].token == tokens[i]
                if not is_entered or (wanted and not steps[i].draft):
                    own = steps[i - 1].own if i else None
                    entered = self._enter(tokens[i], lead.verified + i, own, lead, scored, wanted=wanted)
                    steps[i:] = [
                        _Step(tokens[i], entered.own, self._best(entered, scored) if wanted else None)
                    ]
                draft = steps[i].draft
                if wanted and draft:
                    token, chance = draft
                    if not chance >= self._floor:  # a NaN stops it too
                        break
                    tokens.append(token)
        return Proposal(tokens[given:], "mtp")

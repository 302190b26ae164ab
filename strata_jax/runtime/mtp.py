"""The MTP block as a source of drafts, on the first device of the last stage.

One launch makes the next draft of up to eight sequences, and first writes the block's state for the window
that the main model ran last.
"""

import collections
import functools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from strata_jax.drafting.policy import DraftSource, Proposal, Tokens
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.rows import Rows, Run
from strata_jax.models.draft_vocabulary import Ids, Shortlist, on_host
from strata_jax.models.layers.basic import Linear
from strata_jax.models.layers.block import Head, Residual
from strata_jax.models.layers.mtp import Mtp
from strata_jax.models.model import Model
from strata_jax.models.state import DRAFTING, LayerStates
from strata_jax.planning.devices import Device, bandwidth, sharding
from strata_jax.planning.footprint import active_bytes, nbytes
from strata_jax.residency import placement
from strata_jax.runtime.programs import Flat, jit_for
from strata_jax.runtime.stage import Stage, first_copy
from strata_jax.scheduling.batch import DraftEntry, PageTable


class Backlog(NamedTuple):
    """Up to a window of rows that the main model has run and the block has not, on the host."""

    tokens: Tokens
    hidden: Float[np.ndarray, "W *C d"]
    rows: Rows

    def cut(self, width: int) -> Iterator[Self]:
        """Cut a wider window, between its runs, into backlogs of `width` rows."""
        if self.rows.width == width:
            yield self
            return
        runs, row = collections.deque(self.rows.runs), 0
        while runs:
            own, count = [], 0
            while runs and count + runs[0].length <= width:
                own.append(runs.popleft())
                count += own[-1].length
            tokens, hidden = (
                x.take(range(row, row + width), axis=0, mode="clip") for x in (self.tokens, self.hidden)
            )
            yield type(self)(tokens, hidden, Rows.of(own, width, pages=self.rows.page_table))
            row += count

    def joined(self, later: Self) -> Self | None:
        """The two as one run, or None if they make none. Rows that `later` runs again were rejected."""
        first, second = _only_run(self.rows), _only_run(later.rows)
        if not (first and second and first.sequence == second.sequence):
            return None
        kept, width = second.start - first.start, self.rows.width
        if not 0 <= kept <= min(first.length, width - second.length):
            return None
        pages = self.rows.page_table
        if not np.array_equal(np.asarray(pages), np.asarray(later.rows.page_table)):
            return None
        return type(self)(
            np.concatenate([self.tokens[:kept], later.tokens[: width - kept]]),
            np.concatenate([self.hidden[:kept], later.hidden[: width - kept]]),
            Rows.of([first._replace(length=kept + second.length)], width, pages=pages),
        )


def join(windows: Iterable[Backlog]) -> list[Backlog]:
    """Merge consecutive windows into as few backlogs as write the same state."""
    backlogs: list[Backlog] = []
    for window in windows:
        if backlogs and (joined := backlogs[-1].joined(window)):
            backlogs[-1] = joined
        else:
            backlogs.append(window)
    return backlogs


def _only_run(rows: Rows) -> Run | None:
    runs = rows.runs
    return runs[0] if len(runs) == 1 else None


_NONE = np.zeros(0, np.int32)


class Candidates(NamedTuple):
    """The tokens that one sequence's drafts are chosen from."""

    ids: Ids  # of each logit
    context: Linear | None  # on the device: the rows that come after the common ones
    rare: Ids = _NONE  # the sequence's tokens that they were chosen from


class SlotCandidates:
    """Each slot's `Candidates`. Rows are gathered and uploaded only when it has gained or lost a token."""

    def __init__(self, shortlist: Shortlist | None, vocabulary: int, stage: Stage) -> None:
        self._shortlist, self._stage = shortlist, stage
        self._by_slot: dict[int, Candidates] = {}
        self.common = Candidates(np.arange(vocabulary), None)  # for a sequence with no other tokens
        if shortlist:
            self.common = Candidates(shortlist.ids(_NONE), self._upload(shortlist.context(_NONE)))

    def _upload(self, rows: Linear) -> Linear:
        placed: Linear = jax.device_put(self._stage.kernels.arrange(rows), sharding([self._stage.device]))
        return placed

    def of(self, entry: DraftEntry) -> Candidates:
        if not self._shortlist:
            return self.common
        rare, held = self._shortlist.rare(entry.tokens), self._by_slot.get(entry.slot, self.common)
        if not np.array_equal(rare, held.rare):
            own = self._shortlist.context_ids(rare)
            if not np.array_equal(own, self._shortlist.context_ids(held.rare)):
                held = Candidates(self._shortlist.ids(own), self._upload(self._shortlist.context(own)))
            held = held._replace(rare=rare)
            self._by_slot[entry.slot] = held
        return held


_LAUNCH_S = 0.5e-3  # to start a program and fetch its result, once a window has emptied the caches

_Weights = Flat[tuple[Mtp, Head]]
_State = Flat[LayerStates]  # of the one block


class _Followed(NamedTuple):
    """Rows that the main model has run."""

    tokens: QuantizedArray
    hidden: Residual | np.ndarray
    rows: Rows


class _Ahead(NamedTuple):
    """Rows that it has not: one for each sequence, and then dead ones."""

    tokens: QuantizedArray
    own: Sequence[Residual]  # one row each, since they come from several launches
    chained: Bool[np.ndarray, " T"]  # whether a row follows `own`, and not the main model's last row
    rows: Rows
    wanted: Rows  # the first rows, after which a draft is wanted
    contexts: Sequence[Linear]  # each row's further rows of the output matrix, if there is a shortlist


class _Drafted(NamedTuple):
    own: Sequence[Residual]
    logits: Float[Array, "T candidates"]
    best: Float[Array, "T 2"]  # its index among the logits, and its chance: one array, for one transfer


class _Step(NamedTuple):
    """A token that the block has run ahead of the main model."""

    token: int
    own: Residual
    draft: tuple[int, float] | None  # the next token and its chance, if they were wanted


class _Chain:
    """One sequence's drafts, each made from the one before. It reuses the `steps` of an earlier proposal."""

    def __init__(self, entry: DraftEntry, candidates: Candidates, steps: list[_Step]) -> None:
        self.entry, self.candidates, self.steps = entry, candidates, steps
        self.tokens: list[int] = entry.tokens[entry.committed :].tolist()  # those in flight, then the drafts
        self._given = len(self.tokens)
        self.index = 0  # of the next token to run

    @property
    def drafts(self) -> list[int]:
        return self.tokens[self._given :]

    @property
    def wants_draft(self) -> bool:
        return self.index >= self._given - 1

    def advance(self, floor: float) -> bool:
        """Go as far as the steps that have run allow. Returns whether the token at `index` must run now."""
        while len(self.drafts) < self.entry.limit:
            step = self.steps[self.index] if self.index < len(self.steps) else None
            if step is None or step.token != self.tokens[self.index]:
                return True
            if self.wants_draft:
                if step.draft is None:
                    return True
                token, chance = step.draft
                if not chance >= floor:  # a NaN stops it too
                    break
                self.tokens.append(token)
            self.index += 1
        return False


@functools.cache
def _programs(kernels: Kernels) -> tuple[Any, Any]:
    def follow(weights: _Weights, state: _State, followed: _Followed) -> _State:
        mtp, _ = weights.tree
        tokens, hidden, rows = followed
        rows = rows.replace(only_write=True)
        _, after = mtp.follow(tokens, jnp.asarray(hidden), state.tree.of(0), rows, kernels)
        return Flat.of(state.tree.with_state(0, after))

    def draft(weights: _Weights, state: _State, window: _Followed, ahead: _Ahead) -> tuple[_State, _Drafted]:
        mtp, head = weights.tree
        before = follow(weights, state, window).tree.of(0)
        h, after = mtp.draft(
            ahead.tokens, jnp.concatenate(ahead.own), ahead.chained, before, ahead.rows, kernels
        )
        own, logits = jnp.split(h, len(h)), mtp.logits(h, head, ahead.wanted, kernels)
        if ahead.contexts:
            each = [
                mtp.replace(output=context).logits(own[i], head, ahead.wanted.row(i), kernels)
                for i, context in enumerate(ahead.contexts)
            ]
            logits = jnp.concatenate([logits, jnp.concatenate(each)], axis=1)
        chance = 1 / jnp.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
        return Flat.of(state.tree.with_state(0, after)), _Drafted(
            own, logits, jnp.stack([jnp.argmax(logits, axis=1), chance], axis=1)
        )

    return jit_for(kernels, follow, donate_argnums=1), jit_for(kernels, draft, donate_argnums=1)


def _cost(model: Model, mtp: Mtp, context: Linear | None, device: Device) -> float:
    """The bytes that a draft reads, over those of a one-row window. Each also has a program to launch."""
    launch = _LAUNCH_S * 1e9 * bandwidth(device)  # as the bytes that could be read in that time
    output = mtp.output or model.head.output
    draft = active_bytes(mtp.block) + nbytes((mtp.join, mtp.connection, output, context))
    window = sum(map(active_bytes, model.blocks)) + nbytes(model.head)
    return (launch + draft) / (launch + window)


class MtpDrafter:
    """Drafts with the MTP block. Its KV has pages and slots, which are shared and restored with the last stage's.

    Drafts write to it ahead of the main model, and `follow` overwrites them as that gets there.
    """

    def __init__(
        self, model: Model, shortlist: Shortlist | None, stage: Stage, width: int, floor: float
    ) -> None:
        """A sequence's drafts end before one whose probability is below `floor`.

        `width` is the narrowest window's. A wider one takes several launches, which is cheaper than more programs.
        """
        self.on_host = on_host(model, shortlist)
        mtp = placement.place(self.on_host, [stage.device], stage.kernels)
        self._weights: _Weights = Flat.sharing((mtp, first_copy(stage.head)))
        self._table = model.mtp_tokens or model.tokens
        self._candidates = SlotCandidates(shortlist, model.tokens.shape[0], stage)
        self._stage, self._width, self._floor = stage, width, floor
        cost = _cost(model, self.on_host, self._candidates.common.context, stage.device)
        self.source = DraftSource("mtp", cost, has_state=True)
        self._follow, self._draft = _programs(stage.kernels)
        self.state = stage.add_state({DRAFTING: mtp})

        # Operands that stand for nothing are made once.
        final = model.head.connection.norm
        assert final
        self._no_tokens = self._table[np.zeros(width, np.int32)]
        self._no_hidden = np.zeros((width, *final.weight.shape), np.float32)
        own = np.zeros((1, *mtp.hidden_norm.weight.shape), np.float32)  # a fitted head has just one stream
        self._no_own = jax.device_put(own, sharding([stage.device]))

        self._waiting: list[tuple[Tokens, Residual, Rows]] = []  # windows that are still to be followed
        # The steps ahead of the main model, by slot and first position. A guess goes on from the last drafts.
        self._steps: dict[tuple[int, int], list[_Step]] = {}

    def follow(self, tokens: Tokens, hidden: Residual, rows: Rows) -> None:
        """Take rows that the main model has run. Windows wait for the next draft, or until they fill a program."""
        self._steps.clear()
        if rows.prefill:
            self.catch_up()
            chunk = _Followed(self._table[tokens], first_copy(hidden), rows)
            self.state.arrays = self._follow(self._weights, self.state.arrays, chunk)
            return
        self._waiting.append((tokens, hidden, rows))
        if len(self._waiting) == self._width:
            self.catch_up()

    def catch_up(self) -> None:
        """Write to the state what `follow` has put off. Call it before the state is copied."""
        if self._waiting and self.state.is_intact:
            self._follow_all(self._take_backlogs())
        self._waiting.clear()

    def _take_backlogs(self) -> list[Backlog]:
        waiting, self._waiting = self._waiting, []
        windows = (Backlog(tokens, self._stage.fetch(hidden), rows) for tokens, hidden, rows in waiting)
        return join(piece for window in windows for piece in window.cut(self._width))

    def _follow_all(self, backlogs: Sequence[Backlog]) -> None:
        for backlog in backlogs:
            self._launch(backlog, [], backlog.rows.page_table, width=1)

    def _launch(self, backlog: Backlog | None, chains: Sequence[_Chain], pages: Any, width: int) -> _Drafted:
        """Follow a backlog, and run each chain's next token. Those that want a draft come first."""
        if backlog:
            window = _Followed(self._table[backlog.tokens], backlog.hidden, backlog.rows)
        else:
            window = _Followed(self._no_tokens, self._no_hidden, Rows.of([], self._width, pages=pages))
        tokens, chained = np.zeros(width, np.int32), np.zeros(width, bool)
        own, candidates, runs = [self._no_own] * width, [self._candidates.common] * width, []
        for row, chain in enumerate(chains):
            tokens[row], candidates[row] = chain.tokens[chain.index], chain.candidates
            if chain.index:
                own[row], chained[row] = chain.steps[chain.index - 1].own, True
            position = chain.entry.committed + chain.index
            runs.append(Run(position, 1, position, chain.entry.slot, chain.entry.rotary_shift))
        ahead = _Ahead(
            tokens=self._table[tokens],
            own=own,
            chained=chained,
            rows=Rows.of(runs, width, pages=pages),
            wanted=Rows.of(runs[: sum(chain.wants_draft for chain in chains)], width),
            contexts=[each.context for each in candidates if each.context],
        )
        drafted: _Drafted
        self.state.arrays, drafted = self._draft(self._weights, self.state.arrays, window, ahead)
        return drafted

    def _extend(self, chains: Sequence[_Chain], pages: PageTable) -> None:
        """Give each chain one more step, in one launch."""
        backlogs = self._take_backlogs()
        self._follow_all(backlogs[:-1])
        chains = sorted(chains, key=lambda chain: not chain.wants_draft)
        # XLA works on dead rows too, so a lone sequence has a program of its own.
        drafted = self._launch(
            backlogs[-1] if backlogs else None, chains, pages, 1 if len(chains) == 1 else self._width
        )
        best = self._stage.fetch(drafted.best) if chains[0].wants_draft else []
        for row, chain in enumerate(chains):
            draft = None
            if chain.wants_draft:
                index, chance = best[row]
                draft = int(chain.candidates.ids[int(index)]), chance
            chain.steps[chain.index :] = [_Step(chain.tokens[chain.index], drafted.own[row], draft)]

    def propose(self, entries: Sequence[DraftEntry], pages: PageTable) -> dict[int, Proposal]:
        """Each sequence's drafts, in as many rounds as the longest needs. There are none if the state is lost."""
        if not self.state.is_intact:
            return {}
        began = time.perf_counter()
        with self._stage.running():
            chains = []
            for entry in entries:
                steps = self._steps.setdefault((entry.slot, entry.committed), [])
                chains.append(_Chain(entry, self._candidates.of(entry), steps))
            while unfinished := [chain for chain in chains if chain.advance(self._floor)]:
                for first in range(0, len(unfinished), self._width):
                    self._extend(unfinished[first : first + self._width], pages)
        begun = sum(min(len(chain.drafts) + 1, chain.entry.limit) for chain in chains)
        seconds = (time.perf_counter() - began) / begun
        return {chain.entry.sequence: Proposal(chain.drafts, "mtp", seconds=seconds) for chain in chains}

    def warm_up(self, pages: PageTable) -> None:
        """Compile the programs that draft, by running them on no rows."""
        with self._stage.running():
            for width in (1, self._width) if len(pages) > 1 else (1,):
                self._stage.fetch(self._launch(None, [], pages, width).best)

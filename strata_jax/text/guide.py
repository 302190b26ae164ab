"""Which tokens may come next in one answer, under its grammar, its budget for thinking and its least length.

A mask follows from the answer's tokens alone. The guide may be asked about drafts that are then rejected: it
goes back to where the next call's tokens part from the last's. It never waits for the grammar: `look_ahead`
asks for masks, and `restrict` uses those that have come.
"""

import array
import itertools
import weakref
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt32

from strata_jax.base.errors import ConstraintError, StrataError
from strata_jax.text.constraints import Constraint, waited
from strata_jax.text.grammar import MaskRequest, NextTokens
from strata_jax.text.thinking import ANSWERING, GAP, Phase, Thinking, ThinkingState

_Tokens = Int[np.ndarray, " length"]
_Mask = UInt32[np.ndarray, " V/32"]

_numbers = itertools.count()  # of answers


class Bounds(NamedTuple):
    """The limits on one answer, apart from its grammar."""

    vocabulary: int  # the model's, which may be padded past its tokenizer's
    thinking_budget: int | None = None
    min_tokens: int = 0
    end_ids: Collection[int] = ()  # barred until then


class Missing(NamedTuple):
    """The first row that `restrict` left with no token."""

    position: int  # of the token that it would give
    error: BaseException | None  # None if its mask has not come yet


class _GuideState(NamedTuple):
    """Where an answer stands after a token."""

    thinking: ThinkingState
    matched: int  # tokens that the grammar has taken
    spent: int = 0  # tokens of thinking

    @property
    def phase(self) -> Phase:
        return self.thinking.phase


def _mask_of(tokens: Iterable[int | None], words: int) -> _Mask:
    ids = np.array([token for token in tokens if token is not None], np.uint32)
    mask = np.zeros(words, np.uint32)
    np.bitwise_or.at(mask, ids // 32, np.uint32(1) << ids % 32)
    return mask


def _has_bit(mask: _Mask, token: int) -> bool:
    word, bit = divmod(token, 32)
    return word < len(mask) and bool(int(mask[word]) >> bit & 1)


class Guide:
    """The token masks of one answer, which begins at position `start`. Thinking is free of the grammar.

    It releases `constraint` when it is closed. One thread at a time uses it, and any may close it.
    """

    def __init__(self, constraint: Constraint | None, thinking: Thinking, bounds: Bounds, start: int) -> None:
        self._constraint, self._thinking, self._bounds, self._start = constraint, thinking, bounds, start
        self.close = weakref.finalize(self, constraint.release if constraint else lambda: None)
        self._number = next(_numbers)
        self._tokens: list[int] = []
        self._matched = array.array("i", thinking.begun)  # the grammar's share of those
        # Before each token, and after the last.
        self._states = [_GuideState(thinking.first, len(self._matched))]
        self._replies: dict[int, Future[NextTokens]] = {}  # by how many tokens the grammar has taken
        self._settled = 0  # of the tokens: no later call will part from them
        self._newlines = [thinking.tokenizer.encode("\n" * length)[0] for length in range(1, len(GAP))]
        words = -(-bounds.vocabulary // 32)
        self._suppressed = _mask_of(thinking.tokenizer.vocabulary.suppressed_ids, words)
        self._ends = _mask_of(bounds.end_ids if bounds.min_tokens else (), words)
        self.missing: Missing | None = None
        if constraint and thinking.begun and not waited(self._next_tokens(self._states[0])).mask:
            self.close()
            raise StrataError(
                "the prompt ends in a message that cannot hold the format or call that is asked for"
            )

    def _take(self, token: int) -> None:
        before = self._states[-1]
        after, spent = self._thinking.after(before.thinking, token), before.spent
        if after.phase is before.phase is Phase.THINKING:
            spent += 1
        elif after.phase in ANSWERING or Phase.HEADER in (before.phase, after.phase):
            self._matched.append(token)
        self._tokens.append(token)
        self._states.append(_GuideState(after, len(self._matched), spent))

    def _seek(self, tokens: _Tokens, rows: int = 1) -> list[_GuideState]:
        """Return the states after each of the last `rows` tokens. Any tokens already taken beyond them are kept."""
        length = len(tokens) - self._start
        kept = min(self._settled, length)
        for taken, asked in zip(self._tokens[kept:], tokens[self._start + kept :].tolist(), strict=False):
            if taken != asked:
                break
            kept += 1
        if kept < length:
            matched = self._states[kept].matched
            del self._tokens[kept:], self._states[kept + 1 :], self._matched[matched:]
            self._forget(count for count in self._replies if count > matched)
            for token in tokens[self._start + kept :].tolist():
                self._take(token)
        return self._states[length + 1 - rows : length + 1]

    def _forget(self, counts: Iterable[int]) -> None:
        for count in list(counts):
            self._replies.pop(count).cancel()

    def _next_tokens(self, state: _GuideState) -> Future[NextTokens]:
        assert self._constraint
        if state.matched not in self._replies:
            request = MaskRequest(self._number, self._matched[: state.matched].tobytes())
            self._replies[state.matched] = self._constraint.ask(request)
        return self._replies[state.matched]

    def look_ahead(self, tokens: _Tokens, rows: int) -> Future[NextTokens] | None:
        """Ask for what may follow each of the last `rows` tokens. Returns what to wait for, if anything."""
        if not self._constraint:
            return None
        asked = list(map(self._next_tokens, self._seek(tokens, rows)))
        return next((reply for reply in reversed(asked) if not reply.done()), None)

    def _is_over_budget(self, state: _GuideState) -> bool:
        budget = self._bounds.thinking_budget
        return state.phase is Phase.THINKING and budget is not None and state.spent >= budget

    def _apply_grammar(self, state: _GuideState, mask: _Mask) -> None:
        thinking = self._thinking
        words = np.frombuffer(self._next_tokens(state).result().mask, np.uint32)[: len(mask)]
        if state.phase in (Phase.LABEL, Phase.THINKING):  # an end here would leave no answer
            barred = [token for token in thinking.exits if not _has_bit(words, token)]
            mask &= ~_mask_of([*thinking.tokenizer.stop_ids, *barred], len(mask))
            return
        mask[: len(words)] = words
        mask[len(words) :] = 0
        if state.phase is Phase.START:
            mask |= _mask_of([thinking.open], len(mask))
        elif state.phase in GAP:
            in_gap = (token for token in self._newlines if thinking.after(state.thinking, token).phase in GAP)
            mask |= _mask_of(in_gap, len(mask))

    def _fill(self, state: _GuideState, length: int, mask: _Mask) -> None:
        """Narrow a mask that allows everything, for the token after an answer's first `length`."""
        if self._is_over_budget(state):
            mask[:] = _mask_of([self._thinking.close], len(mask))
            return
        if self._constraint:
            self._apply_grammar(state, mask)
        if not mask.any():
            raise ConstraintError("the constraint failed: it allows no token here")
        wanted = mask & ~self._suppressed
        if length < self._bounds.min_tokens:
            wanted &= ~self._ends
        if wanted.any():  # or else the grammar has its way
            mask[:] = wanted

    def restrict(self, tokens: _Tokens, masks: UInt32[np.ndarray, "rows V/32"]) -> bool:
        """Narrow the masks for what follows each of the last tokens. Returns whether any was.

        The first of those tokens is final, and the others are drafts. From the first row that fails, or whose mask
        has not come, rows are left with no token. Serial decoding would never get to a failure, or would fail too.
        """
        first, states = len(tokens) + 1 - len(masks), self._seek(tokens, len(masks))
        self._settled, self.missing = first - self._start, None
        self._forget(count for count in self._replies if count < states[0].matched)
        for row, (state, mask) in enumerate(zip(states, masks, strict=True)):
            try:
                if self._constraint and not self._next_tokens(state).done():
                    self.missing = Missing(first + row, None)
                else:
                    self._fill(state, self._settled + row, mask)
            except StrataError as error:
                self.missing = Missing(first + row, error)
            if self.missing:
                masks[row:] = 0
                break
        return bool((~masks).any())

    def forced(self, tokens: _Tokens, limit: int) -> list[int]:
        """Return up to `limit` tokens that are known to have to follow these."""
        (state,) = self._seek(tokens)
        if self._is_over_budget(state):
            assert self._thinking.close is not None
            return [self._thinking.close]
        if state.phase not in (Phase.TWO_NEWLINES, Phase.HEADER, Phase.ANSWER):
            return []
        # After a guess, the latest reply is that of an earlier token.
        for count in sorted((count for count in self._replies if count <= state.matched), reverse=True):
            reply, since = self._replies[count], self._matched[count : state.matched].tolist()
            if reply.done() and not reply.exception():
                forced = list(reply.result().forced)
                return forced[len(since) :][:limit] if forced[: len(since)] == since else []
        return []

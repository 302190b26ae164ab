"""Which tokens may come next in one answer, under its grammar and its budget for thinking.

A mask follows from the answer's tokens alone. The guide may be asked about drafts that are then rejected: it
rolls back to where the next question's tokens part from the last's.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt32

from strata_jax.base.errors import ConstraintError, StrataError
from strata_jax.text.matchers import Matcher, cause
from strata_jax.text.thinking import ANSWERING, GAP, Phase, Place, Thinking

_Tokens = Int[np.ndarray, " length"]
_Mask = UInt32[np.ndarray, " V/32"]


class _State(NamedTuple):
    place: Place
    spent: int = 0  # tokens of thinking
    matched: int = 0  # tokens that the grammar has taken

    @property
    def phase(self) -> Phase:
        return self.place.phase


def _set_bits(mask: _Mask, tokens: Iterable[int | None], *, on: bool) -> None:
    for token in tokens:
        if token is None:
            continue
        word, bit = divmod(token, 32)
        if on:
            mask[word] |= np.uint32(1 << bit)
        else:
            mask[word] &= ~np.uint32(1 << bit)


class Guide:
    """One thread at a time uses it."""

    def __init__(self, matcher: Matcher | None, thinking: Thinking, budget: int | None, start: int) -> None:
        """The answer begins at position `start`. Thinking is free of the grammar."""
        if matcher and matcher.try_consume_tokens(list(thinking.begun)) < len(thinking.begun):
            raise StrataError(
                "the prompt ends in a message that cannot hold the format or call that is asked for"
            )
        self._fresh = matcher
        self._matcher = matcher.deep_copy() if matcher else None
        self._thinking, self._budget, self._start = thinking, budget, start
        self._tokens: list[int] = []
        self._states = [_State(thinking.first)]  # before each of those, and after the last
        self._settled = 0  # of those: no question will part from them
        self._newlines = [thinking.tokenizer.encode("\n" * length)[0] for length in range(1, len(GAP))]

    def _take(self, token: int) -> bool:
        """Returns whether the grammar allows it."""
        before = self._states[-1]
        place = self._thinking.after(before.place, token)
        spent, matched = before.spent, before.matched
        if place.phase is before.phase is Phase.THINKING:
            spent += 1
        elif self._matcher and (place.phase in ANSWERING or Phase.HEADER in (before.phase, place.phase)):
            tokenizer = self._thinking.tokenizer
            is_known = token < len(tokenizer) and token not in tokenizer.stop_ids
            if not (is_known and self._matcher.try_consume_tokens([token])):
                return False
            matched += 1
        self._tokens.append(token)
        self._states.append(_State(place, spent, matched))
        return True

    def _seek(self, tokens: _Tokens) -> bool:
        """Stand after these, or after as many as the grammar allows. Returns whether that is all."""
        kept = min(self._settled, len(self._tokens))
        for taken, asked in zip(self._tokens[kept:], tokens[self._start + kept :].tolist(), strict=False):
            if taken != asked:
                break
            kept += 1
        if self._matcher and self._fresh:
            if undone := self._states[-1].matched - self._states[kept].matched:
                self._matcher.rollback(undone)
            if self._matcher.is_error():  # which is for good, though a wrong draft may have caused it
                self._matcher = self._fresh.deep_copy()
                kept = 0
        del self._tokens[kept:], self._states[kept + 1 :]
        return all(map(self._take, tokens[self._start + kept :].tolist()))

    def _is_over_budget(self, state: _State) -> bool:
        return state.phase is Phase.THINKING and self._budget is not None and state.spent >= self._budget

    def _fill(self, mask: _Mask) -> bool:
        """Narrows a mask that allows everything. Returns whether it had to."""
        state, thinking = self._states[-1], self._thinking
        if self._is_over_budget(state):
            mask[:] = 0
            _set_bits(mask, [thinking.close], on=True)
            return True
        if not self._matcher:
            return False
        if state.phase in (Phase.LABEL, Phase.THINKING):  # an end here would leave no answer
            barred = [token for token in thinking.exits if not self._matcher.validate_tokens([token])]
            _set_bits(mask, [*thinking.tokenizer.stop_ids, *barred], on=False)
            return True
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(mask)]
        mask[: len(words)] = words
        mask[len(words) :] = 0
        if state.phase is Phase.START:
            _set_bits(mask, [thinking.open], on=True)
        elif state.phase in GAP:
            in_gap = (token for token in self._newlines if thinking.after(state.place, token).phase in GAP)
            _set_bits(mask, in_gap, on=True)
        return True

    def restrict(self, tokens: _Tokens, masks: UInt32[np.ndarray, "rows V/32"]) -> bool:
        """Narrow the masks for what follows each of the last tokens. Returns whether any was.

        The first of those tokens is final, and the others are drafts. A row that the grammar cannot reach, or on
        which it fails, is left with no token: serial decoding would never get there, or would fail there too.
        """
        first = len(tokens) - len(masks) + 1
        is_narrowed = False
        is_reached = self._seek(tokens[:first])
        self._settled = len(self._tokens)
        for row, mask in enumerate(masks):
            if is_reached and self._fill(mask):
                is_narrowed = True
            if not is_reached or (self._matcher and self._matcher.is_error()):
                masks[row:] = 0
                return True
            is_reached = first + row < len(tokens) and self._take(int(tokens[first + row]))
        return is_narrowed

    def failure(self) -> ConstraintError | None:
        """Why the last `restrict` left a row with no token, if the grammar failed."""
        if self._matcher and self._matcher.is_error():
            return ConstraintError(f"the constraint failed: {cause(self._matcher)}")
        return None

    def forced(self, tokens: _Tokens, limit: int) -> list[int]:
        """Up to `limit` tokens that must follow these."""
        if not self._seek(tokens):
            return []
        state = self._states[-1]
        if self._is_over_budget(state):
            assert self._thinking.close is not None
            return [self._thinking.close]
        is_held = state.phase in (Phase.TWO_NEWLINES, Phase.HEADER, Phase.ANSWER)
        return self._matcher.compute_ff_tokens()[:limit] if self._matcher and is_held else []

"""A stand-in for a trained drafter: it replays a known run, and spoils a set share of the positions."""

import zlib
from collections.abc import Sequence

from strata_jax import Result


class Replay:
    def __init__(self, tokens: Sequence[int] = (), accuracy: float = 1.0) -> None:
        """`tokens` are the run's, from the start of its prompt."""
        self.tokens, self.accuracy = tokens, accuracy

    def follow(self, result: Result) -> None:
        """A prompt is never drafted, so only its length matters."""
        self.tokens = [0] * result.prompt_tokens + result.token_ids

    def _draft(self, position: int) -> int:
        """Wrong at the same positions in every run."""
        is_right = zlib.crc32(b"%d" % position) / 2**32 < self.accuracy
        token = self.tokens[position]
        return token if is_right else token ^ 1

    def propose(self, tokens: Sequence[int], limit: int) -> list[int]:
        end = min(len(tokens) + limit, len(self.tokens))
        return [self._draft(position) for position in range(len(tokens), end)]

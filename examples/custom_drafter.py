"""Draft from a text that the answer may quote. Usage: python examples/custom_drafter.py [MODEL]"""

import sys
from collections.abc import Sequence

import strata_jax


class Quoter:
    """Proposes what follows the last two tokens in a known text."""

    def __init__(self) -> None:
        self.following: dict[tuple[int, ...], Sequence[int]] = {}

    def learn(self, ids: Sequence[int]) -> None:
        self.following |= {tuple(ids[i - 2 : i]): ids[i : i + 8] for i in range(2, len(ids))}

    def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        return self.following.get(tuple(tokens[-2:]), [])[:limit]


quoter = Quoter()
with strata_jax.load(*sys.argv[1:2], draft=quoter, spec=8) as engine:
    first = engine.generate("Why is the sky blue?", max_tokens=64)
    quoter.learn(first.token_ids)
    second = engine.generate("Why is the sky blue?", max_tokens=64)

for result in (first, second):
    print(f"{result.counters.accepted} drafts accepted, {result.timings.decode_tok_s:.0f} tok/s")
print("same tokens:", first.token_ids == second.token_ids)

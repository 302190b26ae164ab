"""The model that a draft head is fitted to: it answers prompts or reads text, and its rows are recorded."""

import collections
import itertools
from collections.abc import Iterable

from strata_jax.api.generation import Generation
from strata_jax.api.options import Options
from strata_jax.api.prompts import prompt_ids, text_ids
from strata_jax.api.runtime import Runtime
from strata_jax.base.config import Config
from strata_jax.base.errors import StrataError
from strata_jax.scheduling.ticket import Ticket
from strata_jax.training.drafts.gathering import Run
from strata_jax.training.drafts.material import Material
from strata_jax.training.drafts.recorder import Recorder

_ANSWER_TOKENS = 224  # many short answers vary more than a few long ones
_SAMPLING = Options(max_tokens=_ANSWER_TOKENS, temperature=0.7, min_p=0.05)
_GREEDY = Options(max_tokens=_ANSWER_TOKENS)
_QUEUED_PER_SLOT = 3  # answers end out of order, and only the oldest is waited for


class Teacher:
    def __init__(self, config: Config, material: Material) -> None:
        # Drafts would add rows that are later rejected, and cached prefixes would leave rows out.
        self._runtime = Runtime(config.replace(draft="none", prefix_cache=0))
        self._material = material
        runner = self._runtime.loop.runner
        last = runner.pipeline.posts[-1]
        assert last
        self.device, self.recorder = last.stage.device, Recorder(last.stage)
        runner.sources = [self.recorder]
        self._check_prompts()

    def _check_prompts(self) -> None:
        """The longest is the likeliest not to fit."""
        longest = max(self._material.held_out + self._material.training, key=len)
        try:
            self._ticket(longest, _GREEDY)
        except StrataError as error:
            raise StrataError(f"cannot use the prompt {longest[:40]!r}: {error}") from None

    def run_held_out(self) -> Run:
        """Greedily, as a request is answered by default."""
        return self._run(self._ticket(item, _GREEDY) for item in self._material.held_out)

    def run_training(self, start: int) -> Run:
        """With sampling, since greedy answers repeat themselves and each other."""
        items = enumerate(self._material.training[start:], start)
        return self._run(self._ticket(item, _SAMPLING.replace(seed=seed)) for seed, item in items)

    def _ticket(self, item: str, options: Options) -> Ticket:
        runtime = self._runtime
        if self._material.is_text:
            ids = text_ids(runtime, item)[: runtime.context - 1]
            options = Options(max_tokens=1)
        else:
            ids = prompt_ids(runtime, item, options)
        return Generation(runtime, ids, options, streamed=False).ticket

    def _run(self, tickets: Iterable[Ticket]) -> Run:
        """Yields as each ends. Enough are queued behind it that no slot stands empty."""
        runtime, tickets = self._runtime, iter(tickets)
        queued: collections.deque[Ticket] = collections.deque()
        try:
            while True:
                more = list(itertools.islice(tickets, _QUEUED_PER_SLOT * runtime.plan.slots - len(queued)))
                queued += more
                runtime.submit(more)
                if not queued:
                    return
                while not runtime.check(queued[0].get()).is_last:
                    pass
                queued.popleft()
                yield
        finally:
            for ticket in queued:
                runtime.loop.cancel(ticket)

    def close(self) -> None:
        self._runtime.close()

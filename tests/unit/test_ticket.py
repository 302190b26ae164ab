"""An async reader that gathers updates is woken seldom, but never too late."""

import asyncio
from types import SimpleNamespace

import pytest

from strata_jax.runtime.loop import Ticket
from strata_jax.scheduling.request import Update

FOR_EVER = 3600
ERROR = ValueError()


def gathered(updates, seconds, ahead):
    """What the reader gets first, if it has every chance to wake after each update."""

    async def run():
        ticket = Ticket(SimpleNamespace(ahead=ahead))
        reading = asyncio.create_task(ticket.agather(seconds))
        for update in updates:
            for _ in range(5):
                await asyncio.sleep(0)
            ticket.put(update)
        return await asyncio.wait_for(reading, 10)

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("seconds", "ahead", "count"), [(FOR_EVER, 32, 8), (FOR_EVER, 1, 1), (FOR_EVER, None, 20), (0, None, 1)]
)
def test_tokens_gather_until_they_are_due_or_many_or_the_last(seconds, ahead, count):
    updates = [*(Update(tokens=(i,)) for i in range(20)), Update(error=ERROR)]
    want = Update(tokens=tuple(range(count)), error=ERROR if count == 20 else None)
    assert gathered(updates, seconds, ahead) == want


def test_a_token_that_no_other_follows_is_not_kept():
    assert gathered([Update(tokens=(7,))], 0.05, None).tokens == (7,)

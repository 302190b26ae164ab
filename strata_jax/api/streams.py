"""The ways to wait for answers. Whichever way a caller leaves, its requests are cancelled."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from typing import Any

from strata_jax.api.generation import Generation
from strata_jax.api.result import Result, Step
from strata_jax.api.runtime import Runtime
from strata_jax.base.notices import progress
from strata_jax.scheduling.request import Update

_LONG_PROMPT = 2  # chunks, beyond which there is a progress bar
_CLOSING = Update()


def _start(runtime: Runtime, generations: Sequence[Generation]) -> None:
    products = runtime.products()
    for generation in generations:
        generation.products_before = products
    runtime.submit([generation.ticket for generation in generations])


def _updates(generation: Generation) -> Iterator[Update]:
    """An answer's updates, but for those of its prefill, which move a progress bar."""
    runtime, length = generation.runtime, len(generation.ticket.request.prompt)
    show = length > _LONG_PROMPT * runtime.config.prefill_chunk
    update = generation.wait()
    if update.prefilled:
        with progress("reading the prompt", length, show=show) as advance:
            while update.prefilled:
                advance(update.prefilled)
                update = generation.wait()
    yield update
    while not update.is_last:
        runtime.check_open()
        update = generation.wait()
        yield update


def results(runtime: Runtime, generations: Sequence[Generation]) -> list[Result]:
    """Submit the answers together, and wait for them all."""
    found = []
    try:
        _start(runtime, generations)
        for generation in generations:
            for update in _updates(generation):
                generation.take(runtime.check(update))
            assert generation.result
            found.append(generation.result)
        return found
    finally:
        for generation in generations:
            generation.cancel()


class Stream(Generator[Step, None, None]):
    """A generator that starts its request when it is first read, and that any thread may close."""

    def __init__(self, generation: Generation, finish: Callable[[Result], None] = lambda _: None) -> None:
        """`finish` is called just before the last step is given out."""
        self._ticket = generation.ticket
        self._steps = _steps(generation, finish)

    def send(self, value: None) -> Step:
        return self._steps.send(value)

    def throw(self, *error: Any) -> Step:
        return self._steps.throw(*error)

    def close(self) -> None:
        self._ticket.put(_CLOSING)
        with contextlib.suppress(ValueError):  # another thread is reading, and ends at that update
            self._steps.close()


def _steps(generation: Generation, finish: Callable[[Result], None]) -> Generator[Step, None, None]:
    try:
        _start(generation.runtime, [generation])
        for update in _updates(generation):
            if update is _CLOSING:
                return
            for step in generation.take(update):
                if step.result:
                    finish(step.result)
                yield step
            generation.runtime.check(update)
    finally:
        generation.cancel()


async def async_bursts(generation: Generation, gather_s: float = 0) -> AsyncGenerator[list[Step], None]:
    """The steps of each window, or of about `gather_s` seconds."""
    try:
        _start(generation.runtime, [generation])
        while not generation.result:
            generation.runtime.check_open()
            update = await generation.wait_async(gather_s)
            yield generation.take(update)
            generation.runtime.check(update)
    finally:
        generation.cancel()


async def async_steps(generation: Generation) -> AsyncGenerator[Step, None]:
    async with contextlib.aclosing(async_bursts(generation)) as bursts:
        async for steps in bursts:
            for step in steps:
                yield step

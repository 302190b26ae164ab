import asyncio
import contextvars
import functools
import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import strata_jax
from strata_jax import StrataError
from tests.support import storm, tiny
from tests.support.common import ROOT, SMALL, loop_of, scripted
from tests.support.exactness import Replay, said

PROMPT = tiny.PROMPT[:21].tolist()
OPTIONS = {"max_tokens": 60, "ignore_eos": True}


def test_a_request_gets_what_it_would_alone_on_a_fresh_engine(load):
    totals = storm.weather(functools.partial(load, "granitemoe"), [1, 3], {"draft": "suffix"})
    assert all(totals[path] for path in storm.PATHS), totals


def test_asyncio(load):
    engine = load("granitemoe")
    want = [said(engine.generate(prompt, **OPTIONS)) for prompt in (PROMPT, PROMPT[:5])]

    async def streamed(prompt):
        steps = [step async for step in engine.astream(prompt, **OPTIONS)]
        assert [step.token_id for step in steps[:-1]] == steps[-1].result.token_ids
        return steps[-1].result

    async def main():
        with pytest.raises(StrataError, match="left no token"):
            await engine.agenerate(PROMPT, logits_processor=lambda _, logits: logits - np.inf)
        return await asyncio.gather(engine.agenerate(PROMPT, **OPTIONS), streamed(PROMPT[:5]))

    assert list(map(said, asyncio.run(main()))) == want


class Gate:
    """A logits processor that holds the loop in its first call."""

    def __init__(self):
        self.reached, self.open, self.calls = threading.Event(), threading.Event(), 0

    def __call__(self, tokens, logits):
        self.calls += 1
        self.reached.set()
        assert self.open.wait(60)
        return logits


def test_cancelling_a_task_cancels_its_request_and_the_event_loop_is_never_held(load):
    engine, gate = load("granitemoe", draft="none", slots=1), Gate()

    async def main():
        task = asyncio.create_task(engine.agenerate(PROMPT, logits_processor=gate, **OPTIONS))
        await asyncio.to_thread(gate.reached.wait)
        task.cancel()
        await asyncio.wait([task])
        gate.open.set()
        await engine.agenerate([1], max_tokens=1)

    asyncio.run(main())
    assert gate.calls == 1


def test_a_stream_can_be_closed_while_another_thread_waits_for_it(load):
    engine, gate = load("granitemoe", draft="none", slots=1), Gate()
    stream = engine.stream(PROMPT, logits_processor=gate, **OPTIONS)
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(list, stream)
        gate.reached.wait()
        stream.close()
        assert reader.result(60) == []
    gate.open.set()
    assert engine.generate([1], max_tokens=1).token_ids and gate.calls == 1


def test_a_stream_that_nobody_reads_gives_up_its_slot_and_goes_on_later(load):
    engine, options = load("granitemoe", slots=1, prefix_cache=0), {"max_tokens": 100, "ignore_eos": True}
    want, stream = engine.generate(PROMPT, **options), engine.stream(PROMPT, **options)
    next(stream)
    assert said(engine.generate(PROMPT, **options)) == said(want)
    *_, last = stream
    assert said(last.result) == said(want) and last.result.counters.set_aside == 1


def test_streams_that_share_a_slot_take_turns_in_bursts(load):
    engine = load("granitemoe", slots=1, prefix_cache=0, draft="none")
    streams = [engine.stream([token], max_tokens=100, ignore_eos=True) for token in (1, 2)]
    for steps in zip(*streams, strict=True):
        time.sleep(0.005)  # a reader that is slower than the engine
        last = steps[0]
    assert 0 < last.result.counters.set_aside <= 100 // 16  # a burst is half of the 32 that it may run ahead


def test_a_reader_can_steer_its_processor_which_sees_its_context(load):
    wanted, offset = [5], contextvars.ContextVar("offset")
    offset.set(10)

    def steer(tokens, logits):
        return logits.at[wanted[-1] + offset.get()].add(1e4)

    for step in load("granitemoe", draft="none").stream([1], max_tokens=6, logits_processor=steer):
        time.sleep(0.02)
        wanted.append(wanted[-1] + 1)
        result = step.result
    assert result.token_ids == [15, 16, 17, 18, 19, 20]


def test_an_engine_that_its_drafter_refers_to_is_freed(model):
    drafter = Replay([])
    drafter.engine = strata_jax.load(model("granitemoe"), draft=drafter, **SMALL)
    drafter.engine.generate(PROMPT, max_tokens=3)
    loop = loop_of(drafter.engine)
    del drafter
    for _ in range(100):  # until the loop has let go of the request
        gc.collect()
        loop._thread.join(0.05)
        if not loop._thread.is_alive():
            return
    pytest.fail("the loop still runs")


def test_a_program_may_end_with_streams_half_read(model):
    script = (
        "import sys, strata_jax\n"
        "engine = strata_jax.load(sys.argv[1], context=128, prefill_chunk=16, devices=3)\n"
        "streams = [engine.stream([i], max_tokens=120, ignore_eos=True) for i in range(5)]\n"
        "print(len([next(stream) for stream in streams]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, model("granitemoe")], capture_output=True, cwd=ROOT, timeout=300
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"5\n", b"")


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("culprit", ["processor", "drafter"])
def test_one_sequences_error_ends_it_alone(load, error, culprit):
    doomed = [7]

    def fail_as(caller, tokens):
        if caller == culprit and tokens[:1] == doomed and len(tokens) > 5:
            raise error

    def processor(tokens, logits):
        fail_as("processor", tokens)
        return logits

    class Drafter:
        def propose(self, tokens, limit):
            fail_as("drafter", tokens)
            return []

    engine, gate = load("granitemoe", draft=Drafter()), Gate()
    want = engine.generate(PROMPT, **OPTIONS)
    with ThreadPoolExecutor(2) as pool:
        innocent = pool.submit(engine.generate, PROMPT, logits_processor=gate, **OPTIONS)
        gate.reached.wait()
        loop, has_arrived = loop_of(engine), threading.Event()
        loop.submit = lambda tickets, submit=loop.submit: (submit(tickets), has_arrived.set())
        guilty = pool.submit(engine.generate, doomed, logits_processor=processor, **OPTIONS)
        assert has_arrived.wait(60)
        gate.open.set()
        assert isinstance(guilty.exception(), error)
        assert said(innocent.result()) == said(want) and innocent.result().counters.windows_shared


@pytest.mark.parametrize("refusal", ["no token", "an exception"])
def test_what_follows_a_drafted_end_token_is_no_error(load, refusal):
    script = [*b"ab", tiny.IM_END, *b"cd"]

    def nothing_after_the_end(tokens, logits):
        if tokens[-1] != tiny.IM_END:
            return scripted(script, len(PROMPT))(tokens, logits)
        if refusal == "an exception":
            raise KeyError(tokens[-1])
        return logits - np.inf

    want, got = (
        load("granitemoe", draft=draft, spec=8).generate(PROMPT, logits_processor=nothing_after_the_end)
        for draft in ("none", Replay(PROMPT + script))
    )
    assert said(got) == said(want)
    assert (got.text, got.finish_reason, got.counters.windows) == ("ab", "stop", 1)


def test_a_processor_cannot_wait_for_the_loop_that_calls_it(load):
    engine = load("granitemoe")
    chat, started = engine.chat(), engine.stream(PROMPT, **OPTIONS)
    next(started)
    for use in (lambda: engine.logits([1]), lambda: chat.send("b"), engine.close, lambda: list(started)):
        with pytest.raises(StrataError, match="cannot use the engine that it serves"):
            chat.send("a", logits_processor=lambda *_, use=use: use())


def test_a_long_batch_holds_a_fixed_number_of_device_arrays(load):
    engine, counts = load("granitemoe"), []

    def count(tokens, logits):
        counts.append(len(jax.live_arrays()))
        return logits

    engine.generate([1], max_tokens=1, presence_penalty=1, logits_processor=count)
    engine.generate_batch([[i] for i in range(200)], max_tokens=1, presence_penalty=1, logits_processor=count)
    assert len(counts) == 201 and max(counts) <= counts[0] + 8


def test_slots_that_memory_cuts_are_noted_when_a_batch_wants_them(load):
    tight = load("granitemoe", slots=1).plan.stages[0].total
    engine = load("granitemoe", device_memory=tight)
    assert (engine.effective.slots, engine.effective.notes) == (1, [])
    assert "memory cuts slots to 1" in engine.generate_batch([[1], [2]], max_tokens=1)[0].effective.notes[0]
    with pytest.raises(StrataError, match=r"slots to 1.*strict"):
        load("granitemoe", device_memory=tight, strict=True).generate_batch([[1], [2]])
    with pytest.raises(StrataError, match="needs"):
        load("granitemoe", device_memory=tight, slots=8, expert_cache="all")

import collections
import dataclasses
import random
import statistics
import subprocess
import sys

import numpy as np
import pytest

from strata_jax.drafting.policy import Proposal
from strata_jax.scheduling.batch import Readout
from strata_jax.scheduling.request import Embedded, Export, Generate, Origin
from tests.support import toy
from tests.support.common import ROOT

SYSTEM = [1, 0] * 45


def rows_of(summary):
    return [row for chunk in summary.arrays for row in chunk]


def alone(request, **keys):
    tokens, summary = toy.Engine(**keys).run(request)
    return tokens, rows_of(summary)


def picture(number, rotary_length):
    return Embedded(10, 100.0 * number + np.arange(36)[:, None], f"picture {number}", rotary_length)


def some_request(rng, earlier):
    """Prompts share starts of every length, and some go on with an earlier answer, as a conversation does."""
    tail = [rng.randrange(2) for _ in range(rng.randint(1, 20))]
    fields = {
        "ahead": rng.choice([None, 3]),
        "marks": (rng.randrange(100),),
        "keeps_answer": rng.random() < 0.7,
        "edits": rng.choice([None, None, None, toy.steering(0), toy.steering(1)]),
    }
    if earlier and rng.random() < 0.4:
        before, said = rng.choice(earlier)
        prompt = [*before.prompt, *(token for token, _ in said), *tail]
        if len(prompt) < toy.CONTEXT:
            decoded = *before.decoded, range(len(before.prompt) - 1, len(before.prompt) + len(said) - 1)
            return toy.answer(prompt, rng.randrange(30), decoded=decoded, embedded=before.embedded, **fields)
    prompt = SYSTEM[: rng.choice([0, 16, 70, 90, rng.randrange(90)])] + tail
    if rng.random() < 0.1:
        return toy.readout(prompt)
    if len(prompt) > 50 and rng.random() < 0.4:
        fields["embedded"] = (picture(rng.randrange(2), rotary_length=rng.choice([6, 36])),)
    return toy.answer(prompt, rng.randrange(60), **fields)


def names_on_the_host(memory):
    """What the cache keeps there, and what it will have dropped with the next moves."""
    kept = {item.on_host for item in memory.cache._by_age} - {None}
    return kept | set(memory.cache.forgotten)


def storm(seed, totals):
    rng = random.Random(seed)
    model = {"recurrent": rng.random() < 0.5} | rng.choice([{}, {"lengths": (5, 24), "grain": 4}])
    engine = toy.Engine(
        **model,
        depth=rng.randint(1, 3),
        slots=rng.choice([1, 3, 10]),
        pages=rng.choice([10, 13, 40]),
        cache=rng.choice([0, 3, 14, 100]),
        spec=rng.choice([1, 3, 8]),
        seed=seed,
    )
    requests, earlier = [], []
    error = RuntimeError()
    while len(requests) < 12:
        if rng.random() < 0.12:
            requests.append(some_request(rng, earlier))
            engine.add(requests[-1])
        number = rng.randrange(len(requests) + 1)
        if rng.random() < 0.02:
            engine.scheduler.abort(number, error)
        elif rng.random() < 0.3 and number < len(requests) and requests[number].ahead:
            engine.scheduler.allow(number, len(engine.tokens[number]) + 5)
        engine.step(error if rng.random() < 0.003 else None)
        earlier = [(requests[n], engine.tokens[n]) for n in engine.last if engine.tokens[n]]
        assert engine.memory.cache.nbytes <= engine.memory.cache.budget.total

    engine.drain()  # streams that nobody reads hold up nobody
    assert all(number in engine.last or request.ahead for number, request in enumerate(requests))
    for number in range(len(requests)):
        engine.scheduler.allow(number, toy.CONTEXT)
    engine.drain()
    assert engine.memory.pages.free == engine.memory.pool.pages
    if not engine.memory._is_lost:  # or the host cache is cleared only when the next request comes
        assert set(engine.runner.host) == names_on_the_host(engine.memory)

    for number, request in enumerate(requests):
        tokens, rows = alone(dataclasses.replace(request, ahead=None), **model)
        if summary := engine.last[number].summary:
            assert engine.tokens[number] == tokens and rows_of(summary) == rows
            totals.update(summary.counters, reused=summary.reused)
        else:
            assert engine.last[number].error is error
            assert engine.tokens[number] == tokens[: len(engine.tokens[number])]
            totals.update(["ended early"])


def test_whatever_happens_round_it_a_request_gets_what_it_would_alone():
    totals = collections.Counter()
    for seed in range(30):
        storm(seed, totals)
    never_counted = {name for name, count in totals.items() if not count}
    assert never_counted == {"expert_hits", "expert_misses", "expert_swaps"}  # the toy has no experts
    assert totals["ended early"]


@pytest.mark.parametrize("recurrent", [False, True])
def test_prompts_that_arrive_together_read_their_common_start_once(recurrent):
    engine = toy.Engine(recurrent=recurrent, cache=100, pages=12)
    for tail in ([0, 0], [1, 1], [1, 0]):
        engine.add(toy.answer(SYSTEM + tail * 3, 8))
    engine.drain()
    assert [engine.last[number].summary.reused >= len(SYSTEM) for number in range(3)] == [False, True, True]
    assert engine.last[1].summary.counters["pages_shared"] == len(SYSTEM) // toy.PAGE
    assert engine.last[1].summary.counters["windows_shared"]  # which 12 pages allow only if they are shared


def test_a_long_prompt_is_read_between_windows_and_can_be_cancelled():
    engine = toy.Engine(lengths=(16,))
    engine.add(toy.answer([1], 100))
    long = engine.add(toy.answer([0] * 150, 1))
    for _ in range(8):
        engine.step()
    engine.scheduler.abort(long, RuntimeError())
    engine.drain()
    kinds = [bool(batch.chunk) for batch in engine.history]
    assert kinds[:8] == [True, False] * 4 and not any(kinds[8:])


def test_short_reads_do_not_starve_an_answer():
    engine = toy.Engine()
    answer = engine.add(toy.answer([1], 10))
    readouts = [engine.add(toy.readout([0] * 20)) for _ in range(30)]
    while answer not in engine.last:
        engine.step()
    assert sum(number in engine.last for number in readouts) <= 11


def test_being_preempted_again_and_again_costs_others_no_checkpoint():
    engine = toy.Engine(recurrent=True, slots=1, cache=1000)
    engine.run(toy.answer(SYSTEM[:30], 1, marks=(20,)))
    streams = [engine.add(toy.answer([token], 40, ahead=2)) for token in (2, 3)]
    for allowed in range(2, 42, 2):
        for stream in streams:
            engine.scheduler.allow(stream, allowed)
            engine.drain()
    counters = engine.last[streams[0]].summary.counters
    assert counters["set_aside"] > 10 and not counters["replayed"]
    assert engine.run(toy.answer(SYSTEM[:25], 1))[1].reused == 20


def test_time_is_charged_to_waiting_reading_and_answering():
    engine = toy.Engine(slots=1)
    numbers = [engine.add(toy.answer([1] * 40, 3)) for _ in range(2)]
    engine.drain()
    phases = [
        [engine.last[n].summary.seconds[f"{name}_s"] for name in ("queue", "prefill", "decode")]
        for n in numbers
    ]
    assert phases == [[0, 2, 3], [5, 2, 3]]


def test_a_conversation_goes_on_from_an_export_as_it_would_have():
    """The export lies within a chunk, and the chunks after it must stay where they were."""
    keys = {"recurrent": True, "lengths": (5, 22), "grain": 4}
    request = toy.answer(SYSTEM[:50], 9)
    summary = toy.Engine(**keys).run(dataclasses.replace(request, task=Export(33)))[1]
    resumed = dataclasses.replace(request, origin=Origin(0, summary.length, summary.arrays[0]))
    assert summary.length == 30 and alone(resumed, **keys) == alone(request, **keys)


def test_rows_go_first_to_one_token_each_and_every_sequence_has_its_turn():
    engine = toy.Engine(slots=20, spec=4, pages=60)
    for _ in range(20):
        engine.add(toy.answer([1], 20))
    engine.drain()
    first = engine.history[:5]
    assert all([entry.length for entry in batch.entries] == [1] * 16 for batch in first)
    assert set(collections.Counter(e.sequence for batch in first for e in batch.entries).values()) == {4}


@pytest.mark.parametrize(("disk_s", "sequences"), [(0, 2), (0.9, 4)])
def test_answers_that_wait_for_the_disk_share_one_window_and_not_the_stages(disk_s, sequences):
    engine = toy.Engine(depth=2)
    engine.runner.disk_s = disk_s
    for _ in range(4):
        engine.add(toy.answer([1], 30))
    engine.drain()
    assert statistics.mode(len(batch.entries) for batch in engine.history if batch.entries) == sequences


def test_the_least_recently_used_prefix_goes_first():
    engine = toy.Engine(cache=4)
    a, b, c = (toy.answer([token] * 33, 1) for token in (2, 3, 4))
    reused = [engine.run(request)[1].reused for request in (a, b, a, c, a, b)]
    assert reused == [0, 0, 32, 0, 32, 0]


def test_checkpoints_are_bounded_and_the_system_prompts_stays():
    engine = toy.Engine(recurrent=True, cache=1000)
    prompt, decoded = SYSTEM[:20], ()
    for _ in range(25):
        said, summary = engine.run(toy.answer(prompt, 2, marks=(10,), decoded=decoded, keeps_answer=True))
        assert summary.reused == (decoded[-1].stop if decoded else 0)
        decoded += (range(len(prompt) - 1, summary.length),)
        prompt = [*prompt, *(token for token, _ in said), 1, 1]
    assert sum(memory is not None for _, memory in engine.runner.host.values()) == 5
    assert engine.run(toy.answer([*SYSTEM[:12], 7, 7], 1))[1].reused == 10


@pytest.mark.parametrize("recurrent", [False, True])
def test_state_from_elsewhere_serves_only_the_requests_that_bring_it(recurrent):
    prompt = SYSTEM[:50]
    export = dataclasses.replace(toy.answer(prompt, 0), task=Export(40))
    (saved,) = toy.Engine(recurrent=recurrent, lengths=(3, 32), grain=4).run(export)[1].arrays
    plain, brought = toy.answer(prompt, 9), toy.answer(prompt, 9, origin=Origin(0, 40, saved), marks=(45,))
    want = [alone(request, recurrent=recurrent)[0] for request in (brought, plain)]
    engine = toy.Engine(recurrent=recurrent, cache=100)
    runs = [engine.run(request) for request in (brought, plain) * 2]
    assert [tokens for tokens, _ in runs] == want * 2 and want[0] != want[1]
    assert [summary.reused for _, summary in runs][:3] == [40, 0, 45 if recurrent else 49]


def test_the_package_imports_no_jax():
    modules = [
        f"strata_jax.scheduling.{path.stem}" for path in (ROOT / "strata_jax/scheduling").glob("[!_]*.py")
    ]
    code = f"import sys, {', '.join(modules)}; print({{name.split('.')[0] for name in sys.modules}})"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert "'numpy'" in loaded and "'jax" not in loaded.replace("'jaxtyping'", "")


def test_a_drafters_failure_ends_its_sequence_alone_and_frees_its_slot():
    engine, error = toy.Engine(slots=1, spec=3), RuntimeError()
    engine.draft = lambda entry: Proposal([], error=None if entry.sequence else error)
    doomed, waiting = (engine.add(toy.answer([1], 5)) for _ in range(2))
    engine.drain()
    assert engine.last[doomed].error is error and len(engine.tokens[waiting]) == 5


def test_a_sequence_has_no_window_until_its_mask_has_come():
    engine = toy.Engine()
    number = engine.add(dataclasses.replace(toy.answer([1], 0), task=Generate(4, has_grammar=True)))
    for known in range(1, 4):
        engine.drain()
        awaited = [request for request in engine.scheduler.take_mask_requests() if request.blocks]
        assert [len(request.tokens) for request in awaited] == [known] == [1 + len(engine.history)]
        engine.scheduler.mask_has_come(number)
    engine.drain()
    assert len(engine.tokens[number]) == 3


def test_a_readout_of_an_answer_has_each_row_once_though_it_is_preempted():
    def request(token):
        return dataclasses.replace(
            toy.answer([token] * 40, 0), task=Generate(150, readout=Readout("features"))
        )

    engine = toy.Engine(pages=10)
    numbers = [engine.add(request(token)) for token in (0, 1)]
    engine.drain()
    summary = engine.last[numbers[1]].summary
    assert summary.counters["replayed"] and len(rows_of(summary)) == 149
    assert rows_of(summary) == alone(request(1))[1]


def test_embedded_rows_have_chunks_of_their_own_and_are_shared_by_their_digest():
    engine = toy.Engine(cache=100)
    segments = [(picture(0, 6),), (picture(0, 6),), (picture(1, 6),), (picture(0, 7),), ()]
    reused = [engine.run(toy.answer(SYSTEM[:50], 1, embedded=each))[1].reused for each in segments]
    assert reused == [0, 49, 10, 10, 10]
    first = [batch.entries[0] for batch in engine.history if batch.entries][:5]
    assert [(e.start, e.embeddings is not None, e.rotary_shift) for e in first] == [
        (0, False, 0), (10, True, 0), (42, True, 0), (46, False, -30), (49, False, -30),
    ]  # fmt: skip

"""The promise as a property: whatever runs beside a request, it gets what it would alone on a fresh engine.

A call is plain data, and a storm is decided by its seed, so that several processes can make the same calls.
"""

import collections
import functools
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support import tiny
from tests.support.common import CROWDED
from tests.support.exactness import SAMPLING

CONTEXT = CROWDED["context"]
SYSTEM = [*np.random.default_rng(1).integers(0, 256, 139).tolist(), tiny.IM_END]
PATHS = (
    "accepted", "rollbacks", "guesses_held", "windows_shared", "set_aside", "replayed",
    "pages_shared", "pages_loaded", "reused", "cancelled",
)  # fmt: skip


class Recollection:
    """Drafts what followed the last two tokens in some answer, and now and then something else."""

    def __init__(self, answers):
        self.following = {
            (a, b): c for ids in answers for a, b, c in zip(ids, ids[1:], ids[2:], strict=False)
        }

    def propose(self, tokens, limit):
        tokens = list(tokens)
        for _ in range(limit):
            tokens.append(self.following.get(tuple(tokens[-2:]), 0) if len(tokens) % 7 else 1)
        return tokens[len(tokens) - limit :]


def calls(seed, count):
    rng = random.Random(seed)

    def prompt():
        return SYSTEM[: rng.choice([0, 0, 70, 140])] + [rng.randrange(256) for _ in range(rng.randint(1, 30))]

    def call(kind):
        options = rng.choice(SAMPLING) | {"max_tokens": rng.randint(35, 80), "ignore_eos": True}
        if kind == "chat":
            options["max_tokens"] = 9
            return {"kind": kind, "system": "be brief " * rng.choice([1, 9]), "options": options}
        prompts = [prompt() for _ in range(4 if kind == "batch" else 1)]
        return {"kind": kind, "prompts": prompts, "options": options, "read": rng.choice([None, None, 5])}

    kinds = itertools.cycle(["stream", "stream", "chat", "stream", "batch", "stream", "logprobs", "generate"])
    return [call(kind) for kind in itertools.islice(kinds, count)]


def letters_only(tokens, logits):
    """Random models write broken UTF-8, which no template could give back unchanged."""
    return logits.at[ord("a") : ord("z") + 1].add(1e3)


def perform(engine, call, said, totals):
    """Yields wherever another call may come between. Adds ids and log-probabilities to `said`."""

    def note(result):
        said.append([result.token_ids, result.logprobs])
        totals.update(result.counters, reused=result.reused_tokens)

    options = call["options"]
    match call["kind"]:
        case "generate":
            note(engine.generate(call["prompts"][0], **options))
        case "batch":
            for result in engine.generate_batch(call["prompts"], **options):
                note(result)
        case "logprobs":
            said.append([[], np.asarray(engine.logprobs(call["prompts"][0])).tolist()])
        case "chat":
            chat = engine.chat(call["system"], logits_processor=letters_only, **options)
            for text in ("one", "two", "three"):
                note(chat.send(text))
                yield
        case "stream":
            stream, steps = engine.stream(call["prompts"][0], **options), []
            for step in itertools.islice(stream, call["read"]):
                steps.append(step)
                if len(steps) % 16 == 1:
                    yield
            stream.close()
            if steps[-1].result:
                note(steps[-1].result)
            else:
                said.append([[step.token_id for step in steps], [step.logprob for step in steps]])
                totals.update(["cancelled"])


def alone(load, call):
    said = []
    singles = [call | {"prompts": [prompt]} for prompt in call["prompts"]] if "prompts" in call else [call]
    for single in singles:
        with load(draft="none") as engine:
            for _ in perform(engine, single, said, collections.Counter()):
                pass
    return said


def drafter(wanted):
    return Recollection(ids for said in wanted for ids, _ in said)


def storm(engine, calls, seed, totals):
    """What each call gets when they all begin, go on and end in a random order."""
    rng, said = random.Random(seed), [[] for _ in calls]
    waiting = [perform(engine, call, own, totals) for call, own in zip(calls, said, strict=True)]
    rng.shuffle(waiting)
    running = []
    while waiting or running:
        if waiting and (not running or rng.random() < 0.5):
            running.append(waiting.pop())
        chosen = rng.choice(running)
        if next(chosen, "ended") == "ended":
            running.remove(chosen)
    return said


def weather(load, stages, built_in):
    """Hold storms to what each call gets alone, under several splits, caches and drafters. Returns the counters."""
    load = functools.partial(load, context=CONTEXT, slots=CROWDED["slots"])
    each, totals = calls(seed=0, count=12), collections.Counter()
    wanted = [alone(load, call) for call in each]
    recalled = {"draft": drafter(wanted), "guess": "always"}
    cases = [
        (stages[-1], "auto", recalled | {"spec": 3}),
        (stages[0], 0, recalled | {"spec": 8}),
        (stages[-1], "200KiB", {}),
        (stages[0], "auto", built_in),
    ]
    for seed, (devices, cache, drafting) in enumerate(cases):
        with load(devices=devices, prefix_cache=cache, **drafting) as engine:
            assert storm(engine, each, seed, totals) == wanted
    with load(devices=stages[-1], **cases[0][2]) as engine, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda call: storm(engine, [call], 0, collections.Counter())[0], each)) == wanted
    return totals

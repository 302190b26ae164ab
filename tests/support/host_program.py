"""A program that has its own settings, and that forks. `test_guest.py` runs it, and reads what it prints."""

import asyncio
import functools
import importlib
import json
import logging
import os
import signal
import sys
import threading
import warnings

import jax

PROMPT = list(range(40, 60))
OPTIONS = {"max_tokens": 12, "temperature": 1.0, "top_k": 50, "seed": 3, "ignore_eos": True}
_HANG_S = 120


def report(name, value):
    print(json.dumps({name: value}), flush=True)


def outcome(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "it ran"


def in_a_child(name, work):
    """The child leaves as those of multiprocessing do: JAX's exit handler would wait for lost threads."""
    with warnings.catch_warnings(action="ignore"):  # JAX's and Python's, of a fork with threads
        child = os.fork()
    if not child:
        signal.alarm(_HANG_S)
        work()
        os._exit(0)
    report(f"exit of {name}", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def settings():
    root = logging.getLogger()
    return jax.config.values | {
        "environment": dict(os.environ),
        "root logger": (root.level, list(root.handlers), list(root.filters)),
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "hooks": (sys.excepthook, threading.excepthook, warnings.showwarning),
        "interpreter": (sys.getswitchinterval(), sys.getrecursionlimit(), os.sched_getaffinity(0)),
    }


def load():
    import strata_jax

    return strata_jax.load(sys.argv[1], context=128, prefill_chunk=16)


def fork_before_the_load():
    jax.devices()
    in_a_child("late load", lambda: report("late load", outcome(load)))


def use_inherited(engine, chat, stream):
    calls = {
        "load": load,
        "generate": lambda: engine.generate(PROMPT),
        "agenerate": lambda: asyncio.run(engine.agenerate(PROMPT)),
        "new stream": lambda: next(engine.stream(PROMPT)),
        "half-read stream": lambda: list(stream),
        "logits": lambda: engine.logits(PROMPT),
        "send": lambda: chat.send("hello"),
        "save": lambda: chat.save(f"{sys.argv[2]}/chat"),
    }
    report("inherited", {name: outcome(call) for name, call in calls.items()})
    report("close", outcome(engine.close))


def main():
    before = settings()
    importlib.import_module("strata_jax.engine")
    in_a_child("a host of its own", fork_before_the_load)
    engine = load()
    result = engine.generate(PROMPT, **OPTIONS)
    report("answer", [result.token_ids, result.logprobs])
    report("changed", [name for name, value in settings().items() if before.get(name, value) != value])

    chat, stream = engine.chat(max_tokens=2), engine.stream(PROMPT, **OPTIONS | {"max_tokens": 100})
    first = next(stream)
    in_a_child("user", functools.partial(use_inherited, engine, chat, stream))
    report("parent's stream", [step.token_id for step in [first, *stream]])


if __name__ == "__main__":
    main()

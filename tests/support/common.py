"""Paths and small helpers that tests of every tier use."""

import contextlib
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"

# Engine shapes. Each one costs a set of compiled programs for every model, so a test takes one of these if it can.
SMALL = {"context": 128, "prefill_chunk": 16}  # the `load` fixture's default
# For chat templates, tools and servers. With more slots, a server would compile a wide window too.
ROOMY = {"context": 1024, "prefill_chunk": 64, "slots": 8}
CROWDED = {
    "context": 256,
    "prefill_chunk": 16,
    "slots": 3,
}  # for more requests than slots, and prefixes of pages


def allocates_under(limit, call):
    """A second try settles it, since the count takes in Python's own tables, which grow now and then."""

    def peak():
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return peak() < limit or peak() < limit


def loop_of(engine):
    return engine._runtime._loop


def runner_of(engine):
    return loop_of(engine).runner


def stages_of(engine):
    return runner_of(engine).pipeline.stages


def memory_of(engine):
    return runner_of(engine).pipeline.memory


@contextlib.contextmanager
def failing_reads(tier):
    """Empty a tier's slots, and put a folder in the place of its file."""
    (descriptor,) = tier._descriptors
    good, folder = os.dup(descriptor), os.open(ROOT, os.O_RDONLY)
    os.dup2(folder, descriptor)
    tier.fill(np.zeros(0, int))
    for pool in tier.pools:
        pool.forget()
    yield
    os.dup2(good, descriptor)
    os.close(good)
    os.close(folder)


def command(module, *args, stdin=b"", **options):
    done = subprocess.run(
        [sys.executable, "-m", module, *map(str, args)],
        input=stdin,
        capture_output=True,
        cwd=ROOT,
        timeout=600,
        **options,
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def scripted(tokens, start):
    """A logits processor that makes the model say `tokens`, from position `start` on."""

    def process(so_far, logits):
        return logits.at[tokens[min(len(so_far) - start, len(tokens) - 1)]].add(1e4)

    return process

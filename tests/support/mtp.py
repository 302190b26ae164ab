"""The one place where tests reach into an engine to run its MTP block."""

import collections
import contextlib
from unittest import mock

import numpy as np

from strata_jax.scheduling.batch import DraftEntry
from tests.support.common import loop_of, runner_of

Launch = collections.namedtuple("Launch", "followed ahead logits")


@contextlib.contextmanager
def launches(mtp):
    """For each launch of the draft program meanwhile: how many rows it follows and runs ahead, and its logits."""
    launched, program = [], mtp._draft

    def noted(weights, state, *parts):
        state, drafted = program(weights, state, *parts)
        launched.append(Launch(*(int(part.rows.on_host.count) for part in parts), np.asarray(drafted.logits)))
        return state, drafted

    with mock.patch.object(mtp, "_draft", noted):
        yield launched


def drafts(engine, tokens, count):
    """The logits of `count` chained greedy drafts after `tokens`, and the tokens that the engine would propose.

    As in decoding, the main model has run all but the last token, and the block has followed it. The engine
    must have `spec_min_p: 0`.
    """
    start, mtp = len(tokens) - 1, runner_of(engine).mtp
    engine.logits(tokens[:start])  # its slot and pages are free again, but nothing has overwritten them
    memory = loop_of(engine).scheduler.memory
    pages, held = memory.table.copy(), -(-start // memory.pool.page)
    spare = [page for page in range(memory.pool.pages) if page not in pages[0, :held]]
    pages[0, held:] = spare[: pages.shape[1] - held]
    with launches(mtp) as launched:
        proposal = mtp.propose([DraftEntry(0, 0, np.asarray(tokens), start, count)], pages)[0]
    return np.array([launch.logits[0] for launch in launched if launch.ahead]), proposal.tokens

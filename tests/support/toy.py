"""The real scheduler on a toy runner, whose rows are hashes of everything that could change a real row's bits."""

import collections
import random

import numpy as np

from strata_jax.drafting.policy import Drafting, DraftSource, Proposal
from strata_jax.scheduling.batch import (
    Action,
    DraftBatch,
    Edits,
    Outcome,
    Programs,
    Readout,
    Sampled,
    Stats,
    Token,
)
from strata_jax.scheduling.memory import Memory, Pool
from strata_jax.scheduling.prefix_cache import CacheBudget
from strata_jax.scheduling.request import Generate, Request
from strata_jax.scheduling.scheduler import Scheduler

PAGE, CONTEXT, WINDOW = 16, 160, 8
WINDOWS = WINDOW, 2 * WINDOW


class Runner:
    """As a delta net's, its recurrent memory cannot go back behind what is settled."""

    disk_s = 0.0

    def __init__(self, programs, recurrent):
        self.programs, self.recurrent = programs, recurrent
        self.pool = collections.defaultdict(lambda: [None] * PAGE)
        self.log, self.folded, self.host = collections.defaultdict(dict), collections.Counter(), {}

    def _read(self, move):
        memory = None
        if move.slot is not None and self.recurrent:
            assert move.length >= self.folded[move.slot]
            self.folded[move.slot] = move.length
            memory = self.log[move.slot].get(move.length)
        return [list(self.pool[page]) for page in move.pages], memory

    def _write(self, move, saved):
        pages, memory = saved
        self.pool.update(zip(move.pages, map(list, pages), strict=False))
        if move.slot is not None:
            self.log[move.slot], self.folded[move.slot] = {move.length: memory}, move.length

    def _rows(self, entry, tokens, batch):
        start, settled, slot = entry.start, entry.committed, entry.slot
        table, log, values = batch.pages[slot], self.log[slot], []
        edited = batch.edits.steered if batch.edits else ()
        assert not self.recurrent or start == 0 or start >= self.folded[slot]
        for i, token in enumerate(tokens):
            at = start + i
            seen = tuple(self.pool[table[p // PAGE]][p % PAGE] for p in range(at))
            program = (self.programs.kind(batch.chunk), i % self.programs.grain) if batch.chunk else ()
            given = token if entry.embeddings is None else entry.embeddings[i, 0], at + entry.rotary_shift
            values.append(hash((seen, given, program, log.get(at) if self.recurrent and at else 0, *edited)))
            self.pool[table[at // PAGE]][at % PAGE] = log[at + 1] = values[-1]
        self.folded[slot] = start + len(tokens) if batch.chunk else settled
        return values

    def run(self, batch, tokens):
        sampled, readouts, exports = {}, {}, {}
        for move in batch.moves:
            match move.action:
                case Action.SAVE:
                    self.host[move.name] = self._read(move)
                case Action.LOAD:
                    self._write(move, self.host[move.name])
                case Action.FORGET:
                    del self.host[move.name]
                case Action.EXPORT:
                    exports[move.sequence] = self._read(move)
                case Action.IMPORT:
                    self._write(move, move.saved)
                case Action.RESET:
                    self.__init__(self.programs, self.recurrent)
        for entry, own in zip(batch.entries, tokens, strict=True):
            values = self._rows(entry, own, batch)
            if entry.samples:
                sampled[entry.sequence] = Sampled([Token(value % 2, value) for value in values])
            if entry.readout:
                readouts[entry.sequence] = values
        rows = sum(map(len, tokens))
        assert batch.chunk or (rows <= WINDOWS[-1] and all(len(own) <= WINDOW for own in tokens))
        return Outcome(Stats(busy_s=1.0, disk_s=self.disk_s), sampled, readouts, exports)


def answer(prompt, tokens, **fields):
    task = Generate(min(len(prompt) + tokens, CONTEXT))
    return Request(prompt=np.array(prompt, np.int32), task=task, **fields)


def steering(layer):
    return Edits.of({layer: np.ones(1)}, np.zeros((2, 0), bool), (1,))


def readout(prompt):
    return Request(prompt=np.array(prompt, np.int32), task=Readout("logits"))


class Engine:
    """The loop, a step at a time."""

    def __init__(
        self, *, recurrent=False, depth=1, lengths=(32,), grain=1, slots=4, pages=40, cache=0, spec=1, seed=0
    ):
        self.rng, programs = random.Random(seed), Programs(depth, WINDOWS, lengths, grain)
        pool = Pool(slots, pages, PAGE, CONTEXT, headroom=WINDOW)
        self.memory = Memory(
            pool, CacheBudget(cache, page=1, checkpoint=2 if recurrent else 0, checkpoints=5)
        )
        sources = [DraftSource("coin")] if spec > 1 else []
        self.scheduler = Scheduler(self.memory, programs, Drafting(sources, spec, guess="always"))
        self.runner = Runner(programs, recurrent)
        self.launched, self.history = {}, []
        self.tokens, self.last = collections.defaultdict(list), {}
        self.count = 0

    def add(self, request):
        self.scheduler.add(self.count, request)
        self.count += 1
        return self.count - 1

    def draft(self, entry):
        """Of the two tokens, it drafts the right one half the time."""
        return Proposal([self.rng.randrange(2) for _ in range(self.rng.randint(0, entry.limit))])

    def step(self, error=None):
        """Returns whether there was anything to do."""
        scheduler = self.scheduler
        while batch := scheduler.next():
            if isinstance(batch, DraftBatch):
                scheduler.settle_drafts(batch, {entry.sequence: self.draft(entry) for entry in batch.entries})
                continue
            rows = [e.tokens[e.start : e.stop].tolist() for e in batch.entries]
            self.launched[batch.number] = batch, rows
            self.history.append(batch)
        if oldest := scheduler.oldest:
            for number in [number for number in self.launched if number < oldest.number]:
                discarded = self.launched.pop(number)
                if not discarded[0].moves and self.rng.random() < 0.5:  # a stage had begun it
                    self.runner.run(*discarded)
            if error:
                self.launched.clear()
                scheduler.fail(error)
            else:
                scheduler.settle(self.runner.run(oldest, self.launched.pop(oldest.number)[1]), 1.0)
        for number, update in scheduler.take_updates():
            assert number not in self.last
            self.tokens[number] += [(token.id, token.logprob) for token in update.tokens]
            if update.is_last:
                self.last[number] = update
        return oldest is not None

    def drain(self):
        while self.step():
            pass

    def run(self, request):
        number = self.add(request)
        self.drain()
        return self.tokens[number], self.last[number].summary

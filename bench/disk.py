"""Experts that are not in RAM, against llama.cpp. It needs Linux, and `steady` takes nearly all the machine's RAM.

dropped: the experts leave RAM before the prompt and before each token, so all are read. None is repacked.
steady: another process leaves each engine its own memory, the dense weights' and a third of the experts'.
cold: the first answer of a new process, after the whole file has left the page cache.
"""

import contextlib
import functools
import mmap
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil
from numpy.lib.array_utils import byte_bounds

import strata_jax
from bench import measure, peers
from bench.cpu import llama_peer
from bench.cpu.llama_peer import bytes_read, drop_pages
from bench.harness import Command, Report, Table
from strata_jax import Config, Engine
from strata_jax.base.errors import unknown
from strata_jax.planning.planner import read_weights
from strata_jax.residency.host import HostLayer, dense_matrices

_PIECE = 512 << 10  # of the reads that measure the disk, about one matrix of an expert
_MIB = 1 << 20
_QUESTIONS = (
    "Describe a day in the life of a lighthouse keeper.",
    "Write a Python class for a bounded queue, and explain it.",
    "Why did the Roman Republic end?",
    "Give me a recipe for a vegetable soup, with tips.",
)

T = TypeVar("T")
FileRange = tuple[str, int, int]


class Sizes(NamedTuple):
    """What a model's files hold, in bytes."""

    files: list[FileRange]
    stacks: list[FileRange]  # of experts
    dense: int
    of_a_token: int  # the experts that one chooses

    @classmethod
    def of(cls, path: str) -> "Sizes":
        _, model = read_weights(Config(model=path))
        layers = [HostLayer.of(number, model.blocks[number]) for number in model.expert_layers]
        bounds = [byte_bounds(matrix.as_blocks().data) for layer in layers for matrix in layer.stack]
        files = {str(file.path.resolve()): file.addresses for file in model.mapped}
        return cls(
            [(name, 0, len(addresses)) for name, addresses in files.items()],
            [
                (name, start - at.start, end - at.start)
                for name, at in files.items()
                for start, end in bounds
                if start in at
            ],
            sum(matrix.nbytes for matrix in dense_matrices((model.blocks, model.head))),
            sum(layer.expert_bytes * layer.routing.used for layer in layers),
        )

    @property
    def experts(self) -> int:
        return sum(end - start for _, start, end in self.stacks)


class Run(NamedTuple):
    prefill: float  # tokens a second
    decode: float
    prompt_bytes: float  # read from the disk
    token_bytes: float

    @classmethod
    def of(cls, prompt: int, steps: Sequence[Sequence[float]]) -> "Run":
        """`steps` has the seconds and the bytes of the prompt, and then of each token."""
        (seconds, size), (each_s, each_size) = steps[0], np.mean(steps[1:], axis=0)
        return cls(prompt / seconds, 1 / each_s, size, each_size)


def disk_rate(sizes: Sizes, threads: int = 16, most: int = 1 << 30) -> float:
    """Measure the bytes a second of direct reads from random places among the experts, many at once."""
    path = sizes.stacks[0][0]
    places = [
        at - at % mmap.PAGESIZE
        for name, start, end in sizes.stacks
        if name == path
        for at in range(start, end, _PIECE)
    ]
    chosen = np.random.default_rng().permutation(places)[: most // _PIECE]

    buffers = mmap.mmap(-1, threads * _PIECE, flags=mmap.MAP_PRIVATE)
    buffers.madvise(mmap.MADV_HUGEPAGE)  # as the slots are
    buffers.write(bytes(len(buffers)))

    def read(thread: int) -> int:
        buffer = memoryview(buffers)[thread * _PIECE :][:_PIECE]
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", 0) as file:
            return sum(os.preadv(file.fileno(), [buffer], at) for at in chosen[thread::threads].tolist())

    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(read, range(threads))) / (time.perf_counter() - began)


def _table(title: str, runs: Mapping[str, list[Run]], sizes: Sizes) -> Table:
    """Ratios are of medians, to the best of llama.cpp's settings."""
    medians = {name: Run(*np.median(own, axis=0)) for name, own in runs.items()}
    best = Run(*np.max([run for name, run in medians.items() if name.startswith("llama")], axis=0))
    yield [
        title,
        "Prefill tok/s",
        "Ratio",
        "MiB read",
        "Decode tok/s",
        "Ratio",
        "MiB a token",
        "Of its experts",
    ]
    for name, run in medians.items():
        prefill, decode, _, _ = zip(*runs[name], strict=True)
        yield [
            name,
            *(measure.spread(prefill), f"{run.prefill / best.prefill:.2f}", round(run.prompt_bytes / _MIB)),
            *(measure.spread(decode), f"{run.decode / best.decode:.2f}", round(run.token_bytes / _MIB)),
            f"{run.token_bytes / sizes.of_a_token:.2f}",
        ]


class _Stopwatch:
    """A drafter that proposes nothing. It is called between any two steps, and leaves the programs as they are."""

    def __init__(self) -> None:
        self.drop: Callable[[], None] = lambda: None  # which is not timed
        self.steps: list[tuple[float, int]] = []
        self._began, self._before = 0.0, 0

    def start(self) -> None:
        self.drop()
        self._began, self._before = time.perf_counter(), bytes_read()

    def propose(self, tokens: Sequence[int], limit: int) -> list[int]:
        self.steps.append((time.perf_counter() - self._began, bytes_read() - self._before))
        self.start()
        return []


def _own_steps(engine: Engine, prompt: list[int], decode: int, **options: Any) -> tuple[Run, list[int]]:
    """Time the prefill, which leaves out the prompt's last token, and then so many steps. Returns their tokens too."""
    watch = engine.config.draft
    assert isinstance(watch, _Stopwatch)
    watch.steps.clear()
    watch.start()
    result = engine.generate(prompt, max_tokens=decode + 2, **options)  # no draft is wanted for the last
    assert len(watch.steps) == 1 + decode
    return Run.of(len(prompt) - 1, watch.steps), [*prompt, *result.token_ids[: decode - 1]]


def _llama_steps(ask: Callable[..., Any], ids: list[int], decode: int, dropped: Any = ()) -> Run:
    prompt, then = ids[:-decode], ids[-decode:]
    return Run.of(len(prompt), ask(steps=[prompt, *([token] for token in then)], dropped=dropped))


def _llama(args: Any, **settings: Any) -> Any:
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), args.threads)
    return llama_peer.started(
        args.llama_python, args.model, n_ctx=args.context, repack=False, **threads | settings
    )


def _keys(args: Any) -> dict[str, Any]:
    return {
        "platform": "cpu",
        "draft": _Stopwatch(),
        "cpu_workers": args.threads,
        "context": args.context,
        "slots": 1,
        "prefix_cache": 0,
    }


def _on_used_memory(size: int, arm: Callable[[], T]) -> T:
    """A virtual machine hands idle memory to its host, and getting it back takes longer than any read."""
    mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
    return arm()


def dropped(args: Any, sizes: Sizes) -> Iterator[Table]:
    def drop(engine: Engine) -> None:
        measure.forget_experts(engine)
        drop_pages(sizes.stacks)

    def ours(engine: Engine) -> Run:
        return _own_steps(engine, ids[: args.prompt + 1], args.decode, **peers.VARIED)[0]

    with contextlib.ExitStack() as stack:
        arms: dict[str, Callable[[], Run]] = {}
        third = {"expert_ram": sizes.experts // 3}
        settings = {
            "slots": third,
            "slots, repack: 0": third | {"repack": 0},
            "mapped, repack: 0": {"repack": 0},
        }
        for name, own in settings.items():
            keys: dict[str, Any] = _keys(args) | own
            engine = stack.enter_context(measure.load(args.model, **keys))
            keys["draft"].drop = functools.partial(drop, engine)
            arms[f"{peers.OURS}, {name}"] = functools.partial(ours, engine)
        ids = measure.random_ids(engine, args.prompt + args.decode)
        for flash in (False, True):
            ask = stack.enter_context(_llama(args, flash_attn=flash))
            given = ask, ids, args.decode, sizes.stacks
            arms[f"llama.cpp, {'' if flash else 'no '}flash attention"] = functools.partial(
                _llama_steps, *given
            )
        arms = {name: functools.partial(_on_used_memory, sizes.experts, arm) for name, arm in arms.items()}
        yield _table("Dropped", measure.alternate(arms, args.repeats), sizes)


def _own_memory(pid: int, sizes: Sizes) -> int:
    """Count a process's memory, but for the model's files."""
    files = {name for name, _, _ in sizes.files}
    return sum(part.rss if part.path not in files else 0 for part in psutil.Process(pid).memory_maps())


def _in_a_process(work: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *args).result()


def _own_conversation(args: Any, sizes: Sizes, keys: dict[str, Any]) -> tuple[Run, Sequence[list[int]], int]:
    """Answer the questions. Returns the figures of all but the first, the tokens of each, and the memory."""
    with strata_jax.load(args.model, **_keys(args) | keys) as engine:
        prompts = [engine.render([{"role": "user", "content": text}]) for text in _QUESTIONS]
        each = (_own_steps(engine, ids, args.decode, temperature=0.8, ignore_eos=True) for ids in prompts)
        runs, turns = zip(*each, strict=True)
        return _overall(runs[1:]), turns, _own_memory(os.getpid(), sizes)


def _llama_conversation(args: Any, sizes: Sizes, turns: Sequence[list[int]]) -> tuple[Run, int]:
    with _llama(args) as ask:
        runs = [_llama_steps(ask, ids, args.decode) for ids in turns]
        return _overall(runs[1:]), _own_memory(ask(pid=True), sizes)


def _overall(runs: Sequence[Run]) -> Run:
    prefill, decode, *sizes = zip(*runs, strict=True)
    return Run(*map(statistics.harmonic_mean, (prefill, decode)), *map(statistics.mean, sizes))


class _Holder:
    """Takes RAM in this process, which is the first that the system would end."""

    _STEP = 16 * _MIB

    def __init__(self) -> None:
        Path("/proc/self/oom_score_adj").write_text("500")
        self._pieces: list[mmap.mmap] = []

    def leave(self, size: int) -> None:
        while self._pieces and psutil.virtual_memory().available < size:
            self._pieces.pop().close()
        while psutil.virtual_memory().available > size + self._STEP:
            self._pieces.append(piece := mmap.mmap(-1, self._STEP, flags=mmap.MAP_PRIVATE))
            piece.madvise(mmap.MADV_HUGEPAGE)
            piece[:: mmap.PAGESIZE] = bytes(self._STEP // mmap.PAGESIZE)


def steady(args: Any, sizes: Sizes) -> Iterator[Table]:
    _in_a_process(_own_conversation, args, sizes, {})  # so that nothing compiles later
    _, turns, own = _in_a_process(_own_conversation, args, sizes, {"repack": 0})
    _, theirs = _llama_conversation(args, sizes, turns)
    holder, weights = _Holder(), sizes.dense + sizes.experts // 3
    yield [
        ["MiB", "Weights", peers.OURS, "llama.cpp"],
        ["left free for", *(size // _MIB for size in (weights, own, theirs))],
    ]

    def within(size: int, work: Callable[..., Any], *given: Any) -> Run:
        drop_pages(sizes.files)
        holder.leave(size + weights)
        return Run(*work(*given)[0])

    arms = {
        peers.OURS: functools.partial(within, own, _in_a_process, _own_conversation, args, sizes, {}),
        "llama.cpp": functools.partial(within, theirs, _llama_conversation, args, sizes, turns),
    }
    yield _table("Steady", measure.alternate(arms, args.repeats, warm_up=False), sizes)


def _first_answer(args: Any) -> list[float]:
    began, before = time.perf_counter(), bytes_read()
    with strata_jax.load(args.model, platform="cpu", cpu_workers=args.threads) as engine:
        result = engine.generate(
            measure.random_ids(engine, args.prompt), max_tokens=args.decode, **peers.VARIED
        )
        seconds, timings = time.perf_counter() - began, result.timings
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        return [
            seconds,
            timings.prefill_tok_s,
            timings.decode_tok_s,
            (bytes_read() - before) / _MIB,
            peak / _MIB,
        ]


def cold(args: Any, sizes: Sizes) -> Iterator[Table]:
    def run(dropped: Sequence[FileRange]) -> list[float]:
        drop_pages(dropped)
        return list(_in_a_process(_first_answer, args))

    arms = {"cold": functools.partial(run, sizes.files), "warm": functools.partial(run, [])}
    rows = (
        [name, *map(measure.spread, zip(*runs, strict=True))]
        for name, runs in measure.alternate(arms, args.repeats).items()
    )
    yield [
        ["Page cache", "Load and answer s", "Prefill tok/s", "Decode tok/s", "MiB read", "Peak MiB"],
        *rows,
    ]


def _main(args: Any, report: Report) -> None:
    sections = {section.__name__: section for section in (dropped, steady, cold)}
    if args.section not in sections:
        raise unknown("section", args.section, sections)
    sizes = Sizes.of(args.model)
    rate = statistics.median(disk_rate(sizes) for _ in range(3))
    limit = f"{rate / sizes.of_a_token:.1f}"
    report.show(
        [
            ["Disk GB/s", "A token's experts MiB", "Tok/s that it allows"],
            [f"{rate / 1e9:.1f}", sizes.of_a_token // _MIB, limit],
        ]
    )
    for table in sections[args.section](args, sizes):
        report.show(table)


if __name__ == "__main__":
    command = Command("bench.disk", __doc__, threads=2, prompt=128, decode=32, context=1024, repeats=5)
    command.add_argument("section", help="dropped, steady or cold")
    command.add_argument("model", help="a GGUF file")
    command.add_argument("--llama-python", default=sys.executable, help="a Python with llama-cpp-python")
    command.run(_main)

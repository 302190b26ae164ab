"""Check and time every GPU kernel on the card in this machine, and the whole engine on random weights.

It downloads nothing. The checks come first; what does not fit the time limit is reported as not run. The exit
status is 1 if a check failed or was not run, or if a run of the engine failed. With --toy, the same steps run
at a tiny size: on the card if there is one, and otherwise in Pallas's interpreter, with fewer checks and simpler
models.
"""

import dataclasses
import functools
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import strata_jax
from bench import gpu_engine, gpu_layouts, gpu_tables, gpu_timing, measure
from bench.gpu_record import Record
from bench.replay import Replay
from bench.synthetic import files
from bench.synthetic.shape import SMALL_HYBRID, Shape
from pallas_kernels.quant.formats import FORMATS
from strata_jax import StrataError
from strata_jax.cli import flags
from strata_jax.kernels import cases, checks, choice
from strata_jax.kernels.checks import random_weights
from strata_jax.kernels.experts import Route, hand_over_error
from strata_jax.kernels.gpu.kernels import PallasKernels
from strata_jax.kernels.interface import Needs
from strata_jax.kernels.native import library
from strata_jax.kernels.specs import (
    GELU,
    ActivationSpec,
    AttentionSpec,
    BalancedRouterSpec,
    ByHeadSpec,
    DeltaSpec,
    GateSpec,
    RopeSpec,
    RouterSpec,
    SamplerSpec,
    Spec,
    StreamsSpec,
)
from strata_jax.planning import startup

_PARTS = ("checks", "rates", "engine", "tiles")

Check = Callable[[], float]  # gives an error, relative to the largest value


def _hand_over(route: Route) -> float:
    native = choice.native_kernels(2, 2)
    if native is None:
        raise StrataError(library.NOT_BUILT)
    if route == "driver" and not library.open_driver():
        raise StrataError("libcuda.so.1 could not be opened")
    return hand_over_error(native, route)


def _token_equality(kernels: str, shape: Shape, toy: bool) -> float:
    """Zero if drafts, guesses and the split change no bit of a small random model's output."""
    keys: dict[str, Any] = {"kernels": kernels, "context": 128, "prefill_chunk": 16, "strict": True}
    prompt = np.random.default_rng(0).integers(0, 256, 21).tolist()
    options = {"max_tokens": 12 if toy else 96, "ignore_eos": True}
    with tempfile.TemporaryDirectory() as folder:
        path = files.build(Path(folder) / "model.gguf", shape)
        with strata_jax.load(path, devices=1, draft="none", **keys) as engine:
            want = engine.generate(prompt, **options)
        keys |= {"draft": Replay(prompt + want.token_ids, 0.8), "guess": "always"}
        with strata_jax.load(path, devices=[0, 0], **keys) as engine:
            got = engine.generate(prompt, **options)
    if not 0 < got.counters.accepted < got.counters.drafted:
        raise StrataError(f"{got.counters.accepted} of {got.counters.drafted} drafts were accepted")
    return 0 if (got.token_ids, got.logprobs) == (want.token_ids, want.logprobs) else math.inf


def every_spec(head: int, delta: int) -> list[Spec]:
    """One for each start-up check, with these widths of attention's and the delta net's heads."""
    return [
        AttentionSpec(width=head),
        RopeSpec(width=head),
        DeltaSpec(width=delta),
        GateSpec(width=head),
        RouterSpec(used=2, scale=1.0),
        StreamsSpec(streams=4, width=head),
        SamplerSpec(),
    ]


# What gpt-oss, Gemma 4, DeepSeek-V3 and Qwen3-Next add, at their real sizes.
VARIANTS: list[Spec] = [
    AttentionSpec(width=64, window=128, sinks=True),
    AttentionSpec(width=512),
    AttentionSpec(width=64, latent=512),
    ByHeadSpec(),
    DeltaSpec(width=128, grouped=True),
    BalancedRouterSpec(used=8, scale=2.5, sigmoid=True, normalized=True, groups=8, used_groups=4),
    ActivationSpec(slope=1.702, limit=7.0, lift=1.0),
    GELU,
]


def _checks(kernels: PallasKernels, *, on_card: bool, toy: bool) -> dict[str, Check]:
    rng = np.random.default_rng(0)
    head = 256 if on_card else 32
    weights = [random_weights(rng, FORMATS[name], 1, 1, 256) for name in (FORMATS if on_card else ["Q8_0"])]
    specs = every_spec(head, head // 2) + (VARIANTS if on_card else [])
    needs = Needs(weights=weights, kv="int8", specs=specs)
    suites = choice.suites_for(kernels, needs)
    for kv in ["f16", "f32"] if on_card else []:
        suites[f"attention, {kv}"] = functools.partial(cases.attention_cases, AttentionSpec(width=head), kv)

    def worst_error(name: str) -> float:
        return checks.worst_error(kernels, suites[name]())

    shape = SMALL_HYBRID if on_card else Shape("qwen3moe", layers=2)
    routes: list[Route] = ["driver" if on_card else "direct", "callback"]
    return {
        **{name: functools.partial(worst_error, name) for name in suites},
        **{f"host experts, {route}": functools.partial(_hand_over, route) for route in routes},
        "same tokens with drafts": functools.partial(_token_equality, kernels.name, shape, toy),
    }


@dataclasses.dataclass
class _Run:
    """Prints each row as it comes, so that a crash in a kernel loses nothing."""

    deadline: float
    record: Record
    failures: int = 0

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        print(f"\n{measure.markdown(header, [])}")
        self.record.add_table(header)
        for row in rows:
            print(measure.markdown_row(row), flush=True)
            self.record.add_row(row)

    def check(self, wanted: dict[str, Check]) -> Iterator[list[object]]:
        def cause_of(check: Check) -> str | None:
            return checks.failure(check) if time.monotonic() < self.deadline else "not run: out of time"

        each = [functools.partial(cause_of, check) for check in wanted.values()]
        for name, cause in zip(wanted, checks.side_by_side(each, jax.devices()[0]), strict=True):
            self.failures += cause is not None
            yield [name, "ok" if cause is None else f"FAILED: {cause}"]

    def rate(self, job: gpu_timing.Job, kernels: PallasKernels) -> float:
        """NaN if there is no time left, or if the card refuses these tiles."""
        try:
            return gpu_timing.rate(job, kernels) if time.monotonic() < self.deadline else math.nan
        except RuntimeError:
            return math.nan


def _figure(value: float, form: str) -> str:
    return "not run" if math.isnan(value) else f"{value:{form}}"


def _time_kernels(run: _Run, kernels: PallasKernels, sizes: gpu_timing.Sizes, limit: float) -> None:
    dense = gpu_timing.dense_bf16(sizes)
    per_weight = dense.bytes / dense.weights / gpu_timing.rate(dense, kernels)

    def speed(name: str, job: gpu_timing.Job) -> list[object]:
        rate = run.rate(job, kernels)
        gain = _figure(per_weight * job.weights / job.bytes * rate, ".2f") if job.weights else ""
        return [name, _figure(rate, ".1f"), _figure(rate / limit, ".0%"), gain]

    header = ["Kernel", "GB/s", f"Of {limit:.0f} GB/s measured", "Times dense bf16"]
    run.table(header, (speed(name, make()) for name, make in gpu_timing.jobs(sizes).items()))


def _sweep_tiles(run: _Run, kernels: PallasKernels, sizes: gpu_timing.Sizes) -> None:
    def sweep() -> Iterator[list[object]]:
        swept = [
            ("experts, one row", gpu_timing.experts(sizes, sizes.types[0]), "threads", sizes.threads),
            ("dense, one row", gpu_timing.dense(sizes, sizes.dense_types[0]), "threads", sizes.threads),
            (
                "experts, a chunk",
                gpu_timing.experts(sizes, sizes.types[0], sizes.chunk),
                "matmul_rows",
                sizes.matmul_rows,
            ),
        ]
        for name, job, field, values in swept:
            for value in values:
                change: dict[str, Any] = {field: value}
                tuned = dataclasses.replace(kernels, tuning=dataclasses.replace(kernels.tuning, **change))
                yield [name, f"{field}={value}", _figure(run.rate(job, tuned), ".1f")]

    run.table(["Kernel", "Tuning", "GB/s"], sweep())


def _run_engine(run: _Run, scale: gpu_layouts.Scale, limit: float) -> None:
    outcomes = []

    def rows() -> Iterator[list[object]]:
        for outcome in gpu_engine.outcomes(scale, run.deadline):
            outcomes.append(outcome)
            if outcome.error is not None:
                run.failures += 1
            run.record.add_run(dataclasses.asdict(outcome))
            yield gpu_tables.engine_row(outcome, limit)

    run.table(gpu_tables.engine_header(limit), rows())
    for header, kernel_rows in gpu_tables.kernel_tables(outcomes):
        run.table(header, kernel_rows)


def _main(args: Any) -> int:
    toy = bool(args.toy)
    deadline = time.monotonic() + 60 * args.minutes
    if args.layers < gpu_layouts.FEWEST_LAYERS:
        raise StrataError(f"layers must be {gpu_layouts.FEWEST_LAYERS} or more, not {args.layers}")
    failure = startup.start(cpu_devices=2)
    if failure:
        raise StrataError(f"JAX's CUDA plugin failed to start: {failure}")
    device = jax.devices()[0]
    capability = choice.capability_of(device)
    if not capability and (device.platform != "cpu" or not toy):
        raise StrataError(
            f"this needs an NVIDIA card of sm_61 or later, and JAX has {device.device_kind!r}; try --toy on a CPU"
        )
    kernels = choice.pallas_kernels(capability, ptx=bool(args.ptx))
    sizes = gpu_timing.TOY if toy else gpu_timing.FLASH_NEXT
    caveat = f"; tiny sizes{'' if capability else ', interpreted'}, so the rates mean nothing" if toy else ""
    print(f"{device.device_kind}, jax {jax.__version__}{caveat}")
    run = _Run(deadline, Record(args.output, toy=toy))
    if "checks" in args.parts:
        wanted = _checks(kernels, on_card=bool(capability), toy=toy)
        run.table(["Check", "Result"], run.check(wanted))
    limit = gpu_timing.rate(gpu_timing.read_memory(sizes), kernels)
    run.record.update(measured_gb_s=limit)
    if "rates" in args.parts:
        _time_kernels(run, kernels, sizes, limit)
    if "engine" in args.parts:
        tiny = gpu_layouts.TOY if capability else gpu_layouts.INTERPRETED
        scale = tiny if toy else gpu_layouts.FLASH_NEXT
        keys = scale.keys | ({"kernels": "ptx"} if args.ptx and capability else {})
        _run_engine(run, dataclasses.replace(scale, layers=min(scale.layers, args.layers), keys=keys), limit)
    if "tiles" in args.parts:
        _sweep_tiles(run, kernels, sizes)
    run.record.update(passed=not run.failures)
    return 1 if run.failures else 0


if __name__ == "__main__":
    parser = flags.Parser("bench.gpu_check", __doc__)
    parser.add_switch("toy", "tiny sizes, which need no card")
    parser.add_switch("ptx", "on a newer card, the kernels that sm_61 to sm_75 get")
    parser.add_argument("--minutes", type=float, default=7, help="no step starts after this (default: 7)")
    parser.add_argument(
        "--parts", nargs="+", choices=_PARTS, default=_PARTS, help="what to run (default: all)"
    )
    parser.add_argument("--layers", type=int, default=48, help="most layers of the engine (default: 48)")
    parser.add_argument("--output", default="gpu_check.json", help="the record (default: gpu_check.json)")
    flags.run(_main, parser)

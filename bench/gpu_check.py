"""Check and time every GPU kernel on the card in this machine, and the whole engine on random weights.

It downloads nothing. The checks come first; what does not fit the time limit is reported as not run. The exit
status is 1 if a check failed or was not run, or if a run of the engine failed. With --toy, the same steps run
at a tiny size: on the card if there is one, and otherwise in Pallas's interpreter, with fewer checks and simpler
models. The record is gpu_check.json, unless --output names another.
"""

import dataclasses
import functools
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import strata_jax
from bench import measure
from bench.gpu import engine, jobs
from bench.harness import Command, Json, Report, Table
from bench.synthetic import files
from bench.synthetic.shape import SMALL_HYBRID, Shape
from pallas_kernels.quant.formats import FORMATS
from strata_jax import StrataError
from strata_jax.base import cuda_driver
from strata_jax.kernels import cases, checks, choice, specs
from strata_jax.kernels.checks import random_weights
from strata_jax.kernels.experts import Route
from strata_jax.kernels.gpu.kernels import PallasKernels
from strata_jax.kernels.hand_over_checks import hand_over_error, mailbox_error
from strata_jax.kernels.host_kv_check import host_kv_error
from strata_jax.kernels.interface import Needs
from strata_jax.kernels.mailbox import Mailbox
from strata_jax.kernels.native import library
from strata_jax.kernels.native.kernels import NativeKernels
from strata_jax.planning import startup

_PARTS = ("checks", "rates", "engine", "tiles")

Check = Callable[[], float]  # gives an error, relative to the largest value


def _native(threads: int) -> NativeKernels:
    if native := choice.native_kernels(threads, threads):
        return native
    raise StrataError(library.why_unavailable())


def _hand_over(route: Route) -> float:
    native = _native(2)
    if route == "driver" and not library.open_driver():
        raise StrataError("libcuda.so.1 could not be opened")
    return hand_over_error(native, route)


def _mailbox(kernels: PallasKernels) -> float:
    native, card = _native(1), jax.devices()[0].local_hardware_id
    return mailbox_error(
        kernels, native, lambda words: Mailbox(cuda_driver.pinned_zeros(card, words), native)
    )


def _host_kv(kernels: PallasKernels, spec: specs.AttentionSpec) -> float:
    allocate = functools.partial(cuda_driver.pinned_zeros, jax.devices()[0].local_hardware_id)
    return host_kv_error(kernels, spec, "int8", allocate)


def _token_equality(kernels: str, shape: Shape, toy: bool) -> float:
    """Zero if drafts, guesses, the split and, on a card, swaps of offloaded experts change no bit of the output."""
    keys: dict[str, Any] = {"kernels": kernels, "context": 128, "prefill_chunk": 16, "strict": True}
    prompt = np.random.default_rng(0).integers(0, 256, 21).tolist()
    options = {"max_tokens": 12 if toy else 96, "ignore_eos": True}
    with tempfile.TemporaryDirectory() as folder:
        path = files.build(Path(folder) / "model.gguf", shape)
        with strata_jax.load(path, devices=1, draft="none", **keys) as serial:
            want = serial.generate(prompt, **options)
        keys |= {"draft": measure.Replay(prompt + want.token_ids, measure.right_at(0.8)), "guess": "always"}
        keys |= {"expert_cache": 8} if choice.capability_of(jax.devices()[0]) else {}
        with strata_jax.load(path, devices=[0, 0], **keys) as split:
            got = split.generate(prompt, **options)
    if not 0 < got.counters.accepted < got.counters.drafted:
        raise StrataError(f"{got.counters.accepted} of {got.counters.drafted} drafts were accepted")
    return 0 if (got.token_ids, got.logprobs) == (want.token_ids, want.logprobs) else math.inf


def every_spec(head: int, delta: int) -> list[specs.Spec]:
    """A spec for each start-up check, with these widths of attention's and the delta net's heads."""
    return [
        specs.AttentionSpec(width=head),
        specs.RopeSpec(width=head),
        specs.DeltaSpec(width=delta),
        specs.GateSpec(width=head),
        specs.RouterSpec(used=2, scale=1.0),
        specs.StreamsSpec(streams=4, width=head),
        specs.SumSpec(),
        specs.SamplerSpec(),
    ]


# What gpt-oss, Gemma 4, DeepSeek-V3 and Qwen3-Next add, at their real sizes.
VARIANTS: list[specs.Spec] = [
    specs.AttentionSpec(width=64, sliding_window=128, sinks=True),
    specs.AttentionSpec(width=512),
    specs.AttentionSpec(width=64, latent=512),
    specs.ByHeadSpec(),
    specs.DeltaSpec(width=128, grouped=True),
    specs.BalancedRouterSpec(used=8, scale=2.5, sigmoid=True, normalized=True, groups=8, used_groups=4),
    specs.ActivationSpec(slope=1.702, limit=7.0, lift=1.0),
    specs.GELU,
]


def _checks(kernels: PallasKernels, *, on_card: bool, toy: bool) -> dict[str, Check]:
    rng = np.random.default_rng(0)
    head = 256 if on_card else 32
    weights = [random_weights(rng, FORMATS[name], 1, 1, 256) for name in (FORMATS if on_card else ["Q8_0"])]
    wanted = every_spec(head, head // 2) + (VARIANTS if on_card else [])
    needs = Needs(weights=weights, kv="int8", specs=wanted)
    suites = choice.suites_for(kernels, needs)
    attention = specs.AttentionSpec(width=head)
    for kv in ["f16", "f32"] if on_card else []:
        suites[f"attention, {kv}"] = functools.partial(cases.attention_cases, attention, kv)

    def worst_error(name: str) -> float:
        return checks.worst_error(kernels, suites[name]())

    shape = SMALL_HYBRID if on_card else Shape("qwen3moe", layers=2)
    routes: list[Route] = ["driver" if on_card else "direct", "callback"]
    return {
        **{name: functools.partial(worst_error, name) for name in suites},
        **{f"host experts, {route}": functools.partial(_hand_over, route) for route in routes},
        **({"host experts, mailbox": functools.partial(_mailbox, kernels)} if on_card else {}),
        **({"KV on the host": functools.partial(_host_kv, kernels, attention)} if on_card else {}),
        "same tokens with drafts": functools.partial(_token_equality, kernels.name, shape, toy),
    }


def _figure(value: float, form: str) -> str:
    return "not run" if math.isnan(value) else f"{value:{form}}"


@dataclasses.dataclass
class _Run:
    """The tables of one run. No step starts after `deadline`, on the monotonic clock."""

    report: Report
    kernels: PallasKernels
    sizes: jobs.Sizes
    deadline: float
    has_failed: bool = False

    def checks(self, wanted: dict[str, Check]) -> Table:
        def cause_of(check: Check) -> str | None:
            return checks.failure(check) if time.monotonic() < self.deadline else "not run: out of time"

        yield ["Check", "Result"]
        each = [functools.partial(cause_of, check) for check in wanted.values()]
        for name, cause in zip(wanted, checks.side_by_side(each, jax.devices()[0]), strict=True):
            self.has_failed |= cause is not None
            yield [name, "ok" if cause is None else f"FAILED: {cause}"]

    def _rate(self, job: jobs.Job, **tuning: Any) -> float:
        """The job's GB/s, or NaN if there is no time left or the card refuses these tiles."""
        tuned = dataclasses.replace(self.kernels, tuning=dataclasses.replace(self.kernels.tuning, **tuning))
        try:
            return jobs.rate(job, tuned) if time.monotonic() < self.deadline else math.nan
        except RuntimeError:
            return math.nan

    def rates(self, bandwidth: float) -> Table:
        yield ["Kernel", "GB/s", f"Of {bandwidth:.0f} GB/s measured", "Times dense bf16"]
        dense = jobs.dense_bf16(self.sizes)
        per_weight = dense.bytes / dense.weights / jobs.rate(dense, self.kernels)
        for name, make in jobs.makers(self.sizes).items():
            job = make()
            rate = self._rate(job)
            gain = _figure(per_weight * job.weights / job.bytes * rate, ".2f") if job.weights else ""
            yield [name, _figure(rate, ".1f"), _figure(rate / bandwidth, ".0%"), gain]

    def tiles(self) -> Table:
        yield ["Kernel", "Tuning", "GB/s"]
        sizes = self.sizes
        for name, job, field in [
            ("dense, one row", jobs.dense(sizes, sizes.dense_types[0]), "threads"),
            ("dense, a chunk", jobs.dense(sizes, sizes.dense_types[0], sizes.chunk), "matmul_rows"),
        ]:
            for value in getattr(sizes, field):
                yield [name, f"{field}={value}", _figure(self._rate(job, **{field: value}), ".1f")]

    def show_engine(self, scale: engine.Scale, bandwidth: float) -> None:
        """Show every arm, and then the longest kernels of each layout's first. The record has them for all."""
        firsts: dict[str, Json] = {}

        def arms() -> Table:
            yield engine.COLUMNS
            for outcome in engine.outcomes(scale, self.deadline):
                self.has_failed |= "error" in outcome
                if "figures" in outcome:
                    firsts.setdefault(outcome["layout"], outcome)
                self.report.record["engine"].append(outcome)
                yield engine.row(outcome, bandwidth)

        self.report.show(arms())
        for outcome in firsts.values():
            title, figures = "Random weights, {layout}: {arm}".format(**outcome), outcome["figures"]
            windows = figures["traced_windows"]
            self.report.show(engine.kernel_table(f"{title}; a window", figures["decode_kernels"], windows))
            self.report.show(engine.kernel_table(f"{title}; the prompt", figures["prefill_kernels"], 1))


def _main(args: Any, report: Report) -> int:
    toy = bool(args.toy)
    deadline = time.monotonic() + 60 * args.minutes
    if args.layers < engine.FEWEST_LAYERS:
        raise StrataError(f"layers must be {engine.FEWEST_LAYERS} or more, not {args.layers}")
    if failure := startup.start(cpu_devices=2):
        raise StrataError(f"JAX's CUDA plugin failed to start: {failure}")
    device = jax.devices()[0]
    capability = choice.capability_of(device)
    if not capability and (device.platform != "cpu" or not toy):
        raise StrataError(
            f"this needs an NVIDIA card of sm_61 or later, and JAX has {device.device_kind!r}; try --toy on a CPU"
        )
    if toy:
        print(f"Tiny sizes{'' if capability else ', interpreted'}, so the rates mean nothing.")
    hardware = report.record["hardware"] | {"device": device.device_kind}
    report.update(weights="random", toy=toy, passed=None, hardware=hardware, engine=[])
    kernels = choice.pallas_kernels(capability, ptx=bool(args.ptx))
    run = _Run(report, kernels, jobs.TOY if toy else jobs.Sizes(), deadline)
    if "checks" in args.parts:
        report.show(run.checks(_checks(kernels, on_card=bool(capability), toy=toy)))
    bandwidth = jobs.rate(jobs.read_memory(run.sizes), kernels)
    report.update(measured_gb_s=bandwidth)
    if "rates" in args.parts:
        report.show(run.rates(bandwidth))
    if "engine" in args.parts:
        tiny = engine.TOY if capability else engine.INTERPRETED
        scale = tiny if toy else engine.FLASH_NEXT
        keys = scale.keys | ({"kernels": "ptx"} if args.ptx and capability else {})
        layers = min(scale.layers, args.layers)
        run.show_engine(dataclasses.replace(scale, layers=layers, keys=keys), bandwidth)
    if "tiles" in args.parts:
        report.show(run.tiles())
    report.update(passed=not run.has_failed)
    return int(run.has_failed)


if __name__ == "__main__":
    command = Command("bench.gpu_check", __doc__)
    command.set_defaults(output="gpu_check.json")
    command.add_switch("toy", "tiny sizes, which need no card")
    command.add_switch("ptx", "on a newer card, the kernels that sm_61 to sm_75 get")
    command.add_argument("--minutes", type=float, default=7, help="no step starts after this (default: 7)")
    command.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="default: all")
    command.add_argument("--layers", type=int, default=48, help="most layers of the engine (default: 48)")
    command.run(_main)

"""XLA's real GPU compiler on every Pallas kernel and on whole stages. `.ci/run` shows what to install."""

import functools
import importlib.util
import re

import numpy as np
import pytest

from bench import gpu_programs
from bench.compile_only import compile_for
from pallas_kernels import matmul
from pallas_kernels.formats import FORMATS
from pallas_kernels.launch import Tuning
from strata_jax import Config
from strata_jax._assembly import read_weights
from strata_jax.ops import checks
from strata_jax.ops.pallas import PallasKernels

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs the CUDA 12 plugin"),
]


def compiles_for_every_card(count, function, *args):
    """No kernel of a window spills. For prefill, ptxas may trade a few bytes for occupancy, at any tile size."""
    for card in (80, 89, 120):
        text = compile_for(card, function, *args, inspect=False).executable.as_text()
        assert text.count('custom_call_target="__gpu$xla.gpu.triton"') == count
    for card in (86, 90):
        kernels = compile_for(card, function, *args).kernels
        ours = {name: use for name, use in kernels.items() if re.search("mat(vec|mul)_|attend|delta", name)}
        assert len(ours) == count
        for name, (registers, spilled) in ours.items():
            assert not spilled or (name.startswith("matmul") and registers < 255), (card, name)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_products(format):
    """At the shape of a Flash-Next expert."""

    def run(x, ids, members, words):
        stack, tuning = matmul.Stack(format, words), Tuning()
        return (
            matmul.matvec(x, ids, [stack], swiglu=False, tuning=tuning),
            matmul.matvec(x, ids, [stack, stack], swiglu=True, tuning=tuning),
            matmul.grouped_matmul(x, members, ids, stack, tuning=tuning),
        )

    row = checks.random_weights(np.random.default_rng(0), format, 2560).data
    x, ids, members = np.zeros((8, 2560), np.float32), np.zeros(80, np.int32), np.zeros((80, 16), np.int32)
    compiles_for_every_card(3, run, x, ids, members, np.broadcast_to(row, (512, 640, len(row))))


@pytest.mark.parametrize("kernel", ["int8", "f16", "delta"])
def test_mixers(kernel):
    if kernel == "delta":
        cases = [next(checks.delta_cases(size=128))]
    else:
        cases = list(checks.attention_cases(kernel, heads=24, width=256))[:2]

    def run(args):
        return [case.function(PallasKernels(), *each) for case, each in zip(cases, args, strict=True)]

    compiles_for_every_card(len(cases), run, [case.args for case in cases])


@pytest.fixture
def stage(model):
    def compile(name, card, **keys):
        asked = Config(model=model(name), context=256, **keys)
        weights = read_weights(asked)[1]
        config, plan = gpu_programs.plan_for(asked, weights)
        run = functools.partial(gpu_programs.compile_stage, card, weights, config, plan.stages[0])
        return run, plan.stages[0]

    return compile


def test_a_resident_window_is_one_graph_with_no_host_call(stage):
    compiled = stage("quantized", 86)[0](prefill=False)
    assert gpu_programs.launches(compiled)[1:] == (1, 0)
    assert "strata_experts" not in compiled.executable.as_text()


@pytest.mark.newest
def test_host_experts_start_before_the_kernel_and_finish_after_it(stage):
    text = (
        stage("qwen3moe", 86, expert_cache=8)[0](prefill=False).executable.as_text().partition("\nENTRY ")[2]
    )
    order = [
        re.search(r"experts_(start|finish)|swiglu_matvec", line)
        for line in text.splitlines()
        if "custom-call(" in line
    ]
    steps = "".join({"start": "(", "finish": ")", None: "k"}[found[1]] for found in order if found)
    assert re.fullmatch(r"(k*\(k+\)k*){2}", steps), steps


@pytest.mark.parametrize("card", [61, 86])
def test_the_plan_is_never_under_xlas_own_figure(stage, card):
    run, plan = stage("qwen3moe", card, expert_cache=8, prefill_chunk=256)
    assert max(run(prefill=prefill).memory[0] for prefill in (False, True)) <= plan.total

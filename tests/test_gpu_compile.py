"""XLA's real GPU compiler on every Pallas kernel and on whole stages. `.ci/run` shows what to install."""

import functools
import importlib.util
import re

import pytest

from bench import gpu_programs
from bench.compile_only import compile_for
from pallas_kernels.formats import FORMATS
from strata_jax import Config
from strata_jax._assembly import read_weights
from strata_jax.ops import checks
from strata_jax.ops.pallas import PallasKernels

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs the CUDA 12 plugin"),
]


def cases(kernel):
    if kernel in FORMATS:
        return list(checks.linear_cases(FORMATS[kernel]))
    if kernel == "delta":
        return [next(checks.delta_cases(size=128))]
    return list(checks.attention_cases(kernel, heads=24, width=256))[:2]


@pytest.mark.parametrize("kernel", [*FORMATS, "int8", "f16", "delta"])
def test_every_kernel_compiles_without_spills(kernel):
    own = cases(kernel)

    def run(args):
        return [case.function(PallasKernels(), *each) for case, each in zip(own, args, strict=True)]

    for card in (80, 86, 89, 90, 120):
        compiled = compile_for(card, run, [case.args for case in own])
        ours = {
            name: use
            for name, use in compiled.kernels.items()
            if re.search("mat(vec|mul)_|attend|delta", name)
        }
        assert ours and not any(spilled for _, spilled in ours.values()), (card, ours)


@pytest.fixture
def stage(model):
    def compile(card, **keys):
        asked = Config(model=model("quantized"), context=256, **keys)
        weights = read_weights(asked)[1]
        config, plan = gpu_programs.plan_for(asked, weights)
        run = functools.partial(gpu_programs.compile_stage, card, weights, config, plan.stages[0])
        return run, plan.stages[0]

    return compile


def test_a_resident_window_is_one_graph_with_no_host_call(stage):
    compiled = stage(86)[0](prefill=False)
    assert gpu_programs.launches(compiled)[1:] == (1, 0)
    assert "strata_experts" not in compiled.executable.as_text()


def test_host_experts_start_before_the_kernel_and_finish_after_it(stage):
    text = stage(86, expert_cache=8)[0](prefill=False).executable.as_text().partition("\nENTRY ")[2]
    order = [
        re.search(r"experts_(start|finish)|swiglu_matvec", line)
        for line in text.splitlines()
        if "custom-call(" in line
    ]
    steps = "".join({"start": "(", "finish": ")", None: "k"}[found[1]] for found in order if found)
    assert re.fullmatch(r"(k*\(k+\)k*){2}", steps), steps


@pytest.mark.parametrize("card", [61, 86])
def test_the_plan_is_never_under_xlas_own_figure(stage, card):
    run, plan = stage(card, expert_cache=8, prefill_chunk=256)
    assert max(run(prefill=prefill).memory[0] for prefill in (False, True)) <= plan.total

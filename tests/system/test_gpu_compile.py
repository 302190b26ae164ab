"""XLA's real GPU compiler on every Pallas kernel and on whole stages. `.ci/run` shows what to install."""

import dataclasses
import functools
import itertools
import os
import re

import jax
import numpy as np
import pytest

from bench import gpu_instructions, gpu_programs
from bench.gpu.compiler import (
    assemble,
    can_compile_for,
    compile_for,
    cuda_version,
    disassemble,
    in_planes,
    lower,
)
from bench.gpu_check import VARIANTS, every_spec
from bench.synthetic import files, flash_next, stand_ins
from bench.synthetic.matrices import hollow
from pallas_kernels.backend import card as on_card
from pallas_kernels.launch import Tuning
from pallas_kernels.quant.formats import FORMATS
from strata_jax import Config
from strata_jax.autodiff import forward
from strata_jax.base import jax_settings
from strata_jax.kernels import choice
from strata_jax.kernels.cache import ProgramCache
from strata_jax.kernels.gpu.kernels import PallasKernels
from strata_jax.kernels.interface import Needs
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.rows import Rows
from strata_jax.kernels.specs import GELU, RouterSpec
from strata_jax.models.model import needs_of
from strata_jax.planning.planner import read_weights
from strata_jax.residency import slots
from tests.support.common import command
from tests.support.jax_config import for_the_process

pytestmark = [
    pytest.mark.skipif(not cuda_version(), reason="needs JAX's CUDA plugin"),
    pytest.mark.filterwarnings("error::DeprecationWarning"),
]
newest = functools.partial(pytest.param, marks=pytest.mark.newest)

OLDEST = 61 if can_compile_for(61) else 75
# These decode in so few instructions that the products of three more rows outweigh them.
FOUR_ROWS_OVER_ONE = {"Q4_0": 1.7, "Q8_0": 2.4, "BF16": 2.2}


@pytest.fixture(autouse=True)
def cuda_has_the_card(request):
    card = getattr(request.node, "callspec", None) and request.node.callspec.params.get("card")
    if card and not can_compile_for(card):
        pytest.skip("CUDA 13 has dropped this card")


def spills(compiled):
    return {name: usage.spilled for name, usage in compiled.kernels if usage.spilled}


@pytest.mark.parametrize(
    "name", [newest(name) if name in ("IQ2_XS", "Q4_K") else name for name in gpu_instructions.TYPES]
)
def test_instructions_for_each_weight(name):
    dense, experts, registers, spilled = gpu_instructions.count(FORMATS[name])
    assert 0.25 < experts[1] <= 4.2 and experts[1] < experts[4] < 3 * experts[1] and dense[1] <= 4.2
    assert registers <= (168 if name in ("Q2_0", "Q3_K", "Q6_K") else 128) and not spilled
    for_32_products, usage = gpu_instructions.prefill(FORMATS[name])
    assert 32 < for_32_products <= 400 and not usage.spilled
    if not FORMATS[name].is_float:
        for_each_weight, usage = gpu_instructions.expert_prefill(FORMATS[name])
        assert 2 < for_each_weight < 9 and not usage.spilled
    assert 1 < dense[4] / dense[1] <= FOUR_ROWS_OVER_ONE.get(name, 1.6)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_every_type_compiles_for_tensor_cores_and_for_pascal(format):
    def products(card, width):
        x, weight = np.zeros((width, 2560), np.float32), in_planes(hollow(format, (640, 2560)))
        rows = Rows.of([], width, prefill=width > 1)
        compiled = compile_for(card, choice.pallas_kernels(card).dense, x, [weight], rows)
        return [name for name, _ in compiled.kernels if name.startswith("mat")]

    suffix = format.name.lower()
    assert products(86, 64) == [f"matvec_{suffix}" if suffix == "f32" else f"matmul_{suffix}"]
    assert products(OLDEST, 1) == [f"matvec_{suffix}"]


@pytest.mark.parametrize(("name", "card"), list(zip(FORMATS, itertools.cycle([61, 75, 90, 120]))))
def test_no_type_spills_under_the_cap_on_registers(name, card):
    """Rows that fill their last step and rows that do not, and experts. The cards take turns."""
    format = FORMATS[name]
    kernels, gate = choice.pallas_kernels(card), hollow(format, (10, 768, 2560))
    stack, matrices = GLU(gate, gate, hollow(format, (10, 2560, 768))), [(10240, 2560), (2048, 2816)]

    def run(xs, weights, stack, ids, rows):
        dense = [kernels.dense(x, [weight], rows) for x, weight in zip(xs, weights, strict=True)]
        return dense, kernels.experts(xs[0], ids, stack, rows)

    xs, ids = [np.zeros((8, width), np.float32) for _, width in matrices], np.zeros((8, 10), np.int32)
    weights = in_planes(([hollow(format, shape) for shape in matrices], stack))
    compiled = compile_for(card, run, xs, *weights, ids, Rows.of([]))
    assert len(compiled.pallas_ptx) >= 4 and not spills(compiled)


@pytest.mark.parametrize(
    ("card", "specs"),
    [
        (61, every_spec(64, 64)),
        newest(120, every_spec(64, 64)),
        (61, VARIANTS),
    ],
    ids=["61", "120", "61-variants"],
)
def test_the_start_up_checks_compile(card, specs):
    """ptxas accepts each kernel. They have other shapes than Flash-Next's."""
    kernels, weights = choice.pallas_kernels(card), [hollow(FORMATS["IQ4_NL"], (1, 1, 32))]
    needs = Needs(weights=weights, kv="int8", specs=specs)
    cases = [case for suite in choice.suites_for(kernels, needs).values() for case in suite()]

    def run(operands):
        return [case.function(kernels, *each) for case, each in zip(cases, operands, strict=True)]

    compiled = compile_for(card, run, [case.operands(kernels) for case in cases])
    assert {"attend", "delta_steps", "glu_iq4_nl_iq4_nl"} < dict(compiled.kernels).keys()


def route_ptx(cache, *, bare=True):
    """As a new process would find it."""
    jax.clear_caches()
    on_card._compiled.clear()
    route = functools.partial(
        PallasKernels(Tuning(target=on_card.Card(cache))).route, RouterSpec(used=2, scale=1.0)
    )
    function = (lambda x, rows: route(x, rows=rows)) if bare else (lambda x, rows: [route(x, rows=rows)])
    lowered = lower(86, function, np.zeros((8, 16), np.float32), Rows.of([]))
    return re.findall(r'kernel_data = ".*?"', lowered.as_text())


@pytest.mark.newest
def test_a_kernel_is_traced_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    traced, cache, translate = [], ProgramCache(tmp_path), on_card.translate
    monkeypatch.setattr(
        on_card, "translate", lambda call, shapes: traced.append(call.name) or translate(call, shapes)
    )
    first = route_ptx(cache)
    assert ".target sm_80" in first[0] and route_ptx(cache, bare=False) == first and traced == ["route"]
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    for count, damaged in enumerate([whole[:100], whole[:200] + b"????" + whole[204:]], 2):
        file.write_bytes(damaged)
        assert route_ptx(cache) == route_ptx(cache) == first and traced == ["route"] * count


@pytest.mark.newest
def test_ptx_is_the_same_under_the_hosts_settings():
    want = route_ptx(None)
    with (
        for_the_process({"jax_enable_x64": True, "jax_numpy_dtype_promotion": "strict"}),
        jax_settings.pinned(),
    ):
        assert want and route_ptx(None) == want


@pytest.fixture(scope="module")
def p4x3():
    """Flash-Next on three 8 GiB cards, with one type in each place, so that its layers share their kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flash_next, "_DENSE", ["Q5_K"])
        layered = {role: kinds[:1] * 48 for role, kinds in flash_next._LAYERED.items()}
        patch.setattr(flash_next, "_LAYERED", layered)
        model = flash_next.hollow_model()
    return model, *gpu_programs.plan_for(Config.read("p4x3.yaml").replace(device_memory="7488MiB"), model)


SAMPLER = {"survey_logits", "find_floor", "score_tokens", "choose_tokens"}
# Instructions in the inner loops on sm_86, when Triton compiled these kernels.
TRITON_LOOPS = {
    "attend": 1055,
    "merge_spans": 297,
    "score_blocks": 411,
    "choose_blocks": 221,
    "delta_record": 336,
    "delta_steps": 365,
    "gated_mean_bf16": 498,
    "gate_and_round": 357,
    "norm_and_rotate": 75,
    "round_rows": 117,
    "route": 153,
    "store_rows": 287,
}


@pytest.mark.parametrize(("card", "most"), [newest(86, 28), (61, 32)])
def test_a_window_of_flash_next(p4x3, card, most):
    """Of the last stage, which has the fewest layers and the head."""
    model, config, plan = p4x3
    stage = plan.stages[-1]
    compiled = gpu_programs.compile_stage(card, model, config, stage, prefill=False)
    assert dict(compiled.kernels).keys() >= SAMPLER
    assert 20 < (gpu_programs.launches(compiled).total - len(SAMPLER)) / len(stage.layers) <= most
    assert not gpu_programs.waits(compiled) and not spills(compiled) and "attend" in dict(compiled.kernels)
    assert not gpu_programs.float_copies(compiled, model.part(stage.layers))
    if card == 61:  # sm_75 gets the same PTX
        assert not any(usage.spilled for text in compiled.pallas_ptx for usage in assemble(text, 75).values())
    if card == 86:
        assert TRITON_LOOPS.keys() <= dict(compiled.kernels).keys()
        for name, usage in compiled.kernels:
            if name in TRITON_LOOPS:
                assert gpu_instructions.longest_loop(disassemble(usage)) <= 1.1 * TRITON_LOOPS[name], name


def test_a_chunk_of_flash_next_is_within_a_tenth_of_its_plan_and_leaves_xla_no_loop_or_product(p4x3):
    """Of the middle stage, which has no head, and so needs most in prefill."""
    model, config, plan = p4x3
    stage = plan.stages[1]
    compiled = gpu_programs.compile_stage(86, model, config, stage, prefill=True)
    assert 1 <= stage.total / gpu_programs.memory([compiled]) <= 1.1
    assert not re.search(r" (while|conditional|sort|dot)\(|cublas", compiled.executable.as_text())
    assert plan.resident_experts > 7699  # Strata's, on the same cards


def test_kv_on_the_host_keeps_a_wide_window_one_graph_and_a_chunk_within_its_plan(p4x3):
    """The chunk is too short to upload experts, so its staged layer takes the most scratch."""
    model = dataclasses.replace(p4x3[0], blocks=p4x3[0].blocks[2:8])
    keys = {"context": 262_144, "kv_resident": 20_000, "prefill_chunk": 128, "slots": 9}
    config, plan = gpu_programs.plan_for(Config(split=[2], device_memory="7GiB", **keys), model)
    stage = plan.stages[0]
    compile = functools.partial(gpu_programs.compile_stage, 86, model, config, stage)
    window, chunk = compile(prefill=False, window=64), compile(prefill=True)
    launches = gpu_programs.launches(window)
    assert (launches.graphs, launches.outside) == (1, 0) and not spills(window)
    assert {"write_through", "claim_frames", "fetch_blocks"} <= dict(window.kernels).keys()
    frames, blocks = 5000, plan.kv_tokens // 4  # the first axes of the cache and of its directory
    assert not re.search(rf"= \w+\[({frames}|{blocks})\b\S* copy\(", window.executable.as_text())
    scratch = chunk.executable.memory_analysis().temp_size_in_bytes
    assert 1152 * 262_144 < scratch <= stage.bytes["scratch"] and gpu_programs.memory([chunk]) <= stage.total


@pytest.mark.parametrize("layer", [2, 3], ids=["delta net", "attention"])
def test_the_gradient_of_a_layer_makes_no_float_copy(p4x3, layer):
    model, *_ = p4x3
    block, shape = model.blocks[layer], (32, model.embedding.streams, model.tokens.shape[1])
    gradient = jax.grad(lambda hidden, block: (forward._layer(block, hidden, None) ** 2).sum())
    compiled = compile_for(86, gradient, np.zeros(shape, np.float32), in_planes(block), inspect=False)
    assert compiled.executable.memory_analysis().temp_size_in_bytes < block.ffn.experts.resident.up.nbytes


def test_few_programs_are_idle_in_a_one_row_window(p4x3):
    model, config, plan = p4x3
    assert 0 < gpu_programs.idle_share(model, config, plan.stages[-1]) < 0.25


# The layers of each family, at the sizes of a real model.
DENSE = dataclasses.replace(stand_ins.GLM, d=4096, heads=32, kv_heads=8, head=128, experts=0, ff=12288)
FAMILIES = {
    "gpt-oss": stand_ins.GPT_OSS,
    "gemma4": dataclasses.replace(stand_ins.GEMMA, interval=2),
    "deepseek2": dataclasses.replace(stand_ins.GLM, groups=4),
    "qwen3next": dataclasses.replace(stand_ins.QWEN4, arch="qwen3next", mtp=False, interval=2),
    "qwen2": dataclasses.replace(DENSE, arch="qwen2"),
}


@pytest.mark.parametrize(
    ("name", "card"), [("gpt-oss", 86), ("gemma4", 86), ("deepseek2", 61), ("qwen3next", 61), ("qwen2", 86)]
)
def test_a_window_of_each_family(name, card):
    model = files.unwritten(dataclasses.replace(FAMILIES[name], layers=2))
    config, plan = gpu_programs.plan_for(Config(devices=1, device_memory="7GiB"), model)
    kernels, needs = choice.pallas_kernels(card), needs_of(model, config, plan.capacity)
    assert all(map(kernels.supports, needs.specs)) and all(map(kernels.handles, needs.weights))
    compiled = gpu_programs.compile_stage(card, model, config, plan.stages[0], prefill=False)
    assert not gpu_programs.waits(compiled) and not spills(compiled) and "attend" in dict(compiled.kernels)
    assert not gpu_programs.float_copies(compiled, model.part(plan.stages[0].layers))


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
    run, _ = stage("qwen35moe", OLDEST)
    compiled = run(prefill=False)
    launches = gpu_programs.launches(compiled)
    assert (launches.graphs, launches.outside) == (1, 0)
    assert "strata_experts" not in compiled.executable.as_text()


@pytest.mark.newest
@pytest.mark.parametrize("window", [8, 64])
def test_a_window_with_misses_is_one_graph_too_and_leaves_xla_no_sum(stage, window):
    """XLA's order for a sum of floats follows from its shape, and so from the window's width."""
    run, _ = stage("qwen4exp", 86, expert_cache=8, slots=64)
    compiled = run(prefill=False, window=window)
    launches, text = gpu_programs.launches(compiled), compiled.executable.as_text()
    assert (launches.graphs, launches.outside) == (1, 0) and "strata_experts" not in text
    assert not re.search(r"= f32\S* (reduce|dot|reduce-window)\(", text)
    assert any("membar.sys" in ptx for ptx in compiled.pallas_ptx)


@pytest.mark.parametrize(("name", "rows"), [("Q4_K", 8), ("BF16", 8), ("Q6_K", 64)])
def test_an_experts_ptx_leaves_no_rounding_to_the_card(name, rows):
    """An instruction that names no rounding may be fused with another, or be approximate."""
    gate = hollow(FORMATS[name], (4, 256, 256))
    stack = in_planes(GLU(gate, gate, gate, activation=GELU))
    x, ids = np.zeros((rows, 256), np.float32), np.zeros((rows, 2), np.int32)
    compiled = compile_for(
        86, choice.pallas_kernels(86).experts, x, ids, stack, Rows.of([], rows, prefill=rows > 8)
    )
    ptx = "".join(compiled.pallas_ptx)
    rounding = set(re.findall(r"\b(?:add|sub|mul|fma|mad|div|rcp|ex2|tanh)((?:\.\w+)*)\.f32", ptx))
    assert rounding == {".rn"} and ("s32.s8.s8.s32" in ptx) == (rows > 8)


@pytest.mark.parametrize("name", ["IQ3_XXS", "MXFP4"])
def test_a_swap_writes_its_slot_in_place(name):
    gate = hollow(FORMATS[name], (200, 640, 2560))
    pool, table = GLU(gate, gate, gate), np.zeros(512, np.int32)
    write = functools.partial(slots.write_expert, choice.pallas_kernels(86))
    args = in_planes(pool), pool.take(0), [table, table], np.zeros(4, np.int32)
    sizes = compile_for(86, write, *args, inspect=False, donate_argnums=0).executable.memory_analysis()
    assert sizes.temp_size_in_bytes <= 3 * gate[0].nbytes and sizes.alias_size_in_bytes >= 3 * gate.nbytes


def test_the_xla_fallback_has_loops_and_stays_within_the_plan(stage):
    run, plan = stage("qwen3moe", OLDEST, expert_cache=8, prefill_chunk=256, kernels="xla")
    window = run(prefill=False)
    assert gpu_programs.waits(window) and gpu_programs.memory([window, run(prefill=True)]) <= plan.total


def test_the_commands_need_no_variable_of_jax(model):
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    for words, row in [
        (["bench.gpu_instructions", "--types", "Q8_0"], "| Q8_0 |"),
        (["bench.gpu_programs", "--model", model("llama"), "--context", 256, "--cards", 86], "| sm_86 |"),
    ]:
        status, out, err = command(*words, env=env)
        assert status == 0 and row in out, err

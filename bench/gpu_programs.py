"""Compile each stage of a model for NVIDIA cards, with no GPU, and report on the programs. Nothing is run."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bench import measure
from bench.compile_only import Compiled, compile_for
from pallas_kernels.launch import MIN_COMPUTE_CAPABILITY
from strata_jax import Config, StrataError, _cli
from strata_jax._assembly import read_weights
from strata_jax._report import Notes
from strata_jax.cpu import library
from strata_jax.models.model import Model, Part
from strata_jax.ops.choice import native_kernels
from strata_jax.ops.experts import Experts
from strata_jax.ops.host_experts import HostExperts
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.linear import SwiGLU
from strata_jax.ops.pallas import PallasKernels
from strata_jax.ops.quantized import is_quantized
from strata_jax.ops.rows import WINDOW, Rows
from strata_jax.placement.fit import budgets, fit_config
from strata_jax.placement.memory_plan import Plan, StagePlan
from strata_jax.placement.planner import Card, make_plan, state_spec
from strata_jax.placement.weights import expert_layers, with_experts


def plan_for(asked: Config, model: Model) -> tuple[Config, Plan]:
    config = fit_config(asked, model, asked._device_count or 1, Notes(False))
    return config, make_plan(model, config, [Card(memory, 1) for memory in budgets(config)])


def _with_slots(part: Part, resident: Sequence[Sequence[int]]) -> Part:
    """The part with the shapes that placing it would give."""

    def experts(stack: SwiGLU, held: int) -> Experts:
        count, native = stack.gate.shape[0], native_kernels(1, 1)
        if held == count:
            return Experts(stack)
        if native is None:
            raise StrataError(library.NOT_BUILT)
        slots = SwiGLU(*(weight[:held] for weight in stack)) if held else None
        return Experts(
            slots, np.zeros(count, np.int32), HostExperts.of(stack, native, "driver"), count - held
        )

    layers = expert_layers(part).items()
    return with_experts(
        part, {i: experts(layer.resident, len(resident[i])) for i, layer in layers if layer.resident}
    )


def compile_stage(
    capability: int, model: Model, config: Config, stage: StagePlan, *, prefill: bool
) -> Compiled:
    kernels = PallasKernels() if capability >= MIN_COMPUTE_CAPABILITY else Kernels()
    part, rows = (
        _with_slots(model.part(stage.layers), stage.resident),
        config.prefill_chunk if prefill else WINDOW,
    )
    state = jax.eval_shape(functools.partial(part.new_state, state_spec(config, config.devices)))
    tokens, table = model.tokens[np.zeros(rows, int)], model.ngrams
    x = tokens if part.embedding else jax.eval_shape(model.embedding, tokens)
    ngrams = (
        table.table[np.zeros((rows, len(table.sizes)), int)]
        if table and any(b.ple for b in part.blocks)
        else None
    )

    def run(part: Part, state: Any, x: Any, ngrams: Any, rows: Rows) -> Any:
        return part(x, ngrams, state, rows, kernels)

    args = part, state, x, ngrams, Rows.of([], rows, prefill=prefill)
    return compile_for(capability, run, *args, inspect=not prefill, donate_argnums=1)


def float_copies(compiled: Compiled, part: Part) -> int:
    """Float buffers, outside any fusion, that have the shape of a quantized matrix."""
    weights = filter(is_quantized, jax.tree.leaves(part, is_leaf=is_quantized))
    shapes = {w.shape[-2:] for w in weights if math.prod(w.shape[-2:]) >= 1 << 16 and w.shape[-2] > WINDOW}
    entry = compiled.executable.as_text().partition("\nENTRY ")[2]
    found = re.findall(r"= (?:f32|f16|bf16)\[(?:\d+,)*(\d+),(\d+)\]", entry)
    return sum((int(rows), int(columns)) in shapes for rows, columns in found)


def launches(compiled: Compiled) -> tuple[int, int, int]:
    """Launches in all, CUDA graphs, and steps outside any graph."""
    steps = [line for line in compiled.thunks if re.match(r"\s*(\d+: )?k[A-Z]", line)]
    graphs = sum("kCommandBuffer" in line for line in steps)
    return len(steps) - graphs, graphs, sum(not line[0].isspace() for line in steps) - graphs


def _main(args: Any) -> None:
    asked = _cli.config_from(args)
    _, model = read_weights(asked)
    (config, plan), rows = plan_for(asked, model), []
    for capability in args.cards:
        for index, stage in enumerate(plan.stages):
            window = compile_stage(capability, model, config, stage, prefill=False)
            programs = (
                [window, compile_stage(capability, model, config, stage, prefill=True)]
                if args.prefill
                else [window]
            )
            # A prefill chunk leaves out the head, which is on the card all the same.
            temporaries = max(program.memory[1] for program in programs)
            total = max(program.memory[0] - program.memory[1] for program in programs) + temporaries
            count, graphs, outside = launches(window)
            row = [f"sm_{capability}", index, f"{count / len(stage.layers):.0f}", f"{graphs} + {outside}"]
            row += [
                max(spilled for _, spilled in window.kernels.values()),
                float_copies(window, model.part(stage.layers)),
            ]
            rows.append(
                [
                    *row,
                    f"{temporaries / 2**20:.0f}",
                    f"{total / 2**30:.2f}",
                    f"{stage.total / 2**30:.2f}",
                    f"{stage.total / total:.3f}",
                ]
            )
    header = [
        "Card",
        "Stage",
        "Window: launches a layer",
        "Graphs + other steps",
        "Spilled bytes",
        "Float copies",
    ]
    print(measure.markdown([*header, "Temporaries, MiB", "XLA, GiB", "Plan, GiB", "Plan / XLA"], rows))


if __name__ == "__main__":
    parser = _cli.Parser("bench.gpu_programs", __doc__)
    parser.add_argument("--cards", type=int, nargs="+", default=[86, 90, 61], help="compute capabilities")
    parser.add_switch("prefill", "also compile the prefill programs, which need the most memory")
    parser.add_config()
    _cli.run(_main, parser)

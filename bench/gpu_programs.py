"""Compile each stage of a model for NVIDIA cards, with no GPU, and report on the programs. Nothing is run."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bench.gpu import compiler
from bench.gpu.compiler import Compiled
from bench.harness import Command, Report, Table
from bench.synthetic import flash_next
from strata_jax import Config, StrataError
from strata_jax.base.notices import Notices
from strata_jax.cli import flags
from strata_jax.config import device_count
from strata_jax.kernels.choice import gpu_windows, native_kernels, pallas_kernels
from strata_jax.kernels.experts import Experts, HostExperts
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.native import library
from strata_jax.kernels.quantized import is_quantized
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.reference.sampling import Draw
from strata_jax.kernels.rows import WINDOW, Rows
from strata_jax.models.model import Model, ModelSlice
from strata_jax.planning import kv_resident, planner
from strata_jax.planning.plan import Plan, StagePlan
from strata_jax.residency.placement import expert_stacks, with_experts
from strata_jax.runtime.stage import run_slice


def plan_for(asked: Config, model: Model) -> tuple[Config, Plan]:
    config = planner.fit_config(asked, model, device_count(asked), Notices(False))
    needs = planner.needs_of_one_slot(model, config, device_count(config))
    windows = Kernels.windows if config.kernels == "xla" else gpu_windows(needs)
    config = kv_resident.fitted(config, needs, Notices(False), on_our_kernels=config.kernels != "xla")
    plan = planner.make_plan(
        model, config, [planner.StageResources(memory, 1, windows) for memory in planner.budgets(config)]
    )
    return config.replace(slots=plan.slots, kv_resident=plan.kv_resident), plan


def _with_slots(part: ModelSlice, resident: Sequence[Sequence[int]], kernels: Kernels) -> ModelSlice:
    """The part with the shapes that placing it would give, but that each layer has its planned slots to itself."""

    def experts(stack: GLU, held: int) -> Experts:
        count, native = stack.gate.shape[0], native_kernels(1, 1)
        if held == count:
            return Experts(stack)
        if native is None:
            raise StrataError(library.why_unavailable())
        host = HostExperts.of(stack, native, "driver", is_exact=kernels.has_exact_experts(stack))
        host = host.replace(mailbox=np.zeros(3, np.int32) if kernels.posts_misses(stack) else None)
        return Experts(
            stack.take(slice(held)) if held else None, np.zeros(count, np.int32), host, count - held
        )

    return with_experts(
        part, {i: experts(stack, len(resident[i])) for i, stack in expert_stacks(part).items()}
    )


def _operands(
    kernels: Kernels, model: Model, config: Config, stage: StagePlan, rows: int, *, prefill: bool
) -> tuple[Any, ...]:
    part = compiler.in_planes(_with_slots(model.part(stage.layers), stage.resident, kernels))
    capacity = planner.capacity_of(config, device_count(config), model.page, int(config.slots))
    state = jax.eval_shape(functools.partial(part.new_state, capacity))
    tokens, table = model.tokens[np.zeros(rows, int)], model.ngrams
    x = tokens if part.embedding else jax.eval_shape(model.embedding, tokens)
    takes_ngrams = any(block.ple for block in part.blocks)
    ngrams = table.table[np.zeros((rows, len(table.sizes)), int)] if table and takes_ngrams else None
    pages = np.zeros((capacity.slots, capacity.pages_per_sequence), np.int32)
    return part, state, x, ngrams, Rows.of([], rows, prefill=prefill, pages=pages)


def compile_stage(
    capability: int, model: Model, config: Config, stage: StagePlan, *, prefill: bool, window: int = WINDOW
) -> Compiled:
    kernels = (
        Kernels() if config.kernels == "xla" else pallas_kernels(capability, ptx=config.kernels == "ptx")
    )
    args = _operands(
        kernels, model, config, stage, config.prefill_chunk if prefill else window, prefill=prefill
    )
    if args[0].head and not prefill and kernels.fuses_sampling:
        args += (jax.tree.map(lambda x: np.stack(window * [x]), Draw.of_no_row(model.tokens.shape[0])),)
    return compiler.compile_for(
        capability, functools.partial(run_slice, kernels), *args, inspect=not prefill, donate_argnums=1
    )


def grids(jaxpr: Any) -> Iterator[tuple[str, int]]:
    """Each kernel's name and count of programs."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation.params["name"], math.prod(equation.params["grid_mapping"].grid)
        elif equation.primitive.name == "ptx_call":
            yield equation.params["name"], math.prod(equation.params["grid"])
        elif equation.primitive.name == "jit":
            yield from grids(equation.params["jaxpr"])


def idle_share(model: Model, config: Config, stage: StagePlan) -> float:
    """At most this share of the kernels' programs have nothing to do in a window with one live row.

    They are those that a program one row wide would not launch, and all that share out a context, as if it were empty.
    """

    def programs(rows: int) -> list[tuple[str, int]]:
        args = _operands(pallas_kernels(86), model, config, stage, rows, prefill=False)
        return list(grids(jax.make_jaxpr(functools.partial(run_slice, pallas_kernels(86)))(*args)))

    working = sum(count for name, count in programs(1) if name not in ("attend", "score_blocks"))
    return 1 - working / sum(count for _, count in programs(WINDOW))


def waits(compiled: Compiled) -> int:
    """The number of loops and branches, each test of which the host must wait for."""
    return sum(bool(re.search(r"\bk(While|Conditional)\b", line)) for line in compiled.thunks)


def memory(programs: Sequence[Compiled]) -> int:
    """The bytes that one stage needs. A prefill chunk leaves out the head, which is on the card all the same."""
    sizes = [program.executable.memory_analysis() for program in programs]
    # A donated buffer counts once.
    lasting = max(s.argument_size_in_bytes + s.output_size_in_bytes - s.alias_size_in_bytes for s in sizes)
    return lasting + max(s.temp_size_in_bytes for s in sizes)


def float_copies(compiled: Compiled, part: ModelSlice) -> int:
    """The number of float buffers, outside any fusion, that have the shape of a quantized matrix."""
    leaves = jax.tree.leaves(part, is_leaf=is_quantized)
    weights = [leaf for leaf in leaves if is_quantized(leaf) and leaf.format.name != "F32"]
    shapes = {w.shape[-2:] for w in weights if math.prod(w.shape[-2:]) >= 1 << 16 and w.shape[-2] > WINDOW}
    entry = compiled.executable.as_text().partition("\nENTRY ")[2]
    found = re.findall(r"= (?:f32|f16|bf16)\[(?:\d+,)*(\d+),(\d+)\]", entry)
    return sum((int(rows), int(columns)) in shapes for rows, columns in found)


class Launches(NamedTuple):
    total: int
    graphs: int  # CUDA's
    outside: int  # steps outside any graph


def launches(compiled: Compiled) -> Launches:
    steps = [line for line in compiled.thunks if re.match(r"\s*(\d+: )?k[A-Z]", line)]
    graphs = sum("kCommandBuffer" in line for line in steps)
    outermost = sum(not line[0].isspace() for line in steps)
    return Launches(total=len(steps) - graphs, graphs=graphs, outside=outermost - graphs)


def _figures(
    capability: int, model: Model, config: Config, stage: StagePlan, *, prefill: bool
) -> dict[str, object]:
    window = compile_stage(capability, model, config, stage, prefill=False)
    programs = [window]
    if prefill:
        programs.append(compile_stage(capability, model, config, stage, prefill=True))
    spills = [f"{usage.spilled} in {name}" for name, usage in window.kernels if usage.spilled]
    count, graphs, outside = launches(window)
    total = memory(programs)
    return {
        "Window: launches a layer": f"{count / len(stage.layers):.1f}",
        "Graphs + other steps": f"{graphs} + {outside}",
        "Loops": waits(window),
        "Spilled bytes": ", ".join(spills) or 0,
        "Float copies": float_copies(window, model.part(stage.layers)),
        "XLA, GiB": f"{total / 2**30:.2f}",
        "Plan, GiB": f"{stage.total / 2**30:.2f}",
        "Plan / XLA": f"{stage.total / total:.3f}",
    }


def _main(args: Any, report: Report) -> None:
    compiler.use_plugin_as_compiler()
    asked = flags.config_from(args)
    model = flash_next.hollow_model() if args.flash_next else planner.read_weights(asked)[1]
    config, plan = plan_for(asked, model)
    wanted = args.stages or range(len(plan.stages))
    stages = [(index, stage) for index, stage in enumerate(plan.stages) if index in wanted]

    def programs() -> Table:
        for number, (capability, (index, stage)) in enumerate(itertools.product(args.cards, stages)):
            figures = _figures(capability, model, config, stage, prefill=args.prefill)
            if number == 0:
                yield ["Card", "Stage", *figures]
            yield [f"sm_{capability}", index, *figures.values()]

    report.show([["Resident experts"], [f"{plan.resident_experts} of {plan.experts}"]])
    idle = [[index, f"{idle_share(model, config, stage):.1%}"] for index, stage in stages]
    report.show([["Stage", "Idle programs of a one-row window, at most"], *idle])
    report.show(programs())


if __name__ == "__main__":
    command = Command("bench.gpu_programs", __doc__)
    cards = list(filter(compiler.can_compile_for, [86, 90, 75, 61]))
    command.add_argument(
        "--cards", type=int, nargs="+", default=cards, choices=compiler.CARDS, help="capabilities"
    )
    command.add_argument("--stages", type=int, nargs="+", help="their numbers (default: all)")
    command.add_switch("prefill", "also compile the prefill programs, which need the most memory")
    command.add_switch("flash_next", "in place of a file, the shapes and types of Flash-Next's IQ3_XXS")
    command.add_config()
    command.run(_main)

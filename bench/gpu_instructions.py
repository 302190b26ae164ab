"""Count the machine instructions in the inner loop of each product, at Flash-Next's shapes. Nothing is run.

It needs XLA's GPU compiler, and says how to install it.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bench.gpu.compiler import Usage, compile_for, disassemble, in_planes, use_plugin_as_compiler
from bench.harness import Command, Table
from bench.synthetic.matrices import hollow
from pallas_kernels.backend import OLDEST_WITH_TENSOR_CORES
from pallas_kernels.products import THREAD_ROWS
from pallas_kernels.quant.decoders import RUN
from pallas_kernels.quant.formats import FORMATS, Format
from strata_jax.kernels.choice import pallas_kernels
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.rows import WINDOW, Rows

# What the published files of Flash-Next store matrices in.
TYPES = (
    *("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "Q2_0"),
    *("Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q5_0", "Q5_1", "Q8_0", "BF16"),
)
_WIDTH, _HIDDEN, _EXPERTS, _USED, _CHUNK = 2560, 640, 512, 10, 512
_FLOATS_IN_STEP = 8  # of BF16, in a row


class _Instruction(NamedTuple):
    opcode: str
    conditional: bool
    target: int | None  # of a branch


def _parse(listing: str) -> list[_Instruction]:
    lines = re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(@\S+\s+)?([A-Z]\S*)(.*);", listing, re.MULTILINE)
    labels = {}
    code: list[list[str]] = []
    for label, *instruction in lines:
        if label:
            labels[label] = len(code)
        else:
            code.append(instruction)

    def target(opcode: str, operands: str) -> int | None:
        return labels[re.findall(r"\.L_x_\d+", operands)[0]] if opcode.startswith("BRA") else None

    return [_Instruction(opcode, bool(guard), target(opcode, rest)) for guard, opcode, rest in code]


def _paths(code: list[_Instruction], at: int, last: int) -> Iterator[list[str]]:
    """The opcodes of each way from `at` to the branch that closes the loop."""
    opcodes = []
    for i in range(at, last):
        opcodes.append(code[i].opcode)
        target = code[i].target
        if target is not None and i < target <= last:
            ways = [target, i + 1] if code[i].conditional else [target]
            for following in ways:
                yield from (opcodes + rest for rest in _paths(code, following, last))
            return
    yield [*opcodes, code[last].opcode]


def _innermost(code: list[_Instruction]) -> list[tuple[int, int]]:
    """Each loop that holds no other: its first instruction, and the branch that closes it."""
    loops = [
        (each.target, at) for at, each in enumerate(code) if each.target is not None and each.target < at
    ]
    return [(first, last) for first, last in loops if not any(first <= a and b < last for a, b in loops)]


def longest_loop(listing: str) -> int:
    """The instructions in the longest innermost loop, with all its branches."""
    return max(last + 1 - first for first, last in _innermost(_parse(listing)))


def loop_lengths(listing: str, product: str) -> dict[int, int]:
    """For each count of `product` instructions, the longest turn of an innermost loop that loads weights."""
    code = _parse(listing)
    longest: dict[int, int] = {}
    for first, last in _innermost(code):
        if any(each.opcode.startswith("LDG.E.128") for each in code[first:last]):
            for path in _paths(code, first, last):
                count = sum(opcode.startswith(product) for opcode in path)
                longest[count] = max(longest.get(count, 0), len(path))
    return longest


class Counts(NamedTuple):
    """The instructions that a window's products take for each weight, and their use of registers."""

    dense: dict[int, float]  # by live rows
    experts: dict[int, float]  # by the rows that chose one: the dearest of their products
    registers: int
    spilled: int


def count(format: Format, capability: int = 86) -> Counts:
    kernels = pallas_kernels(capability)
    down = format if _HIDDEN % format.block_size == 0 else FORMATS["Q8_0"]
    gate = hollow(format, (_USED, _HIDDEN, _WIDTH))
    stack = GLU(gate, gate, hollow(down, (_USED, _WIDTH, _HIDDEN)))
    matrix = hollow(format, (4 * _WIDTH, _WIDTH))
    x = np.zeros((WINDOW, _WIDTH), np.float32)
    ids = np.zeros((WINDOW, _USED), np.int32)
    rows = Rows.of([])
    # A step of a thread takes this many weights, and this many products of them with a row.
    if format.is_float:
        product, weights = "FFMA", THREAD_ROWS * _FLOATS_IN_STEP
        products = weights
    else:
        product, weights = "IDP", THREAD_ROWS * max(RUN, format.group)
        products = weights // 4  # each takes four bytes
    used: list[Usage] = []

    def lengths(function: Any, *args: Any) -> Iterator[dict[int, int]]:
        for name, usage in compile_for(capability, function, *in_planes(args)).kernels:
            used.append(usage)
            if name.endswith(format.name.lower()):
                yield loop_lengths(disassemble(usage), product)

    (dense,) = lengths(kernels.dense, x, [matrix], rows)
    experts = list(lengths(kernels.experts, x, ids, stack, rows))
    return Counts(
        dense={live: dense[live * products] / weights for live in range(1, WINDOW + 1)},
        experts={live: max(each[live * products] for each in experts) / weights for live in (1, 4)},
        registers=max(usage.registers for usage in used),
        spilled=max(usage.spilled for usage in used),
    )


def prefill(format: Format, capability: int = 86) -> tuple[float, Usage]:
    """The instructions for each 32 `mma` in a chunk's dense product, and that kernel's registers."""
    x, matrix = np.zeros((_CHUNK, _WIDTH), np.float32), in_planes(hollow(format, (4 * _WIDTH, _WIDTH)))
    compiled = compile_for(
        capability, pallas_kernels(capability).dense, x, [matrix], Rows.of([], _CHUNK, prefill=True)
    )
    usage = dict(compiled.kernels)[f"matmul_{format.name.lower()}"]
    products, length = max(loop_lengths(disassemble(usage), "HMMA").items())
    return 32 * length / products, usage


def expert_prefill(format: Format, capability: int = 86) -> tuple[float, Usage]:
    """The instructions for each weight in a chunk's expert products, for sixteen rows, and that kernel's registers."""
    down = format if _HIDDEN % format.block_size == 0 else FORMATS["Q8_0"]
    gate = hollow(format, (_EXPERTS, _HIDDEN, _WIDTH))
    stack = in_planes(GLU(gate, gate, hollow(down, (_EXPERTS, _WIDTH, _HIDDEN))))
    x, ids = np.zeros((_CHUNK, _WIDTH), np.float32), np.zeros((_CHUNK, _USED), np.int32)
    compiled = compile_for(
        capability, pallas_kernels(capability).experts, x, ids, stack, Rows.of([], _CHUNK, prefill=True)
    )
    usage = dict(compiled.kernels)[f"expert_matmul_{format.name.lower()}"]
    code = _parse(disassemble(usage))
    (loop,) = (each for each in _innermost(code) if any("IMMA" in step.opcode for step in code[slice(*each)]))
    plain, *_, decoding = sorted(map(len, _paths(code, *loop)))
    # A turn multiplies a unit of a thread's weights, and one turn in a few first decodes four runs.
    unit = max(RUN, format.group)
    return plain / unit + (decoding - plain) / (THREAD_ROWS * RUN), usage


def _table(args: Any) -> Table:
    use_plugin_as_compiler()
    header = ["Experts: 1 row", "4", "Dense: 1 row", "4", "8", "4 rows over 1", "Registers", "Spilled bytes"]
    of_chunk = ["Prefill, for 32 mma", "Its registers", "Experts' prefill, 16 rows", "Its registers"]
    yield [f"Instructions a weight, sm_{args.card}", *header, *of_chunk]
    for name in args.types:
        format = FORMATS[name]
        dense, experts, *usage = count(format, args.card)
        figures = experts[1], experts[4], dense[1], dense[4], dense[8], dense[4] / dense[1]
        chunk: list[object] = [""] * len(of_chunk)
        if args.card >= OLDEST_WITH_TENSOR_CORES:
            length, used = prefill(format, args.card)
            chunk[:2] = f"{length:.0f}", used.registers
            if not format.is_float:
                length, used = expert_prefill(format, args.card)
                chunk[2:] = f"{length:.2f}", used.registers
        yield [name, *(f"{figure:.2f}" for figure in figures), *usage, *chunk]


if __name__ == "__main__":
    command = Command("bench.gpu_instructions", __doc__)
    command.add_argument("--card", type=int, default=86, choices=[75, 80, 86, 89, 90], help="its capability")
    command.add_argument("--types", nargs="+", default=TYPES, choices=TYPES, metavar="TYPE", help="to count")
    command.run(lambda args, report: report.show(_table(args)))

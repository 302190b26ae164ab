"""From Triton's PTX for sm_80 to PTX that is valid from sm_61 on.

Even in a kernel that multiplies no matrices, Triton moves and adds values between threads with a few instructions
of later cards. Those are spelled out here. What has no plain spelling is refused.
"""

import re

OLDEST_CARD = 61  # the first with dp4a
_HEADER = f".version 8.0\n.target sm_{OLDEST_CARD}\n"  # every driver of CUDA 12 takes this version
_LDMATRIX = re.compile(
    r"^\s*ldmatrix\.sync\.aligned\.m8n8\.x\d\.shared\.b16\s+\{(.*?)\},\s*\[(%?\w+)(\+-?\d+)?\];", re.MULTILINE
)
_REDUX = re.compile(r"^\s*redux\.sync\.(\w+\.\w32)\s+(%\w+),\s*(%\w+),\s*(\S+);", re.MULTILINE)
_TOO_NEW = re.compile(r"\b(mma|ldmatrix|redux|cp\.async)\.[\w.]+|\b[\w.]+\.bf16\b[\w.]*")


class Refusal(ValueError):
    """A kernel that the oldest card cannot run."""


def _scope(registers: str, lines: list[str]) -> str:
    return "\n\t".join(["\t{", f".reg .b32 {registers};", *lines, "}"])


def _load_matrices(found: re.Match[str]) -> str:
    """Lane l gets word `l % 4` of row `l // 4` of each matrix i, and lane `8 * i + r` has the address of row r."""
    results, address, offset = found.groups("")
    move = "cvt.u32.u64" if address.startswith("%rd") else "mov.u32"
    lines = [f"{move} own, {address};"]
    lines += ["mov.u32 row, %laneid;", "and.b32 column, row, 3;", "shr.u32 row, row, 2;"]
    for result in re.findall(r"%\w+", results):
        lines += ["shfl.sync.idx.b32 at, own, row, 31, -1;", "mad.lo.u32 at, column, 4, at;"]
        lines += [f"ld.shared.b32 {result}, [at{offset}];", "add.u32 row, row, 8;"]
    return _scope("own, row, column, at", lines)


def _reduce_warp(found: re.Match[str]) -> str:
    operation, result, value, lanes = found.groups()
    if lanes != "-1" and not re.search(rf"mov\.b32\s+{lanes}, -1;", found.string):
        return found[0]  # a part of a warp
    lines = [f"mov.b32 {result}, {value};"]
    for distance in (16, 8, 4, 2, 1):
        lines += [
            f"shfl.sync.bfly.b32 other, {result}, {distance}, 31, -1;",
            f"{operation} {result}, {result}, other;",
        ]
    return _scope("other", lines)


def retarget(text: str, *, writes_inputs: bool) -> str:
    text = text[text.index(".address_size") :]
    text = _REDUX.sub(_reduce_warp, _LDMATRIX.sub(_load_matrices, text))
    # These are in the clamp before a cast, where a NaN has no right result.
    text = re.sub(r"\b(min|max)\.NaN", r"\1", text)
    text = re.sub(r'\.pragma "used_bytes_mask.*?;|(?<=\.param)::entry', "", text)  # hints of later versions
    # Without this, ptxas would spill to fit more programs.
    text = text.replace("\n.reqntid", "\n.minnctapersm 1\n.reqntid")
    if found := _TOO_NEW.search(text):
        raise Refusal(f"sm_{OLDEST_CARD} lacks the instruction {found[0]}")
    if not writes_inputs:  # Pascal's first-level cache only takes loads of memory that is declared constant
        text = re.sub(r"\bld\.global(?!\.nc)", "ld.global.nc", text)
    return _HEADER + text

"""C++ statements, and the terms that name their results.

An int32 is held as `unsigned`, so that it wraps round as JAX's does. Narrower integers are held widened, and an F16 as
its bits.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pallas_kernels.backend.indices import THREAD, Index, constant_part, mask, put

_ZERO = "0u"
_MOST_ALIGNED = 2**30
# Each type that a value can have, as it lies in memory.
STORED_AS = {
    "float32": "float",
    "float16": "unsigned short",
    "int32": "unsigned",
    "int8": "signed char",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "bool": "bool",
}


def held_as(dtype: Any) -> str:
    return {"float32": "float", "bool": "bool"}.get(dtype.name, "unsigned")


def _wrapped(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


class Term(NamedTuple):
    """One element: `base + offset`, where `align` divides `base`.

    Keeping an integer's constant part apart shows which accesses are neighbours, and so can be one wide access.
    """

    base: str
    offset: int = 0
    align: int = 1
    low_byte: str = ""  # one instruction for it, where NVRTC would shift and then mask

    @classmethod
    def of(cls, number: int) -> "Term":
        return cls(_ZERO, _wrapped(number), _MOST_ALIGNED)

    @property
    def is_constant(self) -> bool:
        return self.base == _ZERO

    def plus(self, number: int) -> "Term":
        return Term(self.base, _wrapped(self.offset + number), self.align)

    def is_multiple(self, factor: int) -> bool:
        return self.align % factor == 0 and self.offset % factor == 0

    def __str__(self) -> str:
        if not self.offset:
            return self.base
        constant = f"{self.offset % 2**32}u"
        return constant if self.is_constant else f"({self.base} + {constant})"


class Lines:
    """The statements of one equation. They are added as elements are asked for, and keep its place in the source."""

    def __init__(self, names: Iterator[str], *lines: str) -> None:
        self.lines = list(lines)
        self._names = names
        self._known: dict[str, str] = {}

    def declare(self, kind: str, rest: str = "") -> str:
        name = next(self._names)
        self.lines.append(f"{kind} {name}{rest};")
        return name

    def let(self, kind: str, expression: str, align: int = 1) -> Term:
        if expression not in self._known:
            self._known[expression] = self.declare(kind, f" = {expression}")
        return Term(self._known[expression], 0, min(align, _MOST_ALIGNED))

    def add(self, a: Term, b: Term) -> Term:
        if a.is_constant:
            return b.plus(a.offset)
        if b.is_constant:
            return a.plus(b.offset)
        return self.let("unsigned", f"{a.base} + {b.base}", min(a.align, b.align)).plus(a.offset + b.offset)

    def times(self, a: Term, factor: int) -> Term:
        if a.is_constant or factor == 0:
            return Term.of(a.offset * factor)
        if factor == 1:
            return a
        product = self.let("unsigned", f"{a.base} * {Term.of(factor)}", a.align * (factor & -factor))
        return product.plus(a.offset * factor)

    def bitwise_and(self, a: Term, bits: int) -> Term:
        if a.is_constant:
            return Term.of(a.offset & bits)
        if bits == 255 and a.low_byte:
            return self.let("unsigned", a.low_byte)
        low = a.offset % a.align  # which shares no bit with the rest
        rest = self.let("unsigned", f"{a.plus(-low)} & {Term.of(bits)}", max(a.align, bits & -bits))
        return rest.plus(low & bits)

    def shift_right(self, a: Term, bits: int) -> Term:
        if a.is_constant:
            return Term.of(a.offset >> bits)
        lost = a.offset % min(a.align, 1 << bits)  # so that neighbours share one result
        shifted = self.let("unsigned", f"(int){a.plus(-lost)} >> {bits}")
        return (
            shifted._replace(low_byte=f"prmt({a}, 0, {0x4440 + bits // 8})") if bits in (8, 16) else shifted
        )

    def number(self, index: Index) -> Term:
        """Return the number that an index's bits spell in the running thread."""
        total = Term.of(constant_part(index))
        shifts = {place: bit - THREAD - place for place, bit in enumerate(index) if bit >= THREAD}
        for shift in sorted(set(shifts.values())):
            bits = sum(1 << place for place in shifts if shifts[place] == shift)
            moved = f"thread >> {shift}" if shift >= 0 else f"thread << {-shift}"
            total = self.add(total, self.let("unsigned", f"({moved}) & {bits}u", bits & -bits))
        return total

    def select(self, kind: str, bit: int, no: Term, yes: Term) -> Term:
        """Choose between two terms by a bit of the thread's number."""
        return self.let(kind, f"thread & {mask(bit)}u ? {yes} : {no}")

    def pick(self, kind: str, index: Index, element: Callable[[Index], Term]) -> Term:
        """`element(index)`, of a function that takes only bits that are 0 or 1."""
        for place, bit in enumerate(index):
            if bit >= THREAD:
                no, yes = (self.pick(kind, put(index, [place], [each]), element) for each in (0, 1))
                return self.select(kind, bit, no, yes)
        return element(index)

    def unpack(self, dtype: Any, words: Term, number: int) -> Term:
        """Extract an element from a `Words` of `prelude.h`."""
        word, byte = divmod(number * dtype.itemsize, 4)
        cast = "__uint_as_float" if dtype.name == "float32" else f"({STORED_AS[dtype.name]})"
        return self.let(held_as(dtype), f"{cast}({words}.word[{word}] >> {8 * byte})")


def packed(dtype: Any, terms: list[Term]) -> str:
    """Return the C++ for a `Words` of `prelude.h` that has these elements."""
    bits, in_word = 8 * dtype.itemsize, 4 // dtype.itemsize

    def field(place: int, term: Term) -> str:
        if dtype.name == "float32":
            return f"__float_as_uint({term})"
        return f"({term} & {2**bits - 1}u) << {bits * place}"

    words = [
        " | ".join(field(*each) for each in enumerate(terms[first : first + in_word]))
        for first in range(0, len(terms), in_word)
    ]
    return f"Words<{len(words)}>{{{', '.join(words)}}}"

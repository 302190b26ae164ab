"""How each position of a request is computed: by which program, from what, and at which rotary position.

Programs may round differently, so a position's bits follow from the tokens and embedded rows up to it, the programs
that ran them, and any edits. All depend on the request alone, and with its tenant they are the position's key.
Rows with equal keys up to them are equal, whoever made them, and that is all that the prefix cache relies on.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int64

from strata_jax.drafting.policy import Tokens
from strata_jax.scheduling.batch import Programs, Readout
from strata_jax.scheduling.request import TENANT_BLOCK, Embedded, Request

Keys = Int64[np.ndarray, " length"]

_TOKEN_BITS, _PROGRAM_BITS = 24, 8  # of a key; the number of an origin or a variant comes above them
_KNOWN_VARIANTS = 4096
_BEYOND_ANY_CONTEXT = 1 << 24

_numbers = itertools.count(-1, -1)  # those of origins are positive


def new_number() -> int:
    """A number for the keys of positions that only the requests that have it may share."""
    return next(_numbers)


@functools.lru_cache(_KNOWN_VARIANTS)
def _number_of(*names: object) -> int:
    """A stand-in for names that a key has no room for. No number is given twice, so to forget one is safe."""
    return new_number()


class Stretch(NamedTuple):
    """Positions that one program computes: a whole chunk, or a run of windows."""

    start: int
    stop: int
    program: int = 0  # that of the windows; chunks count on from it by their kind
    rotary_shift: int = 0
    segment: Embedded | None = None  # that it lies in. A chunk is all tokens or all embedded rows

    @property
    def chunk(self) -> int:
        """Its length if it is a chunk, and otherwise 0."""
        return self.stop - self.start if self.program else 0


def common_length(a: Keys, b: Keys) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _stretches(request: Request, programs: Programs) -> Iterator[Stretch]:
    # A prompt's last token goes in the first window, so that prefill needs no head.
    prefilled = len(request.prompt) - (0 if isinstance(request.task, Readout) else 1)
    at = shift = 0

    def chunks(stop: int, segment: Embedded | None = None) -> Iterator[Stretch]:
        nonlocal at
        while at < min(stop, prefilled):
            length = min(stop - at, prefilled - at, programs.chunk)
            yield Stretch(at, at + length, 1 + programs.kind(length), shift, segment)
            at += length

    spans: list[range | Embedded] = [*request.decoded, *request.embedded]
    for span in [*sorted(spans, key=lambda span: span.start), range(prefilled, _BEYOND_ANY_CONTEXT)]:
        yield from chunks(span.start)
        if isinstance(span, Embedded):
            assert at == span.start and span.stop < len(request.prompt)
            yield from chunks(span.stop, span)
            shift += span.rotary_length - len(span.rows)
        elif at < span.stop:
            yield Stretch(at, span.stop, rotary_shift=shift)
            at = span.stop


class PositionMap:
    """The program and the key of each of one request's positions."""

    def __init__(self, request: Request, programs: Programs) -> None:
        self._stretches = list(_stretches(request, programs))
        self._grain, self._origin = programs.grain, request.origin
        self._tenant, prefilled = request.tenant, len(request.prompt) - 1
        name = self._tenant.name if self._tenant else ""
        self._variant = _number_of(request.variant, name) if request.edits or name else 0
        self._segments = [
            (each, _number_of(request.variant, name, each.digest, each.rotary_length))
            for each in request.embedded
        ]
        # Beyond these, a tenant's positions are its request's own.
        self._whole_blocks = prefilled - prefilled % TENANT_BLOCK

    def stretch(self, position: int) -> Stretch:
        index = bisect.bisect(self._stretches, position, key=lambda stretch: stretch.start)
        return self._stretches[index - 1]

    def keys(self, tokens: Tokens) -> Keys:
        keys = tokens.astype(np.int64)
        for stretch in self._stretches:
            keys[stretch.start : stretch.stop] += stretch.program << _TOKEN_BITS
        makers = np.full_like(keys, self._variant)
        for segment, number in self._segments:
            makers[segment.start : segment.stop] = number
        if self._tenant:
            makers[self._whole_blocks :] = self._tenant.request
        if origin := self._origin:
            makers[: origin.length] = 1 + origin.number
        return keys + (makers << (_TOKEN_BITS + _PROGRAM_BITS))

    def shareable(self, length: int) -> int:
        """How many of so many equal positions may count. Token by token, a client could spell out another's prompt."""
        return length - length % TENANT_BLOCK if self._tenant and length < self._whole_blocks else length

    def restart(self, position: int) -> int:
        """The last position up to this one from which going on changes no bit."""
        given = self._origin.length if self._origin else 0
        if position < given:
            return 0
        stretch = self.stretch(position)
        if not stretch.chunk:
            return position
        return position - (position - max(stretch.start, given)) % self._grain

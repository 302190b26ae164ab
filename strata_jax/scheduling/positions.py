"""Which program computes each position of a request.

Programs may round differently, so a position's bits follow from the tokens up to it, from the programs
that ran them, and from any edits. All depend on the request alone, and with its tenant they are the position's key.
Rows with equal keys up to them are equal, whoever made them, and that is all that the prefix cache relies on.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int64

from strata_jax.kernels.rows import PAGE
from strata_jax.scheduling.batch import Programs, Readout, Tokens
from strata_jax.scheduling.request import Request

Keys = Int64[np.ndarray, " length"]

_TOKEN_BITS, _PROGRAM_BITS = 24, 8  # of a key; the number of an origin or a variant comes above them
_KNOWN_VARIANTS = 4096
_BEYOND_ANY_CONTEXT = 1 << 24

_numbers = itertools.count(-1, -1)  # those of origins are positive


def new_number() -> int:
    """For the keys of positions that only those who have this number may share."""
    return next(_numbers)


@functools.lru_cache(_KNOWN_VARIANTS)
def _number_of(variant: str, tenant: str) -> int:
    """A key has no room for a digest. No number is given twice, so forgetting one loses only the sharing."""
    return new_number()


class Leg(NamedTuple):
    """Positions that one program computes: a whole chunk, or a run of windows."""

    start: int
    stop: int
    program: int = 0  # that of the windows; chunks count on from it by their kind

    @property
    def chunk(self) -> int:
        """Its length if it is a chunk, and otherwise 0."""
        return self.stop - self.start if self.program else 0


def common_length(a: Keys, b: Keys) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _legs(request: Request, programs: Programs) -> Iterator[Leg]:
    at = 0
    # A prompt's last token goes in the first window, so that prefill needs no head.
    prefilled = len(request.prompt) - (0 if isinstance(request.task, Readout) else 1)
    for windows in [*request.decoded, range(prefilled, _BEYOND_ANY_CONTEXT)]:
        while at < min(windows.start, prefilled):
            length = min(windows.start - at, prefilled - at, programs.chunk)
            yield Leg(at, at + length, 1 + programs.kind(length))
            at += length
        if at < windows.stop:
            yield Leg(at, windows.stop)
            at = windows.stop


class PositionMap:
    def __init__(self, request: Request, programs: Programs) -> None:
        self._legs = list(_legs(request, programs))
        self._grain, self._origin = programs.grain, request.origin
        self._tenant, prefilled = request.tenant, len(request.prompt) - 1
        name = self._tenant.name if self._tenant else ""
        self._variant = _number_of(request.variant, name) if request.edits or name else 0
        self._whole_pages = (
            prefilled - prefilled % PAGE
        )  # beyond these, a tenant's positions are its request's own

    def leg(self, position: int) -> Leg:
        return self._legs[bisect.bisect(self._legs, position, key=lambda leg: leg.start) - 1]

    def keys(self, tokens: Tokens) -> Keys:
        keys = tokens.astype(np.int64)
        for leg in self._legs:
            keys[leg.start : leg.stop] += leg.program << _TOKEN_BITS
        makers = np.full_like(keys, self._variant)
        if self._tenant:
            makers[self._whole_pages :] = self._tenant.request
        if origin := self._origin:
            makers[: origin.length] = 1 + origin.number
        return keys + (makers << (_TOKEN_BITS + _PROGRAM_BITS))

    def shareable(self, length: int) -> int:
        """How many of so many equal positions may count. Token by token, a client could spell out another's prompt."""
        return length - length % PAGE if self._tenant and length < self._whole_pages else length

    def restart(self, position: int) -> int:
        """The last position up to this one from which going on changes no bit."""
        given = self._origin.length if self._origin else 0
        if position < given:
            return 0
        leg = self.leg(position)
        if not leg.chunk:
            return position
        return position - (position - max(leg.start, given)) % self._grain

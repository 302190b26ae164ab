"""Choosing the tokens of all a window's sequences in four launches, with every loop and branch on the card.

The vocabulary is cut into cells. The first launch finds each cell's greatest logit, so the search for a floor
reads only the cells that have a candidate. A chance here is relative to the likeliest token's,
and a floor is the least chance that a token needs.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels.backend.indices import WARP
from pallas_kernels.launch import Tuning, launch
from pallas_kernels.noise import Key
from pallas_kernels.work import rows_of

_CELLS = 1024  # at most, so that one program holds a number for each
_TOGETHER = 8  # cells of one program, or of one step
_DIGIT, _DIGITS = 3, 8  # bits of a floor that one pass finds, and the passes
_OCTAVES = 1 << (_DIGIT * _DIGITS)  # as bits of a float, a factor of four
_HALF = int(np.float32(0.5).view(np.int32))
_LOWEST = float(np.finfo(np.float32).min)  # stands for a peak of -inf, whose difference from itself is NaN


class DrawRefs(Protocol):
    """A pytree that says how to draw for each of some sequences. Inside a kernel its leaves are refs."""

    def __len__(self) -> int: ...

    def at(self, index: Array) -> Self:
        """Some of the draws. The methods below are theirs, and count a draw's rows from its first."""

    def fields(self) -> Any:
        """With `seed`, `first`, `length`, `start` and `settings`."""

    def draft(self, row: Array) -> Array:
        """The token that the row was run on."""

    def adjust(self, logits: Array, token: Array, row: Array) -> Array:
        """These tokens' logits after penalties and masks."""


class _Cells(NamedTuple):
    vocabulary: int
    size: int
    number: int

    @classmethod
    def of(cls, vocabulary: int) -> "_Cells":
        size = max(WARP, pl.next_power_of_2(vocabulary) // _CELLS)
        return cls(vocabulary, size, max(_TOGETHER, pl.next_power_of_2(vocabulary) // size))

    def tokens(self, cell: Int[Array, " n"]) -> Int[Array, "n size"]:
        return cell[:, None] * self.size + lax.broadcasted_iota(jnp.int32, (1, self.size), 1)


class _Survey(NamedTuple):
    logits: Any  # (T, cells * size), adjusted and padded with -inf
    peaks: Any  # (T, cells)
    raw_peaks: Any
    raw_totals: Any  # of exp(raw - raw_peak)
    owners: Any  # (T,): the draw that has each row, or -1


def _shape(*sizes: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(sizes, dtype)


def _bits(chance: Array) -> Array:
    """Return the bits of a positive float, which rise with its value."""
    return lax.bitcast_convert_type(chance, jnp.int32)


def _survey(raw: Array, logits: Array, draws: DrawRefs, cells: _Cells, tuning: Tuning) -> _Survey:
    def kernel(raw: Any, logits: Any, draws: DrawRefs, out: _Survey) -> None:
        row, block = pl.program_id(0), pl.program_id(1)
        index = jnp.minimum(rows_of(0, pl.next_power_of_2(len(draws))), len(draws) - 1)
        each = draws.at(index).fields()
        owner = jnp.where((each.first <= row) & (row < each.first + each.length), index, -1).max()

        @pl.when(block == 0)
        def _() -> None:
            out.owners[row] = owner

        @pl.when(owner >= 0)
        def _() -> None:
            draw, cell = draws.at(owner), rows_of(block, _TOGETHER)
            place = cells.tokens(cell)
            token, is_token = jnp.minimum(place, cells.vocabulary - 1), place < cells.vocabulary
            own = jnp.where(is_token, raw[row, token], -jnp.inf)
            adjusted = jnp.where(
                is_token, draw.adjust(logits[row, token], token, row - draw.fields().first), -jnp.inf
            )
            raw_peak = jnp.maximum(own.max(axis=1), _LOWEST)
            out.logits[row, place] = adjusted
            out.peaks[row, cell] = adjusted.max(axis=1)
            out.raw_peaks[row, cell] = raw_peak
            out.raw_totals[row, cell] = jnp.exp(own - raw_peak[:, None]).sum(axis=1)

    of_cells, owners = _shape(len(raw), cells.number), _shape(len(raw), dtype=jnp.int32)
    shapes = _Survey(_shape(len(raw), cells.number * cells.size), of_cells, of_cells, of_cells, owners)
    grid = len(raw), cells.number // _TOGETHER
    return launch(
        kernel, raw, logits, draws, name="survey_logits", grid=grid, out_shape=shapes, tuning=tuning
    )


def _search(reaching: Callable[[Array], Array], target: Array) -> Int[Array, ""]:
    """Find the bits of the greatest floor that reaches `target`, from the top down, where few cells count."""

    def descend(before: tuple[Array, Array]) -> tuple[Array, Array]:
        floor = before[0] - _OCTAVES
        return floor, (floor > 0) & (reaching(floor + lax.iota(jnp.int32, 1)).sum() < target)

    def refine(i: Array, floor: Array) -> Array:
        floors = floor + (lax.iota(jnp.int32, 1 << _DIGIT) << (_DIGIT * (_DIGITS - 1 - i)))
        return jnp.where(reaching(floors) >= target, floors, floor).max()

    coarse, _ = lax.while_loop(lambda now: now[1], descend, (jnp.int32(_HALF + _OCTAVES), jnp.bool_(True)))
    return lax.fori_loop(0, _DIGITS, refine, coarse)


def _limits(survey: _Survey, draws: DrawRefs, cells: _Cells, tuning: Tuning) -> Float[Array, "T 2"]:
    """Find each row's greatest logit, and the floor that top-k, top-p and min-p give it."""

    def kernel(logits: Any, peaks: Any, owners: Any, draws: DrawRefs, outs: Any) -> None:
        out, listed = outs
        row = pl.program_id(0)
        settings = draws.at(jnp.maximum(owners[row], 0)).fields().settings

        @pl.when((owners[row] >= 0) & (settings.temperature > 0))
        def _() -> None:
            own = peaks[row, :]
            peak = own.max()

            def chance(logit: Array) -> Array:
                return jnp.exp((logit - peak) / settings.temperature)

            def reaching(weigh: Callable[[Array], Any], floors: Int[Array, " n"]) -> Float[Array, " n"]:
                """The weight of the tokens at or above each floor."""
                counts = (_bits(chance(own)) >= floors.min()).astype(jnp.int32)
                # Past the end, a cell that does not count is dropped.
                listed[row, jnp.where(counts > 0, counts.cumsum() - 1, cells.number)] = rows_of(
                    0, cells.number
                )
                count = counts.sum()

                def add(step: Array, totals: Array) -> Array:
                    place = rows_of(step, _TOGETHER)
                    chances = chance(logits[row, cells.tokens(listed[row, jnp.minimum(place, count - 1)])])
                    weights = jnp.where(place[:, None] < count, weigh(chances), 0)
                    return totals + jnp.where(_bits(chances) >= floors[:, None, None], weights, 0).sum((1, 2))

                steps = lax.div(count + _TOGETHER - 1, _TOGETHER)
                return lax.fori_loop(0, steps, add, jnp.zeros(len(floors), jnp.float32))

            number, mass = (functools.partial(reaching, weigh) for weigh in (jnp.ones_like, lambda x: x))

            def nucleus(floor: Array) -> Array:
                target = settings.top_p * mass(floor + lax.iota(jnp.int32, 1)).sum()
                return jnp.maximum(floor, _search(mass, target))

            floor = lax.cond(settings.top_k > 0, lambda: _search(number, settings.top_k), lambda: 0)
            floor = lax.cond(settings.top_p < 1, nucleus, lambda floor: floor, floor)
            out[row, 0] = peak
            out[row, 1] = jnp.maximum(
                jnp.minimum(lax.bitcast_convert_type(floor, jnp.float32), 1), settings.min_p
            )

    rows = len(survey.peaks)
    shapes = _shape(rows, 2), _shape(rows, cells.number, dtype=jnp.int32)
    args = survey.logits, survey.peaks, survey.owners, draws
    return launch(kernel, *args, name="find_floor", grid=(rows,), out_shape=shapes, tuning=tuning, warps=8)[0]


def _contest(
    survey: _Survey, limits: Array, draws: DrawRefs, cells: _Cells, tuning: Tuning
) -> tuple[Float[Array, "T cells"], Int[Array, "T cells"]]:
    """Find each cell's best score after Gumbel noise, and the first token that has it."""

    def kernel(logits: Any, limits: Any, owners: Any, draws: DrawRefs, outs: Any) -> None:
        row, cell = pl.program_id(0), rows_of(pl.program_id(1), _TOGETHER)
        fields = draws.at(jnp.maximum(owners[row], 0)).fields()
        temperature = fields.settings.temperature

        @pl.when(owners[row] >= 0)
        def _() -> None:
            token = cells.tokens(cell)

            def noisy(own: Array) -> Array:
                scaled = (own - limits[row, 0]) / temperature
                scaled = jnp.where(jnp.exp(scaled) < limits[row, 1], -jnp.inf, scaled)
                key = Key(*fields.seed).fold_in(fields.start + row - fields.first + 1)
                return lax.cond(scaled.max() > -jnp.inf, lambda: scaled + key.gumbel(token), lambda: scaled)

            scores = lax.cond(temperature > 0, noisy, lambda own: own, logits[row, token])
            outs[0][row, cell] = scores.max(axis=1)
            outs[1][row, cell] = cell * cells.size + scores.argmax(axis=1)

    shape = survey.peaks.shape
    return launch(
        kernel,
        *(survey.logits, limits, survey.owners, draws),
        name="score_tokens",
        grid=(shape[0], cells.number // _TOGETHER),
        out_shape=(_shape(*shape), _shape(*shape, dtype=jnp.int32)),
        tuning=tuning,
    )


def _is_finite(x: Array) -> Array:
    return jnp.abs(x) < jnp.inf


@functools.partial(jax.jit, static_argnames=("longest", "tuning"))
def sample(
    raw: Float[Array, "T V"], logits: Float[Array, "T V"], draws: DrawRefs, *, longest: int, tuning: Tuning
) -> Float[Array, "draws 2 W"]:
    """Draw tokens, with their log-probabilities under `raw`, up to the first that is not the next draft; then zeros.

    No two draws share a row, and each has at most `longest`. A row whose logits are not finite gets the token -1.
    """
    cells = _Cells.of(raw.shape[1])
    survey = _survey(raw, logits, draws, cells, tuning)
    winners = _contest(survey, _limits(survey, draws, cells, tuning), draws, cells, tuning)

    def kernel(raw: Any, survey: _Survey, winners: Any, draws: DrawRefs, out: Any) -> None:
        (scores, tokens), number = winners, pl.program_id(0)
        draw = draws.at(number)
        fields = draw.fields()
        out[number] = jnp.zeros(out.shape[1:], jnp.float32)

        def choose(now: tuple[Array, Array]) -> tuple[Array, Array]:
            step, row = now[0], fields.first + now[0]
            raw_peaks, own = survey.raw_peaks[row, :], scores[row, :]
            peak = raw_peaks.max()
            total = peak + jnp.log((survey.raw_totals[row, :] * jnp.exp(raw_peaks - peak)).sum())
            token = jnp.minimum(tokens[row, own.argmax()], cells.vocabulary - 1)
            out[number, 1, step] = raw[row, token] - total
            token = jnp.where(_is_finite(total) & _is_finite(own.max()), token, -1)
            out[number, 0, step] = token.astype(jnp.float32)
            return step + 1, token == draw.draft(step + 1)

        lax.while_loop(lambda now: (now[0] < fields.length) & now[1], choose, (jnp.int32(0), jnp.bool_(True)))

    args, shape = (raw, survey, winners, draws), _shape(len(draws), 2, longest)
    return launch(kernel, *args, name="choose_tokens", grid=(len(draws),), out_shape=shape, tuning=tuning)

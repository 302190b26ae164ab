"""How two expert profiles differ."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from strata_jax.base import display
from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief

Shares = Float[np.ndarray, "layers E"]
_SHOWN = 5  # experts, in a notebook


class Shift(NamedTuple):
    """One expert's share of its layer's choices, in each profile."""

    layer: int  # the profiles' line
    expert: int
    first: float
    second: float


def _entropy(shares: Shares) -> Float[np.ndarray, " layers"]:
    return -(shares * np.log2(np.where(shares > 0, shares, 1))).sum(axis=1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ProfileComparison:
    """What `first.compare(second)` gives. It holds the shares of both."""

    first: Shares
    second: Shares

    @property
    def difference(self) -> Shares:
        """Above zero where the first profile uses an expert more."""
        return self.first - self.second

    @property
    def divergence(self) -> Float[np.ndarray, " layers"]:
        """Jensen-Shannon's, in bits: 0 for equal shares, and 1 where no expert is in both.

        Unlike Kullback-Leibler's, it is symmetric, and finite for an expert that one profile never saw.
        """
        apart = (_entropy(self.first) + _entropy(self.second)) / 2
        return np.clip(_entropy((self.first + self.second) / 2) - apart, 0, 1)

    def top(self, count: int = 10) -> list[Shift]:
        """The experts whose shares differ most, in either direction."""
        if not isinstance(count, int | np.integer) or count < 0:
            raise StrataError(f"count must be a whole number from 0, not {brief(count)}")
        order = np.argsort(-np.abs(self.difference), axis=None, kind="stable")[:count]
        places = (divmod(index, self.first.shape[1]) for index in order.tolist())
        return [Shift(i, e, float(self.first[i, e]), float(self.second[i, e])) for i, e in places]

    def plot(self, ax: Any = None) -> Any:
        """A heat map of the difference, on `ax` if given. Returns the Matplotlib figure."""
        from strata_jax.base import plots

        return plots.heat_map(self.difference, "first share less second", ax, is_signed=True)

    def _summary(self) -> str:
        bits = self.divergence
        return f"divergence {bits.mean():.3f} bits on average, and {bits.max():.3f} in layer {bits.argmax()}"

    def __repr__(self) -> str:
        return f"ProfileComparison({self._summary()})"

    def _repr_html_(self) -> str:
        rows = [[layer, expert, f"{a:.1%}", f"{b:.1%}"] for layer, expert, a, b in self.top(_SHOWN)]
        return f"{display.table([Shift._fields, *rows])}<small>{self._summary()}</small>"

"""Expert profiles: how often each expert was chosen, and how two profiles differ."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np
import pydantic
from jaxtyping import Float, Int

from strata_jax.base import display, stored
from strata_jax.base.errors import StrataError, brief
from strata_jax.base.files import Pathlike, user_path
from strata_jax.base.writing import staged
from strata_jax.models.model import Model
from strata_jax.planning.footprint import expert_sizes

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
    """The shares of two expert profiles, as `first.compare(second)` returns them."""

    first: Shares
    second: Shares

    @property
    def difference(self) -> Shares:
        """The first shares less the second: above zero where the first profile uses an expert more."""
        return self.first - self.second

    @property
    def divergence(self) -> Float[np.ndarray, " layers"]:
        """Each layer's Jensen-Shannon divergence in bits: 0 for equal shares, 1 where no expert is in both.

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
        """Draw a heat map of the difference, on `ax` if given, and return the Matplotlib figure."""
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


_FORMAT = stored.StoredFormat("expert profile", version=1)


class _Stored(stored.StoredModel):
    counts: stored.Items[stored.Items[stored.Count]]

    @pydantic.model_validator(mode="after")
    def _is_a_table(self) -> Self:
        if len({len(row) for row in self.counts}) != 1 or not self.counts[0]:
            raise ValueError("its counts are not a table")
        return self


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ExpertProfile:
    """How often each expert was chosen. Profiles can be added and compared, and suit every quantization."""

    counts: Int[np.ndarray, "layers E"]

    def __repr__(self) -> str:
        layers, experts = self.counts.shape
        return f"ExpertProfile({layers} layers of {experts} experts, {self.counts.sum(dtype=float):,.0f} choices)"

    @property
    def shares(self) -> Float[np.ndarray, "layers E"]:
        """Each expert's part of its layer's choices. A layer that made none has zeros."""
        return self.counts / np.maximum(self.counts.sum(axis=1, keepdims=True, dtype=float), 1)

    def plot(self, ax: Any = None) -> Any:
        """Draw a heat map of the shares, on `ax` if given, and return the Matplotlib figure."""
        from strata_jax.base import plots

        return plots.heat_map(self.shares, "share of the layer's choices", ax)

    def compare(self, other: Self) -> ProfileComparison:
        """How this profile's shares differ from the other's. Their numbers of tokens need not be equal."""
        if not isinstance(other, ExpertProfile):
            raise StrataError(f"a profile is compared with an ExpertProfile, not {type(other).__name__}")
        self._check_alike(other)
        if not (self.counts.any(axis=1).all() and other.counts.any(axis=1).all()):
            raise StrataError("these profiles cannot be compared: one has a layer with no choices")
        return ProfileComparison(self.shares, other.shares)

    def _check_alike(self, other: Self) -> None:
        if self.counts.shape != other.counts.shape:
            raise StrataError(
                f"profiles of {self.counts.shape} and {other.counts.shape} experts are for different models"
            )

    def __add__(self, other: Self) -> Self:
        self._check_alike(other)
        total = self.counts + other.counts
        if (total < 0).any():
            raise StrataError("the counts of these profiles are too large to add")
        return type(self)(total)

    def save(self, path: Pathlike) -> None:
        with staged(path) as partial:
            partial.write_text(as_text(self))

    @classmethod
    def read(cls, path: Pathlike) -> Self:
        return cls(np.array(_FORMAT.read(path, _Stored).counts, np.int64))


def as_text(profile: ExpertProfile) -> str:
    fields = {"counts": np.asarray(profile.counts).tolist()}
    stored.checked("this expert profile", _Stored, fields)  # what cannot be read must not replace what can
    return _FORMAT.dumps(fields)


def read_if_there(path: Pathlike) -> ExpertProfile | None:
    return ExpertProfile.read(path) if user_path(path).exists() else None


def add_to_file(path: Pathlike, profile: ExpertProfile) -> None:
    """Add the counts to those in the file. Runs that do this at once take turns, so that each is counted."""
    with staged(path) as partial:
        earlier = read_if_there(path)
        partial.write_text(as_text(earlier + profile if earlier else profile))


def counts_by_layer(model: Model, path: str | None) -> Float[np.ndarray, "L E"]:
    """A profile's counts, with a line for every layer, whether or not it routes. With no profile, zeros."""
    routed, most = model.expert_layers, max(expert_sizes(block)[0] for block in model.blocks)
    by_layer = np.zeros((len(model.blocks), most))
    if path:
        counts = ExpertProfile.read(path).counts
        if counts.shape != (len(routed), most):
            raise StrataError(
                f"{path} is for {counts.shape[0]} layers of {counts.shape[1]} experts, "
                f"but the model has {len(routed)} of {most}"
            )
        by_layer[routed] = counts
    return by_layer

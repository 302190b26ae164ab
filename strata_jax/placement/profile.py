"""Expert profiles: how often each expert was chosen."""

import dataclasses
import json
from typing import Self

import numpy as np
from jaxtyping import Int

from strata_jax.base.errors import StrataError
from strata_jax.base.files import read_text, write_text
from strata_jax.base.paths import Pathlike

_FORMAT = "strata-jax expert profile"
_VERSION = 1


@dataclasses.dataclass(frozen=True, eq=False)
class ExpertProfile:
    """It suits every quantization of the model that it was recorded on. Profiles can be added."""

    counts: Int[np.ndarray, "layers E"]

    def __add__(self, other: Self) -> Self:
        if self.counts.shape != other.counts.shape:
            raise StrataError(
                f"profiles of {self.counts.shape} and {other.counts.shape} experts are for different models"
            )
        return type(self)(self.counts + other.counts)

    def save(self, path: Pathlike) -> None:
        write_text(
            path, json.dumps({"format": _FORMAT, "version": _VERSION, "counts": self.counts.tolist()}) + "\n"
        )

    @classmethod
    def read(cls, path: Pathlike) -> Self:
        text = read_text(path)
        not_a_profile = StrataError(f"{path} is not an expert profile; make one with --record_profile")
        try:
            stored = json.loads(text)
            format, version = stored["format"], stored["version"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise not_a_profile from None
        if format != _FORMAT or version is None:
            raise not_a_profile
        if version != _VERSION:
            raise StrataError(
                f"{path} is an expert profile of version {version}; upgrade strata-jax to read it"
            )
        try:
            counts = np.array(stored["counts"])
        except (ValueError, KeyError):
            raise not_a_profile from None
        if counts.ndim != 2 or counts.dtype.kind != "i" or (counts < 0).any():
            raise StrataError(f"{path} is damaged: its counts are not a table of whole numbers")
        return cls(counts)

"""What was hot when a model last ran: an expert profile in the cache's folder, with which the next start begins."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from strata_jax.base.errors import StrataError
from strata_jax.base.files import cache_folder
from strata_jax.base.notices import Notices
from strata_jax.base.writing import staged
from strata_jax.models.model import Model
from strata_jax.planning import profile
from strata_jax.planning.profile import ExpertProfile

_ROWS = 1_000_000  # a profile has counts, so chances are stored as those of this many rows


class Remembered:
    """One model's file. It only saves time, so a failure to read or write it is a notice."""

    def __init__(self, model: Model, notes: Notices) -> None:
        """Some weights are part of the name, since a fine-tuned model has the settings of its base.

        They are read now: by the time of `save`, their file may have changed.
        """
        self._model, self._notes = model, notes
        experts = model.blocks[model.expert_layers[0]].ffn.experts
        assert experts and experts.resident
        sample = experts.resident.gate.as_blocks().data[:, 0].tobytes()
        self._name = hashlib.sha256(model.settings_digest.encode() + sample).hexdigest()[:16]

    @property
    def _path(self) -> Path:
        return cache_folder("experts") / f"{self._name}.json"

    def _read(self) -> Float[np.ndarray, "L E"]:
        return profile.counts_by_layer(self._model, str(self._path) if self._path.exists() else None)

    def counts(self) -> Float[np.ndarray, "L E"]:
        """Return a line for every layer. It has zeros if nothing is known."""
        try:
            return self._read()
        except (StrataError, OSError) as error:
            self._notes.mention(f"the expert cache starts afresh: {error}")
            return profile.counts_by_layer(self._model, None)

    def save(self, layers: Sequence[int], chances: Float[np.ndarray, "layers E"]) -> None:
        """Replace these layers' lines; an MTP block has none. Processes that do so at once take turns."""
        try:
            with staged(self._path) as partial:
                counts = self.counts()
                for layer, own in zip(layers, chances, strict=True):
                    counts[layer : layer + 1] = np.round(_ROWS * own[: counts.shape[1]])
                partial.write_text(
                    profile.as_text(ExpertProfile(counts[self._model.expert_layers].astype(int)))
                )
        except StrataError as error:
            self._notes.mention(f"the hot experts are not kept for the next start: {error}")

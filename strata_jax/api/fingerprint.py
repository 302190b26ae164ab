"""What an engine's state depends on, besides its tokens. Saved state serves only an engine that would make the same."""

from collections.abc import Mapping
from typing import Any, Self

import jax

from strata_jax.base.stored import StoredModel
from strata_jax.models.keys import KeyReader
from strata_jax.models.model import Model
from strata_jax.weights.model_file import ModelFile

# `docs/exactness.md` says why each of these changes the bits.
_EFFECTIVE = ("kv", "prefill_chunk", "platform", "kernels", "instruction_set")


class Fingerprint(StoredModel):
    main: dict[str, str]  # by the name that a user is told of
    drafts: dict[str, str]  # what only the MTP block's state depends on

    @classmethod
    def of(cls, file: ModelFile, model: Model, effective: Mapping[str, Any]) -> Self:
        main = {key: str(effective[key]) for key in _EFFECTIVE}
        main |= {"weights": file.weights_digest(), "model settings": model.settings_digest}
        main["JAX version"] = jax.__version__
        if effective["platform"] != "cpu":  # a card and the CPU round an expert differently
            main["resident experts"] = effective["resident_hash"]
        drafts = {"mtp_norm": effective["mtp_norm"]}
        if sidecar := model.sidecar:
            drafts |= {"weights": sidecar.weights_digest(), "model settings": KeyReader(sidecar).digest()}
        return cls(main=main, drafts=drafts)

    def differences(self, saved: "Fingerprint") -> list[str]:
        """The names of what would make this engine's main layers give other state than the saved one."""
        return [name for name in self.main | saved.main if self.main.get(name) != saved.main.get(name)]

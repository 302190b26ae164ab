"""A model that a name has led to."""

from pathlib import Path
from typing import NamedTuple

from strata_jax.base.errors import StrataError
from strata_jax.weights.checkpoint import open_checkpoint
from strata_jax.weights.gguf_names import Kind
from strata_jax.weights.model_file import ModelFile, open_gguf
from strata_jax.weights.names import Name

_KIND_OF_TYPE = {"adapter": Kind.ADAPTER, "imatrix": Kind.IMATRIX, "mmproj": Kind.PROJECTOR}


class Found(NamedTuple):
    path: Path  # a GGUF shard or a checkpoint
    mtp: Name | None = None  # an MTP file that was seen beside it

    def open(self) -> ModelFile:
        file = open_checkpoint(self.path) if self.path.is_dir() else open_gguf(self.path)
        if (kind := _kind_by_header(file)) is not Kind.MODEL:
            raise not_a_model(file.path, kind)
        return file


def not_a_model(name: Name | Path, kind: Kind) -> StrataError:
    return StrataError(f"{name} is {kind.value}, which cannot be run; name the model that it goes with")


def _kind_by_header(file: ModelFile) -> Kind:
    if str(file.metadata.get("general.architecture")) == "clip":  # older projectors have no type
        return Kind.PROJECTOR
    if not file.tensors and "tokenizer.ggml.tokens" in file.metadata:
        return Kind.VOCABULARY
    return _KIND_OF_TYPE.get(str(file.metadata.get("general.type")), Kind.MODEL)

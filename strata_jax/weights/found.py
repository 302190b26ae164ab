"""A model that a name has led to. Nothing large is fetched or written until it is opened."""

import abc
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from strata_jax.base.errors import StrataError
from strata_jax.weights.gguf_names import Kind
from strata_jax.weights.model_file import ModelFile
from strata_jax.weights.names import Name

_KIND_OF_TYPE = {"adapter": Kind.ADAPTER, "imatrix": Kind.IMATRIX, "mmproj": Kind.PROJECTOR}


class DiskNeed(NamedTuple):
    """What is still to be written before a model can be opened."""

    purpose: Literal["download", "import"]
    folder: Path  # it may not exist yet
    size: int


class Outline(NamedTuple):
    file: ModelFile  # with hollow tensors, where the weights are not here
    disk: tuple[DiskNeed, ...] = ()


class Found(abc.ABC):
    def open(self) -> ModelFile:
        """Downloads and imports what is not here yet."""
        with reading("the model"):
            return _runnable(self._open())

    def outline(self) -> Outline:
        """From headers alone."""
        with reading("the model"):
            file, disk = self._outline()
        return Outline(_runnable(file), disk)

    def mtp_beside(self) -> Name | None:
        """An MTP file that seems to belong to it."""
        return None

    @abc.abstractmethod
    def _open(self) -> ModelFile: ...

    @abc.abstractmethod
    def _outline(self) -> Outline: ...


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StrataError(f"cannot read {error.filename or name}: {error.strerror}") from None


def not_a_model(name: Name | Path, kind: Kind) -> StrataError:
    return StrataError(f"{name} is {kind.value}, which cannot be run; name the model that it goes with")


def _runnable(file: ModelFile) -> ModelFile:
    if (kind := _kind_by_header(file)) is not Kind.MODEL:
        raise not_a_model(file.path, kind)
    return file


def _kind_by_header(file: ModelFile) -> Kind:
    if str(file.metadata.get("general.architecture")) == "clip":  # older projectors have no type
        return Kind.PROJECTOR
    if not file.tensors and "tokenizer.ggml.tokens" in file.metadata:
        return Kind.VOCABULARY
    return _KIND_OF_TYPE.get(str(file.metadata.get("general.type")), Kind.MODEL)

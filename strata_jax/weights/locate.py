"""From the name that a user gave to a mapped model: on the disk or the hub, GGUF or safetensors.

The importer and the hub's client are imported where they are used, since most runs need neither.
"""

from strata_jax.base.errors import StrataError
from strata_jax.weights.choice import Wanted, may_import
from strata_jax.weights.found import Found
from strata_jax.weights.from_disk import find_on_disk
from strata_jax.weights.gguf_names import Kind
from strata_jax.weights.import_cache import kept_import
from strata_jax.weights.model_file import ModelFile
from strata_jax.weights.names import DiskName, parse_name


def open_model(text: str) -> ModelFile:
    return find_model(text).open()


def open_mtp(text: str) -> ModelFile:
    return _find(text, Kind.MTP).open()


def find_model(text: str) -> Found:
    """Downloads and imports what is not here yet."""
    return _find(text, Kind.MODEL)


def _find(text: str, wanted: Wanted) -> Found:
    try:
        name = parse_name(text)
        if isinstance(name, DiskName):
            return find_on_disk(name, wanted)
        if may_import(name, wanted) and (kept := kept_import(name)):
            return Found(kept)

        from strata_jax.weights.from_hub import find_in_hub

        return find_in_hub(name, wanted)
    except OSError as error:
        raise StrataError(f"cannot read {error.filename or text}: {error.strerror}") from None

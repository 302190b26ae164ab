"""From the name that a user gave to a mapped model: on the disk or the hub, GGUF or safetensors.

The importer and the hub's client are imported where they are used, since most runs need neither.
"""

from strata_jax.weights.choice import Wanted, may_import
from strata_jax.weights.found import Found, reading
from strata_jax.weights.from_disk import GgufOnDisk, find_on_disk
from strata_jax.weights.gguf_names import Kind
from strata_jax.weights.import_cache import kept_import
from strata_jax.weights.model_file import ModelFile
from strata_jax.weights.names import DiskName, parse_name


def open_model(text: str) -> ModelFile:
    return find_model(text).open()


def open_mtp(text: str) -> ModelFile:
    return find_mtp(text).open()


def find_model(text: str) -> Found:
    return _find(text, Kind.MODEL)


def find_mtp(text: str) -> Found:
    return _find(text, Kind.MTP)


def _find(text: str, wanted: Wanted) -> Found:
    with reading(text):
        name = parse_name(text)
        if isinstance(name, DiskName):
            return find_on_disk(name, wanted)
        if may_import(name, wanted) and (kept := kept_import(name)):
            return GgufOnDisk(kept)

        from strata_jax.weights.from_hub import find_in_hub

        return find_in_hub(name, wanted)

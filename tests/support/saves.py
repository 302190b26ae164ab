"""The stored conversation whose state can be used."""

import shutil

from tests.support.common import DATA
from tests.support.pretrained import edit


def as_if_saved_here(engine, path):
    """A copy of it, with what its fingerprint says of the machine made this one's. The rest must match as stored."""
    shutil.copytree(DATA / "version3/conversation", path)
    here = engine._runtime.fingerprint().main
    changes = {f"fingerprint/main/{name}": here[name] for name in ("instruction_set", "JAX version")}
    edit(path / "conversation.json", changes)
    return path

"""Which of the files of a folder or a repository a name means. Files are given as paths and their sizes."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal

from strata_jax.base.errors import StrataError
from strata_jax.base.notes import say
from strata_jax.base.sizes import format_gb
from strata_jax.weights.gguf_names import Gguf, Kind, list_ggufs
from strata_jax.weights.model_file import shard_names
from strata_jax.weights.names import HubName, Name

Wanted = Literal[Kind.MODEL, Kind.MTP]

_PLURALS = {Kind.MODEL: "GGUF models", Kind.MTP: "MTP files"}


def is_safetensors(paths: Iterable[str]) -> bool:
    top = [path for path in paths if "/" not in path]
    return "config.json" in top and any(path.endswith(".safetensors") for path in top)


def may_import(name: HubName, wanted: Wanted) -> bool:
    """Only a whole repository, named with no tag, can stand for its safetensors."""
    return wanted is Kind.MODEL and name == name.root


def choose(name: Name, sizes: Mapping[str, int], wanted: Wanted) -> str:
    """The first shard of the one GGUF that fits, among the files within `name`."""
    files = list_ggufs(sizes)
    folder = dataclasses.replace(name, tag="")
    offered = _mtp_files(files) if wanted is Kind.MTP else _models(files)
    if not offered:
        raise StrataError(f"{folder} has {_instead(files, wanted)}")
    fitting = _with_tag(offered, name.tag) if name.tag else offered
    if not fitting:
        raise StrataError(
            f"{folder} has no {_PLURALS[wanted]} with the tag {name.tag}; {_menu(folder, offered, offered)}"
        )
    if len(fitting) > 1:
        # Sizes of one MTP block give the same answers, since the model checks every draft.
        if wanted is Kind.MODEL or len({file.family for file in fitting}) > 1:
            raise StrataError(
                f"{name} has {len(fitting)} {_PLURALS[wanted]}; {_menu(folder, fitting, offered)}"
            )
        say(f"{name} has {len(fitting)} MTP files; using the smallest, {fitting[0].path}")
    return fitting[0].path


def mtp_beside(model: str, sizes: Mapping[str, int]) -> str | None:
    """The smallest MTP file that is named after the model, or that has no other model to belong to."""
    files = list_ggufs(sizes)
    families = {file.family for file in files if file.path == shard_names(model)[0]}
    is_alone = {file.family for file in _models(files)} == families
    ours = (file for file in files if file.kind is Kind.MTP and (is_alone or file.family in families))
    return next((file.path for file in ours), None)


def _models(files: list[Gguf]) -> list[Gguf]:
    return [file for file in files if file.kind is Kind.MODEL]


def _mtp_files(files: list[Gguf]) -> list[Gguf]:
    """Where MTP files are kept apart from any model, their names need not tell them from one."""
    return (
        [file for file in files if file.kind is Kind.MTP]
        or [file for file in _models(files) if file.mentions("mtp")]
        or (_models(files) if len(files) == 1 else [])
    )


def _with_tag(files: list[Gguf], tag: str) -> list[Gguf]:
    """`Q4_K_XL` means `UD-Q4_K_XL` only if no file has just that tag."""
    exact = [file for file in files if file.tag.lower() == tag.lower()]
    return exact or [file for file in files if file.mentions(tag)]


def _instead(files: list[Gguf], wanted: Wanted) -> str:
    if wanted is Kind.MTP:
        return "no MTP file, such as mtp-NAME.gguf"
    if files:
        return f"no GGUF model: {files[0].path} is {files[0].kind.value}"
    return "no GGUF file; safetensors need a config.json, and are named with no tag or hub subfolder"


def _menu(folder: Name, shown: list[Gguf], offered: list[Gguf]) -> str:
    """Each file by its tag, or by its path where the tag would not single it out."""
    by_tag = [file for file in shown if file.tag and _with_tag(offered, file.tag) == [file]]
    items = [f"{file.tag if file in by_tag else file.path} ({format_gb(file.size)})" for file in shown]
    example = dataclasses.replace(folder, tag=by_tag[0].tag) if by_tag else folder.inner(shown[0].path)
    return f"name one of {', '.join(items)}, as in {example}"

"""What the name of a model stands for, and which files of a folder or a repository it chooses."""

import collections
import dataclasses
import enum
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Literal, Self
from urllib.parse import parse_qs, quote, unquote

from strata_jax.base.display import format_gb
from strata_jax.base.errors import StrataError
from strata_jax.base.files import user_path
from strata_jax.base.notices import say
from strata_jax.weights.model_file import shard_names

HUB = "hf://"
MAIN = "main"

_FORMS = f"{HUB}org/repo, {HUB}org/repo:Q4_K_M or {HUB}org/repo@revision/file.gguf"
_WORD = r"(?![\w.-]*(?:--|\.\.))\w(?:[\w.-]{0,94}\w)?"  # the hub's rule for an org or a repo
_IN_HUB = re.compile(
    rf"(?P<repo>{_WORD}/{_WORD})"
    r"(?:@(?P<revision>refs/\w+/[^/:@]+|[^/:@]+))?"
    r"(?:/(?P<path>.*\.gguf|[^:@]*))?"
    r"(?::(?P<tag>[^/:@]+))?"
    r"(?:@(?P<last_revision>[^:@]+))?",
    re.ASCII | re.IGNORECASE,
)
_LINK = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<page>[^?#]*)(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.IGNORECASE,
)
_VIEW = re.compile(r"^([^/]+/[^/]+)/(?:blob|commit|raw|resolve|tree)/")  # a revision follows
_OTHER_PAGES = ("collections/", "datasets/", "spaces/")
_FILE_ENDINGS = (".bin", ".gguf", ".json", ".pt", ".pth", ".safetensors", ".yaml", ".yml")


@dataclasses.dataclass(frozen=True)
class DiskName:
    path: Path
    tag: str = ""  # chooses among a folder's files

    def __str__(self) -> str:
        return f"{self.path}:{self.tag}" if self.tag else str(self.path)

    def inner(self, file: str) -> Self:
        return dataclasses.replace(self, path=self.path / file, tag="")


@dataclasses.dataclass(frozen=True)
class HubName:
    repo: str
    revision: str = MAIN
    path: str = ""  # of a file or a folder
    tag: str = ""

    def __str__(self) -> str:
        revision = "" if self.revision == MAIN else f"@{quote(self.revision, safe='')}"
        path = f"/{self.path}" if self.path else ""
        tag = f":{self.tag}" if self.tag else ""
        return f"{HUB}{self.repo}{revision}{path}{tag}"

    def inner(self, file: str) -> Self:
        return dataclasses.replace(self, path=f"{self.path}/{file}" if self.path else file, tag="")

    @property
    def root(self) -> Self:
        return dataclasses.replace(self, path="", tag="")


Name = DiskName | HubName


def parse_name(text: str) -> Name:
    """Read a name. With no scheme, it is of the hub only if nothing suggests a path, even a mistyped one."""
    if text.lower().startswith(HUB):
        return _in_hub(text[len(HUB) :], text)
    if re.match(r"https?://", text, re.IGNORECASE):
        return _from_link(text)
    path = user_path(text)
    if os.path.lexists(path):
        return DiskName(path)
    folder, _, tag = str(path).rpartition(":")
    if os.path.isdir(folder) and "/" not in tag:
        return DiskName(Path(folder), tag)
    if path.is_absolute() or os.path.isdir(path.parts[0]):
        return DiskName(path)
    if _LINK.fullmatch(text):
        return _from_link(text)
    return _in_hub(text, text) if _is_bare_repository(text) else DiskName(path)


def short_name(text: str) -> str:
    """What to call a model: its file, folder or repository, with any tag."""
    name = parse_name(text)
    if isinstance(name, DiskName):
        return PurePosixPath(text).name.removesuffix(".gguf")
    last = PurePosixPath(name.path or name.repo).name.removesuffix(".gguf")
    return f"{last}:{name.tag}" if name.tag else last


def _is_bare_repository(text: str) -> bool:
    match = _IN_HUB.fullmatch(text)
    if not match or match["repo"].lower().endswith(_FILE_ENDINGS):
        return False
    return match["path"] is None or match["revision"] is not None


def _from_link(text: str) -> HubName:
    link = _LINK.fullmatch(text)
    if not link or link["page"].startswith(_OTHER_PAGES):
        raise StrataError(f"{text!r:.200} is not a link to a model on huggingface.co; give a file's path")
    name = _in_hub(_VIEW.sub(r"\1@", link["page"]), text)
    # The hub's pages show a GGUF's header under this parameter.
    (path, *_) = parse_qs(link["query"] or "").get("show_file_info", [unquote(name.path)])
    return _checked(dataclasses.replace(name, path=path), text)


def _in_hub(rest: str, text: str) -> HubName:
    match = _IN_HUB.fullmatch(rest.strip("/"))
    if not match or (match["revision"] and match["last_revision"]):
        raise _malformed(text)
    revision = unquote(match["revision"] or match["last_revision"] or MAIN)
    path = (match["path"] or "").removesuffix("/")
    return _checked(HubName(match["repo"], revision, path, match["tag"] or ""), text)


def _checked(name: HubName, text: str) -> HubName:
    """The revision and the path become paths in the hub's cache, and must stay inside it."""
    for part in filter(None, [name.revision, name.path]):
        if not part.isprintable() or {"", ".", ".."} & set(part.split("/")):
            raise _malformed(text)
    if name.path.endswith(".safetensors") or (name.tag and name.path.lower().endswith(".gguf")):
        raise _malformed(text)
    return name


def _malformed(text: str) -> StrataError:
    return StrataError(f"{text!r:.200} is not of the form {_FORMS}")


class GgufKind(enum.Enum):
    """What a GGUF file holds."""

    MODEL = "a model"
    MTP = "an MTP block"
    PROJECTOR = "a projector for images or sound (mmproj)"
    DRAFT = "a draft model"
    ADAPTER = "a LoRA adapter"
    IMATRIX = "an importance matrix"
    VOCABULARY = "a vocabulary with no weights"


_KIND_OF_WORD = {
    "mtp": GgufKind.MTP,
    "dflash": GgufKind.DRAFT,
    "draft": GgufKind.DRAFT,
    "dspark": GgufKind.DRAFT,
    "eagle": GgufKind.DRAFT,
    "eagle3": GgufKind.DRAFT,
    "adapter": GgufKind.ADAPTER,
    "lora": GgufKind.ADAPTER,
    "imatrix": GgufKind.IMATRIX,
    "vocab": GgufKind.VOCABULARY,
}
# Converters start only a companion's name with one of these. A model's may have any of the words further on.
_PREFIX = re.compile(r"(?:ggml-)?(mtp|dflash|dspark|eagle3|imatrix|vocab)[-_.]")
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![a-z0-9])(?:UD-|i1-|shared-)?(?:[IT]?Q\d|BF16|FP?(?:8|16|32)|(?:MX|NV)FP\d)(?:_[a-z0-9]+)*(?![a-z0-9])",
    re.IGNORECASE,
)
_SCALE_BITS = 0.7  # that a quantized weight takes beyond those in its tag


@dataclasses.dataclass(frozen=True)
class Gguf:
    """A file, or all the shards of one."""

    path: str  # of the first shard
    size: int
    kind: GgufKind

    @property
    def tag(self) -> str:
        """The quantization, such as `UD-Q4_K_XL`, from the file's name or else its folder's. It may be empty."""
        return _tag(self.path)

    @property
    def family(self) -> str:
        """The words of its name that a model's sizes and their MTP files have in common."""
        stem = _TAG.sub("", _ENDING.sub("", PurePosixPath(self.path).name))
        return "-".join(word for word in _words(stem) if word != "mtp")

    def mentions(self, tag: str) -> bool:
        """Whether the path has this tag. An underscore goes on with a tag, so `Q4_K` is not in `Q4_K_M`."""
        return re.search(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", self.path, re.IGNORECASE) is not None


def is_gguf(path: str) -> bool:
    """Whether this is a GGUF's name, and not that of the `._` twin which macOS leaves on a foreign disk."""
    return path.lower().endswith(".gguf") and not PurePosixPath(path).name.startswith("._")


def list_ggufs(sizes: Mapping[str, int]) -> list[Gguf]:
    """The GGUFs among these files, smallest first."""
    totals: collections.Counter[str] = collections.Counter()
    for path in filter(is_gguf, sizes):
        totals[shard_names(path)[0]] += sizes[path]
    plain = [path for path in totals if not (certain_kind(path) or _hinted_kind(path))]
    smallest_model = min((_weights(path, totals[path]) for path in plain), default=0)

    def kind(path: str, size: int) -> GgufKind:
        # `NAME-MTP-Q8_0.gguf` may be a whole model or its MTP block alone. A companion has far fewer weights.
        hinted = _hinted_kind(path) if _weights(path, size) < smallest_model / 2 else None
        return certain_kind(path) or hinted or GgufKind.MODEL

    files = [Gguf(path, size, kind(path, size)) for path, size in totals.items()]
    return sorted(files, key=lambda file: (file.size, file.path))


def certain_kind(path: str) -> GgufKind | None:
    """The kind of companion that this must be, whatever lies beside it."""
    file = PurePosixPath(path.lower())
    if "mmproj" in file.name:
        return GgufKind.PROJECTOR
    if prefix := _PREFIX.match(file.name):
        return _KIND_OF_WORD[prefix[1]]
    if "imatrix" in _words(file.name) and not _tag(path):
        return GgufKind.IMATRIX
    return None


def _weights(path: str, size: int) -> float:
    """Estimate how many weights a file has, from the bits in its tag. With no tag it is taken to be F16."""
    digits = re.search(r"[QFP](\d+)", _tag(path).upper())
    bits = int(digits[1]) if digits else 16
    return 8 * size / (bits + _SCALE_BITS)


def _tag(path: str) -> str:
    tags = _TAG.findall(path)
    return tags[-1] if tags else ""


def _hinted_kind(path: str) -> GgufKind | None:
    return next((_KIND_OF_WORD[word] for word in _words(path) if word in _KIND_OF_WORD), None)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


Wanted = Literal[GgufKind.MODEL, GgufKind.MTP]

_PLURALS = {GgufKind.MODEL: "GGUF models", GgufKind.MTP: "MTP files"}


def is_safetensors(paths: Iterable[str]) -> bool:
    top = [path for path in paths if "/" not in path]
    return "config.json" in top and any(path.endswith(".safetensors") for path in top)


def choose(name: Name, sizes: Mapping[str, int], wanted: Wanted) -> str:
    """The first shard of the one GGUF that fits, among the files within `name`."""
    files = list_ggufs(sizes)
    folder = dataclasses.replace(name, tag="")
    offered = _mtp_files(files) if wanted is GgufKind.MTP else _models(files)
    if not offered:
        raise StrataError(f"{folder} has {_instead(files, wanted)}")
    fitting = _with_tag(offered, name.tag) if name.tag else offered
    if not fitting:
        raise StrataError(
            f"{folder} has no {_PLURALS[wanted]} with the tag {name.tag}; {_menu(folder, offered, offered)}"
        )
    if len(fitting) > 1:
        # Sizes of one MTP block give the same answers, since the model checks every draft.
        if wanted is GgufKind.MODEL or len({file.family for file in fitting}) > 1:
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
    ours = (file for file in files if file.kind is GgufKind.MTP and (is_alone or file.family in families))
    return next((file.path for file in ours), None)


def _models(files: list[Gguf]) -> list[Gguf]:
    return [file for file in files if file.kind is GgufKind.MODEL]


def _mtp_files(files: list[Gguf]) -> list[Gguf]:
    """The files that may be MTP blocks. In a folder with no model beside them, they may be named like models."""
    return (
        [file for file in files if file.kind is GgufKind.MTP]
        or [file for file in _models(files) if file.mentions("mtp")]
        or (_models(files) if len(files) == 1 else [])
    )


def _with_tag(files: list[Gguf], tag: str) -> list[Gguf]:
    """The files with this tag. `Q4_K_XL` means `UD-Q4_K_XL` only if no file has just that tag."""
    exact = [file for file in files if file.tag.lower() == tag.lower()]
    return exact or [file for file in files if file.mentions(tag)]


def _instead(files: list[Gguf], wanted: Wanted) -> str:
    if wanted is GgufKind.MTP:
        return "no MTP file, such as mtp-NAME.gguf"
    if files:
        return f"no GGUF model: {files[0].path} is {files[0].kind.value}"
    return "no GGUF file; safetensors need a config.json, and are named with no tag or hub subfolder"


def _menu(folder: Name, shown: list[Gguf], offered: list[Gguf]) -> str:
    """List each file by its tag, or by its path where the tag would not single it out."""
    by_tag = [file for file in shown if file.tag and _with_tag(offered, file.tag) == [file]]
    items = [f"{file.tag if file in by_tag else file.path} ({format_gb(file.size)})" for file in shown]
    example = dataclasses.replace(folder, tag=by_tag[0].tag) if by_tag else folder.inner(shown[0].path)
    return f"name one of {', '.join(items)}, as in {example}"

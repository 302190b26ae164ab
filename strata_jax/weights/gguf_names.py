"""What GGUF files' names say of them: which are models, which only go with one, and how each is quantized."""

import collections
import dataclasses
import enum
import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from strata_jax.weights.model_file import shard_names


class Kind(enum.Enum):
    MODEL = "a model"
    MTP = "an MTP block"
    PROJECTOR = "a projector for images or sound (mmproj)"
    DRAFT = "a draft model"
    ADAPTER = "a LoRA adapter"
    IMATRIX = "an importance matrix"
    VOCABULARY = "a vocabulary with no weights"


_KIND_OF_WORD = {
    "mtp": Kind.MTP,
    "dflash": Kind.DRAFT,
    "draft": Kind.DRAFT,
    "dspark": Kind.DRAFT,
    "eagle": Kind.DRAFT,
    "eagle3": Kind.DRAFT,
    "adapter": Kind.ADAPTER,
    "lora": Kind.ADAPTER,
    "imatrix": Kind.IMATRIX,
    "vocab": Kind.VOCABULARY,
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
    kind: Kind

    @property
    def tag(self) -> str:
        """Such as `UD-Q4_K_XL`, from the file's name or else its folder's. It may be empty."""
        return _tag(self.path)

    @property
    def family(self) -> str:
        """The words of its name that a model's sizes and their MTP files have in common."""
        stem = _TAG.sub("", _ENDING.sub("", PurePosixPath(self.path).name))
        return "-".join(word for word in _words(stem) if word != "mtp")

    def mentions(self, tag: str) -> bool:
        """An underscore goes on with a tag, so `Q4_K` is not in `Q4_K_M`."""
        return re.search(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", self.path, re.IGNORECASE) is not None


def is_gguf(path: str) -> bool:
    """macOS leaves a `._` twin beside each file on a foreign disk."""
    return path.lower().endswith(".gguf") and not PurePosixPath(path).name.startswith("._")


def list_ggufs(sizes: Mapping[str, int]) -> list[Gguf]:
    """The GGUFs among these files, smallest first."""
    totals: collections.Counter[str] = collections.Counter()
    for path in filter(is_gguf, sizes):
        totals[shard_names(path)[0]] += sizes[path]
    plain = [path for path in totals if not (certain_kind(path) or _hinted_kind(path))]
    smallest_model = min((_weights(path, totals[path]) for path in plain), default=0)

    def kind(path: str, size: int) -> Kind:
        # `NAME-MTP-Q8_0.gguf` may be a whole model or its MTP block alone. A companion has far fewer weights.
        hinted = _hinted_kind(path) if _weights(path, size) < smallest_model / 2 else None
        return certain_kind(path) or hinted or Kind.MODEL

    files = [Gguf(path, size, kind(path, size)) for path, size in totals.items()]
    return sorted(files, key=lambda file: (file.size, file.path))


def certain_kind(path: str) -> Kind | None:
    """The kind of companion that this must be, whatever lies beside it."""
    file = PurePosixPath(path.lower())
    if "mmproj" in file.name:
        return Kind.PROJECTOR
    if prefix := _PREFIX.match(file.name):
        return _KIND_OF_WORD[prefix[1]]
    if "imatrix" in _words(file.name) and not _tag(path):
        return Kind.IMATRIX
    return None


def _weights(path: str, size: int) -> float:
    """Roughly how many, from the bits in its tag. With no tag it is taken to be in F16."""
    digits = re.search(r"[QFP](\d+)", _tag(path).upper())
    bits = int(digits[1]) if digits else 16
    return 8 * size / (bits + _SCALE_BITS)


def _tag(path: str) -> str:
    tags = _TAG.findall(path)
    return tags[-1] if tags else ""


def _hinted_kind(path: str) -> Kind | None:
    return next((_KIND_OF_WORD[word] for word in _words(path) if word in _KIND_OF_WORD), None)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())

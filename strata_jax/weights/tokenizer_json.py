"""`tokenizer.json`, which must describe a tokenizer that GGUF's byte-level BPE equals."""

# ruff: noqa: RUF012  (pydantic copies defaults)

import itertools
import math
from pathlib import Path
from typing import Annotated, Any, Literal

from gguf.vocab import bytes_to_unicode
from pydantic import BeforeValidator, Field

from strata_jax.base.errors import StrataError
from strata_jax.base.stored import Items
from strata_jax.text.patterns import PATTERNS, WHOLE_PIECES
from strata_jax.weights.json_import import JsonObject, parse, read_object, unsupported

Id = Annotated[int, Field(ge=0)]
Spelling = Annotated[str, Field(max_length=4096)]


def _halves(merge: Any) -> Any:
    return merge.split(" ") if isinstance(merge, str) else merge


class AddedToken(JsonObject):
    """An added token. GGUF finds one by its spelling alone."""

    content: Spelling
    special: bool = False
    normalized: bool = False
    lstrip: Literal[False] = False
    rstrip: Literal[False] = False
    single_word: Literal[False] = False


class _NumberedToken(AddedToken):
    id: Id


class _Bpe(JsonObject):
    vocab: dict[Spelling, Id]
    merges: Items[Annotated[list[str], BeforeValidator(_halves), Field(min_length=2, max_length=2)]]
    ignore_merges: bool | None = False
    byte_fallback: bool | None = False
    unk_token: str | None = None


class _Inserted(JsonObject):
    ids: list[Id]


class _Named(JsonObject):
    id: str


class _Step(JsonObject):
    """Of any part of the pipeline. The defaults are those of the `tokenizers` library."""

    type: str
    normalizers: list["_Step"] = []
    pretokenizers: list["_Step"] = []
    processors: list["_Step"] = []
    decoders: list["_Step"] = []
    add_prefix_space: bool = False
    use_regex: bool = True
    individual_digits: bool = False
    pattern: dict[str, str] = {}
    behavior: str = "Isolated"
    invert: bool = False
    single: list[dict[str, _Named]] = []
    special_tokens: dict[str, _Inserted] = {}


class TokenizerJson(JsonObject):
    model: _Bpe
    added_tokens: Items[_NumberedToken] = []
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None
    post_processor: _Step | None = None
    decoder: _Step | None = None


def _flattened(step: _Step | None) -> list[_Step]:
    if step is None:
        return []
    if step.type != "Sequence":
        return [step]
    inner = step.normalizers + step.pretokenizers + step.processors + step.decoders
    return [leaf for child in inner for leaf in _flattened(child)]


def read_tokenizer_json(path: Path) -> TokenizerJson:
    keys = read_object(path)
    model = keys.get("model")
    if isinstance(model, dict) and model.get("type") != "BPE":
        raise unsupported(path, f"a {model.get('type')!s:.80} tokenizer, which is not byte-level BPE,")
    spec = parse(TokenizerJson, keys, path)
    if normalizers := [step for step in _flattened(spec.normalizer) if step.type != "NFC"]:
        raise unsupported(path, f"the normalizer {normalizers[0].type}")
    if decoders := [step for step in _flattened(spec.decoder) if step.type != "ByteLevel"]:
        raise unsupported(path, f"the decoder {decoders[0].type}")
    bpe = spec.model
    lacks_bytes = not all(char in bpe.vocab for char in bytes_to_unicode().values())
    if lacks_bytes and (bpe.byte_fallback or bpe.unk_token):
        raise unsupported(path, "byte_fallback or unk_token, for bytes that the vocabulary lacks,")
    for left, right in bpe.merges:
        if " " in left + right or not all(text in bpe.vocab for text in (left, right, left + right)):
            raise StrataError(
                f"cannot import {path}: the merge {[left, right]!r:.80} does not fit the vocabulary"
            )
    return spec


def check_other_keys(spec: TokenizerJson, path: Path) -> list[str]:
    """Returns notices. Transformers sets `truncation` and `padding` anew for each call, so they get only that."""
    plain = {"dropout": 0, "continuing_subword_prefix": "", "end_of_word_suffix": ""}
    notices = spec.model.check_other_keys(path, only=plain, harmless={"type", "fuse_unk"})
    return notices + spec.check_other_keys(path, only={}, harmless={"version"})


def has_nfc(spec: TokenizerJson) -> bool:
    return any(step.type == "NFC" for step in _flattened(spec.normalizer))


def pattern_name(spec: TokenizerJson, path: Path) -> str:
    """The key of PATTERNS under which GGUF cuts and merges text as this tokenizer does."""
    name = _same_cuts(_flattened(spec.pre_tokenizer), path)
    # GGUF has no key for this flag, which goes with the pattern.
    gguf_ignores_merges = name in WHOLE_PIECES
    if bool(spec.model.ignore_merges) == gguf_ignores_merges:
        return name
    if word := _unreachable(spec.model):
        flag = f"ignore_merges {spec.model.ignore_merges}"
        raise unsupported(path, f"{flag} with the {name} pattern, which changes the ids of {word!r:.80},")
    return name


def _same_cuts(steps: list[_Step], path: Path) -> str:
    if any(step.add_prefix_space for step in steps):
        raise unsupported(path, "a pre_tokenizer with add_prefix_space")
    match steps:
        case [_Step(type="ByteLevel", use_regex=True)]:
            return "gpt-2"
        case [_Step(type="Digits", individual_digits=True), _Step(type="ByteLevel", use_regex=True)]:
            return "smollm"
        case [_Step(type="Split") as split, _Step(type="ByteLevel", use_regex=False)]:
            for name, patterns in PATTERNS.items():
                # To keep only the matches loses nothing if they cover the text, as all but GPT-2's do.
                keeps_all = (split.behavior, split.invert) == ("Removed", True) and name != "gpt-2"
                if patterns == (split.pattern.get("Regex"),) and (split.behavior == "Isolated" or keeps_all):
                    return name
    described = [step.model_dump(exclude_unset=True) for step in steps]
    raise unsupported(path, f"the pre_tokenizer {described!r:.600}")


def _unreachable(bpe: _Bpe) -> str | None:
    """A word of the vocabulary that merging its own characters does not make."""
    ranks = {(left, right): rank for rank, (left, right) in enumerate(bpe.merges)}
    for word in bpe.vocab:
        parts = list(word)
        while len(parts) > 1:
            pair_ranks = [ranks.get(pair, math.inf) for pair in itertools.pairwise(parts)]
            rank = min(pair_ranks)
            if rank == math.inf:
                return word
            at = pair_ranks.index(rank)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return None


def leading_id(spec: TokenizerJson, path: Path) -> int | None:
    """The token that the post-processor puts before a text. GGUF can add nothing else."""
    ids: list[int] = []
    for step in _flattened(spec.post_processor):
        match step.type, step.single:
            case ("ByteLevel", _) | ("TemplateProcessing", [{"Sequence": _}]):
                pass
            case "TemplateProcessing", [{"SpecialToken": first}, {"Sequence": _}] if (
                first.id in step.special_tokens
            ):
                ids += step.special_tokens[first.id].ids
            case _:
                pieces = [piece.id for item in step.single for piece in item.values()]
                raise unsupported(path, f"the post_processor {' '.join([step.type, *pieces]):.200}")
    if len(ids) > 1:
        raise unsupported(path, f"a post_processor that adds {len(ids)} tokens")
    return ids[0] if ids else None

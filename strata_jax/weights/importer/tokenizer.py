"""A Hugging Face tokenizer's files to GGUF metadata."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

import gguf
from gguf import TokenType
from gguf.vocab import bytes_to_unicode
from pydantic import BeforeValidator, Field, Strict

from strata_jax.base.errors import StrataError
from strata_jax.base.files import read_text
from strata_jax.base.stored import Items
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.text.vocabulary import NORMALIZER_KEY, PATTERNS, WHOLE_PIECES
from strata_jax.weights.gguf_header import add_keys
from strata_jax.weights.importer.cache import NAMED_TEMPLATES
from strata_jax.weights.importer.config import ModelConfig
from strata_jax.weights.importer.records import (
    JsonObject,
    Several,
    is_there,
    parse,
    read_object,
    read_optional,
    unsupported,
)

# ruff: noqa: RUF012  (pydantic copies defaults)


_SPEC, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_OLDER_ROLES, _OLDER_TOKENS = "special_tokens_map.json", "added_tokens.json"
TOKENIZER_FILES = (_SPEC, _SETTINGS, _TEMPLATE, NAMED_TEMPLATES, _OLDER_ROLES, _OLDER_TOKENS)

_DEFAULT = "default"  # the name of the usual chat template
_TEMPLATE_NAME = re.compile(r"\w{1,200}", re.ASCII)  # it becomes a part of a key

# GGUF has no list of end tokens, but any of these three ends an answer.
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# Keys that would change ids, if they were set.
_PLAIN = dict.fromkeys([
    "add_eos_token", "add_prefix_space", "auto_map", "do_lower_case", "fast_tokenizer_files", "split_special_tokens",
], False)  # fmt: skip
# Keys for padding, truncation, bookkeeping and the spacing of decoded text.
_HARMLESS = {
    "backend", "clean_up_tokenization_spaces", "errors", "is_local", "legacy", "local_files_only", "max_length",
    "model_input_names", "model_max_length", "name_or_path", "pad_to_multiple_of", "pad_token_type_id",
    "padding_side", "stride", "tokenizer_class", "truncation_side", "truncation_strategy",
    "use_default_system_prompt", "vocab_size",
}  # fmt: skip

_Id = Annotated[int, Field(ge=0)]
_Spelling = Annotated[str, Field(max_length=4096)]


def _halves(merge: Any) -> Any:
    return merge.split(" ") if isinstance(merge, str) else merge


class _AddedToken(JsonObject):
    """An added token. GGUF finds one by its spelling alone."""

    content: _Spelling
    special: bool = False
    normalized: bool = False
    lstrip: Literal[False] = False
    rstrip: Literal[False] = False
    single_word: Literal[False] = False


class _NumberedToken(_AddedToken):
    id: _Id


class _Bpe(JsonObject):
    vocab: dict[_Spelling, _Id]
    merges: Items[Annotated[list[str], BeforeValidator(_halves), Field(min_length=2, max_length=2)]]
    ignore_merges: bool | None = False
    byte_fallback: bool | None = False
    unk_token: str | None = None


class _Inserted(JsonObject):
    ids: list[_Id]


class _Named(JsonObject):
    id: str


class _Component(JsonObject):
    """A normalizer, pre-tokenizer, post-processor or decoder, with the defaults of the `tokenizers` library."""

    type: str
    normalizers: list["_Component"] = []
    pretokenizers: list["_Component"] = []
    processors: list["_Component"] = []
    decoders: list["_Component"] = []
    add_prefix_space: bool = False
    use_regex: bool = True
    individual_digits: bool = False
    pattern: dict[str, str] = {}
    behavior: str = "Isolated"
    invert: bool = False
    single: list[dict[str, _Named]] = []
    special_tokens: dict[str, _Inserted] = {}


class _TokenizerJson(JsonObject):
    model: _Bpe
    added_tokens: Items[_NumberedToken] = []
    normalizer: _Component | None = None
    pre_tokenizer: _Component | None = None
    post_processor: _Component | None = None
    decoder: _Component | None = None


def _flattened(step: _Component | None) -> list[_Component]:
    if step is None:
        return []
    if step.type != "Sequence":
        return [step]
    inner = step.normalizers + step.pretokenizers + step.processors + step.decoders
    return [leaf for child in inner for leaf in _flattened(child)]


def _read_tokenizer_json(path: Path) -> _TokenizerJson:
    keys = read_object(path)
    model = keys.get("model")
    if isinstance(model, dict) and model.get("type") != "BPE":
        raise unsupported(path, f"a {model.get('type')!s:.80} tokenizer, which is not byte-level BPE,")
    spec = parse(_TokenizerJson, keys, path)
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


def _check_other_keys(spec: _TokenizerJson, path: Path) -> list[str]:
    """Refuse keys that change ids, and return notices of others, such as `truncation` and `padding`."""
    plain = {"dropout": 0, "continuing_subword_prefix": "", "end_of_word_suffix": ""}
    notices = spec.model.check_other_keys(path, only=plain, harmless={"type", "fuse_unk"})
    return notices + spec.check_other_keys(path, only={}, harmless={"version"})


def _pattern_name(spec: _TokenizerJson, path: Path) -> str:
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


def _same_cuts(steps: list[_Component], path: Path) -> str:
    if any(step.add_prefix_space for step in steps):
        raise unsupported(path, "a pre_tokenizer with add_prefix_space")
    match steps:
        case [_Component(type="ByteLevel", use_regex=True)]:
            return "gpt-2"
        case [
            _Component(type="Digits", individual_digits=True),
            _Component(type="ByteLevel", use_regex=True),
        ]:
            return "smollm"
        case [_Component(type="Split") as split, _Component(type="ByteLevel", use_regex=False)]:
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


def _leading_id(spec: _TokenizerJson, path: Path) -> int | None:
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


def _spelled(value: Any) -> Any:
    return {"content": value} if isinstance(value, str) else value


def _named(template: Any) -> Any:
    return {"name": _DEFAULT, "template": template} if isinstance(template, str) else template


_Special = Annotated[_AddedToken, BeforeValidator(_spelled)]


class _Template(JsonObject):
    name: str
    template: str


class _Settings(JsonObject):
    added_tokens_decoder: dict[Annotated[_Id, Strict(False)], _AddedToken] = {}
    add_bos_token: bool | None = None
    chat_template: Several[Annotated[_Template, BeforeValidator(_named)]] = []
    additional_special_tokens: Several[_Special] = []
    extra_special_tokens: Several[_Special] = []
    roles: dict[str, _Special | None]  # bos_token, pad_token and the like, gathered by `_read_settings`


class _OlderTokens(JsonObject):
    ids: dict[_Spelling, _Id]


@dataclasses.dataclass(frozen=True)
class ImportedTokenizer:
    keys: dict[str, Any]  # under tokenizer.ggml
    has_nfc: bool
    templates: dict[str, str]  # by name
    notices: list[str]


def read_tokenizer(folder: Path, config: ModelConfig) -> ImportedTokenizer:
    spec, settings = _read_tokenizer_json(folder / _SPEC), _read_settings(folder)
    notices = _check_other_keys(spec, folder / _SPEC)
    notices += settings.check_other_keys(folder / _SETTINGS, only=_PLAIN, harmless=_HARMLESS)
    ids, added = _vocabulary(folder, spec, settings)
    tokens = _in_order(folder, ids, config.model.vocab_size)
    kinds = [TokenType.NORMAL if text in ids else TokenType.UNUSED for text in tokens]
    for text, token in added.items():
        kinds[ids[text]] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    keys: dict[str, Any] = {
        "model": "gpt2",
        "pre": _pattern_name(spec, folder / _SPEC),
        "tokens": tokens,
        "token_type": kinds,
        "merges": [" ".join(pair) for pair in spec.model.merges],
    }

    def candidates(role: str, listed: list[int]) -> list[int]:
        token = settings.roles.get(role)
        named = [ids[token.content]] if token and token.content else []
        return [i for i in dict.fromkeys(named + listed) if 0 <= i < len(tokens)]  # the model says no others

    leading = _leading_id(spec, folder / _SPEC)
    if leading is not None and leading >= len(tokens):
        raise unsupported(folder / _SPEC, f"a post_processor that adds the unknown id {leading}")
    bos = candidates("bos_token", config.bos_ids) if leading is None else [leading]
    if bos:
        keys["bos_token_id"] = bos[0]
    elif settings.add_bos_token:
        raise unsupported(folder / _SETTINGS, "add_bos_token with no bos_token")
    keys |= _end_keys(folder, keys, candidates("eos_token", config.end_ids))
    # Transformers 5 goes by the post-processor alone. Files for its predecessor may have only the setting.
    has_leading = leading is not None
    keys["add_bos_token"] = has_leading or bool(settings.add_bos_token)
    if settings.add_bos_token is not None and settings.add_bos_token != has_leading:
        notices.append(f"add_bos_token and the post_processor of {folder} disagree; prompts get a BOS")
    templates = {}
    for name, source in _read_templates(folder, settings).items():
        if not _TEMPLATE_NAME.fullmatch(name):
            notices.append(f"the chat template {name!r:.80} of {folder} is left out: GGUF cannot name it")
        elif source:
            templates[name] = _with_special_tokens(source, settings, keys)
    has_nfc = any(step.type == "NFC" for step in _flattened(spec.normalizer))
    return ImportedTokenizer(keys, has_nfc, templates, notices)


def _read_settings(folder: Path) -> _Settings:
    """As in Transformers, two older files count unless `added_tokens_decoder` has taken their place."""
    keys = read_optional(folder / _SETTINGS)
    if "added_tokens_decoder" not in keys:
        keys |= read_optional(folder / _OLDER_ROLES)
        older = parse(_OlderTokens, {"ids": read_optional(folder / _OLDER_TOKENS)}, folder / _OLDER_TOKENS)
        keys["added_tokens_decoder"] = {i: {"content": text} for text, i in older.ids.items()}
    roles = {
        key: keys.pop(key) for key in list(keys) if key.endswith("_token") and not key.startswith("add_")
    }
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(keys.get(key), dict):
            roles |= keys.pop(key)
    return parse(_Settings, keys | {"roles": roles}, folder / _SETTINGS)


def _vocabulary(
    folder: Path, spec: _TokenizerJson, settings: _Settings
) -> tuple[dict[str, int], dict[str, _AddedToken]]:
    """Every token's id, and the tokens that are found in a text before it is cut."""
    ids = dict(spec.model.vocab)
    added: dict[str, _AddedToken] = {}
    numbered = [(token.id, token) for token in spec.added_tokens]
    for i, token in [*numbered, *settings.added_tokens_decoder.items()]:
        if ids.setdefault(token.content, i) != i:
            raise StrataError(
                f"cannot import {folder}: the token {token.content!r:.80} has the ids {ids[token.content]} and {i}"
            )
        added.setdefault(token.content, token)
    specials = [*settings.roles.values(), *settings.additional_special_tokens, *settings.extra_special_tokens]
    for special in specials:
        if special and special.content:
            if special.content not in ids:
                raise StrataError(
                    f"cannot import {folder}: the special token {special.content!r:.80} has no id"
                )
            added.setdefault(special.content, _AddedToken(content=special.content, special=True))
    _check_one_pass(folder, added.values())
    return ids, added


def _check_one_pass(folder: Path, added: Collection[_AddedToken]) -> None:
    """`tokenizers` looks for normalized tokens after the others. GGUF's one pass is the same unless they overlap."""
    first = [token.content for token in added if token.content and not token.normalized]
    starts = {text[:end] for text in first for end in range(1, len(text))}
    for text in (token.content for token in added if token.normalized):
        if any(other in text for other in first) or any(text[at:] in starts for at in range(1, len(text))):
            raise unsupported(folder, f"the normalized token {text!r:.80}, which overlaps one that is not,")


def _in_order(folder: Path, ids: dict[str, int], size: int) -> list[str]:
    texts: dict[int, str] = {}
    for text, i in ids.items():
        if i >= size:
            raise StrataError(
                f"cannot import {folder}: the token {text!r:.80} has the id {i}, but vocab_size is {size}"
            )
        if texts.setdefault(i, text) != text:
            raise StrataError(
                f"cannot import {folder}: the tokens {texts[i]!r:.80} and {text!r:.80} have one id, {i}"
            )
    return [texts.get(i, f"[PAD{i}]") for i in range(size)]


def _end_keys(folder: Path, keys: dict[str, Any], ends: list[int]) -> dict[str, int]:
    if len(ends) > len(_END_KEYS):  # those that end an answer by their spelling need no key
        usual = Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()}).stop_ids
        ends = ends[:1] + [i for i in ends[1:] if i not in usual]
    if len(ends) > len(_END_KEYS):
        raise unsupported(folder, f"an eos_token_id of more than {len(_END_KEYS)} tokens, {ends!r:.80},")
    return dict(zip(_END_KEYS, ends, strict=False))


def _read_templates(folder: Path, settings: _Settings) -> dict[str, str]:
    """The chat templates by name. As in Transformers, one in a file replaces all those of the settings."""
    files = {_DEFAULT: folder / _TEMPLATE} if is_there(folder / _TEMPLATE) else {}
    files |= {file.stem: file for file in sorted(folder.glob(NAMED_TEMPLATES))}
    if files:
        return {name: read_text(file) for name, file in files.items()}
    return {named.name: named.template for named in settings.chat_template}


def _with_special_tokens(template: str, settings: _Settings, keys: dict[str, Any]) -> str:
    """Transformers gives a template every special token, and GGUF only two. It sets the others for itself."""
    lines = []
    for role, token in settings.roles.items():
        given = keys["tokens"][keys[f"{role}_id"]] if f"{role}_id" in keys else ""
        wanted = token.content if token else ""
        if role.isidentifier() and role in template and wanted != given:
            lines.append(f"{{% set {role} = {json.dumps(wanted, ensure_ascii=False)} %}}\n")
    return "".join(lines) + template


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: ImportedTokenizer) -> None:
    add_keys(writer, "tokenizer.ggml", tokenizer.keys)
    if tokenizer.has_nfc:
        writer.add_string(NORMALIZER_KEY, "NFC")
    # Given a list, the writer would put the names in a set's order, which differs from run to run.
    writer.add_chat_template(tokenizer.templates.get(_DEFAULT, ""))
    names = sorted(tokenizer.templates.keys() - {_DEFAULT})
    for name in names:
        writer.add_string(gguf.Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name), tokenizer.templates[name])
    if names:
        writer.add_array(gguf.Keys.Tokenizer.CHAT_TEMPLATES, names)

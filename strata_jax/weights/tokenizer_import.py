"""A Hugging Face tokenizer's files to GGUF metadata."""

import json
from pathlib import Path
from typing import Any

import gguf

from strata_jax.base.errors import StrataError
from strata_jax.base.files import read_text
from strata_jax.text.patterns import PATTERNS


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StrataError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise StrataError(f"{path} does not hold a JSON object")
    return value


def _steps(spec: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return spec.get(key, [spec]) if spec else []


def _pattern_name(spec: dict[str, Any]) -> str:
    steps = _steps(spec.get("pre_tokenizer"), "pretokenizers")
    kinds = [step["type"] for step in steps]
    if spec["model"].get("type") == "BPE" and not any(step.get("add_prefix_space") for step in steps):
        if kinds == ["ByteLevel"]:
            return "gpt-2"
        if kinds == ["Digits", "ByteLevel"] and steps[0]["individual_digits"]:
            return "smollm"
        if kinds == ["Split", "ByteLevel"]:
            for name, patterns in PATTERNS.items():
                if patterns == (steps[0]["pattern"].get("Regex"),):
                    return name
    raise StrataError(
        f"cannot import a {spec['model'].get('type')} tokenizer that splits by {' and '.join(kinds) or 'nothing'}; "
        "only byte-level BPE with a known pattern is supported"
    )


def _starts_with_a_special(spec: dict[str, Any]) -> bool:
    """Whether the tokenizer's post-processor puts a special token before a single text."""
    steps = _steps(spec.get("post_processor"), "processors")
    return any("SpecialToken" in step["single"][0] for step in steps if step.get("single"))


def _template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return next((named["template"] for named in template if named["name"] == "default"), None)
    return template


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    spec = read_json(folder / "tokenizer.json")
    settings, generation = (
        read_json(folder / name) if (folder / name).exists() else {}
        for name in ("tokenizer_config.json", "generation_config.json")
    )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pattern_name(spec))
    known = {index: (text, gguf.TokenType.NORMAL) for text, index in spec["model"]["vocab"].items()}
    for added in spec.get("added_tokens", []):
        known[added["id"]] = (
            added["content"],
            gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED,
        )
    tokens = [known.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(config["vocab_size"])]
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in spec["model"]["merges"]]
    )

    def ids(role: str) -> list[int]:
        named = settings.get(f"{role}_token")
        named = named["content"] if isinstance(named, dict) else named
        found = [i for i, (text, _) in known.items() if text == named]
        for source in (generation, config):
            listed = source.get(f"{role}_token_id")
            if listed is not None:
                found += listed if isinstance(listed, list) else [listed]
        return list(dict.fromkeys(found))

    if bos := ids("bos"):
        writer.add_bos_token_id(bos[0])
    # GGUF has no list of end tokens, but any of these three ends an answer.
    endings = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(endings, ids("eos"), strict=False):
        add(token)
    writer.add_add_bos_token(bool(settings.get("add_bos_token", _starts_with_a_special(spec))))
    if template := _template(folder, settings):
        writer.add_chat_template(template)

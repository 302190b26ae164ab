"""Tensors that are no part of a language model, and files that another program laid out in its own way."""

import re

from strata_jax.models.source import Source

_SENSES = ("v.", "a.", "mm.")  # a vision or audio encoder, and its projector
_OLLAMAS_ARCHITECTURES = ("gptoss", "glm4moelite")
_OLLAMAS_TENSORS = re.compile(r"mtp\..*|blk\.\d+\.ssm_dt")


def refuse_ollamas(source: Source) -> None:
    """Its converter orders and shifts some weights in its own way, and nothing in the file lets that be checked."""
    signs = [f"the tensor {name}" for name in source.file.tensors if _OLLAMAS_TENSORS.fullmatch(name)]
    if source.architecture in _OLLAMAS_ARCHITECTURES:
        signs.append(f"the architecture {source.architecture}")
    if signs:
        raise source.error(
            f"is in Ollama's own layout (it has {signs[0]}), which is not supported; use a GGUF made for llama.cpp"
        )


def skip_senses(source: Source) -> tuple[str, ...]:
    """Returns a note, if there were any."""
    count = sum(source.ignore(prefix) for prefix in _SENSES)
    return (
        (f"{count} vision or audio tensors of the model are skipped, since only text is read",)
        if count
        else ()
    )

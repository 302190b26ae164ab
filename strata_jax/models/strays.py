"""Tensors that are no part of a language model, and files that ask for what no model here does."""

import re

from strata_jax.models.source import TensorReader

_SENSES = ("v.", "a.", "mm.")  # a vision or audio encoder, and its projector
# What other architectures use, and none here.
_OTHERS_SETTINGS = (
    "rope.scaling.alpha",
    "attention.clamp_kqv",
    "attention.max_alibi_bias",
    "attn_logit_softcapping",
    "router_logit_softcapping",
)
_OLLAMAS_ARCHITECTURES = ("gptoss", "glm4moelite")
_OLLAMAS_TENSORS = re.compile(r"mtp\..*|blk\.\d+\.ssm_dt")


def refuse_ollamas(source: TensorReader) -> None:
    """Its converter orders and shifts some weights in its own way, and nothing in the file lets that be checked."""
    signs = [f"the tensor {name}" for name in source.file.tensors if _OLLAMAS_TENSORS.fullmatch(name)]
    if source.architecture in _OLLAMAS_ARCHITECTURES:
        signs.append(f"the architecture {source.architecture}")
    if signs:
        raise source.error(
            f"is in Ollama's own layout (it has {signs[0]}), which is not supported; use a GGUF made for llama.cpp"
        )


def refuse_other_arithmetic(source: TensorReader) -> None:
    """These keys change what the tensors mean, so to pass over them would give wrong output silently."""
    if "prism.hadamard.version" in source.file.metadata:
        raise source.error("has weights that are rotated (prism.hadamard), which is not supported")
    if not source.flag("attention.causal", True):
        raise source.error("has attention that is not causal, so it cannot generate")
    for key in _OTHERS_SETTINGS:
        if source.number(key, 0):
            raise source.error(f"sets {source.architecture}.{key}, which is not supported")


def pass_over(source: TensorReader) -> tuple[str, ...]:
    """Accept what is no part of the text model. Returns the notes about it."""
    notes = []
    if count := sum(source.ignore(prefix) for prefix in _SENSES):
        notes.append(f"{count} vision or audio tensors of the model are skipped, since only text is read")
    return tuple(notes)

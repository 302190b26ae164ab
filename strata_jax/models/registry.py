"""From a file to a model, by its architecture; and refusing files that ask for what no model here does."""

import dataclasses
import re
from types import ModuleType

from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.models import deepseek2, draft_head, gemma4, gpt_oss, llama, qwen4exp, qwen35
from strata_jax.models.layers.basic import Linear
from strata_jax.models.model import Model, main_layers
from strata_jax.models.reader import TensorReader
from strata_jax.weights.model_file import ModelFile

ARCHITECTURES: dict[str, ModuleType] = {
    "deepseek2": deepseek2,
    "gemma4": gemma4,
    "gpt-oss": gpt_oss,
    "granite": llama,
    "granitemoe": llama,
    "llama": llama,
    "qwen2": llama,
    "qwen3": llama,
    "qwen3moe": llama,
    "qwen3next": qwen35,
    "qwen35": qwen35,
    "qwen35moe": qwen35,
    "qwen4exp": qwen4exp,
}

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


def _refuse_ollamas(source: TensorReader) -> None:
    """Refuse a file in Ollama's own layout.

    Its converter orders and shifts some weights in its own way, and nothing in the file lets that be checked.
    """
    signs = [f"the tensor {name}" for name in source.file.tensors if _OLLAMAS_TENSORS.fullmatch(name)]
    if source.architecture in _OLLAMAS_ARCHITECTURES:
        signs.append(f"the architecture {source.architecture}")
    if signs:
        raise source.error(
            f"is in Ollama's own layout (it has {signs[0]}), which is not supported; use a GGUF made for llama.cpp"
        )


def _refuse_other_arithmetic(source: TensorReader) -> None:
    """Refuse keys that change what the tensors mean: to pass over them would give wrong output silently."""
    if "prism.hadamard.version" in source.file.metadata:
        raise source.error("has weights that are rotated (prism.hadamard), which is not supported")
    if not source.flag("attention.causal", True):
        raise source.error("has attention that is not causal, so it cannot generate")
    for key in _OTHERS_SETTINGS:
        if source.number(key, 0):
            raise source.error(f"sets {source.architecture}.{key}, which is not supported")


def read_model(
    file: ModelFile, sidecar: ModelFile | None = None, *, obeys_yarn_truncate: bool = True
) -> Model:
    """Build a model, reading only its small tensors. A sidecar's MTP block replaces an embedded one."""
    source = TensorReader(file, obeys_yarn_truncate=obeys_yarn_truncate)
    _refuse_ollamas(source)
    if source.architecture == draft_head.ARCHITECTURE:
        raise source.error("holds only a draft head; give it as `mtp`, beside the main model")
    if source.architecture not in ARCHITECTURES:
        raise source.error(
            f"has the architecture {source.architecture!r}; supported are {', '.join(ARCHITECTURES)}"
        )
    _refuse_other_arithmetic(source)
    mtp_layer = _mtp_layer(source)
    if mtp_layer is not None and not any(name.startswith("blk.0.") for name in file.tensors):
        raise source.error("holds only an MTP block; give it as `mtp`, beside the main model")
    model: Model = ARCHITECTURES[source.architecture].read_model(source)
    if mtp_layer is not None:
        model = _with_mtp(model, source, mtp_layer)
    if count := sum(map(source.ignore, _SENSES)):
        note = f"{count} vision or audio tensors of the model are skipped, since only text is read"
        model = dataclasses.replace(model, notes=(note,))
    model = dataclasses.replace(model, settings_digest=source.digest(), sidecar=sidecar)
    source.finish()
    return _with_sidecar(model, source, sidecar) if sidecar else model


def takes_mtp(file: ModelFile) -> bool:
    """Whether its architecture, which must be supported, can have an MTP block."""
    return hasattr(ARCHITECTURES[file.metadata["general.architecture"]], "read_mtp")


def _mtp_layer(source: TensorReader) -> int | None:
    if not takes_mtp(source.file) or not source.count("nextn_predict_layers", 0):
        return None
    layer = main_layers(source)
    return layer if source.block(layer).has("nextn.eh_proj") else None


def _own_tokens(source: TensorReader, name: str, model: Model) -> QuantizedArray | None:
    return source.matrix(name, *model.tokens.shape) if source.has(name) else None


def _own_output(source: TensorReader, name: str, model: Model) -> Linear | None:
    return Linear.read(source, name, *model.tokens.shape) if source.has(name) else None


def _with_mtp(model: Model, source: TensorReader, layer: int) -> Model:
    block = source.block(layer)
    for later in range(layer + 1, source.size("block_count")):
        source.block(later).ignore("")  # drafts chain through the first MTP block alone
    mtp = ARCHITECTURES[source.architecture].read_mtp(block, layer, model)
    mtp = mtp.replace(output=_own_output(block, "nextn.shared_head_head", model))
    return dataclasses.replace(model, mtp=mtp, mtp_tokens=_own_tokens(block, "nextn.embed_tokens", model))


def _with_sidecar(model: Model, main: TensorReader, file: ModelFile) -> Model:
    source = TensorReader(file, obeys_yarn_truncate=main.obeys_yarn_truncate)
    if source.architecture == draft_head.ARCHITECTURE:
        return draft_head.attach(model, source, has_weights=main.file.has_weights)
    if source.architecture != main.architecture:
        raise source.error(
            f"has the architecture {source.architecture!r}, but the model has {main.architecture!r}"
        )
    layer = _mtp_layer(source)
    if layer is None:
        raise source.error("has no MTP block")
    for key in ("embedding_length", "hyper_connection.count"):
        if source.number(key, 0) != main.number(key, 0):
            raise source.error(
                f"is for another model: its {key} is {source.number(key, 0)}, not {main.number(key, 0)}"
            )
    model = _with_mtp(model, source, layer)
    tokens, output = _own_tokens(source, "token_embd", model), _own_output(source, "output", model)
    for copy_of_main in ("output_norm", "output_hc_"):
        source.ignore(copy_of_main)
    source.finish()
    assert model.mtp
    mtp = model.mtp.replace(output=model.mtp.output or output)
    return dataclasses.replace(
        model, mtp=mtp, mtp_tokens=model.mtp_tokens or tokens, mapped=model.mapped + source.file.mapped
    )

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


def _refuse_ollamas(reader: TensorReader) -> None:
    """Refuse a file in Ollama's own layout.

    Its converter orders and shifts some weights in its own way, and nothing in the file lets that be checked.
    """
    signs = [f"the tensor {name}" for name in reader.file.tensors if _OLLAMAS_TENSORS.fullmatch(name)]
    if reader.architecture in _OLLAMAS_ARCHITECTURES:
        signs.append(f"the architecture {reader.architecture}")
    if signs:
        raise reader.error(
            f"is in Ollama's own layout (it has {signs[0]}), which is not supported; use a GGUF made for llama.cpp"
        )


def _refuse_other_arithmetic(reader: TensorReader) -> None:
    """Refuse keys that change what the tensors mean: to pass over them would give wrong output silently."""
    if "prism.hadamard.version" in reader.file.metadata:
        raise reader.error("has weights that are rotated (prism.hadamard), which is not supported")
    if not reader.flag("attention.causal", True):
        raise reader.error("has attention that is not causal, so it cannot generate")
    for key in _OTHERS_SETTINGS:
        if reader.number(key, 0):
            raise reader.error(f"sets {reader.architecture}.{key}, which is not supported")


def read_model(
    file: ModelFile, sidecar: ModelFile | None = None, *, obeys_yarn_truncate: bool = True
) -> Model:
    """Build a model, reading only its small tensors. A sidecar's MTP block replaces an embedded one."""
    reader = TensorReader(file, obeys_yarn_truncate=obeys_yarn_truncate)
    _refuse_ollamas(reader)
    if reader.architecture == draft_head.ARCHITECTURE:
        raise reader.error("holds only a draft head; give it as `mtp`, beside the main model")
    if reader.architecture not in ARCHITECTURES:
        raise reader.error(
            f"has the architecture {reader.architecture!r}; supported are {', '.join(ARCHITECTURES)}"
        )
    _refuse_other_arithmetic(reader)
    mtp_layer = _mtp_layer(reader)
    if mtp_layer is not None and not any(name.startswith("blk.0.") for name in file.tensors):
        raise reader.error("holds only an MTP block; give it as `mtp`, beside the main model")
    model: Model = ARCHITECTURES[reader.architecture].read_model(reader)
    if mtp_layer is not None:
        model = _with_mtp(model, reader, mtp_layer)
    if count := sum(map(reader.ignore, _SENSES)):
        note = f"{count} vision or audio tensors of the model are skipped, since only text is read"
        model = dataclasses.replace(model, notes=(note,))
    model = dataclasses.replace(model, settings_digest=reader.digest(), sidecar=sidecar)
    reader.finish()
    return _with_sidecar(model, reader, sidecar) if sidecar else model


def takes_mtp(file: ModelFile) -> bool:
    """Whether its architecture, which must be supported, can have an MTP block."""
    return hasattr(ARCHITECTURES[file.metadata["general.architecture"]], "read_mtp")


def _mtp_layer(reader: TensorReader) -> int | None:
    if not takes_mtp(reader.file) or not reader.count("nextn_predict_layers", 0):
        return None
    layer = main_layers(reader)
    return layer if reader.block(layer).has("nextn.eh_proj") else None


def _own_tokens(reader: TensorReader, name: str, model: Model) -> QuantizedArray | None:
    return reader.matrix(name, *model.tokens.shape) if reader.has(name) else None


def _own_output(reader: TensorReader, name: str, model: Model) -> Linear | None:
    return Linear.read(reader, name, *model.tokens.shape) if reader.has(name) else None


def _with_mtp(model: Model, reader: TensorReader, layer: int) -> Model:
    block = reader.block(layer)
    for later in range(layer + 1, reader.size("block_count")):
        reader.block(later).ignore("")  # drafts chain through the first MTP block alone
    mtp = ARCHITECTURES[reader.architecture].read_mtp(block, layer, model)
    mtp = mtp.replace(output=_own_output(block, "nextn.shared_head_head", model))
    return dataclasses.replace(model, mtp=mtp, mtp_tokens=_own_tokens(block, "nextn.embed_tokens", model))


def _with_sidecar(model: Model, main: TensorReader, file: ModelFile) -> Model:
    reader = TensorReader(file, obeys_yarn_truncate=main.obeys_yarn_truncate)
    if reader.architecture == draft_head.ARCHITECTURE:
        return draft_head.attach(model, reader, has_weights=main.file.has_weights)
    if reader.architecture != main.architecture:
        raise reader.error(
            f"has the architecture {reader.architecture!r}, but the model has {main.architecture!r}"
        )
    layer = _mtp_layer(reader)
    if layer is None:
        raise reader.error("has no MTP block")
    for key in ("embedding_length", "hyper_connection.count"):
        if reader.number(key, 0) != main.number(key, 0):
            raise reader.error(
                f"is for another model: its {key} is {reader.number(key, 0)}, not {main.number(key, 0)}"
            )
    model = _with_mtp(model, reader, layer)
    tokens, output = _own_tokens(reader, "token_embd", model), _own_output(reader, "output", model)
    for copy_of_main in ("output_norm", "output_hc_"):
        reader.ignore(copy_of_main)
    reader.finish()
    assert model.mtp
    mtp = model.mtp.replace(output=model.mtp.output or output)
    return dataclasses.replace(
        model, mtp=mtp, mtp_tokens=model.mtp_tokens or tokens, mapped=model.mapped + reader.file.mapped
    )

"""`deepseek2` (DeepSeek-V3, GLM-4.7-Flash): latent attention, and experts with a balanced router."""

from gguf import ExpertGatingFuncType as Gating

from strata_jax.models.layers.basic import FeedForward, Norm, PreNorm
from strata_jax.models.layers.block import Block, Embedding
from strata_jax.models.layers.feed_forward import Dense, MixtureOfExperts, read_balanced
from strata_jax.models.layers.latent_attention import LatentAttention
from strata_jax.models.layers.mtp import Mtp
from strata_jax.models.model import Model, assemble, main_layers
from strata_jax.models.reader import TensorReader

_GLM_LAYERS = (47, 48)
_GLM_VOCABULARY = 154_880


def _usual_gating(reader: TensorReader) -> Gating:
    """Choose the gating for a file that names none. GLM's files are known by their sizes alone."""
    tokens = reader.file.metadata.get("tokenizer.ggml.tokens")
    vocabulary = reader.count("vocab_size", len(tokens) if isinstance(tokens, list) else 0)
    is_glm = main_layers(reader) in _GLM_LAYERS and vocabulary == _GLM_VOCABULARY
    return Gating.SIGMOID if is_glm else Gating.SOFTMAX


def _feed_forward(reader: TensorReader, layer: int) -> FeedForward:
    if layer < reader.count("leading_dense_block_count", 0):
        return Dense.read(reader)
    return MixtureOfExperts.read(reader, balanced=read_balanced(reader, _usual_gating(reader)))


def _block(reader: TensorReader, layer: int) -> Block:
    return Block(
        PreNorm(Norm.read(reader, "attn_norm")),
        LatentAttention.read(reader),
        PreNorm(Norm.read(reader, "ffn_norm")),
        _feed_forward(reader, layer),
    )


def read_model(reader: TensorReader) -> Model:
    if reader.number("attention.temperature_scale", 0):
        raise reader.error("sets attention.temperature_scale, as Mistral's models do, which is not supported")
    return assemble(reader, _block, PreNorm(Norm.read(reader, "output_norm")), Embedding())


def read_mtp(reader: TensorReader, layer: int, model: Model) -> Mtp:
    return Mtp.read(reader, _block(reader, layer), model.head)

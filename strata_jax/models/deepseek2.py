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


def _usual_gating(source: TensorReader) -> Gating:
    """Choose the gating for a file that names none. GLM's files are known by their sizes alone."""
    tokens = source.file.metadata.get("tokenizer.ggml.tokens")
    vocabulary = source.count("vocab_size", len(tokens) if isinstance(tokens, list) else 0)
    is_glm = main_layers(source) in _GLM_LAYERS and vocabulary == _GLM_VOCABULARY
    return Gating.SIGMOID if is_glm else Gating.SOFTMAX


def _feed_forward(source: TensorReader, layer: int) -> FeedForward:
    if layer < source.count("leading_dense_block_count", 0):
        return Dense.read(source)
    return MixtureOfExperts.read(source, balanced=read_balanced(source, _usual_gating(source)))


def _block(source: TensorReader, layer: int) -> Block:
    return Block(
        PreNorm(Norm.read(source, "attn_norm")),
        LatentAttention.read(source),
        PreNorm(Norm.read(source, "ffn_norm")),
        _feed_forward(source, layer),
    )


def read_model(source: TensorReader) -> Model:
    if source.number("attention.temperature_scale", 0):
        raise source.error("sets attention.temperature_scale, as Mistral's models do, which is not supported")
    return assemble(source, _block, PreNorm(Norm.read(source, "output_norm")), Embedding())


def read_mtp(source: TensorReader, layer: int, model: Model) -> Mtp:
    return Mtp.read(source, _block(source, layer), model.head)

"""How a Transformers model asks to be decoded: its sampling defaults, and the tokens that it must not say."""

# ruff: noqa: RUF012  (pydantic copies defaults)

from typing import Annotated

import gguf
from pydantic import Field

from strata_jax.weights.json_import import LARGEST_SIZE, JsonObject, Positive, Several

_Share = Annotated[float, Field(ge=0, le=1)]


class Decoding(JsonObject):
    """What the model leaves unsaid gets no key: Transformers' own defaults are not the model's."""

    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=1e30)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=LARGEST_SIZE, strict=False)] | None = None  # vLLM writes 0 as -1
    top_p: _Share | None = None
    min_p: _Share | None = None
    repetition_penalty: Positive | None = None
    suppress_tokens: Several[int] = []


def add_decoding(writer: gguf.GGUFWriter, decoding: Decoding, vocabulary_size: int) -> None:
    if decoding.do_sample is False:
        writer.add_sampling_temp(0.0)
    elif decoding.temperature is not None:
        writer.add_sampling_temp(decoding.temperature)
    elif decoding.do_sample:
        writer.add_sampling_temp(1.0)
    if decoding.top_k is not None:
        writer.add_sampling_top_k(max(decoding.top_k, 0))
    if decoding.top_p is not None:
        writer.add_sampling_top_p(decoding.top_p)
    if decoding.min_p is not None:
        writer.add_sampling_min_p(decoding.min_p)
    if decoding.repetition_penalty is not None:
        writer.add_sampling_penalty_repeat(decoding.repetition_penalty)
    # As in Transformers, an id that the model cannot say is passed over.
    if suppressed := sorted({i for i in decoding.suppress_tokens if 0 <= i < vocabulary_size}):
        writer.add_array("tokenizer.ggml.suppress_tokens", suppressed)

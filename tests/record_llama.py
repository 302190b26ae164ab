"""Store what llama.cpp computes for the tiny models: `python -m tests.record_llama`, with llama-cpp-python.

Quantized weights are first decoded by ggml, since llama.cpp would round the activations too.
"""

import ctypes
import json
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np

from pallas_kernels.formats import FORMATS
from strata_jax.text.patterns import PATTERNS
from tests import tiny


class Traits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block_size", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("block_bytes", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    )


def decode(array):
    if array.format.name == "F32":
        return array.data.view(np.float32)
    ggml = ctypes.CDLL(str(min((Path(llama_cpp.__file__).parent / "lib").glob("*ggml-base*"))))
    ggml.ggml_get_type_traits.restype = ctypes.POINTER(Traits)
    out = np.empty(array.shape, np.float32)
    ggml.ggml_get_type_traits(array.format.type_id).contents.to_float(
        array.data.ctypes.data, out.ctypes.data, out.size
    )
    return out


def main(scratch):
    data, logits, ids = Path(__file__).with_name("data"), {}, {}
    options = {"n_ctx": 128, "n_threads": 1, "flash_attn": False, "type_k": 0, "type_v": 0, "verbose": False}
    for name, shape in tiny.SHAPES.items():
        floats = {key: tiny.as_f32(decode(array)) for key, array in tiny.tensors(shape).items()}
        model = llama_cpp.Llama(
            str(tiny.build(scratch / f"{name}.gguf", name, arrays=floats)), logits_all=True, **options
        )
        model.eval(tiny.PROMPT.tolist())
        logits[name] = model.scores[: len(tiny.PROMPT)].copy()
    for pre in PATTERNS:
        path = tiny.build(scratch / f"{pre}.gguf", "llama", tiny.tokenizer_metadata(pre))
        model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
        ids[pre] = [model.tokenize(text.encode(), add_bos=False, special=True) for text in tiny.TEXTS]
    np.savez_compressed(data / "logits.npz", **logits)
    np.savez_compressed(data / "blocks.npz", **{name: decode(tiny.random_blocks(name)) for name in FORMATS})
    (data / "token_ids.json").write_text(json.dumps(ids) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))

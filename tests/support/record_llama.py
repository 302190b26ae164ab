"""Store what llama.cpp computes for the tiny models: `python -m tests.support.record_llama`, with llama-cpp-python.

Quantized weights are first decoded by ggml, since llama.cpp would round the activations too.
"""

import contextlib
import ctypes
import re
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np

from pallas_kernels.quant.formats import FORMATS
from tests.support import tiny
from tests.support.variants import LAST, VARIANTS


class Traits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block_size", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("block_bytes", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    )


GGML = ctypes.CDLL(str(min((Path(llama_cpp.__file__).parent / "lib").glob("*ggml-base*"))))
GGML.ggml_get_type_traits.restype = ctypes.POINTER(Traits)
GGML.ggml_get_name.restype, GGML.ggml_get_name.argtypes = ctypes.c_char_p, [ctypes.c_void_p]
for access in (GGML.ggml_backend_tensor_get, GGML.ggml_backend_tensor_set):
    access.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
GGML.ggml_nelements.restype, GGML.ggml_nelements.argtypes = ctypes.c_int64, [ctypes.c_void_p]


def decode(array):
    if array.format.name == "F32":
        return array.data.view(np.float32)
    out = np.empty(array.shape, np.float32)
    GGML.ggml_get_type_traits(array.format.type_id).contents.to_float(
        array.data.ctypes.data, out.ctypes.data, out.size
    )
    return out


@contextlib.contextmanager
def opened(path, **settings):
    """A context with F32 caches, and the width of its hidden rows."""
    loading, params = llama_cpp.llama_model_default_params(), llama_cpp.llama_context_default_params()
    loading.n_gpu_layers, loading.load_mtp, loading.use_extra_bufts = 0, True, False
    params.n_ctx = params.n_batch = params.n_ubatch = 128
    params.n_threads = params.n_threads_batch = 1
    params.type_k = params.type_v = FORMATS["F32"].type_id
    params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    for name, value in settings.items():
        setattr(params, name, value)
    model = llama_cpp.llama_model_load_from_file(str(path).encode(), loading)
    context = llama_cpp.llama_init_from_model(model, params)
    yield context, llama_cpp.llama_model_n_embd_out(model)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)


def feed(context, start, tokens, before=None):
    """An MTP block also takes the hidden row `before` each token."""
    batch = llama_cpp.llama_batch_ext_init(context)
    for i, token in enumerate(tokens):
        llama_cpp.llama_batch_ext_add_token(batch, 0, int(token))
        llama_cpp.llama_batch_ext_set_pos(batch, i, (ctypes.c_int32 * 4)(start + i))
        llama_cpp.llama_batch_ext_set_output_logits(batch, i, True)
        if before is not None:
            row = before[i].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            assert llama_cpp.llama_batch_ext_set_embd_state(
                batch, i, llama_cpp.llama_embd(row, 1, len(before[i]))
            )
    assert llama_cpp.llama_process(context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
    llama_cpp.llama_batch_ext_free(batch)


def hidden_rows(context, count, width):
    rows = (llama_cpp.llama_get_embeddings_nextn_ith(context, i) for i in range(count))
    return np.stack([np.ctypeslib.as_array(row, (width,)) for row in rows])


def draft_logits(path, start):
    """The MTP block follows `start` tokens of the prompt, takes the next, and chains three greedy drafts."""
    with opened(path) as (trunk, width):
        llama_cpp.llama_set_embeddings_nextn(trunk, True, False)
        feed(trunk, 0, tiny.PROMPT[:start])
        hidden = hidden_rows(trunk, start, width)
    with opened(path, ctx_type=llama_cpp.LLAMA_CONTEXT_TYPE_MTP) as (block, _):
        llama_cpp.llama_set_embeddings_nextn(block, True, True)
        feed(block, 0, tiny.PROMPT[:start], np.concatenate([np.zeros_like(hidden[:1]), hidden[:-1]]))
        token, before, chain = tiny.PROMPT[start], hidden[-1:], []
        for position in range(start, start + 3):
            feed(block, position, [token], before)
            chain.append(
                np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(block, 0), (tiny.VOCABULARY,)).copy()
            )
            token, before = chain[-1].argmax(), hidden_rows(block, 1, width)
    return chain


def router_logits(path, experts):
    """Of each layer, for the prompt."""
    layers = []

    @llama_cpp.ggml_backend_sched_eval_callback
    def observe(tensor, asking, _):
        if asking:
            return re.fullmatch(rb"ffn_moe_logits-\d+", GGML.ggml_get_name(tensor)) is not None
        layers.append(np.empty((len(tiny.PROMPT), experts), np.float32))
        GGML.ggml_backend_tensor_get(tensor, layers[-1].ctypes.data, 0, layers[-1].nbytes)
        return True

    with opened(path, cb_eval=observe) as (context, _):
        feed(context, 0, tiny.PROMPT)
    return layers


def read(tensor):
    values = np.empty(GGML.ggml_nelements(tensor), np.float32)
    GGML.ggml_backend_tensor_get(tensor, values.ctypes.data, 0, values.nbytes)
    return values


def logits_of(path):
    """llama.cpp looks GELU up in a table of F16, so that one step is made again in F32."""
    inputs = {}

    @llama_cpp.ggml_backend_sched_eval_callback
    def correct(tensor, asking, _):
        found = re.fullmatch(rb"ffn_(gate|up|moe_gate_up|geglu|moe_geglu)-\d+", GGML.ggml_get_name(tensor))
        if asking:
            return found is not None
        if found[1] == b"moe_gate_up":
            both = read(tensor).reshape(-1, 2, tiny.SHAPES["gemma4"].ff)
            inputs[b"gate"], inputs[b"up"] = both[:, 0].ravel(), both[:, 1].ravel()
        elif found[1].endswith(b"geglu"):
            gate, up = inputs[b"gate"], inputs[b"up"]
            hidden = gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up
            GGML.ggml_backend_tensor_set(tensor, hidden.ctypes.data, 0, hidden.nbytes)
        else:
            inputs[found[1]] = read(tensor)
        return True

    with opened(path, cb_eval=correct) as (context, _):
        feed(context, 0, tiny.PROMPT)
        rows = (llama_cpp.llama_get_logits_ith(context, i) for i in range(len(tiny.PROMPT)))
        return np.stack([np.ctypeslib.as_array(row, (tiny.VOCABULARY,)) for row in rows])


def main(scratch):
    data, logits, drafts, routers = Path(__file__).parents[1] / "data", {}, {}, {}
    for name, shape in tiny.SHAPES.items():
        floats = {key: tiny.as_f32(decode(array)) for key, array in tiny.tensors(shape).items()}
        path = tiny.build(scratch / f"{name}.gguf", name, arrays=floats)
        logits[name] = logits_of(path)
        if shape.mtp:
            drafts[name] = [draft_logits(path, start) for start in tiny.DRAFT_STARTS]
        if name in ("granitemoe", "quantized"):
            routers[name] = router_logits(path, shape.experts)
    last = {
        name: logits_of(tiny.write(scratch / "variant.gguf", *make()))[-LAST:]
        for name, make in VARIANTS.items()
    }
    np.savez_compressed(data / "variant_logits.npz", **last)
    np.savez_compressed(data / "draft_logits.npz", **drafts)
    np.savez_compressed(data / "router_logits.npz", **routers)
    np.savez_compressed(data / "logits.npz", **logits)
    np.savez_compressed(data / "blocks.npz", **{name: decode(tiny.random_blocks(name)) for name in FORMATS})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))

"""A target for Pallas kernels that runs the back end's C++ on the CPU, thread by thread."""

import ctypes
import functools
import math
import subprocess
import tempfile
import threading
from pathlib import Path

import jax
import numpy as np

from pallas_kernels.backend import nvrtc
from pallas_kernels.backend.translate import generalized, translate
from pallas_kernels.launch import Tuning
from pallas_kernels.quant.formats import FORMATS
from strata_jax.kernels import checks, choice
from strata_jax.kernels.cases import expert_cases, linear_cases
from strata_jax.kernels.gpu.kernels import PallasKernels
from strata_jax.kernels.interface import Needs

_CUDA = Path(__file__).with_suffix(".h").read_text()
_COMPILER = (
    "g++ -std=c++20 -O0 -w -shared -fPIC -fno-strict-aliasing -ffp-contract=off -U_FORTIFY_SOURCE -xc++ -"
)
_POISON = 0x7F  # in each byte of a fresh result, for a huge number of any type
_running = threading.Lock()  # a kernel's threads are its library's globals

ran = []  # the names of the kernels, as they run


@functools.cache
def _compiled(source, name, buffers, blocks, threads):
    x, y, _ = blocks
    entry = f"""
      extern "C" int run(const Buffer* given) {{
        const KeepingDenormals as_on_a_card;
        buffers = given;
        run_threads({threads}, [] {{
          for (unsigned i = 0; i < {math.prod(blocks)}; i++) {{
            blockIdx = {{i % {x}, i / {x} % {y}, i / {x * y}}};
            {name}({", ".join(f"buffers[{i}]" for i in range(buffers))});
            barrier();
          }}
        }});
        return strays;
      }}"""
    with tempfile.TemporaryDirectory() as folder:
        library, text = f"{folder}/kernel.so", _CUDA + nvrtc.PRELUDE + source + entry
        subprocess.run([*_COMPILER.split(), "-o", library], input=text, text=True, check=True)
        return ctypes.CDLL(library).run


def run(call, source, inputs):
    """On NumPy arrays, which are used where they lie. Returns the leaves of the result."""
    outputs = [np.empty(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(call.out_shape)]
    for output in outputs:
        output.reshape(-1).view(np.uint8)[:] = _POISON
    for given, made in call.aliases.items():
        outputs[made][...] = inputs[given]
    buffers = np.array([(array.ctypes.data, array.nbytes) for array in inputs + outputs], np.uint64)
    with _running:
        strays = _compiled(source, call.name, len(buffers), call.blocks, call.threads)(buffers.ctypes)
    assert not strays, f"{call.name} made {strays} accesses that are out of bounds or misaligned"
    ran.append(call.name)
    return outputs


def on_cpu(call, args):
    source, (results, structure) = translate(*generalized(call, args)), jax.tree.flatten(call.out_shape)

    def callback(*operands):
        return run(call, source, [np.array(operand, order="C") for operand in operands])

    return structure.unflatten(jax.pure_callback(callback, results, *jax.tree.leaves(args)))


# The kernels for cards with tensor cores, and for those without.
NEW, OLD = (PallasKernels(Tuning.of(on_cpu, tensor_cores=each)) for each in (True, False))
EXACT, F16_STEP, INT8_STEP = 5e-6, 2.0**-10, 1 / 127
# What the kernels of each start-up check are called.
LAUNCHED = {
    "attention": {"attend", "merge_spans", "store_rows"},
    "rotation": {"norm_and_rotate"},
    "delta net": {"delta_record", "delta_steps", "delta_chunk"},
    "gating": {"gate_and_round"},
    "routing": {"route"},
    "stream mixing": {"gated_mean_bf16"},
    "product by head": {"matvec_q8_0"},
    "activation": {"glu_f16_f16"},
    "row sums": {"norm_rows", "inner_rows", "combine"},
    "sampling": {"survey_logits", "find_floor", "score_tokens", "choose_tokens"},
}
ON_TENSOR_CORES = {"attention": 4 * F16_STEP, "product by head": F16_STEP, "activation": 2 * F16_STEP}


def label(parameter):
    """Names a parameter in a test's id."""
    return parameter.name if parameter in (NEW, OLD) else str(parameter)


def check_products(name, kernels):
    """Holds dense products of one storage type to NumPy's, and experts to their bits, in a window and in a chunk."""
    ran.clear()
    window, chunk = linear_cases(FORMATS[name], 1280, [44])
    assert window.error(kernels) < EXACT and f"matvec_{name}".lower() in ran
    on_tensor_cores = kernels is NEW and name != "F32"
    assert chunk.error(kernels) < (F16_STEP if on_tensor_cores else EXACT)
    assert (f"matmul_{name.lower()}" in ran) == on_tensor_cores
    assert checks.worst_error(kernels, expert_cases(FORMATS[name], 1280)) == 0
    assert f"glu_{name}_{name}".lower() in ran


def check_start_up(spec, kernels):
    """Runs the start-up check of one spec, with a far tighter tolerance than a start has."""
    ran.clear()
    ((name, suite),) = choice.suites_for(kernels, Needs(weights=[], kv="int8", specs=[spec])).items()
    tolerance = (
        INT8_STEP if name == "gating" else ON_TENSOR_CORES.get(name, EXACT) if kernels is NEW else EXACT
    )
    assert checks.worst_error(kernels, suite()) < tolerance
    assert LAUNCHED[name] <= set(ran)
    assert ("attend_together" in ran) == (name == "attention" and kernels is NEW)
    if name == "attention" and not (spec.sliding_window or spec.latent):
        assert {"score_blocks", "choose_blocks"} <= set(ran)

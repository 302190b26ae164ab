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
from strata_jax.kernels.gpu.kernels import PallasKernels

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


def kernels(*, tensor_cores):
    return PallasKernels(Tuning.of(on_cpu, tensor_cores=tensor_cores))

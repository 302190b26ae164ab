"""What XLA's real GPU compiler makes of the two calls round a layer's experts."""

import re

import numpy as np
import pytest

from bench.gpu.compiler import compile_for, cuda_version
from strata_jax.kernels.gpu.kernels import PallasKernels
from strata_jax.kernels.rows import WINDOW, Rows
from tests.support.expert_layer import CHUNK, USED, WIDTH, Layer

pytestmark = [
    pytest.mark.newest,
    pytest.mark.skipif(not cuda_version(), reason="needs JAX's CUDA plugin"),
]
LETTERS = {"strata_experts_start": "(", "strata_experts_finish": ")", "__gpu$xla.gpu.ptx": "k"}


def steps(experts, width):
    """A letter for each launch in its order, with f for XLA's own, and the program's text."""

    def layer(experts, x, ids, weights, rows):
        return x * experts(x, ids, weights, rows, PallasKernels())  # `x` has a later reader, as in a model

    x, ids = np.zeros((width, WIDTH), np.float32), np.zeros((width, USED), np.int32)
    args = experts, x, ids, ids.astype(np.float32), Rows.of([], width, prefill=width > WINDOW)
    text = compile_for(86, layer, *args, inspect=False).executable.as_text().partition("\nENTRY ")[2]
    launches = re.findall(r' (?:fusion|copy|while|conditional)\(|custom_call_target="(.*?)"', text)
    return "".join(LETTERS.get(target, "f") for target in launches), text


def test_a_window_with_no_mailbox_runs_its_kernels_between_the_two_calls():
    order, text = steps(Layer().experts, WINDOW)
    assert re.fullmatch(r"f*\(f*kkkf*\)f*kf*", order), order
    assert not re.search(r" (while|conditional)\(", text)


def test_a_chunk_reserves_its_stacks_before_the_devices_kernels_and_never_moves_them():
    layer = Layer()
    order, text = steps(layer.experts, CHUNK)
    assert re.search(r"\([fk]*k[fk]*\)f*k", order), order
    stack = rf"u16\[{layer.experts.room},{WIDTH},{WIDTH}\]"
    makers = re.findall(
        rf"= [^=]*{stack}[^=]* (?:fusion\(|copy\(|custom-call\(.*?target=\"(\w+))",
        re.sub(r"/\*.*?\*/", "", text),
    )
    assert makers == ["strata_experts_start", "strata_experts_finish"]

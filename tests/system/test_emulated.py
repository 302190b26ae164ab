"""The engine on emulated cards, under JAX's real CUDA plugin. `on_cards.py` has what runs there."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from bench.gpu.compiler import cuda_version
from tests.support.common import ROOT

# With a JAX after 0.10.2, it needs `.ci/emulated_card.patch`.
EMULATOR = Path(os.environ.get("STRATA_JAX_TEST_EMULATOR") or ROOT.parent / "shared/tools/emulated_card/run")

pytestmark = [
    pytest.mark.skipif(not EMULATOR.exists(), reason="needs the emulated card in ../shared/tools"),
    pytest.mark.skipif(cuda_version() != 12, reason="needs JAX's plugin for CUDA 12"),
]


def emulate(cards, *words, switches=("--races",)):
    """A real card could not load what is compiled here, so the cache is apart from the other tests'."""
    cache = f"STRATA_JAX_CACHE={os.environ['STRATA_JAX_CACHE']}/emulated"
    inside = ["env", "-u", "JAX_PLATFORMS", cache, sys.executable, "-m", *map(str, words)]
    done = subprocess.run(
        [sys.executable, EMULATOR, "--cards", cards, *switches, "--", *inside],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture
def on_cards(shared):
    def on_cards(cards, *scenarios, **options):
        out = emulate(cards, "tests.support.on_cards", shared, *scenarios, **options)
        assert out.count("passed: ") == len(scenarios)

    return on_cards


@pytest.mark.pascal
def test_three_p4_draft_and_batch_with_the_same_bits_and_start_again_without_tracing(on_cards):
    on_cards("p4,p4,p4", "drafts")
    on_cards("p4,p4,p4", "warm_start", switches=["--reverse", "--races", "--lazy"])


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="its XLA compiles for the first card alone")
def test_unlike_cards_in_one_process_and_a_server(on_cards):
    on_cards("p4,3090", "unlike", "server", "products IQ3_XXS", "bits Q6_K BF16")


def test_random_kernels_as_ptx_and_products_and_latent_attention_on_tensor_cores(on_cards):
    on_cards(
        "3090", "kernels", "products IQ4_NL", "bits Q2_K Q2_0 IQ3_XXS", "architectures more/deepseek2-v3-f32"
    )


def test_expert_shards_and_wide_windows(on_cards):
    on_cards("3090,3090", "shards", "wide")


def test_where_an_expert_runs_changes_no_bit(on_cards):
    on_cards("3090,3090", "placements quantized 1 256")


def test_kv_on_the_host_changes_no_bit(on_cards):
    on_cards("p4,p4", "host_kv", switches=["--races", "--lazy"])


def test_kv_on_the_host_changes_no_bit_of_a_wide_window(on_cards):
    on_cards("3090", "wide_host_kv", switches=["--races", "--lazy"])

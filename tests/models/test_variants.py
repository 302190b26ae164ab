"""Files as they really come."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from bench.synthetic import matrices
from pallas_kernels.quant.formats import FORMATS
from strata_jax import Config, StrataError
from strata_jax.models.registry import read_model
from strata_jax.planning.planner import read_weights
from strata_jax.weights.model_file import ModelFile
from tests.support import tiny
from tests.support.common import DATA
from tests.support.comparisons import WANT, leaves, logits
from tests.support.variants import LAST, VARIANTS, start, values

pytestmark = pytest.mark.usefixtures("unoptimized")

RUN_BY_ENGINES = "granitemoe", "qwen35", "qwen4exp", "quantized"  # in `test_models.py`


def read(keys, arrays, **options):
    present = {key: value for key, value in keys.items() if value is not None}
    return read_model(ModelFile(Path("model.gguf"), present, arrays), **options)


@pytest.mark.parametrize("name", [name for name in tiny.SHAPES if name not in RUN_BY_ENGINES])
def test_native_kernels_match_llama_cpp(name):
    np.testing.assert_allclose(logits(read(*start(name))), WANT[name], atol=5e-4)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_matches_llama_cpp(name):
    want = np.load(DATA / "variant_logits.npz")[name]
    model = read(*VARIANTS[name](), obeys_yarn_truncate=False)
    np.testing.assert_allclose(logits(model)[-LAST:], want, atol=5e-4)


def test_the_ramp_of_yarn_is_unrounded_where_the_file_asks_unless_the_config_forbids(tmp_path, model):
    def frequencies(path, **keys):
        return read_weights(Config(model=path, **keys))[1].blocks[0].mixer.rope.frequencies

    asking = tiny.write(tmp_path / "asking.gguf", *VARIANTS["unrounded_yarn"]())
    rounded = frequencies(model("gpt-oss"))
    assert frequencies(asking, yarn_truncate="always") == rounded
    # The pair that turns once in the original context: 5.98.
    end = 16 * np.log(64 / (2 * np.pi)) / np.log(500)
    slowing = np.divide(frequencies(asking), 500 ** -(np.arange(16) / 16))
    np.testing.assert_allclose(slowing, 1 - 7 / 8 * np.minimum(np.arange(16) / end, 1), rtol=1e-5)


def yarn_rope(name, **keys):
    own = {f"rope.scaling.yarn_{key}": value for key, value in keys.items()}
    return read(*start(name, **own)).blocks[0].mixer.rope


@pytest.mark.parametrize(
    ("keys", "first", "last", "spared"),
    [
        # In the original context, pair 2.41 turns four times, 4.19 twice, and 5.98 once.
        ({"beta_fast": 4.0}, 2, 6, 1),
        ({"beta_slow": 2.0}, 0, 5, 1),
        ({"beta_fast": 4.0, "beta_slow": 2.0, "truncate": False}, 2.4065, 4.1911, 1),
        ({"ext_factor": 0.25}, 0, 6, 0.25),
        ({"ext_factor": -1.0, "beta_fast": 0.0}, 0, 6, 1),
    ],
)
def test_the_ramp_of_yarn_is_the_files(keys, first, last, spared):
    slowing = np.divide(yarn_rope("gpt-oss", **keys).frequencies, 500 ** -(np.arange(16) / 16))
    kept = spared * np.interp(np.arange(16), [first, last], [1, 0])
    np.testing.assert_allclose(slowing, kept + (1 - kept) / 8, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "stated", "magnitude"),
    [
        ("qwen2", 1.25, 1.25),
        ("qwen2", 0.8782488562869419, 1),  # DeepSeek-R1-0528-Qwen3-8B's, which cancels YaRN's own
        ("deepseek2", 1.25, 1.25),
    ],
)
def test_the_magnitude_of_yarn_is_the_files(name, stated, magnitude):
    assert yarn_rope(name, attn_factor=stated).magnitude == pytest.approx(magnitude)


@pytest.mark.parametrize("key", ["rope.scaling.alpha", "attention.clamp_kqv", "attn_logit_softcapping"])
def test_a_setting_that_is_not_applied_is_refused(key):
    with pytest.raises(StrataError, match=f"sets llama.{key}, which is not supported"):
        read(*start("llama", **{key: 8.0}))


@pytest.mark.parametrize("axis", [0, -2, -1])
def test_axes_of_length_one_change_nothing(axis):
    keys, arrays = start("qwen4exp")
    wider = {name: tiny.as_f32(np.expand_dims(values(array), axis)) for name, array in arrays.items()}
    for got, want in zip(leaves(read(keys, wider)), leaves(read(keys, arrays)), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_scale_of_merged_experts_covers_both_halves():
    keys, arrays = start("gemma4")
    name, scale = "blk.0.ffn_gate_up_exps", np.linspace(0.5, 1.5, 8, dtype=np.float32)
    folded = arrays | {f"{name}.weight": tiny.as_f32(values(arrays[f"{name}.weight"]) * scale[:, None, None])}
    got = logits(read(keys, arrays | {f"{name}.scale": tiny.as_f32(scale)}))
    np.testing.assert_allclose(got, logits(read(keys, folded)), atol=5e-5)


def test_a_merged_bias_is_cut_as_its_matrix_is():
    keys, arrays = start("qwen2")
    merged = dict(arrays)
    for ending in ("weight", "bias"):
        parts = [values(merged.pop(f"blk.0.attn_{part}.{ending}")) for part in "qkv"]
        merged[f"blk.0.attn_qkv.{ending}"] = tiny.as_f32(np.concatenate(parts))
    for got, want in zip(leaves(read(keys, merged)), leaves(read(keys, arrays)), strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_plain_query_projection_is_the_two_of_low_rank_in_one():
    """Were the norm between them left out. With a huge epsilon it only divides."""
    keys, arrays = start("deepseek2")
    full = read(keys, arrays).blocks[0]
    norm = full.mixer.q_norm.replace(epsilon=1e8, weight=np.full(48, 1e4, np.float32))
    low = full.replace(mixer=full.mixer.replace(q_norm=norm))
    down, _, up = (values(arrays.pop(f"blk.0.attn_q_{part}.weight")) for part in ("a", "a_norm", "b"))
    lite = read(keys, arrays | {"blk.0.attn_q.weight": tiny.as_f32(up @ down)})
    want = logits(dataclasses.replace(lite, blocks=(low, *lite.blocks[1:])))
    np.testing.assert_allclose(logits(lite), want, atol=5e-5)


def test_a_quantized_early_deepseek_is_split_into_its_heads():
    keys, arrays = VARIANTS["early_deepseek"]()
    whole = tiny.random_blocks("Q8_0", *arrays["blk.0.attn_kv_b.weight"].shape)
    mixer = read(keys, arrays | {"blk.0.attn_kv_b.weight": whole}).blocks[0].mixer
    got = np.concatenate([mixer.to_latent.dequantize().swapaxes(1, 2), mixer.to_value.dequantize()], axis=1)
    np.testing.assert_allclose(got.reshape(whole.shape), whole.dequantize(), rtol=2**-11, atol=1e-7)


@pytest.mark.parametrize(
    ("layers", "vocabulary", "sigmoid"), [(47, 154880, True), (47, 320, False), (2, 154880, False)]
)
def test_glm_is_known_by_its_sizes_where_no_key_names_its_router(layers, vocabulary, sigmoid):
    def hollow(rng, name, shape, gain):
        return matrices.hollow(FORMATS["F16"], shape)

    shape = dataclasses.replace(tiny.SHAPES["deepseek2"], layers=layers, vocabulary=vocabulary, matrix=hollow)
    model = read(tiny.metadata(shape) | {"deepseek2.expert_gating_func": None}, tiny.tensors(shape))
    assert model.blocks[1].ffn.router.spec.sigmoid == sigmoid


def test_vision_tensors_are_skipped_with_a_note(load, tmp_path):
    senses = dict.fromkeys(["v.blk.0.attn_q.weight", "mm.0.weight"], tiny.as_f32(np.ones((2, 2))))
    engine = load(tiny.build(tmp_path / "seeing.gguf", "llama", arrays=senses), strict=True)
    notes = engine.generate([1], max_tokens=1).effective.notes
    assert [note.partition(" tensors")[0] for note in notes] == ["2 vision or audio"]


ONE = tiny.as_f32(np.ones(1))


@pytest.mark.parametrize(
    ("name", "keys", "arrays", "message"),
    [
        ("qwen35moe", {}, {"blk.0.ssm_dt": ONE}, "Ollama's own layout .it has the tensor blk.0.ssm_dt"),
        ("qwen35moe", {}, {"mtp.fc.weight": ONE, "v.patch_embd.weight": ONE}, "Ollama's"),
        ("gemma4", {"attention.shared_kv_layers": 1}, {}, "E-series"),
        ("gemma4", {"embedding_length_per_layer_input": 8}, {}, "E-series"),
        ("gemma4", {"attention.sliding_window_pattern": [True]}, {}, "not true or false"),
        ("gpt-oss", {"attention.sliding_window": 0}, {}, "sliding_window = 0"),
        ("gpt-oss", {"rope.freq_base": 1.0}, {}, "must be above 1"),
        ("deepseek2", {"attention.temperature_scale": 0.1}, {}, "temperature_scale"),
        ("deepseek2", {"expert_gating_func": 3}, {}, "expert_gating_func 3"),
        ("deepseek2", {"expert_group_count": 3}, {}, "1 of 3 equal groups"),
        ("deepseek2", {"expert_group_count": 4}, {}, "cannot use 3 of 8 experts"),
        ("gemma4", {}, {"rope_freqs.weight": None}, "lacks the tensor rope_freqs"),
        ("qwen3", {"attention.causal": False}, {}, "not causal"),
        ("qwen3", {}, {"token_embd.scale": ONE}, "tensor token_embd.scale"),
        ("qwen3moe", {}, {"blk.0.ffn_up_exps.scale": ONE}, r"ffn_up_exps.scale of shape \(1,\)"),
    ],
)
def test_what_cannot_be_run_as_it_was_meant_is_refused(name, keys, arrays, message):
    keys, usual = start(name, **keys)
    with pytest.raises(StrataError, match=message):
        read(keys, {key: array for key, array in (usual | arrays).items() if array})


def test_keys_that_are_not_the_architectures_own():
    keys, arrays = start("qwen3")
    with pytest.raises(StrataError, match="rotated"):
        read(keys | {"prism.hadamard.version": 1}, arrays)

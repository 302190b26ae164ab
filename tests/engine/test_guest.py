"""Living in a host program: its JAX settings change nothing of ours, and we change nothing of its."""

import contextlib
import json
import os
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import strata_jax
from tests.support.common import SMALL, command
from tests.support.host_program import OPTIONS, PROMPT
from tests.support.jax_config import for_the_process
from tests.support.starts import FORKS

pytestmark = pytest.mark.newest

LEFT_ALONE = {
    "jax_disable_most_optimizations",  # a flag of the compiler's, which docs/scheduling.md lists
    "jax_use_simplified_jaxpr_constants",  # JAX reads it as it is imported, and fails if it changes
    "jax_transfer_guard",  # it stands for the other three
    # JAX's experiments and internals, and its checks that have no public context manager.
    "check_vma",
    "eager_constant_folding",
    "jax_check_static_indices",
    "jax_compilation_cache_check_contents",
    "jax_compilation_cache_expect_pgle",
    "jax_error_checking_behavior_divide",
    "jax_error_checking_behavior_nan",
    "jax_error_checking_behavior_oob",
    "jax_refs_to_pins",
    "jax_scan3",
    "jax_to_pallas",
    # These only make the test slow or loud.
    "jax_enable_compilation_cache",
    "jax_compilation_cache_include_metadata_in_key",
    "jax_log_compiles",
    "jax_explain_cache_misses",
    "jax_logging_level",
}


def other_settings():
    """Another value for every switch and choice that this JAX has."""
    changed = {"jax_default_device": jax.devices()[3], "jax_random_seed_offset": 5}
    for name, value in jax.config.values.items():
        kind, _, details = jax.config.meta[name]
        if isinstance(value, bool):
            changed[name] = not value
        elif kind in ("enum", "enum_class"):
            choices = details["enum_values"] if kind == "enum" else type(value)
            changed[name] = [choice for choice in choices if choice != value][-1]
    return {name: value for name, value in changed.items() if name not in LEFT_ALONE}


@contextlib.contextmanager
def usual_context_managers():
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.threefry_partitionable(False),
        jax.enable_x64(True),
        jax.default_device(jax.devices()[3]),
        jax.transfer_guard("disallow_explicit"),
        jax.debug_infs(True),
        jax.disable_jit(),
    ):
        yield


SURROUNDINGS = {
    "every setting": lambda: for_the_process(other_settings()),
    "context managers": usual_context_managers,
    "an automatic mesh": lambda: jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Auto,))),
    "an explicit mesh": lambda: jax.set_mesh(jax.make_mesh((4,), ("expert",), (AxisType.Explicit,))),
}
ENGINES = {
    "xla": ("llama", {"kernels": "xla"}),
    "threads": ("granitemoe", {"devices": 2, "expert_cache": 2, "adapt": "async"}),
}


def answer(path, keys, surroundings):
    try:
        with surroundings():
            before = jax.config.values
            with strata_jax.load(path, **SMALL | keys) as engine:
                result, logprobs = engine.generate(PROMPT, **OPTIONS), engine.logprobs(PROMPT)
            changed = {name for name, value in jax.config.values.items() if value != before[name]}
            assert changed <= {"jax_compilation_cache_dir"}, changed
    except Exception as error:
        return repr(error)
    return result.token_ids, result.logprobs, result.effective.notes, np.asarray(logprobs).tolist()


def answers_in_all_surroundings(paths):
    jax.config.update("jax_disable_most_optimizations", True)  # for speed
    jax.config.update("jax_num_cpu_devices", 4)
    return {
        (kind, name): answer(paths[kind], keys, surroundings)
        for kind, (_, keys) in ENGINES.items()
        for name, surroundings in ({"plain": contextlib.nullcontext} | SURROUNDINGS).items()
    }


@pytest.fixture(scope="module")
def answers(model):
    """From a new process, which has no programs that other tests compiled with other flags."""
    paths = {kind: model(name) for kind, (name, _) in ENGINES.items()}
    with ProcessPoolExecutor(1, FORKS) as process:
        return process.submit(answers_in_all_surroundings, paths).result()


@pytest.mark.parametrize("surroundings", SURROUNDINGS)
@pytest.mark.parametrize("kind", ENGINES)
def test_no_setting_of_jax_changes_an_answer(answers, kind, surroundings):
    assert len(answers[kind, "plain"][0]) == OPTIONS["max_tokens"]
    assert answers[kind, surroundings] == answers[kind, "plain"]


def test_a_model_loads_and_answers_while_the_host_is_tracing(load):
    def tokens():
        return load("llama").generate(PROMPT, **OPTIONS).token_ids

    assert jax.jit(lambda: jnp.array(tokens()))().tolist() == tokens()


@pytest.mark.filterwarnings("error")
def test_the_users_callbacks_have_the_users_settings(load):
    seen = set()

    class Drafter:
        def propose(self, tokens, limit):
            seen.add(("drafter", jnp.zeros(1).dtype.name))
            return []

    def widen(tokens, logits):
        seen.add(("processor", jnp.zeros(1).dtype.name))
        return logits + jnp.zeros(logits.shape)

    engine = load("llama", draft=Drafter())
    want = engine.generate(PROMPT, **OPTIONS).token_ids
    seen.clear()
    with for_the_process({"jax_enable_x64": True}):
        assert engine.generate(PROMPT, **OPTIONS, logits_processor=widen).token_ids == want
    assert seen == {("drafter", "float64"), ("processor", "float64")}


@pytest.fixture(scope="module")
def host(model, tmp_path_factory):
    """What `host_program.py` reports, under settings that come from the environment."""
    variables = {
        "JAX_ENABLE_X64": "1",
        "JAX_NUMPY_DTYPE_PROMOTION": "strict",
        "JAX_NUMPY_RANK_PROMOTION": "raise",
        "JAX_DEFAULT_PRNG_IMPL": "rbg",
        "JAX_TRANSFER_GUARD": "disallow",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "7",
    }
    folder = tmp_path_factory.mktemp("host")
    code, out, err = command("tests.support.host_program", model("llama"), folder, env=os.environ | variables)
    assert code == 0 and "Traceback" not in err, err
    assert not list(folder.iterdir())
    return {name: value for line in out.splitlines() for name, value in json.loads(line).items()}


def test_no_variable_of_jax_changes_an_answer(host, load):
    result = load("llama").generate(PROMPT, **OPTIONS)
    assert host["answer"] == [result.token_ids, result.logprobs]


def test_only_the_documented_defaults_are_set(host):
    assert sorted(host["changed"]) == ["jax_compilation_cache_dir", "jax_num_cpu_devices"]


def test_a_forked_child_is_told_to_spawn(host):
    for name, outcome in (host["inherited"] | {"late load": host["late load"]}).items():
        assert outcome.startswith("StrataError") and "spawn" in outcome, name


def test_a_forked_child_ends_and_leaves_the_parent_unharmed(host):
    assert [code for name, code in host.items() if name.startswith("exit")] == [0] * 3
    assert host["close"] == "it ran"
    tokens, streamed = host["answer"][0], host["parent's stream"]
    assert streamed[: len(tokens)] == tokens and len(streamed) == 100 + 1  # the last step has the result

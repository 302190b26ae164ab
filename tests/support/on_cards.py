"""What `test_emulated.py` runs in a process that has cards.

Usage: `python -m tests.support.on_cards FIXTURES SCENARIO WORD...`.
"""

import collections
import contextlib
import itertools
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import strata_jax
from pallas_kernels.backend import card
from pallas_kernels.quant.formats import FORMATS
from strata_jax.api.generation import results
from strata_jax.api.options import Options
from strata_jax.kernels import cases, choice
from strata_jax.kernels.experts import FETCH_ROWS
from strata_jax.kernels.host_kv import KVCounts
from strata_jax.kernels.native import library
from strata_jax.residency import remembered
from strata_jax.runtime.stage import Stage
from tests.support import exactness, expert_bits, random_kernels, served, tiny
from tests.support.common import failing_reads, memory_of, stages_of

GREEDY = {"max_tokens": 32, "ignore_eos": True}


def load(name, **keys):
    """With F32 caches, as llama.cpp's results have, and about ten resident experts. A notice is an error."""
    usual = {"platform": "gpu", "context": 192, "prefill_chunk": 64, "kv": "f32", "strict": True}
    usual["yarn_truncate"] = "always"  # as in llama.cpp
    usual["expert_cache"] = 10
    return strata_jax.load(FIXTURES / f"{name}.gguf", **usual | keys)


def recorded(name):
    return np.load(FIXTURES / f"{name}.npz")


def check_ran_on_cards(result):
    cards = [jax.devices()[number] for number in result.effective.devices]
    kernels = dict.fromkeys("pallas" if choice.capability_of(each) >= 80 else "ptx" for each in cards)
    assert (result.effective.platform, result.effective.kernels) == ("gpu", "+".join(kernels))
    assert not result.effective.notes
    assert result.counters.expert_hits and result.counters.expert_misses


def greedy(name, **keys):
    with load(name, **keys) as engine:
        result = engine.generate(recorded(name)["tokens"], **GREEDY)
    check_ran_on_cards(result)
    assert result.token_ids == recorded(name)["greedy_tokens"].tolist(), name
    return result


def architectures(*names):
    for name in names:
        greedy(name)


def drafts(name="qwen4exp-f32"):
    """Drafts and guesses that hold, and ones that do not, change no bit. Nor do a batch and a shared prefix."""
    eager = {"spec": 3, "spec_min_p": 0, "guess": "always"}
    serial, by_mtp = greedy(name, draft="none"), greedy(name, draft="mtp", **eager)
    prompt = recorded(name)["tokens"].tolist()
    replay = exactness.Replay(prompt + serial.token_ids, lambda position: position % 5)
    replayed = greedy(name, draft=replay, **eager)
    for result in (by_mtp, replayed):
        assert result.logprobs == serial.logprobs and 0 < result.counters.accepted < result.counters.drafted
    assert 0 < replayed.counters.guesses_held < replayed.counters.guesses
    with load(name, draft="none") as engine:
        alone = engine.generate(prompt[:70], **GREEDY)
        together = engine.generate_batch([prompt, prompt[:70]], **GREEDY)
    assert list(map(exactness.said, together)) == list(map(exactness.said, [serial, alone]))
    assert together[0].reused_tokens


def warm_start(name="qwen4exp-f32"):
    """After `drafts` or another that ran this model: no kernel, stage or check is traced."""
    traced = collections.Counter()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, fun_name="", **__: traced.update([fun_name] * event.endswith("trace_duration"))
    )
    greedy(name, draft="mtp", spec=3, spec_min_p=0, guess="always")
    assert traced and not card._compiled, traced
    assert not [name for name in traced if name.startswith("kept_") or name == "_linear"], traced


def unlike(name="granitemoe-f32"):
    assert len({each.device_kind for each in jax.devices()}) == 2
    for order in ([0, 1], [1, 0]):
        assert greedy(name, devices=order).effective.devices == order


def shards(name="granitemoe-f32"):
    greedy(name, expert_shards=2)


def check_read_error(engine):
    """A window's misses come by the mailbox, which can only answer with NaNs."""
    want = engine.generate([7], max_tokens=2)
    with (
        failing_reads(memory_of(engine).ram._tier),
        pytest.raises(strata_jax.StrataError, match="cannot read"),
    ):
        engine.generate([9], max_tokens=8, ignore_eos=True)
    assert exactness.said(engine.generate([7], max_tokens=2)) == exactness.said(want)


def placements(name="quantized", splits="1", chunk="64", part="10"):
    """No count of resident experts, swap, split or disk changes a bit. A chunk of 256 also uploads its misses."""
    prompt, answers = np.resize(tiny.PROMPT, int(chunk) - 9), []
    keys = {
        "platform": "gpu",
        "context": 320,
        "prefill_chunk": chunk,
        "draft": "none",
        "slots": 1,
        "strict": True,
    }
    arms = [({"expert_cache": "all"}, "hits"), ({"expert_cache": 0}, "misses")]
    arms += [
        ({"expert_cache": part, "adapt": "off"}, "hits misses"),
        ({"expert_cache": part}, "hits misses swaps"),
        ({"expert_cache": part, "expert_ram": 0}, "hits misses swaps"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = FIXTURES / f"{name}.gguf"
        if name in tiny.SHAPES:
            path = tiny.build(
                Path(folder) / path.name, name, {f"{tiny.SHAPES[name].arch}.context_length": 512}
            )
        for split, (own, counted) in [("none", arms[0]), *itertools.product(splits.split(","), arms)]:
            shutil.rmtree(
                remembered.cache_folder("experts"), ignore_errors=True
            )  # or no swap might be left to make
            layout = {"devices": 1} if split == "none" else {"split": split}
            with strata_jax.load(path, **keys | layout | own) as engine:
                before = library.host_work()[1]
                result = engine.generate(prompt, max_tokens=20, ignore_eos=True, temperature=1, seed=0)
                if "expert_ram" in own:
                    check_read_error(engine)
            assert bool(result.counters.disk_rereads) == ("expert_ram" in own)
            counts = {kind: result.counters[f"expert_{kind}"] for kind in ("hits", "misses", "swaps")}
            print(split, own, counts, flush=True)
            assert (library.host_work()[1] > before) == (int(chunk) >= FETCH_ROWS and "misses" in counted)
            assert list(filter(counts.get, counts)) == counted.split()
            assert result.effective.exact_experts and not result.effective.notes
            answers.append(exactness.said(result))
    assert all(said == answers[0] for said in answers) and len(set(answers[0][0])) > 5


def wide(name="qwen4exp-f32"):
    """Ten sequences share a window of 64 rows, each with settings of its own and the bits that it has alone."""
    prompts = [recorded(name)["tokens"][i : 2 * i + 1].tolist() for i in range(10)]
    each = [{"max_tokens": 20, "ignore_eos": True} | exactness.SAMPLING[i % 4] for i in range(len(prompts))]
    with load(name, devices=1, draft="none", slots=len(prompts), prefix_cache=0) as engine:
        alone = [engine.generate(prompt, **own) for prompt, own in zip(prompts, each, strict=True)]
        with mock.patch.object(Stage, "run", autospec=True, side_effect=Stage.run) as run:
            generations = [
                engine._generation(p, Options(**own)) for p, own in zip(prompts, each, strict=True)
            ]
            together = results(engine._runtime, generations)
    rows = [call.args[3] for call in run.call_args_list]
    assert any(not each.prefill and each.on_host.count > 8 for each in rows)
    assert list(map(exactness.said, together)) == list(map(exactness.said, alone))


@contextlib.contextmanager
def sparse_model(name):
    """Yields a tiny model whose context exceeds its least `kv_resident`, which is 160."""
    with tempfile.TemporaryDirectory() as folder:
        yield tiny.build(Path(folder) / "model.gguf", name)


def load_sparse(path, count, **keys):
    usual = {"platform": "gpu", "context": 320, "prefill_chunk": 64, "expert_cache": "all", "strict": True}
    return strata_jax.load(path, kv_resident=count, **usual | keys)


def check_moved_blocks(engine, count):
    counts = KVCounts.total(stage.kv_counts() for stage in stages_of(engine))
    print(f"kv_resident {count}: {counts}", flush=True)
    assert str(engine.plan.kv_resident) == count and bool(engine.plan.host_kv_bytes) == (count != "all")
    assert not any(counts) if count == "all" else counts.fetched > counts.evicted >= counts.refetched > 0


def host_kv(kv="int8", counts="160", name="qwen4exp"):
    """No `kv_resident` changes a bit, of answers or of state.

    Drafts are rejected up to the context's end, a second prompt takes the first one's pages, those are loaded back, and
    a conversation goes on under the next setting.
    """
    first, second = np.random.default_rng(0).integers(0, 256, (2, 280)).tolist()
    sampled = {"ignore_eos": True, "temperature": 1, "seed": 0}
    keys = {"kv": kv, "slots": 1, "spec": 3, "spec_min_p": 0}
    keys |= {"draft": "mtp", "guess": "always"} if tiny.SHAPES[name].mtp and jax.device_count() > 1 else {}
    said, states = [], []
    with sparse_model(name) as path:
        saved = path.with_name("chat")
        for count in [*counts.split(","), "all"]:
            with load_sparse(path, count, **keys) as engine:
                answers = [engine.generate(first, max_tokens=40, **sampled)]
                answers.append(engine.generate(second, max_tokens=8, **sampled))
                again, state = exactness.run_and_export(engine, first, max_tokens=8, **sampled)
                assert again.counters.pages_loaded and again.token_ids == answers[0].token_ids[:8]
                assert "draft" not in keys or answers[0].counters.accepted < answers[0].counters.drafted
                if not said:
                    chat = engine.chat(max_tokens=4, **sampled)
                    chat.send("Who wrote it? " * 6)
                    chat.save(saved)
                answers.append(engine.load_chat(saved).send("When?"))
                assert answers[-1].reused_tokens > 64 and not answers[-1].effective.notes
                check_moved_blocks(engine, count)
            said.append(list(map(exactness.said, [again, *answers])))
            states.append(state)
    for answers, state in zip(said, states, strict=True):
        assert answers == said[-1] and len(set(answers[1][0])) > 5
        np.testing.assert_equal(state, states[-1])


def wide_host_kv(kv="int8"):
    """Ten sequences, which share a prefix and a window of 64 rows, see more together than the least cache holds."""
    rng, said = np.random.default_rng(0), []
    prefix = rng.integers(0, 256, 64).tolist()
    prompts = [prefix + rng.integers(0, 256, 20 + i).tolist() for i in range(10)]
    with sparse_model("qwen4exp") as path:
        for count in ("160", "all"):
            with (
                load_sparse(path, count, kv=kv, slots=len(prompts), draft="none") as engine,
                mock.patch.object(Stage, "run", autospec=True, side_effect=Stage.run) as run,
            ):
                answers = engine.generate_batch(prompts, max_tokens=14, ignore_eos=True)
                check_moved_blocks(engine, count)
            rows = [call.args[3] for call in run.call_args_list]
            assert any(not each.prefill and each.on_host.count > 8 for each in rows)
            assert any(answer.reused_tokens for answer in answers)
            said.append(list(map(exactness.said, answers)))
    assert said[0] == said[1]


def bits(*names):
    """Experts give the reference's bits. `all` is every storage type, with every activation, in every program."""
    own = choice.pallas_kernels(choice.capability_of(jax.devices()[0]))
    every = itertools.product(FORMATS, expert_bits.ACTIVATIONS) if names == ("all",) else None
    for name, activation in every or zip(names, itertools.cycle(expert_bits.ACTIVATIONS)):
        for program, fetched in [("window", False), ("wide", False), ("chunk", False), ("chunk", True)]:
            expert_bits.assert_bits(expert_bits.case_of(name, activation, program, fetched=fetched), own)


def server(name="granitemoe-f32"):
    with load(name, kv="int8") as engine, served.serving(engine) as clients:
        want = engine.generate("Hello there", raw=True, max_tokens=8)
        asked = {"model": "any", "prompt": "Hello there", "max_tokens": 8, "temperature": 0}
        chunks = clients.openai.completions.create(**asked, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == want.text
    check_ran_on_cards(want)


def products(*names):
    own = choice.pallas_kernels(choice.capability_of(jax.devices()[0]))
    for name in names:
        window, chunk = cases.linear_cases(FORMATS[name], heights=[44])
        assert window.error(own) < 5e-6 and chunk.error(own) < (2.0**-10 if own.tuning.tensor_cores else 5e-6)


def kernels(count="12"):
    """The random ones, through NVRTC and the card's half of the prelude."""
    tensor_cores = choice.capability_of(jax.devices()[0]) >= 80
    for seed in range(100, 100 + int(count)):
        random_kernels.check(seed, card.Card(), tensor_cores=tensor_cores)


if __name__ == "__main__":
    _, folder, *scenarios = sys.argv
    FIXTURES = Path(folder)
    for scenario, *words in map(str.split, scenarios):
        with (
            tempfile.TemporaryDirectory() as hot,
            mock.patch.object(remembered, "cache_folder", Path(hot).joinpath),
        ):
            globals()[scenario](*words)
        print(f"passed: {scenario}", flush=True)

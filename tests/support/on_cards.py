"""What `test_emulated.py` runs in a process that has cards.

Usage: `python -m tests.support.on_cards FIXTURES SCENARIO WORD...`.
"""

import collections
import itertools
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import strata_jax
from pallas_kernels.backend import card
from pallas_kernels.quant.formats import FORMATS
from strata_jax.api.generation import results
from strata_jax.api.options import Options
from strata_jax.kernels import cases, choice
from strata_jax.kernels.experts import FETCH_ROWS
from strata_jax.kernels.native import library
from strata_jax.residency import remembered
from strata_jax.runtime.stage import Stage
from tests.support import exactness, expert_bits, random_kernels, served, tiny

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


def placements(name="quantized", splits="1", chunk="64", part="10"):
    """No count of resident experts, no swap and no split changes a bit. A chunk of 256 also uploads its misses."""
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

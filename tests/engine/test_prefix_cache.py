import datetime
import types

import pytest

from strata_jax.text import template
from tests.support import storm, tiny
from tests.support.common import runner_of
from tests.support.exactness import said

SYSTEM = "Answer in few words. " * 7
OPTIONS = {"max_tokens": 5, "logits_processor": storm.letters_only}
MODELS = {"granitemoe": {}, "qwen4exp": {"devices": 2}}  # as in the storm, whose programs these share


@pytest.fixture
def load(load):
    return lambda name, **keys: load(name, context=storm.CONTEXT, slots=3, **MODELS.get(name, {}) | keys)


def asking(question):
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]


@pytest.mark.parametrize("name", MODELS)
def test_a_system_prompt_is_read_once_for_requests_batches_and_chats(load, name):
    questions = [f"{word} " * 18 for word in ("who", "how", "why", "but")]  # too long for a mark near the end
    plain = load(name, prefix_cache=0)
    want = [plain.generate(asking(question), **OPTIONS) for question in questions]
    system = plain.render(asking("x")).index(tiny.IM_END) + 1
    assert system > 100 and not any(result.reused_tokens for result in want)

    def each(engine):
        return [engine.generate(asking(question), **OPTIONS) for question in questions]

    def together(engine):
        return engine.generate_batch(map(asking, questions), **OPTIONS)

    def chats(engine):
        return [engine.chat(SYSTEM, **OPTIONS).send(question) for question in questions]

    for ask in (each, together, chats):
        first, *later = got = ask(load(name))
        assert list(map(said, got)) == list(map(said, want))
        assert first.reused_tokens == 0 and all(result.reused_tokens >= system for result in later)
        read = sum(span.rows for span in later[0].timeline.spans if (span.kind, span.stage) == ("prefill", 0))
        assert read == later[0].prompt_tokens - 1 - later[0].reused_tokens


def test_a_hybrid_reuses_bare_ids_and_learns_where_requests_part(load):
    engine, shared = load("qwen4exp"), storm.SYSTEM[:130]
    assert engine.generate([*shared, 1, 2], max_tokens=1).reused_tokens == 0
    assert engine.generate([*shared, 3, 4], max_tokens=1).reused_tokens >= len(shared) - 64
    engine = load("qwen4exp")
    assert [engine.generate(shared + [i] * 100, max_tokens=1).reused_tokens for i in range(3)] == [0, 0, 130]


def test_a_date_in_the_template_gives_one_answer_with_or_without_another_request(load, tmp_path, monkeypatch):
    keys = {"tokenizer.chat_template": "{{ strftime_now('%d') }}" + tiny.TEMPLATE}
    path = tiny.build(tmp_path / "dated.gguf", "granitemoe", keys)

    def on(day):
        clock = types.SimpleNamespace(now=lambda: datetime.datetime(2026, 1, day))
        monkeypatch.setattr(template, "datetime", types.SimpleNamespace(datetime=clock))

    def last_answer(between):
        engine = load(path)
        chat = engine.chat(**OPTIONS)
        for day, text in [(11, "one"), (11, "two"), (22, "three")]:
            on(day)
            result = chat.send(text)
        assert result.reused_tokens < 3
        between(engine)
        return said(chat.send("four"))

    assert last_answer(lambda engine: engine.generate("x")) == last_answer(lambda _: None)


def test_a_long_chat_on_a_hybrid_keeps_a_fixed_number_of_states_and_still_rewinds(load):
    engine = load("qwen4exp")
    chat, offloaded = engine.chat(**OPTIONS), runner_of(engine).pipeline.host_caches[0]
    answers = [said(chat.send("a", max_tokens=1)) for _ in range(10)]
    engine.generate([1], max_tokens=1)  # which comes after the last turn's copies
    states = sum(any(key.endswith("memory") for key in saved) for saved in offloaded.items.values())
    assert states == 14  # of the 20 that were made: two for each slot, and eight to spare
    chat.rewind(9)
    again = chat.send("a", max_tokens=1)
    assert said(again) == answers[1] and again.counters.replayed

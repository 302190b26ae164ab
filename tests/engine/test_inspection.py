import jax.numpy as jnp
import numpy as np
import pytest

from strata_jax import Ablate, Steer, StrataError
from tests.support import tiny
from tests.support.common import loop_of, runner_of

PROMPT = tiny.PROMPT[:37].tolist()
CONTINUATIONS = [[5], tiny.PROMPT[40:].tolist(), "the end", np.array([7, 8])]
MESSAGES = [{"role": "user", "content": "hi"}]
INTERVENE = [Steer(1, np.linspace(-1, 1, 64)), Ablate(0, [0, 3])]


def summed_logprobs(engine, prompt, continuations, **options):
    each = (engine.tokenizer.encode(c) if isinstance(c, str) else list(c) for c in continuations)
    return [float(np.asarray(engine.logprobs(prompt + ids, **options))[-len(ids) :].sum()) for ids in each]


@pytest.mark.parametrize(
    ("name", "keys", "intervene"),
    [
        ("granitemoe", {"prefix_cache": 0}, []),
        ("qwen4exp", {}, INTERVENE),
    ],
)
def test_score_reads_the_prompt_once(load, monkeypatch, name, keys, intervene):
    engine, positions = load(name, **keys), []
    want = summed_logprobs(engine, PROMPT, CONTINUATIONS, intervene=intervene)
    launch = runner_of(engine).launch

    def counting(batch):
        positions.extend(e.start + row for e in batch.entries for row in range(e.length))
        launch(batch)

    monkeypatch.setattr(runner_of(engine), "launch", counting)
    got = engine.score(PROMPT, CONTINUATIONS, intervene=intervene)
    assert got.shape == (len(want),) and got.tolist() == pytest.approx(want, abs=5e-4)
    # The last token's row scores each continuation's first.
    assert sorted(p for p in positions if p < len(PROMPT) - 1) == list(range(len(PROMPT) - 1))
    assert engine.score(PROMPT, CONTINUATIONS[1:2], intervene=intervene).tolist() == got.tolist()[1:2]


def test_score_reads_its_prompt_as_generate_does(load):
    engine = load("granitemoe")
    for prompt, options in [("hi", {}), ("hi", {"raw": True}), (MESSAGES, {"thinking": True}), ([3], {})]:
        want = summed_logprobs(engine, engine.render(prompt, **options), ["yes", "no"])
        assert engine.score(prompt, ["yes", "no"], **options).tolist() == pytest.approx(want, abs=5e-4)
    matrix = [[1, 2], [3, 4]]
    assert engine.score("hi", jnp.array(matrix)).tolist() == engine.score("hi", matrix).tolist()
    assert engine.score("hi", []).shape == (0,)


def test_a_continuation_gets_no_bos(load, tmp_path):
    engine = load(tiny.build(tmp_path / "bos.gguf", "granitemoe", {"tokenizer.ggml.add_bos_token": True}))
    assert engine.render("a", raw=True) == [tiny.BOS, *b"a"]
    assert engine.score("a", ["b"], raw=True).tolist() == engine.score("a", [[*b"b"]], raw=True).tolist()


@pytest.mark.parametrize(
    ("continuations", "message"),
    [
        ("yes", "continuations must be a list, not 'yes'"),
        (["a", ""], "continuation 1 is empty"),
        ([1, 2], "continuation 0: token ids must be a flat list"),
        ([[10**6]], "continuation 0: the token id 1000000 is outside"),
        ([[1] * 92], "continuation 0 have 129 tokens, but context is 128"),
        (range(10**30), "up to 65,536 continuations"),
    ],
)
def test_mistakes_in_a_score(load, continuations, message):
    with pytest.raises(StrataError, match=message):
        load("granitemoe").score(PROMPT, continuations)


@pytest.mark.parametrize("method", ["logits", "logprobs", "hidden_states", "routing"])
def test_inspection_takes_messages_and_batches(load, monkeypatch, method):
    engine, arrivals = load("granitemoe"), []

    def look(given):
        return getattr(engine, method)(given, intervene=INTERVENE)

    def plain(result):
        return np.asarray(getattr(result, "weights", result)).tolist()

    prompts, matrix = ["hi", MESSAGES, PROMPT, np.array([1])], tiny.PROMPT.reshape(3, 20)
    want = [plain(look(ids)) for ids in ([*b"hi"], engine.render(MESSAGES), PROMPT, [1])]
    assert plain(look(MESSAGES)) == want[1] and plain(getattr(engine, method)(PROMPT)) != want[2]
    rows, submit = [plain(look(row)) for row in matrix], loop_of(engine).submit
    monkeypatch.setattr(loop_of(engine), "submit", lambda each: (arrivals.append(len(each)), submit(each)))

    assert list(map(plain, look(prompts))) == want
    stacked = look(jnp.asarray(matrix))
    assert list(map(plain, stacked)) == rows and isinstance(stacked, list) == (method == "routing")
    assert isinstance(look(matrix.tolist()), list) and arrivals == [4, 3, 3]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.zeros((0, 3), int), "the batch is empty"),
        (["a", ""], "the prompt is empty"),
        (np.zeros((1, 1, 1), int), "flat list"),
        (np.broadcast_to(1, (10**12, 1)), "up to 65,536 prompts"),
        (np.broadcast_to(1, (1, 10**12)), "context is 128"),
    ],
)
def test_mistakes_in_a_batch(load, given, message):
    with pytest.raises(StrataError, match=message):
        load("granitemoe").logits(given)

import dataclasses

import jax
import numpy as np
import pytest

from strata_jax import Config, StrataError
from strata_jax.kernels.rows import Rows, Run
from strata_jax.models import draft_vocabulary
from strata_jax.models.draft_vocabulary import Shortlist, common_count
from strata_jax.models.registry import read_model
from strata_jax.planning.footprint import active_bytes, nbytes
from strata_jax.runtime.mtp import Backlog
from strata_jax.weights.model_file import open_gguf
from tests.support import exactness, mtp, tiny
from tests.support.common import runner_of

COUNT = 40
SPECIAL = list(range(tiny.END_OF_TEXT, tiny.END_THINK + 1))
COMMON = [*range(COUNT - len(SPECIAL)), *SPECIAL]
RARE = 201
PROMPT = [3, 150, 7, 99, 150, 5, 222, 1]
DRAFTS = {"draft": "mtp", "spec_min_p": 0}
OPTIONS = {"max_tokens": 24, "ignore_eos": True}


def drafter_of(engine):
    return runner_of(engine).mtp


@pytest.fixture(autouse=True)
def few_context_rows(monkeypatch):
    """Or they would hold all the rest of a tiny vocabulary."""
    monkeypatch.setattr(draft_vocabulary, "CONTEXT_ROWS", 8)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model, and a sidecar with an output matrix and a bias of its own, which makes it draft a rare token."""
    folder, rng = tmp_path_factory.mktemp("sidecar"), np.random.default_rng(0)
    shape = dataclasses.replace(tiny.SHAPES["qwen35moe"], layers=2)
    keys, arrays = tiny.metadata(shape), tiny.tensors(shape)
    bias = rng.standard_normal(tiny.VOCABULARY)
    bias[RARE] = 20
    own = {name: array for name, array in arrays.items() if name.startswith("blk.2.")}
    own |= {
        "output.weight": tiny.random_blocks("Q8_0", tiny.VOCABULARY, shape.d),
        "output.bias": tiny.as_f32(bias),
    }
    return tiny.write(folder / "main.gguf", keys, arrays), tiny.write(folder / "mtp.gguf", keys, own)


def test_a_draft_scores_the_common_tokens_and_the_contexts(load, files, compiles):
    path, sidecar = files
    whole = load(path, mtp=sidecar, draft_vocabulary="all", **DRAFTS)
    small = load(path, mtp=sidecar, draft_vocabulary=COUNT, **DRAFTS)
    assert (whole.effective.draft_vocabulary, small.effective.draft_vocabulary) == ("all", COUNT)
    for prompt, rare in [(PROMPT, [99, 150, 222]), ([RARE, *PROMPT], [99, 150, RARE, 222])]:
        (want,), proposed = mtp.drafts(whole, prompt, 1)
        assert proposed == [RARE]
        before = len(compiles)
        (got,), proposed = mtp.drafts(small, prompt, 1)
        scored = COMMON + rare
        np.testing.assert_allclose(got[: len(scored)], want[scored], atol=1e-5)
        assert (got[len(scored) :] == -np.inf).all()
        assert proposed == [scored[want[scored].argmax()]] and (proposed == [RARE]) == (RARE in prompt)
    assert len(compiles) == before  # for other tokens, and more of them


def test_the_scheduler_hears_how_long_drafts_take(load, files):
    engine = load(files[0], mtp=files[1], **DRAFTS)
    engine.generate(PROMPT, **OPTIONS)
    source = drafter_of(engine).source
    assert 0 < engine._runtime._loop.scheduler._costs.draft(source) != source.cost


def test_a_drafts_cost_is_what_it_reads(load, files, monkeypatch):
    monkeypatch.setattr("strata_jax.runtime.mtp._LAUNCH_S", 0)
    model = read_model(*map(open_gguf, files))
    window = sum(map(active_bytes, model.blocks)) + nbytes(model.head)
    block = active_bytes(model.mtp.block) + nbytes((model.mtp.join, model.mtp.connection))
    for count, rows in [("all", tiny.VOCABULARY), (COUNT, COUNT + 8)]:
        read = window * drafter_of(load(files[0], mtp=files[1], draft_vocabulary=count)).source.cost
        row, padding = nbytes(model.mtp.output) / tiny.VOCABULARY, 2 * 32  # of two matrices, to whole panels
        assert rows <= round((read - block) / row) <= rows + padding


@pytest.mark.parametrize(
    "keys",
    [{}, {"devices": 2, "expert_shards": 2}],
    ids=["one device", "shards"],
)
def test_the_small_head_runs_and_changes_no_token(load, files, keys):
    engine = load(files[0], mtp=files[1], draft_vocabulary=COUNT, repack="1GiB", **DRAFTS | keys)
    drafter, copies, uploads = drafter_of(engine), runner_of(engine).pipeline.memory.repacker.copies, []
    upload = drafter._candidates._upload
    drafter._candidates._upload = lambda rows: uploads.append(rows) or upload(rows)
    got = engine.generate(PROMPT, **OPTIONS)
    want = load(files[0], **keys | {"draft": "none", "guess": "auto"}).generate(PROMPT, **OPTIONS)
    assert (got.token_ids, got.logprobs) == (want.token_ids, want.logprobs)

    shapes = [stacks[0].weight.shape for stacks, _ in copies._units]
    unit = shapes.index(drafter.on_host.output.shape)
    assert shapes[unit][0] == COUNT and copies.held[unit] and copies.uses()[unit] >= got.counters.drafted > 0
    assert 0 < len(uploads) < got.counters.drafted and {rows.shape[0] for rows in uploads} == {8}
    context_rows = (engine.plan.slots + 1) * nbytes(uploads[0])
    placed = nbytes((drafter._weights.tree[0], drafter.state.arrays)) + context_rows
    assert placed == engine.plan.stages[-1].bytes["drafter"]

    def repeat(_, logits):
        return logits.at[150].add(1e4)

    uploads.clear()
    assert engine.generate(PROMPT, logits_processor=repeat, **OPTIONS).counters.drafted > len(uploads) == 1


def test_the_ranking(model, monkeypatch):
    monkeypatch.setattr(draft_vocabulary, "CONTEXT_ROWS", 3)
    counted = dataclasses.replace(read_model(open_gguf(model("qwen35"))), common_tokens=np.array([90, 1, 80]))
    assert Shortlist(counted, 4, [300, 301, 302]).common_ids.tolist() == [1, 90, 300, 301]
    short = Shortlist(counted, 6, [300])
    assert short.common_ids.tolist() == [0, 1, 2, 80, 90, 300]
    latest = short.context_ids(short.rare(np.array([50, 51, 52, 90, 53, 53, 53, 50, 0])))
    assert latest.tolist() == [50, 52, 53]


@pytest.mark.parametrize(
    ("asked", "vocabulary", "count"),
    [
        ("auto", 320, None),
        ("auto", 49155, 8192),
        ("auto", 248320, 31040),
        ("ALL", 49155, None),
        (320, 320, None),
    ],
)
def test_the_count(model, asked, vocabulary, count):
    tokens = jax.ShapeDtypeStruct((vocabulary, 64), np.float32)
    wide = dataclasses.replace(read_model(open_gguf(model("qwen35"))), tokens=tokens)
    assert common_count(Config(draft_vocabulary=asked), wide) == count


@pytest.mark.parametrize("value", [0, "most", 0.5])
def test_a_bad_count_is_named(value):
    with pytest.raises(StrataError, match="draft_vocabulary"):
        Config(draft_vocabulary=value)


def window(*runs, page=0):
    tokens = np.arange(8) + 100 * runs[0].start
    return Backlog(tokens, tokens[:, None] / 2, Rows.of(runs, pages=np.full((2, 1), page)))


def test_a_backlog_joins_only_what_makes_one_window():
    first = window(Run(5, 4, 5))
    tokens, hidden, rows = first.joined(window(Run(7, 2, 7)))  # two drafts were rejected
    assert tokens[:4].tolist() == (2 * hidden[:4, 0]).tolist() == [500, 501, 700, 701]
    assert (rows.on_host.count, rows.on_host.position[0]) == (4, 5)
    others = Run(4, 1, 4), Run(10, 1, 10), Run(9, 5, 9), Run(9, 1, 9, sequence=1)
    assert not any(map(first.joined, [*map(window, others), window(Run(9, 1, 9), page=1)]))
    assert not first.joined(window(Run(9, 1, 9), Run(3, 1, 3, sequence=1)))


def counts(launched):
    return [(launch.followed, launch.ahead) for launch in launched]


def test_a_draft_is_one_program_and_eight_windows_without_one_share_a_program(load, files):
    engine = load(
        files[0], mtp=files[1], draft_vocabulary=COUNT, draft="mtp", spec=2, spec_min_p=1, prefix_cache=0
    )
    engine.logits(PROMPT)
    with mtp.launches(drafter_of(engine)) as launched:
        engine.generate(PROMPT, **OPTIONS)
        assert counts(launched) == [(0, 1), *[(1, 1)] * 22]
        launched.clear()
        drafter_of(engine).propose = lambda entries, pages: {}
        engine.generate(PROMPT, **OPTIONS)
    assert counts(launched) == [(2, 0), (8, 0), (8, 0), (8, 0)]  # the first two rows are the last answer's


def test_four_sequences_get_their_own_drafts_in_as_many_launches_as_one(load, files):
    engine = load(files[0], mtp=files[1], draft_vocabulary=COUNT, spec=2, prefix_cache=0, **DRAFTS)
    engine.logits(PROMPT)
    drafter, prompts = drafter_of(engine), [[token] for token in (3, RARE, 150, 99)]
    propose = drafter.propose

    def run(prompts):
        """The launches of each window, and each sequence's drafts by the tokens before them."""
        per_window, drafts = [], {}

        def noted(entries, pages):
            with mtp.launches(drafter) as launched:
                proposals = propose(entries, pages)
            per_window.append([launch.ahead for launch in launched if launch.ahead])
            for entry, logits in zip(entries, launched[-1].logits, strict=False):
                drafts[*entry.tokens.tolist()] = proposals[entry.sequence].tokens, logits
            return proposals

        drafter.propose = noted
        engine.generate_batch(prompts, max_tokens=8, ignore_eos=True)
        return per_window, drafts

    per_window, together = run(prompts)
    assert per_window[:3] == [[4]] * 3 and all(len(launches) == 1 for launches in per_window)
    for prompt in prompts:
        per_window, alone = run([prompt])
        assert per_window[:3] == [[1]] * 3
        for context, (tokens, logits) in alone.items():
            assert together[context][0] == tokens
            np.testing.assert_allclose(together[context][1], logits, atol=1e-4)


def test_state_is_copied_only_after_the_waiting_windows_are_entered(load, files):
    def state(*, drafts):
        engine = load(files[0], mtp=files[1], draft_vocabulary=COUNT, draft="mtp", spec=2, spec_min_p=1)
        if not drafts:
            drafter_of(engine).propose = lambda entries, pages: {}
        _, saved = exactness.run_and_export(engine, PROMPT, **OPTIONS | {"max_tokens": 5})
        return {key: array for key, array in saved.items() if key.startswith("mtp")}

    eager, lazy = state(drafts=True), state(drafts=False)
    assert eager
    np.testing.assert_equal(lazy, eager)


def test_a_guess_goes_on_from_the_last_drafts(load, files):
    engine = load(files[0], mtp=files[1], draft_vocabulary=COUNT, **DRAFTS)
    drafter, asked = drafter_of(engine), []
    propose = drafter.propose
    drafter.propose = lambda *args: asked.append(args) or propose(*args)
    _, (first, second, third) = mtp.drafts(engine, PROMPT, 3)
    (entry,), pages = asked[-1]
    with mtp.launches(drafter) as launched:
        assert propose([entry._replace(tokens=np.array([*PROMPT, first]))], pages)[0].tokens[:2] == [
            second,
            third,
        ]
        assert counts(launched) == [(0, 1)]
        propose([entry._replace(tokens=np.array([*PROMPT, first + 1]), limit=1)], pages)
    assert len(launched) == 2

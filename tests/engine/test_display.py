"""What a notebook shows: plots, compared profiles and progress."""

import os
import re
import threading

import nbclient
import nbformat
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.spatial.distance import jensenshannon

from strata_jax import ExpertProfile, StrataError
from tests.support.common import ROOT
from tests.support.mock_hub import MockHub

FIRST = ExpertProfile(np.array([[2, 2, 0], [4, 0, 0], [1, 2, 1]]))
SECOND = ExpertProfile(np.array([[5, 5, 0], [0, 3, 7], [6, 3, 1]]))


def test_profiles_are_compared_by_their_shares():
    comparison = FIRST.compare(SECOND)
    mixed = jensenshannon(FIRST.counts[2], SECOND.counts[2], base=2) ** 2
    np.testing.assert_allclose(comparison.divergence, [0, 1, mixed], atol=1e-12)
    assert comparison.top(3) == [(1, 0, 1, 0), (1, 2, 0, 0.7), (2, 0, 0.25, 0.6)]
    assert repr(FIRST) == "ExpertProfile(3 layers of 3 experts, 12 choices)"
    assert "1.000 in layer 1" in repr(comparison) and "<td>70.0%</td>" in comparison._repr_html_()
    (image,) = comparison.plot().axes[0].images
    assert image.get_array()[1].tolist() == [1, -0.3, -0.7] and image.get_clim() == (-1, 1)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: FIRST.compare(ExpertProfile(SECOND.counts[:2])), "different models"),
        (lambda: FIRST.compare(ExpertProfile(0 * SECOND.counts)), "no choices"),
        (lambda: FIRST.compare(SECOND.counts), "not ndarray"),
        (lambda: FIRST.compare(SECOND).top(-1), "count must be"),
        (lambda: FIRST.plot(ax=Figure().subplots(2)), "one Matplotlib Axes, not ndarray"),
    ],
)
def test_a_mistake_is_named(call, cause):
    with pytest.raises(StrataError, match=cause):
        call()


def test_plots_draw_on_the_axes_that_they_are_given(load):
    engine = load("granitemoe")
    timeline = engine.generate([1, 2], max_tokens=2).timeline
    things = engine.plan, timeline, engine.routing("hi"), FIRST, FIRST.compare(SECOND)
    figure = Figure()
    half = figure.subfigures(2)[0]
    for thing, ax in zip(things, half.subplots(len(things)), strict=True):
        assert not ax.has_data()
        assert thing.plot(ax=ax) is figure and ax.has_data() and ax.get_xlabel()
    assert not figure.legends and not half.legends


CELLS = [
    "import strata_jax",
    "engine = strata_jax.load('org/repo', context=128, prefill_chunk=16)",
    "engine.generate('hi', max_tokens=1);",
]


@pytest.mark.slow
def test_progress_shows_in_a_kernel_with_no_warning(model, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / "tiny.gguf").write_bytes(model("llama").read_bytes())
    notebook, shown = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS))), {}

    class Client(nbclient.NotebookClient):
        def process_message(self, message, cell, index):
            shown[index] = shown.get(index, "") + str(message["content"])
            return super().process_message(message, cell, index)

    with MockHub() as hub:
        hub.commit(tmp_path / "repo")
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        try:
            Client(notebook, timeout=120).execute(cwd=ROOT, env=env)
        finally:
            hub.shutdown()
    assert not re.findall(".{0,200}Warning.{0,200}", str(shown))
    assert "tiny.gguf:" in shown[1] and "</progress> placing the weights" in shown[1]
    assert "</progress> compiling 0%" in shown[2]
    assert "<progress" not in str(notebook)  # finished bars are gone

"""What a notebook shows: plots and compared profiles."""

import contextlib
import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.spatial.distance import jensenshannon

from strata_jax import ExpertProfile, StrataError
from strata_jax.base.notices import progress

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


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_bar_shows_only_on_a_terminal_and_goes_at_the_end(is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    with contextlib.redirect_stderr(stream), progress("placing", 2) as advance:
        advance(3)
    shown = stream.getvalue()
    assert ("placing:   0%" in shown) == bool(shown) == is_terminal
    assert "\n" not in shown and not shown.rstrip("\r").rpartition("\r")[2].strip()

"""A conversation takes room in proportion to its length, in memory and on the disk."""

from hypothesis import given
from hypothesis import strategies as st

from strata_jax.api.history import Turn, TurnHistory

LISTS = st.lists(st.integers(0, 2), max_size=4).map(tuple)


@given(st.lists(st.builds(Turn, LISTS, LISTS, LISTS, LISTS, LISTS), min_size=1, max_size=5))
def test_every_turn_comes_back(turns):
    history = TurnHistory.of(turns[:1])
    for turn in turns[1:]:
        history = history.then(turn)
    assert history == TurnHistory.of(turns)
    assert list(history) == [history.first(i + 1).last for i in range(len(turns))] == turns

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from strata_jax.models.transfer import PIECE, fetch, restore

LENGTH = 2 * PIECE + 40


@pytest.mark.parametrize(("start", "stop"), [(0, 0), (7, 9), (3, PIECE + 3), (PIECE - 1, LENGTH)])
def test_positions_travel_both_ways(start, stop):
    whole = np.arange(2 * 3 * LENGTH * 2, dtype=np.float32).reshape(2, 3, LENGTH, 2)
    np.testing.assert_array_equal(
        fetch(jnp.array(whole), 2, start, stop), whole[0, :, start:stop].swapaxes(0, 1)
    )
    cache = jnp.full(whole.shape, -1, np.float32)
    address = cache.unsafe_buffer_pointer()
    after = restore(cache, 2, whole[0, :, :stop].swapaxes(0, 1))
    assert after.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(after[0, :, :stop], whole[0, :, :stop])
    assert (after[1] == -1).all()


def test_a_turn_moves_no_whole_cache_and_compiles_nothing(load, compiles, monkeypatch):
    engine = load("qwen4exp")
    engine.generate([1], max_tokens=2)
    pipeline, moved = engine._runtime.pipeline, []
    caches = {leaf.shape for leaf in jax.tree.leaves(pipeline.stages[0].state) if leaf.shape[2:-1] == (128,)}

    def watched(move, source):
        def spy(tree, *args, **options):
            moved.extend(leaf.shape for leaf in jax.tree.leaves(tree) if isinstance(leaf, source))
            return move(tree, *args, **options)

        return spy

    monkeypatch.setattr(np, "asarray", watched(np.asarray, jax.Array))
    monkeypatch.setattr(jax, "device_put", watched(jax.device_put, np.ndarray))
    compiles.clear()
    for length in (5, 6, 23):
        engine.generate(np.arange(length), max_tokens=1)
        pipeline.load(pipeline.save(0, length), length)
    assert caches and moved and not caches & set(moved) and not compiles

"""What the tiny models are compared by: llama.cpp's stored logits, an engine's own, and their weights."""

import jax
import numpy as np

from tests.support import tiny
from tests.support.common import DATA

WANT = np.load(DATA / "logits.npz")

# They differ from the others only in how they are read, which `test_variants.py` checks at less cost.
LIKE_OTHERS = "qwen2", "qwen3", "granite"


def window_logits(engine):
    """Of positions 19 to 58: the prompt is forced through decode windows, past the point where QSA drops blocks."""
    seen = {}

    def follow_prompt(tokens, logits):
        seen[len(tokens) - 1] = np.asarray(logits)
        return logits.at[tiny.PROMPT[len(tokens)]].add(1e4)

    engine.generate(tiny.PROMPT[:20], max_tokens=40, ignore_eos=True, logits_processor=follow_prompt)
    return np.array([seen[p] for p in range(19, 59)])


def leaves(model):
    return [np.asarray(leaf) for leaf in jax.tree.leaves((model.blocks, model.head, model.mtp))]

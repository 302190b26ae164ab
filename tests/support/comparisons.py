"""What the tiny models are compared by: llama.cpp's stored logits, an engine's own, and their weights."""

import jax
import numpy as np

from strata_jax import Config
from strata_jax.kernels.choice import native_kernels
from strata_jax.kernels.rows import Rows, Run
from strata_jax.planning.planner import capacity_of
from tests.support import tiny
from tests.support.common import DATA

WANT = np.load(DATA / "logits.npz")

NATIVE = native_kernels(1, 1)


def logits(model, kernels=NATIVE):
    """Return the prompt's logits from one program, where an engine would compile several."""
    capacity = capacity_of(Config(kv="f32", context=64, prefill_chunk=64), 1, model.page, 1)

    @jax.jit
    def run(part, tokens, ngrams, rows):
        output, _ = part(tokens, ngrams, part.new_state(capacity), rows, kernels)
        return part.head(output.hidden, rows, kernels)

    rows = Rows.of([Run(0, len(tiny.PROMPT), 0)], len(tiny.PROMPT), prefill=True, pages=np.zeros((1, 1)))
    part = jax.tree.map(np.ascontiguousarray, model.part(range(len(model.blocks))))
    ngrams = model.ngrams and model.ngrams.table[model.ngrams.rows(tiny.PROMPT, 0)]
    return np.asarray(run(part, model.tokens[tiny.PROMPT], ngrams, rows))


def window_logits(engine):
    """Force the prompt through decode windows, past where QSA drops blocks. Returns the logits at 19 to 58."""
    seen = {}

    def follow_prompt(tokens, logits):
        seen[len(tokens) - 1] = np.asarray(logits)
        return logits.at[tiny.PROMPT[len(tokens)]].add(1e4)

    engine.generate(tiny.PROMPT[:20], max_tokens=40, ignore_eos=True, logits_processor=follow_prompt)
    return np.array([seen[p] for p in range(19, 59)])


def leaves(model):
    return [np.asarray(leaf) for leaf in jax.tree.leaves((model.blocks, model.head, model.mtp))]

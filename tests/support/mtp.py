"""The one place where tests reach into an engine to run its MTP block."""

import numpy as np

from strata_jax.drafting.drafters import Lead
from tests.support.common import loop_of, runner_of


def drafts(engine, tokens, count):
    """The logits of `count` chained greedy drafts after `tokens`, and the tokens that the engine would propose.

    As in decoding, the main model has run all but the last token, and the block has followed it. The engine
    must have `spec_min_p: 0`.
    """
    start, mtp = len(tokens) - 1, runner_of(engine).sources[-1]
    engine.logits(tokens[:start])  # its slot and pages are free again, but nothing has overwritten them
    memory = loop_of(engine).scheduler.memory
    pages, held = memory.table.copy(), -(-start // memory.capacity.page)
    spare = [page for page in range(memory.capacity.pages) if page not in pages[0, :held]]
    pages[0, held:] = spare[: pages.shape[1] - held]
    lead, own, token, chain = Lead(np.asarray(tokens), start, 0, pages), None, tokens[-1], []
    scored = mtp._scored.of(lead)
    for position in range(start, start + count):
        own, logits, _ = mtp._enter(token, position, own, lead, scored, wanted=True)
        chain.append(np.asarray(logits))
        token = scored.ids[chain[-1].argmax()]
    return np.array(chain), mtp.propose(lead, count).tokens

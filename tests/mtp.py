"""The one place where tests reach into an engine to run its MTP block."""

import numpy as np


def drafts(engine, tokens, count):
    """The logits of `count` chained greedy drafts after `tokens`, and the tokens that the engine would propose.

    As in decoding, the main model has run all but the last token, and the block has followed it.
    """
    start = len(tokens) - 1
    engine.logits(tokens[:start])
    pipeline = engine._runtime.pipeline
    runner, sequence = pipeline.mtp.runner, (0, pipeline.pages)
    own, token, chain = None, tokens[-1], []
    for position in range(start, start + count):
        own, logits = runner.logits(token, position, own, *sequence)
        chain.append(np.asarray(logits))
        token = chain[-1].argmax()
    return np.array(chain), runner.propose(tokens, start, count, 0, *sequence)

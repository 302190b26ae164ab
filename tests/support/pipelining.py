"""One long sampled request, and an engine that repeats it on two stages with drafts that are mostly right."""

from tests.support import tiny
from tests.support.exactness import SAMPLING, Replay

PROMPT = tiny.PROMPT[:21].tolist()
OPTIONS = {"max_tokens": 80, "ignore_eos": True} | SAMPLING[1]


def pipelined(load, name, want, **keys):
    drafter = Replay(PROMPT + want[0].token_ids, lambda position: position % 7)
    return load(name, **{"devices": 2, "draft": drafter, "guess": "always"} | keys)

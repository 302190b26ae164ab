"""The sizes of a fitted head, and how it is trained."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    heads: int = 8
    kv_heads: int = 4
    head_width: int = 64
    widening: int = 1  # of the feed-forward network, over the model's width
    window: int = 256  # positions that it attends to, and the length of a training sequence

    batch: int = 12  # sequences
    scored_tokens: int = 4096  # the commonest, over which the softmax runs
    temperature: float = 0.7  # of the model's distribution; drafts aim at its likeliest token
    regression: float = 1.0  # weighs the error in the hidden row against the cross-entropy
    noise: float = 0.5  # on the hidden row that comes in, which in a chained draft is itself a guess
    learning_rate: float = 3e-3
    weight_decay: float = 0.5
    warm_up: int = 10  # steps
    epochs: float = 20  # at most; a head that sees its data more often learns it by heart

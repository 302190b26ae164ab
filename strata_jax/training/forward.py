"""The model as a pure function of its weights."""

import math

import numpy as np

from strata_jax.models.state import Capacity
from strata_jax.ops.rows import PAGE, WINDOW, Rows, Run


def whole(length: int, page_unit: int = 1) -> tuple[Rows, Capacity]:
    """A sequence as one chunk, and the sizes of the empty state that it starts from."""
    page = math.lcm(PAGE, page_unit)
    pages = -(-length // page)
    rows = Rows.of([Run(0, length, 0)], length, prefill=True, pages=np.arange(pages)[None])
    return rows, Capacity(
        kv="f32", context=length, chunk=length, pending=WINDOW, slots=1, pages=pages, page=page
    )

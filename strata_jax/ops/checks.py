"""Holding a kernel set to the reference: at start-up on a GPU, and in the tests. `*_checks.py` have the cases."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from strata_jax.base import jax_settings
from strata_jax.ops.kernels import Kernels

# F16, TF32 and int8 products are good to a few thousandths; a miscompiled kernel is off by about 1.
_TOLERANCE = 1e-2
_THREADS = 4  # a few, since tracing holds the GIL


class Case(NamedTuple):
    function: Callable[..., Any]  # of the kernels and `args`
    args: tuple[Any, ...]
    live: int  # rows
    want: Any = None  # None: what the XLA reference gives
    fetched: tuple[Any, ...] = ()  # further arguments, whose matrices stay in GGUF order

    def _live(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: np.asarray(x)[: self.live], tree)

    def operands(self, kernels: Kernels) -> tuple[Any, ...]:
        return *kernels.arrange(self.args), *self.fetched

    def run(self, kernels: Kernels) -> Any:
        run = jax.jit(self.function, static_argnums=0, compiler_options=kernels.compiler_options)
        return self._live(run(kernels, *self.operands(kernels)))

    def error(self, kernels: Kernels) -> float:
        got = self.run(kernels)
        want = self.run(Kernels()) if self.want is None else self._live(self.want)
        return relative_error(got, want)


def relative_error(got: Any, want: Any) -> float:
    """The worst error in any array, against that array's largest value. NaN if either has one."""
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))


def worst_error(kernels: Kernels, cases: Iterable[Case]) -> float:
    return float(np.max([case.error(kernels) for case in cases]))


def cause_of(problem: Exception) -> str:
    return str(problem).partition("\n")[0][:200] or type(problem).__name__


def failure(measure: Callable[[], float]) -> str | None:
    """Why a start-up check failed, if it did."""
    try:
        error = measure()
    except Exception as problem:  # lowering, compiling and launching raise many types
        return cause_of(problem)
    return None if error < _TOLERANCE else f"relative error {error:.2g}"


def side_by_side(checks: Iterable[Callable[[], str | None]], device: Any) -> Iterator[str | None]:
    """The result of each, in order. The compilers let other threads run."""

    def run(check: Callable[[], str | None]) -> str | None:
        with jax.default_device(device):
            return check()

    with ThreadPoolExecutor(_THREADS, "kernel-check", jax_settings.pin_thread) as threads:
        yield from threads.map(run, checks)

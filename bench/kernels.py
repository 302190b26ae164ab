"""GB/s of the native product for each storage type and row count, on a matrix far larger than the caches.

Rates count the bytes of the file, also where a larger, repacked copy is read.
"""

import contextlib
from typing import Any

import numpy as np

from bench import measure
from pallas_kernels.quant.formats import FORMATS
from strata_jax.base.errors import unknown
from strata_jax.cli import flags
from strata_jax.kernels.checks import random_weights
from strata_jax.kernels.native import library
from strata_jax.kernels.native.repacked import Copies
from strata_jax.kernels.quantized import QuantizedArray

_WIDTH, _COUNTS = 2560, (1, 4, 8)


def _rates(weights: QuantizedArray, args: Any) -> list[str]:
    """For each row count, and then one row's share of the bandwidth, which is measured in turns with them."""
    arms = {str(count): measure.product_rate(weights, count, args.threads) for count in _COUNTS}
    runs = measure.alternate(arms | {"memory": args.read_rate}, args.repeats)
    limit = max(runs["memory"])
    rates = [np.median(runs[str(count)]) for count in _COUNTS]
    return [*(f"{rate:.1f}" for rate in rates), f"{rates[0] / limit:.0%} of {limit:.0f}"]


def _row(name: str, args: Any) -> list[str]:
    if name not in FORMATS:
        raise unknown("type", name, FORMATS)
    some = random_weights(np.random.default_rng(0), FORMATS[name], 256, _WIDTH)
    repeats = max(1, (args.megabytes << 20) // some.nbytes)
    weights = some.replace(data=np.tile(some.data, (repeats, 1)))
    in_place = _rates(weights, args)
    if weights.format.is_float:
        return [name, *in_place, *[""] * len(in_place)]
    with contextlib.closing(Copies(library.available()[-1], [[weights]])) as copies:
        for step in copies.make(0):
            step()
        return [name, *in_place, *_rates(weights, args)]


def _main(args: Any) -> None:
    args.read_rate = measure.read_rate(args.threads)
    rows = [_row(name.upper(), args) for name in args.types or FORMATS]
    counts = [*map(str, _COUNTS[1:]), "One row, of GB/s"]
    print(measure.machine(args.threads), end="\n\n")
    print(measure.markdown(["GB/s", "In place: 1 row", *counts, "Repacked: 1 row", *counts], rows))


def _parser() -> flags.Parser:
    parser = flags.Parser("bench.kernels", __doc__)
    parser.add_argument("types", nargs="*", help="default: all")
    for name, default in {"threads": 2, "megabytes": 256, "repeats": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser


if __name__ == "__main__":
    flags.run(_main, _parser())

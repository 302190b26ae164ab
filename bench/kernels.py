"""GB/s of the native product for each storage type and row count, on a matrix far larger than the caches."""

from typing import Any

import numpy as np

from bench import measure
from pallas_kernels.formats import FORMATS
from strata_jax import _cli
from strata_jax.cpu import library
from strata_jax.ops.checks import random_weights
from strata_jax.ops.quantized import QuantizedArray

_WIDTH, _COUNTS = 2560, (1, 2, 4, 8)


def _main(args: Any) -> None:
    limit, found = 0.0, {}
    for format in filter(library.supports, FORMATS.values()):
        some = random_weights(np.random.default_rng(0), format, 256, _WIDTH)
        copies = max(1, (args.megabytes << 20) // some.nbytes)
        weights, rates = QuantizedArray(np.tile(some.data, (copies, 1)), format), []
        for count in _COUNTS:
            call = measure.product(weights, count, args.threads)
            times = [measure.seconds(call) for _ in range(args.repeats + 1)]
            rates.append(weights.nbytes / np.median(times[1:]) / 1e9)
        found[format.name] = rates
        if len(found) % 4 == 1:  # on a shared machine it drifts, so the best of several is the measure
            limit = max(limit, measure.bandwidth(args.threads))
    table = [[name, *(f"{r:.1f}" for r in rates), f"{rates[0] / limit:.0%}"] for name, rates in found.items()]
    counts = [f"{count} row(s)" for count in _COUNTS]
    print(
        measure.markdown(
            [f"{library.available()[-1]}, GB/s", *counts, f"One row, of {limit:.0f} GB/s"], table
        )
    )


def _parser() -> _cli.Parser:
    parser = _cli.Parser("bench.kernels", __doc__)
    for name, default in {"threads": 2, "megabytes": 256, "repeats": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser


if __name__ == "__main__":
    _cli.run(_main, _parser())

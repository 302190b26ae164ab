"""GB/s of the native product for each storage type and row count, on a matrix far larger than the caches."""

import functools
from typing import Any

import jax
import numpy as np

from bench import measure
from pallas_kernels.formats import FORMATS
from strata_jax import StrataError, _cli
from strata_jax.cpu import library
from strata_jax.ops.checks import random_weights
from strata_jax.ops.choice import native_kernels
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows, Run

_WIDTH, _COUNTS = 2560, (1, 2, 4, 8)


def _main(args: Any) -> None:
    if (kernels := native_kernels(args.threads, args.threads)) is None:
        raise StrataError(library.NOT_BUILT)
    product = jax.jit(lambda x, weights, rows: kernels.dense(x, [weights], rows)[0])
    rng, limit, table = np.random.default_rng(0), measure.bandwidth(args.threads), []
    x = rng.standard_normal((8, _WIDTH), np.float32)
    for format in filter(library.supports, FORMATS.values()):
        some = random_weights(rng, format, 256, _WIDTH)
        weights = QuantizedArray(
            np.tile(some.data, (max(1, (args.megabytes << 20) // some.nbytes), 1)), format
        )
        placed, rates = jax.device_put(weights.in_place()), []
        for count in _COUNTS:
            call = functools.partial(product, x, placed, Rows.of([Run(0, count, 0)]))
            times = [measure.seconds(lambda: call().block_until_ready()) for _ in range(args.repeats + 1)]  # noqa: B023
            rates.append(weights.nbytes / np.median(times[1:]) / 1e9)
        table.append([format.name, *(f"{rate:.1f}" for rate in rates), f"{rates[0] / limit:.0%}"])
    header = [
        f"{kernels.instruction_set}, GB/s",
        *(f"{count} row(s)" for count in _COUNTS),
        f"One row, of {limit:.0f} GB/s",
    ]
    print(measure.markdown(header, table))


def _parser() -> _cli.Parser:
    parser = _cli.Parser("bench.kernels", __doc__)
    for name, default in {"threads": 2, "megabytes": 256, "repeats": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser


if __name__ == "__main__":
    _cli.run(_main, _parser())

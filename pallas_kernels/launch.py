"""Launching a kernel, on a card or in Pallas's interpreter."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pallas_kernels.backend.card import Card
from pallas_kernels.backend.translate import Call

Target = Callable[[Call, Sequence[Any]], Any]


def interpreter(call: Call, args: Sequence[Any]) -> Any:
    return call.in_pallas(*args)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """How the kernels run. The sizes change the rounding."""

    threads: int = 49152  # that it takes to keep a large card's memory busy
    matmul_rows: int = 128  # of a matrix, at most, for one program of a prefill product
    tensor_cores: bool = True  # without them, the kernels run on any card from sm_61 on
    target: Target = dataclasses.field(default_factory=Card)

    @classmethod
    def of(cls, target: Target, *, tensor_cores: bool) -> "Tuning":
        """Return the settings for a card. Those without tensor cores also hold fewer threads."""
        return cls(target=target) if tensor_cores else cls(threads=24576, tensor_cores=False, target=target)


def launch(
    kernel: Callable[..., None],
    *args: Any,
    name: str,
    grid: tuple[int, ...],
    out_shape: Any,
    tuning: Tuning,
    warps: int = 4,
    aliases: Mapping[int, int] | None = None,
    registers: int | None = None,
    any_length: bool = False,
    scratch: Sequence[Any] = (),
) -> Any:
    """Run `kernel` on refs of the whole arguments, of the result, and of any scratch. `Call` explains the settings."""
    call = Call(
        kernel,
        name,
        grid,
        out_shape,
        warps,
        dict(aliases or {}),
        tuning.tensor_cores,
        registers,
        any_length,
        tuple(scratch),
    )
    return tuning.target(call, args)

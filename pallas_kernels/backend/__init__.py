"""A Pallas back end for NVIDIA cards: a kernel's jaxpr becomes CUDA C++, which NVRTC compiles and XLA launches.

`docs/architecture.md` follows a kernel through these modules. This one imports nothing, so a CPU needs no Pallas.
"""

OLDEST_CARD = 61  # the first with dp4a
OLDEST_FOR_CUDA_13 = 75
OLDEST_WITH_TENSOR_CORES = 80  # that multiply TF32, and F16 in tiles of 16 by 8 by 16
NEWEST_JAX = (0, 12, 2)  # that the back end was tested with
NEWEST_JAX_FOR_CUDA_12 = (0, 12, 1)
MAX_ELEMENTS = 2**31  # of an operand, which a kernel indexes with an int32


class Unsupported(NotImplementedError):
    """A primitive, a type or a shape that the back end cannot take. The message names it."""

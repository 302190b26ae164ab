"""From CUDA C++ to PTX, with the NVRTC that JAX's CUDA wheels bring. It needs neither a driver nor a card."""

import contextlib
import ctypes
import functools
import importlib.resources
import importlib.util
import re
from pathlib import Path

from pallas_kernels.backend import OLDEST_CARD, OLDEST_FOR_CUDA_13, OLDEST_WITH_TENSOR_CORES, Unsupported

PRELUDE = importlib.resources.files(__package__).joinpath("prelude.h").read_text()
_LEAST_VERSION = (12, 9)  # earlier ones lack `--no-cache`
# By CUDA's major version: its oldest card, and the version of PTX that every driver for it takes.
_OLDEST = {12: (OLDEST_CARD, "8.0"), 13: (OLDEST_FOR_CUDA_13, "9.0")}
_OPTIONS = [
    "--fmad=false",  # a product and a sum are fused only where the kernel says so
    "--prec-div=false",  # within two units in the last place, as XLA divides on a card
    "--no-cache",  # its cache is the driver's, which it would start
    "--minimal",
]


class NotInstalled(ImportError):
    """There is no NVRTC that will do. The message says what to install."""


def _version_of(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


@functools.cache
def _library() -> ctypes.CDLL:
    """Load NVRTC, preferring CUDA 12's, since CUDA 13 has dropped the cards before Turing."""
    wheels = importlib.util.find_spec("nvidia")
    roots = list(wheels.submodule_search_locations or []) if wheels else []
    for path in (
        path for n in _OLDEST for root in roots for path in Path(root).glob(f"*/lib/libnvrtc.so.{n}")
    ):
        library = ctypes.CDLL(str(path))
        if _version_of(library) >= _LEAST_VERSION:
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))  # NVRTC asks for it by name
            return library
    raise NotInstalled("NVRTC 12.9 or later was not found: pip install 'nvidia-cuda-nvrtc-cu12>=12.9'")


def version() -> tuple[int, int]:
    return _version_of(_library())


def is_installed() -> bool:
    with contextlib.suppress(NotInstalled):
        return bool(version())
    return False


def to_ptx(source: str, *, tensor_cores: bool) -> str:
    """Compile to PTX for the oldest card that can run it. The driver compiles that for whichever card it finds."""
    library, program = _library(), ctypes.c_void_p()
    oldest, ptx_version = _OLDEST[version()[0]]

    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    target = f"--gpu-architecture=compute_{OLDEST_WITH_TENSOR_CORES if tensor_cores else oldest}"
    options = [option.encode() for option in (target, *_OPTIONS)]
    library.nvrtcCreateProgram(ctypes.byref(program), (PRELUDE + source).encode(), None, 0, None, None)
    try:
        if library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            raise Unsupported(f"NVRTC cannot compile a kernel: {fetch('ProgramLog')}")
        # NVRTC's own version would ask for a driver as new as it is.
        return re.sub(r"(?m)^\.version .*", f".version {ptx_version}", fetch("PTX"), count=1)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))

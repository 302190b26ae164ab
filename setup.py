"""Builds the native CPU kernels. They are optional: without a C++ compiler the package runs on XLA."""

import importlib.util
import os
import platform
import runpy
from pathlib import Path

from setuptools import Extension, setup

SOURCES = runpy.run_path("strata_jax/kernels/native/sources.py")  # to import it would need the dependencies
FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fno-wrapv",  # Python's own flags have -fwrapv, which slows every loop that has an int for an index
    "-ffp-contract=off",  # see `fma` in simd.h
    "-Wno-psabi",
    "-Wno-attributes",
    "-Wno-uninitialized",  # GCC 12 warns inside its own intrinsics
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
X86 = {
    "avx2": AVX2,
    "avxvnni": [*AVX2, "-mavxvnni"],
    "avx512": [*AVX2, *(f"-mavx512{name}" for name in ("f", "bw", "dq", "vl", "vnni"))],
}


def library(name: str, flags: list[str]) -> Extension:
    return Extension(
        f"strata_jax.kernels.native.{SOURCES['module_name'](name)}",
        [path.as_posix() for path in SOURCES["sources"](name)],
        depends=[path.as_posix() for path in SOURCES["headers"]()],
        extra_compile_args=FLAGS + flags,
        extra_link_args=["-pthread", "-ldl"],
        language="c++",
        optional=True,
        py_limited_api=True,  # loaded through ctypes, so one build serves every Python
    )


def libraries() -> list[Extension]:
    jaxlib = importlib.util.find_spec("jaxlib")
    assert jaxlib and jaxlib.origin, "the build needs jaxlib for XLA's FFI headers"
    headers = ["-isystem", str(Path(jaxlib.origin).with_name("include"))]
    found = [library("core", headers), library("portable", [])]
    if platform.machine().lower() in ("x86_64", "amd64"):
        # Each takes about a minute to compile, so the variable that caps them at run time does so here too.
        names = ["portable", *X86]
        cap = os.environ.get("STRATA_JAX_ISA", "").lower() or names[-1]
        if cap not in names:
            raise SystemExit(f"STRATA_JAX_ISA must be one of {', '.join(names)}, not {cap!r}")
        found += [library(name, X86[name]) for name in names[1 : names.index(cap) + 1]]
    return found


setup(ext_modules=libraries(), options={"build_ext": {"parallel": True}})

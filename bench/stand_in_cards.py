from bench.gpu.compiler import lower  # noqa: F401

from bench.gpu.compiler import *  # noqa: F403

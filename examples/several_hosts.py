"""One stage in each process. Usage: python examples/several_hosts.py HOST:PORT PROCESSES RANK [MODEL]

Run it once for each rank, with the address of rank 0. With GPUs, also pass `device_memory` to `load`.
"""

import sys

import jax

import strata_jax

address, processes, rank, *model = sys.argv[1:]
jax.distributed.initialize(address, int(processes), int(rank), coordinator_bind_address=address)

# Every process makes the same calls, and gets the same result.
with strata_jax.load(*model[:1]) as engine:
    result = engine.generate("What is the capital of France?", max_tokens=32)
print(f"rank {rank}, split {result.effective.split}: {result.text!r}")

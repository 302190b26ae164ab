"""Stand-ins for cards, for which XLA's CUDA plugin compiles with no driver and no device."""

import functools
from typing import Any

import jax
from jax.experimental import topologies

# By compute capability: the card, its multiprocessors, their threads, and shared memory for a block.
CARDS = {
    61: ("Tesla P4", 20, 2048, 49152),
    75: ("Tesla T4", 40, 1024, 65536),
    80: ("NVIDIA A100", 108, 2048, 166912),
    86: ("NVIDIA GeForce RTX 3090", 82, 1536, 101376),
    89: ("NVIDIA GeForce RTX 4090", 128, 1536, 101376),
    90: ("NVIDIA H100 80GB HBM3", 132, 2048, 232448),
    120: ("NVIDIA GeForce RTX 5090", 170, 1536, 101376),
}


@functools.cache
def device(capability: int) -> Any:
    """Its bandwidth, clock, cache and memory size are not the real card's."""
    name, cores, threads, shared = CARDS[capability]
    features = "ACCELERATED_FEATURES" if capability >= 90 else "NONE"
    description = f"""
      platform_name: "CUDA"  device_description_str: "{name}"
      dnn_version_info {{ major: 9 minor: 10 }}  runtime_version {{ major: 12 minor: 9 }}
      gpu_device_info {{
        cuda_compute_capability {{ major: {capability // 10} minor: {capability % 10} feature_extension: {features} }}
        driver_version: "12.9.0"  runtime_version: "12.9.0"
        core_count: {cores}  fpus_per_core: 128  threads_per_core_limit: {threads}
        threads_per_warp: 32  threads_per_block_limit: 1024  shared_memory_per_block: 49152
        shared_memory_per_block_optin: {shared}  shared_memory_per_core: {shared + 1024}
        registers_per_core_limit: 65536  registers_per_block_limit: 65536
        block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        memory_bandwidth: 900000000000  clock_rate_ghz: 1.7
        l2_cache_size: 6291456  device_memory_size: 25769803776
      }}"""
    topology = topologies.get_topology_desc(platform="cuda", target_config=description, topology="1x1x1")
    return topology.devices[0]


def lower(capability: int, function: Any, *args: Any, **jit_options: Any) -> jax.stages.Lowered:
    """The arguments need only shapes and dtypes."""
    mesh = jax.sharding.Mesh([device(capability)], "card")
    where = jax.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), args)
    return jax.jit(function, **jit_options).lower(*shapes)

"""The rarer forms of attention, routing and activation, on which both native and Pallas kernels are tried."""

from strata_jax.kernels.specs import ActivationSpec, AttentionSpec, BalancedRouterSpec

ATTENTIONS = [AttentionSpec(width=32, sliding_window=70, sinks=True), AttentionSpec(width=16, latent=64)]
BALANCED = [
    BalancedRouterSpec(used=4, scale=2.5, sigmoid=True, normalized=True, groups=7, used_groups=2),
    BalancedRouterSpec(used=3, scale=1.0, sigmoid=False, normalized=False),
]
CLAMPED = ActivationSpec(slope=1.702, limit=7.0, lift=1.0)

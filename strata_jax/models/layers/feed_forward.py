"""The feed-forward sublayer: one network, routed experts with an optional shared one, or both side by side."""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from gguf import ExpertGatingFuncType as Gating
from jax import Array
from jaxtyping import Float

from strata_jax.base import struct
from strata_jax.kernels.experts import Experts, Routing
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import Matrix, inline, named, static
from strata_jax.kernels.reference.linear import GLU, Affine, Affines, group_shape
from strata_jax.kernels.reference.rowwise import ExpertChoice, Floats
from strata_jax.kernels.rows import Rows
from strata_jax.kernels.specs import SILU, ActivationSpec, BalancedRouterSpec, RouterSpec, Spec
from strata_jax.models.layers.basic import FLOAT, FeedForward, Linear, Muted, Norm, Scratch
from strata_jax.models.reader import TensorReader

_MOST_GROUPS = 64  # a GPU's kernel holds every group's view of the experts at once
_HIDDEN_COPIES = 4  # gate, up, activation and product


def _used_and_scale(reader: TensorReader) -> tuple[int, float]:
    count, used = reader.size("expert_count"), reader.size("expert_used_count")
    if used > count:
        raise reader.error(f"uses {used} of its {count} experts")
    return used, reader.number("expert_weights_scale", 0) or 1.0


def read_balanced(reader: TensorReader, usual: Gating) -> BalancedRouterSpec:
    """Read the settings of a balanced router. `usual` is for a file that names no gating function."""
    count = reader.size("expert_count")
    used, scale = _used_and_scale(reader)
    gating = reader.count("expert_gating_func", 0) or usual
    if gating not in (Gating.SOFTMAX, Gating.SIGMOID):
        raise reader.error(f"has the expert_gating_func {gating}; supported are 1 (softmax) and 2 (sigmoid)")
    groups = reader.count("expert_group_count", 1, most=_MOST_GROUPS) or 1
    used_groups = reader.size("expert_group_used_count", most=groups) if groups > 1 else 1
    size, left_over = divmod(count, groups)
    if groups > 1 and (left_over or size < 2 or used > used_groups * size):
        raise reader.error(
            f"cannot use {used} of {count} experts from {used_groups} of {groups} equal groups"
        )
    return BalancedRouterSpec(
        used=used,
        scale=scale,
        sigmoid=gating == Gating.SIGMOID,
        normalized=reader.flag("expert_weights_norm", False),
        groups=groups,
        used_groups=used_groups,
    )


class Router(struct.PyTreeNode):
    """Chooses each row's experts, and their weights."""

    linear: Linear = inline()  # to the experts' logits
    spec: RouterSpec | BalancedRouterSpec = static()
    # A balanced router adds it to the scores, for the choice alone.
    balance: Float[Floats, " E"] | None = None

    @classmethod
    def read(cls, reader: TensorReader, balanced: BalancedRouterSpec | None) -> Self:
        used, scale = _used_and_scale(reader)
        d, count = reader.size("embedding_length"), reader.size("expert_count")
        bias = reader.floats("ffn_gate_inp.bias", count) if reader.has("ffn_gate_inp.bias") else None
        linear = Linear(reader.matrix("ffn_gate_inp", count, d), Affine(bias=bias))
        if not balanced:
            return cls(linear, RouterSpec(used=used, scale=scale))
        name = "exp_probs_b.bias"
        return cls(
            linear, balanced, reader.floats(name, count) if reader.has(name) else np.zeros(count, np.float32)
        )

    def choose(self, product: Float[Array, "T E"], rows: Rows, kernels: Kernels) -> ExpertChoice:
        """Route by the bare product with its matrix."""
        logits = self.linear.affine(product)
        if isinstance(self.spec, RouterSpec):
            return kernels.route(self.spec, logits, rows)
        assert self.balance is not None
        return kernels.route_balanced(self.spec, logits, self.balance, rows)


def _read_network(reader: TensorReader, activation: ActivationSpec, suffix: str, *lead: int) -> GLU:
    d = reader.size("embedding_length")
    down = reader.matrix(f"ffn_down{suffix}", *lead, d, None)
    heights = dict.fromkeys([f"ffn_gate{suffix}", f"ffn_up{suffix}"], down.shape[-1])
    gate, up = reader.matrices(heights, d, *lead)
    affines = Affines(*reader.affines(heights, *lead), *reader.affines({f"ffn_down{suffix}": d}, *lead))
    return GLU(gate, up, down, affines, activation)


def _network_specs(network: GLU) -> list[Spec]:
    """List what a network asks for beyond a plain one, which is checked with each storage type."""
    return [network.activation] if network.activation != SILU or jax.tree.leaves(network.affines) else []


class Dense(struct.PyTreeNode):
    """One network for every row."""

    network: GLU = inline()

    routing: ClassVar[None] = None
    experts: ClassVar[None] = None
    used: ClassVar[int] = 0

    @classmethod
    def read(cls, reader: TensorReader, activation: ActivationSpec = SILU) -> Self:
        return cls(_read_network(reader, activation, ""))

    def with_experts(self, experts: Experts) -> Self:
        raise TypeError("a dense layer has no experts")

    def specs(self) -> list[Spec]:
        return _network_specs(self.network)

    def scratch(self, rows: int) -> Scratch:
        hidden, d = self.network.gate.shape
        return Scratch(FLOAT * _HIDDEN_COPIES * rows * hidden, FLOAT * hidden * d)

    def __call__(
        self, x: Float[Array, "T d"], rows: Rows, kernels: Kernels, *, muted: Muted | None = None
    ) -> tuple[Float[Array, "T d"], None]:
        return kernels.glu(x, self.network, rows), None


class MixtureOfExperts(struct.PyTreeNode):
    """Routed experts, and in some models a shared one that every row takes."""

    router: Router
    experts: Experts
    shared: GLU | None
    shared_gate: Matrix | None  # to one logit, whose sigmoid scales the shared expert

    @classmethod
    def read(
        cls,
        reader: TensorReader,
        activation: ActivationSpec = SILU,
        balanced: BalancedRouterSpec | None = None,
    ) -> Self:
        router = Router.read(reader, balanced)
        count, d = router.linear.shape
        shared = _read_network(reader, activation, "_shexp") if reader.has("ffn_down_shexp") else None
        is_gated = shared and reader.has("ffn_gate_inp_shexp")
        gate = reader.matrix("ffn_gate_inp_shexp", 1, d) if is_gated else None
        return cls(router, Experts(_read_network(reader, activation, "_exps", count)), shared, gate)

    @property
    def routing(self) -> Routing:
        linear = self.router.linear
        return Routing(linear.weight, linear.affine.bias, self.router.balance, self.used)

    @property
    def used(self) -> int:
        return self.router.spec.used

    def with_experts(self, experts: Experts) -> Self:
        return self.replace(experts=experts)

    def specs(self) -> list[Spec]:
        networks = filter(None, [self.experts.resident, self.shared])
        return [self.router.spec, *(spec for network in networks for spec in _network_specs(network))]

    def scratch(self, rows: int) -> Scratch:
        assert self.experts.resident, "sizes are taken before the experts are placed"
        experts, hidden, d = self.experts.resident.gate.shape
        slots = rows * self.used
        members = math.prod(group_shape(slots, experts))
        # A member of a group has an input, an output, a gate and an up; a slot is sorted, and then collected.
        floats = members * (2 * d + 2 * hidden) + 2 * slots * (experts + d)
        return Scratch(FLOAT * floats, FLOAT * self.used * hidden * d)

    def __call__(
        self,
        x: Float[Array, "T d"],
        rows: Rows,
        kernels: Kernels,
        routed_by: Float[Array, "T d"] | None = None,
        *,
        muted: Muted | None = None,
    ) -> tuple[Float[Array, "T d"], ExpertChoice]:
        routed_by = x if routed_by is None else routed_by
        router = self.router.linear.weight
        scored = [router, self.shared_gate] if self.shared_gate else [router]
        with jax.named_scope("router"):
            product, *gate = kernels.score(routed_by, scored, rows)
            routing = self.router.choose(product, rows, kernels)
        ids = routing.experts
        if muted is not None:  # as in a dead row, -1 is computed nowhere, and gives zeros with no bias
            ids = jnp.where(jnp.asarray(muted)[ids], -1, ids)
        with jax.named_scope("experts"):
            out = self.experts(x, ids, routing.weights, rows, kernels)
        if self.shared:
            shared = kernels.glu(x, self.shared, rows)
            out = kernels.accumulate(out, shared, rows, logits=gate[0][:, 0] if gate else None)
        return out, routing


class Norms(struct.PyTreeNode):
    """The norms before and after one branch of `SideBySide`."""

    norm: Norm
    after_norm: Norm


class SideBySide(struct.PyTreeNode):
    """A dense network and experts, each between norms of its own. It takes the residual as it is."""

    dense: Dense
    router_norm: Norm
    mixture: MixtureOfExperts = inline()
    dense_norms: Norms = named("dense")
    expert_norms: Norms = named("experts")

    @property
    def routing(self) -> Routing:
        return self.mixture.routing

    @property
    def experts(self) -> Experts:
        return self.mixture.experts

    @property
    def used(self) -> int:
        return self.mixture.used

    def with_experts(self, experts: Experts) -> Self:
        return self.replace(mixture=self.mixture.with_experts(experts))

    def specs(self) -> list[Spec]:
        return [*self.dense.specs(), *self.mixture.specs()]

    def scratch(self, rows: int) -> Scratch:
        dense, mixture = self.dense.scratch(rows), self.mixture.scratch(rows)
        return Scratch(dense.activations + mixture.activations, max(dense.matrix, mixture.matrix))

    def __call__(
        self, x: Float[Array, "T d"], rows: Rows, kernels: Kernels, *, muted: Muted | None = None
    ) -> tuple[Float[Array, "T d"], ExpertChoice]:
        dense, _ = self.dense(self.dense_norms.norm(x, rows, kernels), rows, kernels)
        routed_by = self.router_norm(x, rows, kernels)
        x = self.expert_norms.norm(x, rows, kernels)
        mixed, routing = self.mixture(x, rows, kernels, routed_by, muted=muted)
        dense = self.dense_norms.after_norm(dense, rows, kernels)
        return dense + self.expert_norms.after_norm(mixed, rows, kernels), routing


def read_feed_forward(reader: TensorReader) -> FeedForward:
    return MixtureOfExperts.read(reader) if reader.count("expert_count", 0) else Dense.read(reader)

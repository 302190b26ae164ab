"""The kernel set of a training step."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from strata_jax.ops.attention import Sparsity
from strata_jax.ops.kv_cache import KVCache
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows
from strata_jax.ops.rowwise import Floats
from strata_jax.ops.specs import AttentionSpec
from strata_jax.training.forward import whole
from strata_jax.training.kernels import Differentiable


def _einsum(subscripts: str, *operands: Array) -> Array:
    halves = (operand.astype(jnp.bfloat16) for operand in operands)
    return jnp.einsum(subscripts, *halves, preferred_element_type=jnp.float32)


@jax.custom_vjp  # JAX's own rule would multiply the F32 cotangent as it is
def _product(x: Float[Array, "T K"], weight: Float[Array, "N K"]) -> Float[Array, "T N"]:
    return _einsum("tk,nk->tn", x, weight)


def _product_forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return _product(x, weight), (x, weight)


def _product_backward(kept: tuple[Array, Array], dy: Float[Array, "T N"]) -> tuple[Array, Array]:
    x, weight = kept
    return _einsum("tn,nk->tk", dy, weight), _einsum("tn,tk->nk", dy, x)


_product.defvjp(_product_forward, _product_backward)


@dataclasses.dataclass(frozen=True)
class Batched(Differentiable):
    """The rows are sequences end to end, each as long as the attention's window.

    Under `vmap`, each sequence would get a gradient of every matrix, and summing those doubles a step's time.
    """

    def dense(
        self, x: Float[Array, "T K"], weights: Sequence[QuantizedArray], rows: Rows
    ) -> list[Float[Array, "T N"]]:
        """With BF16 operands, which are twice as fast where the processor has them."""
        return [_product(x, weight.dequantize()) for weight in weights]

    def attend(
        self,
        spec: AttentionSpec,
        q: Float[Array, "T H D"],
        cache: KVCache,
        rows: Rows,
        sparsity: Sparsity | None = None,
        sinks: Float[Floats, " H"] | None = None,
    ) -> Float[Array, "T H Dv"]:
        def sequence(q: Float[Array, "window H D"], cache: KVCache) -> Float[Array, "window H Dv"]:
            own_rows, _ = whole(spec.window)
            return Differentiable().attend(spec, q, cache, own_rows, sparsity, sinks)

        queries = q.reshape(-1, spec.window, *q.shape[1:])
        caches = jax.tree.map(lambda x: x.reshape(*x.shape[:2], len(queries), spec.window, -1), cache)
        by_sequence = jax.vmap(sequence, in_axes=(0, 2))(queries, caches)
        return jax.lax.collapse(by_sequence, 0, 2)

"""The model as a pure function of its weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.autodiff.kernels import Differentiable
from strata_jax.autodiff.matrices import FloatMatrix
from strata_jax.autodiff.params import Params, Weights, weights_of
from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError, brief
from strata_jax.kernels.experts import AXIS
from strata_jax.kernels.interface import Tree
from strata_jax.kernels.quantized import QuantizedArray, is_quantized
from strata_jax.kernels.rows import PAGE, WINDOW, Rows, Run
from strata_jax.models.layers.block import Block, Head, Residual
from strata_jax.models.model import ModelSlice
from strata_jax.models.state import Capacity
from strata_jax.residency.placement import shard_specs
from strata_jax.text.tokenizer import checked_ids

Sharding = jax.sharding.Sharding


def _known(leaf: Any) -> Array | None:
    """Under `jax.grad` an array's place is known. Under `jax.jit` it is not, and the caller's program decides."""
    array = leaf.to_concrete_value() if isinstance(leaf, jax.core.Tracer) else leaf
    return array if isinstance(array, jax.Array) else None


def place_of(tree: Any) -> Sharding | None:
    """A copy on each device of the first leaf that is committed to any. Blocks come first: they must not move."""
    blocks = list(filter(is_quantized, jax.tree.leaves(tree, is_leaf=is_quantized)))
    stored = [leaf for leaf in blocks if not isinstance(leaf, FloatMatrix)]
    for array in map(_known, jax.tree.leaves([stored, tree])):
        if array is not None and array.committed:
            where = array.sharding
            return where.update(spec=jax.P()) if isinstance(where, jax.NamedSharding) else where
    return None


def moved(tree: Tree, where: Sharding | None, source: Sharding | None = None) -> Tree:
    """`source` is for leaves that cannot say where they are."""

    def one(leaf: Any) -> Any:
        if where and isinstance(
            leaf, np.generic
        ):  # the number of host weights, which decides where a step runs
            return jax.device_put(leaf, where)
        array = _known(leaf)
        origin = source if array is None else array.sharding
        if where is None or origin is None or origin.device_set == where.device_set:
            return leaf
        return jax.device_put(leaf, where, src=origin)  # without `src`, the gradient would stay behind

    return jax.tree.map(one, tree)


def visit(step: Callable[..., Array], weights: Any, *operands: Any, home: Sharding | None) -> Array:
    """`step(weights, *operands)` where the weights are. The operands come from `home`, and the result returns there."""
    there = place_of(weights) or home
    result = step(moved(weights, there), *moved(operands, there, source=home))
    return moved(result, home, source=there)


Hook = Callable[[int, Residual], Residual]

_KERNELS = Differentiable()


def whole(length: int, page_unit: int = 1) -> tuple[Rows, Capacity]:
    """A sequence as one chunk, and the sizes of the empty state that it starts from."""
    page = math.lcm(PAGE, page_unit)
    pages = math.ceil(length / page)
    rows = Rows.of([Run(0, length, 0)], length, prefill=True, pages=np.arange(pages)[None])
    return rows, Capacity(
        kv="f32", context=length, chunk=length, pending=WINDOW, slots=1, pages=pages, page=page
    )


def _step(function: Callable[..., Any]) -> Callable[..., Any]:
    """One program for all layers of a kind. A gradient keeps only its operands, and runs it again."""
    return jax_settings.usual_types()(jax.jit(jax.checkpoint(function)))


@_step
def _embed(tables: Weights, ids: Int[Array, " T"]) -> Residual:
    is_token = (ids >= 0) & (ids < tables.embedding.shape[0])
    hidden = tables.embed(tables.embedding.take(ids))
    return jnp.where(is_token, hidden.T, jnp.nan).T  # a traced id cannot be refused


@_step
def _ngrams(tables: Weights, ids: Int[Array, " T"]) -> QuantizedArray:
    table, rows_of = tables.ngram_embedding, tables.ngram_rows
    assert table and rows_of
    heads = tables.embedding.shape[1] // table.shape[1]
    like = jax.ShapeDtypeStruct((len(ids), heads), jnp.int32)
    rows = jax.pure_callback(
        lambda ids: rows_of(np.asarray(ids)).astype(np.int32), like, ids, vmap_method="sequential"
    )
    return table.take(rows)


@_step
def _layer(block: Block, hidden: Residual, ngrams: QuantizedArray | None) -> Residual:
    def run(part: ModelSlice, hidden: Residual, ngrams: QuantizedArray | None) -> Residual:
        rows, capacity = whole(len(hidden), block.mixer.page_unit)
        output, _ = part(hidden, ngrams, part.new_state(capacity), rows, _KERNELS)
        return output.hidden

    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(block))
    mesh = next((mesh for mesh in meshes if AXIS in mesh.axis_names), None)
    experts = block.ffn.experts
    if experts and mesh is None:  # the user may have gathered the shards
        block = block.replace(ffn=block.ffn.with_experts(experts.replace(sharded=False)))
    part = ModelSlice(None, (block,), None)
    if experts and experts.sharded and mesh is not None:
        specs = shard_specs(part), jax.P(), jax.P()
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=False)
    return run(part, hidden, ngrams)


@_step
def _head(head: Head, hidden: Residual) -> Float[Array, "T V"]:
    rows, _ = whole(len(hidden))
    return head(hidden, rows, _KERNELS)


def _ids(token_ids: Any, vocabulary: int) -> Int[Array | np.ndarray, " T"]:
    if getattr(token_ids, "ndim", 1) != 1:
        raise StrataError(
            f"token_ids must be flat, not of shape {token_ids.shape}; for a batch, use jax.vmap"
        )
    if isinstance(token_ids, jax.core.Tracer):
        if not jnp.issubdtype(token_ids.dtype, jnp.integer):
            raise StrataError(f"token_ids must be integers, not {token_ids.dtype}")
        ids: Any = token_ids
    elif isinstance(token_ids, list | tuple) and any(isinstance(id, jax.core.Tracer) for id in token_ids):
        return _ids(jnp.stack(token_ids), vocabulary)  # `jit` takes a list apart
    elif isinstance(token_ids, str | bytes):
        raise StrataError("token_ids must be integers; `engine.render` makes them of text")
    else:
        listed = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        ids = np.array(checked_ids(listed, vocabulary), np.int32)
    if not len(ids):
        raise StrataError("token_ids is empty")
    return ids


def _hooked(hook: Hook, layer: int, hidden: Residual) -> Residual:
    result = hook(layer, hidden)
    if getattr(result, "shape", None) != hidden.shape:
        got = getattr(result, "shape", brief(result))
        raise StrataError(
            f"the hook must return an array of shape {hidden.shape}; for layer {layer} it gave {got}"
        )
    return jnp.asarray(result, hidden.dtype)


def forward(
    params: Params, token_ids: Sequence[int] | Int[Array | np.ndarray, " T"], hook: Hook | None = None
) -> Float[Array, "T V"]:
    """The logits after each token, in exact F32. `hook(layer, hidden)` gives the residual that goes on from a layer.

    The hook's arrays and the result are on the first layer's devices, wherever the other layers are.
    """
    if hook is not None and not callable(hook):
        raise StrataError(f"hook must be a function of (layer, hidden), not {brief(hook)}")
    weights = weights_of(params)
    ids = _ids(token_ids, weights.embedding.shape[0])
    tables = weights.replace(layers=(), head=None)
    run = functools.partial(visit, home=place_of(weights.layers[0]))
    hidden = run(_embed, tables, ids)
    for layer, block in enumerate(weights.layers):
        ngrams = run(_ngrams, tables, ids) if block.ple else None
        hidden = run(_layer, block, hidden, ngrams)
        if hook:
            hidden = _hooked(hook, layer, hidden)
    # Host weights are fetched as a program runs, and may be freed once this returns.
    return jax.block_until_ready(run(_head, weights.head, hidden))


def head_logits(params: Params, hidden: Any) -> Float[Array, "*rows V"]:
    """Of residuals with any leading axes."""
    weights = weights_of(params)
    head = weights.head
    assert head.connection.norm
    row = head.connection.norm.weight.shape
    hidden = hidden.dequantize() if is_quantized(hidden) else hidden
    if getattr(hidden, "shape", ())[-len(row) :] != row or not hidden.size:
        got = getattr(hidden, "shape", brief(hidden))
        raise StrataError(f"hidden must be an array whose shape ends in {row}, not {got}")
    rows = jnp.asarray(hidden, jnp.float32).reshape(-1, *row)
    home = place_of(rows) or place_of(weights.layers[0])
    logits = visit(_head, head, rows, home=home)
    return logits.reshape(*hidden.shape[: -len(row)], -1)

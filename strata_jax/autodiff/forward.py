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

from strata_jax.autodiff.kernels import Differentiable, Fetched, FlatBlocks, FloatMatrix, as_matrix
from strata_jax.base import jax_settings
from strata_jax.base.errors import StrataError, brief
from strata_jax.kernels.experts import AXIS
from strata_jax.kernels.interface import Tree
from strata_jax.kernels.quantized import Matrix, is_matrix, is_quantized, is_traced
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.rows import PAGE, WINDOW, Rows, Run
from strata_jax.models.layers.block import Block, Head, Residual
from strata_jax.models.model import ModelSlice
from strata_jax.models.params import Params, Weights, weights_of
from strata_jax.models.state import Capacity
from strata_jax.residency.placement import shard_specs, with_experts
from strata_jax.text.tokenizer import checked_ids

Sharding = jax.sharding.Sharding


def _known(leaf: Any) -> Array | None:
    """Return a leaf as an array on devices. Its place is known under `jax.grad`, but not under `jax.jit`."""
    array = leaf.to_concrete_value() if isinstance(leaf, jax.core.Tracer) else leaf
    return array if isinstance(array, jax.Array) else None


def _place_of(tree: Any) -> Sharding | None:
    """Replicate over the devices of the first committed leaf. Blocks come first, since they must not move."""
    matrices = filter(is_matrix, jax.tree.leaves(tree, is_leaf=is_matrix))
    stored = [leaf for leaf in matrices if not isinstance(leaf, FloatMatrix)]
    for array in map(_known, jax.tree.leaves([stored, tree])):
        if array is not None and array.committed:
            where = array.sharding
            return where.update(spec=jax.P()) if isinstance(where, jax.NamedSharding) else where
    return None


def _moved(tree: Tree, where: Sharding | None, source: Sharding | None = None) -> Tree:
    """Put a tree on other devices. `source` is for leaves that cannot say where they are."""

    def one(leaf: Any) -> Any:
        # A NumPy scalar is the number of a `Fetched`, which decides where a step runs.
        if where and isinstance(leaf, np.generic):
            return jax.device_put(leaf, where)
        array = _known(leaf)
        origin = source if array is None else array.sharding
        if where is None or origin is None or origin.device_set == where.device_set:
            return leaf
        return jax.device_put(leaf, where, src=origin)  # without `src`, the gradient would stay behind

    return jax.tree.map(one, tree)


def _visit(step: Callable[..., Array], weights: Any, *operands: Any, home: Sharding | None) -> Array:
    """Run `step(weights, *operands)` where the weights are. The operands and the result are at `home`."""
    there = _place_of(weights) or home
    result = step(_moved(weights, there), *_moved(operands, there, source=home))
    return _moved(result, home, source=there)


Hook = Callable[[int, Residual], Residual]

_KERNELS = Differentiable()


def whole(length: int, page_unit: int = 1) -> tuple[Rows, Capacity]:
    """Return a sequence's rows as one chunk, and the sizes of the empty state that it starts from."""
    page = math.lcm(PAGE, page_unit)
    pages = math.ceil(length / page)
    rows = Rows.of([Run(0, length, 0)], length, prefill=True, pages=np.arange(pages)[None])
    return rows, Capacity(
        kv="f32", context=length, chunk=length, pending=WINDOW, slots=1, pages=pages, page=page
    )


def _step(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile one program for all layers of a kind. A gradient keeps only its operands, and runs it again."""
    return jax_settings.usual_types()(jax.jit(jax.checkpoint(function)))


@_step
def _embed(tables: Weights, ids: Int[Array, " T"]) -> Residual:
    is_token = (ids >= 0) & (ids < tables.embedding.shape[0])
    hidden = tables.embed(tables.embedding.take(ids))
    return jnp.where(is_token, hidden.T, jnp.nan).T  # a traced id cannot be refused


@_step
def _ngrams(tables: Weights, ids: Int[Array, " T"]) -> Matrix:
    assert tables.ngram_embedding
    table, hashing = tables.ngram_embedding.table, tables.ngram_embedding.replace(table=None)
    heads = len(hashing.sizes)
    like = jax.ShapeDtypeStruct((len(ids), heads), jnp.int32)
    rows = jax.pure_callback(
        lambda ids: hashing.rows(np.asarray(ids), 0).astype(np.int32), like, ids, vmap_method="sequential"
    )
    return table.take(rows)


def _can_shard(stack: GLU, shards: int) -> bool:
    """Whether a stack's arrays have an axis of experts, which divides evenly."""
    return (
        not any(isinstance(matrix, FlatBlocks | Fetched) for matrix in stack)
        and stack.gate.shape[0] % shards == 0
    )


@_step
def _layer(block: Block, hidden: Residual, ngrams: Matrix | None) -> Residual:
    def run(part: ModelSlice, hidden: Residual, ngrams: Matrix | None) -> Residual:
        rows, capacity = whole(len(hidden), block.mixer.page_unit)
        output, _ = part(hidden, ngrams, part.new_state(capacity), rows, _KERNELS)
        return output.hidden

    part, experts = ModelSlice(None, (block,), None), block.ffn.experts
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(block))
    mesh = next((mesh for mesh in meshes if mesh.shape.get(AXIS, 1) > 1), None)
    if mesh and experts and experts.resident and _can_shard(experts.resident, mesh.shape[AXIS]):
        part = with_experts(part, {0: experts.replace(sharded=True)})
        specs = shard_specs(part), jax.P(), jax.P()
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=False)
    return run(part, hidden, ngrams)


@_step
def _head(head: Head, hidden: Residual) -> Float[Array, "T V"]:
    rows, _ = whole(len(hidden))
    return head(hidden, rows, _KERNELS)


def _weights(params: Params) -> Weights:
    under_jit = is_traced(jax.device_put(0))

    def make(array: Any, is_matrix: bool) -> Any:
        return as_matrix(array, under_jit=under_jit) if is_matrix else jnp.asarray(array, jnp.float32)

    return weights_of(params, make)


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
    """Return the logits after each token, in exact F32.

    `hook(layer, hidden)` gives the residual that goes on from a layer.
    The hook's arrays and the result are on the first layer's devices, wherever the other layers are.
    """
    if hook is not None and not callable(hook):
        raise StrataError(f"hook must be a function of (layer, hidden), not {brief(hook)}")
    weights = _weights(params)
    ids = _ids(token_ids, weights.embedding.shape[0])
    tables = weights.replace(layers=(), head=None)
    run = functools.partial(_visit, home=_place_of(weights.layers[0]))
    hidden = run(_embed, tables, ids)
    for layer, block in enumerate(weights.layers):
        ngrams = run(_ngrams, tables, ids) if block.ple else None
        hidden = run(_layer, block, hidden, ngrams)
        if hook:
            hidden = _hooked(hook, layer, hidden)
    # Host weights are fetched as a program runs, and may be freed once this returns.
    return jax.block_until_ready(run(_head, weights.head, hidden))


def head_logits(params: Params, hidden: Any) -> Float[Array, "*rows V"]:
    """Apply the final norm and the output matrix to residuals with any leading axes."""
    weights = _weights(params)
    head = weights.head
    assert head.connection.norm
    row = head.connection.norm.weight.shape
    hidden = hidden.dequantize() if is_quantized(hidden) else hidden
    if getattr(hidden, "shape", ())[-len(row) :] != row or not hidden.size:
        got = getattr(hidden, "shape", brief(hidden))
        raise StrataError(f"hidden must be an array whose shape ends in {row}, not {got}")
    rows = jnp.asarray(hidden, jnp.float32).reshape(-1, *row)
    home = _place_of(rows) or _place_of(weights.layers[0])
    logits = _visit(_head, head, rows, home=home)
    return logits.reshape(*hidden.shape[: -len(row)], -1)

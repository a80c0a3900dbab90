"""Running a function on each device's own shards, where the compiler would split the work badly."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from meshlm.mesh.active import active_layout, no_layout
from meshlm.mesh.tensor import NamedTensor, is_named


def on_each_device(function: Callable[[Any], NamedTensor], operands: Any, like: NamedTensor) -> NamedTensor:
    """`function(operands)` on the shards of a tree of named tensors. Its result is split as `like` is."""
    layout = active_layout()
    # A TPU's kernels refuse any axis that is left to the compiler, even one of a single device.
    axes = set(layout.mesh.axis_names) - layout.manual_axes if layout else set()
    if layout is None or layout.mesh.size == 1 or not axes:
        with no_layout():
            return function(operands)

    def spec(x: NamedTensor) -> NamedTensor:
        return NamedTensor(layout.sharding(x.shape).spec, x.names)

    def local(operands: Any) -> NamedTensor:
        with no_layout():
            return function(operands).transpose(*like.names)

    specs = jax.tree.map(spec, operands, is_leaf=is_named)
    return jax.shard_map(
        local,
        mesh=layout.tracing_mesh,
        in_specs=(specs,),
        out_specs=spec(like),
        axis_names=axes,
        check_vma=False,
    )(operands)


def on_each_replica(function: Callable[..., tuple[Any, Any]], shared: Any, batch: Any) -> tuple[Any, Any]:
    """`function(shared, batch, add_up)` on each replica's rows, with other mesh axes left to the compiler.

    `add_up` sums a tree over the replicas. The function returns a tree that is the same on all of them,
    and a tree of rows. Tensors of rows have `batch` first. Without replicas that hold the same weights,
    the function is given the whole batch.
    """
    layout = active_layout()
    if layout is None or layout.platform is None or not (axis := layout.replica_axis):
        return function(shared, batch, lambda tree: tree)
    within = dataclasses.replace(layout.without("batch"), manual_axes=frozenset({axis}))

    def local(shared: Any, batch: Any) -> tuple[Any, Any]:
        with within.active():
            return function(shared, batch, lambda tree: jax.lax.psum(tree, axis))

    specs = (PartitionSpec(), PartitionSpec(axis))
    return jax.shard_map(
        local, mesh=layout.mesh, in_specs=specs, out_specs=specs, axis_names={axis}, check_vma=False
    )(shared, batch)

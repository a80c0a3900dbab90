"""A linear map between named dimensions."""

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from meshlm.layers.weights import Initializer, fan_in_uniform, weight
from meshlm.mesh import NamedTensor, Shape, concatenate, einsum, unstack

PRODUCT = "product"
"""The name under which a rematerialization policy can keep what linear maps return."""


class Adapter(nnx.Module):
    """A change of low rank to a kernel: `scale * down * up`. It starts at zero."""

    def __init__(self, copies: Shape, inputs: Shape, outputs: Shape, rank: int, scale: float) -> None:
        self.scale = scale
        self.down = weight(copies | inputs | Shape(low_rank=rank), fan_in_uniform(inputs.size))
        self.up = weight(copies | Shape(low_rank=rank) | outputs, jax.nn.initializers.zeros)


class Linear(nnx.Module):
    """Maps the dimensions `inputs` to the dimensions `outputs`, and leaves the others alone.

    By default the kernel starts as in Mesh TensorFlow: normal with deviation fan_in^-0.5, cut at two
    deviations.
    """

    adapter: Adapter | None = None

    def __init__(
        self, inputs: Shape, outputs: Shape, *, use_bias: bool = False, initializer: Initializer | None = None
    ) -> None:
        self.inputs, self.outputs = inputs.names, outputs.names
        initializer = initializer or jax.nn.initializers.truncated_normal(inputs.size**-0.5)
        self.kernel = weight(Shape([*inputs.items(), *outputs.items()]), initializer)
        self.bias = weight(outputs, jax.nn.initializers.zeros) if use_bias else None

    def adapt(self, rank: int, scale: float) -> None:
        """Adds an adapter, with a copy for each block or expert that the kernel has one for."""
        shape = self.kernel.get_value().shape
        inputs, outputs = (Shape((name, shape[name]) for name in x) for x in (self.inputs, self.outputs))
        self.adapter = nnx.data(Adapter(shape.without(*inputs, *outputs), inputs, outputs, rank, scale))

    def __call__(self, x: NamedTensor) -> NamedTensor:
        """The result has the type of `x`."""
        return self._finish(x, self._product(x, self.kernel.read(x.dtype)))

    def _product(self, x: NamedTensor, kernel: NamedTensor) -> NamedTensor:
        # Additions are in float32, so that a bias's gradient, a sum over every token, is too.
        adds = self.bias is not None or self.adapter is not None
        return einsum(x, kernel, over=self.inputs, dtype="float32" if adds else None)

    def _finish(self, x: NamedTensor, y: NamedTensor) -> NamedTensor:
        if self.adapter is not None:
            narrow = einsum(x, self.adapter.down.read(x.dtype), over=self.inputs) * self.adapter.scale
            y = y + einsum(narrow, self.adapter.up.read(x.dtype), over="low_rank", dtype="float32")
        y = y if self.bias is None else y + self.bias.read()
        return checkpoint_name(y.astype(x.dtype), PRODUCT)


def project(x: NamedTensor, *maps: Linear, fused: bool) -> list[NamedTensor]:
    """Each map of `x`. If `fused`, maps that are alike take one product, and their weights stay apart.

    Fusing copies the kernels, which pays for a batch of rows and not for a step of decoding.
    """
    groups: dict[object, list[Linear]] = {}
    for each in maps:
        kind = (each.kernel.get_value().shape, each.inputs, each.bias is None, each.adapter is None)
        groups.setdefault(kind if fused else id(each), []).append(each)
    results = {}
    for first, *others in groups.values():
        if not others:
            results[id(first)] = first(x)
            continue
        kernels = [each.kernel.read(x.dtype).broadcast_to(Shape(fused=1)) for each in (first, *others)]
        order = (*kernels[0].shape.without("fused", *first.outputs), "fused", *first.outputs)
        kernel = concatenate([k.transpose(*order) for k in kernels], "fused")
        for each, y in zip((first, *others), unstack(first._product(x, kernel), "fused"), strict=True):
            results[id(each)] = each._finish(x, y)
    return [results[id(each)] for each in maps]

"""A linear map between named dimensions."""

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from meshlm.layers.prepared import PackedMatrix, Prepared
from meshlm.layers.weights import Initializer, fan_in_uniform, weight
from meshlm.mesh import NamedTensor, Shape, concatenate, constrain, einsum, lift, unstack
from meshlm.mesh.active import active_layout, backend
from meshlm.mesh.contraction import affine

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
        return self._fused(x, None, relu=False)

    def apply(self, x: NamedTensor, *, live: NamedTensor | None = None, relu: bool = False) -> NamedTensor:
        """The call, with what a CPU can do in the same pass. A subclass's own call is kept as it is.

        Args:
            live: the tokens whose results matter. Decoding spends no time on the others.
            relu: apply a ReLU too.
        """
        if type(self).__call__ is Linear.__call__:
            return self._fused(x, live, relu=relu)
        return lift(jax.nn.relu)(self(x)) if relu else self(x)

    def _fused(self, x: NamedTensor, live: NamedTensor | None, *, relu: bool) -> NamedTensor:
        kernel = self.kernel.operand(x.dtype)
        if self.adapter is None and backend().native:
            bias = None if self.bias is None else self.bias.read()
            return checkpoint_name(
                product(x, kernel, self.inputs, bias, relu=relu, live=live, dtype=x.dtype), PRODUCT
            )
        y = self._finish(x, self._product(x, kernel, live))
        return lift(jax.nn.relu)(y) if relu else y

    def _product(
        self, x: NamedTensor, kernel: NamedTensor | PackedMatrix, live: NamedTensor | None = None
    ) -> NamedTensor:
        # Additions are in float32, so that a bias's gradient, a sum over every token, is too.
        adds = self.bias is not None or self.adapter is not None
        return product(x, kernel, self.inputs, live=live, dtype="float32" if adds else x.dtype)

    def _finish(self, x: NamedTensor, y: NamedTensor) -> NamedTensor:
        if self.adapter is not None:
            narrow = einsum(x, self.adapter.down.read(x.dtype), over=self.inputs) * self.adapter.scale
            y = y + einsum(narrow, self.adapter.up.read(x.dtype), over="low_rank", dtype="float32")
        y = y if self.bias is None else y + self.bias.read()
        return checkpoint_name(y.astype(x.dtype), PRODUCT)


def product(
    x: NamedTensor,
    kernel: NamedTensor | PackedMatrix,
    over: tuple[str, ...],
    bias: NamedTensor | None = None,
    *,
    relu: bool = False,
    live: NamedTensor | None = None,
    dtype: DTypeLike,
) -> NamedTensor:
    """`affine`, with weights that may be packed."""
    if isinstance(kernel, PackedMatrix):
        return constrain(kernel.apply(x, bias, relu=relu, live=live).astype(dtype))
    return affine(x, kernel, over, bias, relu=relu, dtype=dtype)


def project(x: NamedTensor, *maps: Linear, live: NamedTensor | None = None) -> list[NamedTensor]:
    """Each map of `x`. Maps that are alike take one product where that pays, and their weights stay apart.

    Joining the kernels copies them, which a step of decoding would not repay. Nor do the native kernels,
    unless it saves devices an exchange of gradients.
    """
    layout = active_layout()
    pays = not backend().native or (layout is not None and layout.size > 1)
    groups: dict[object, list[Linear]] = {}
    for each in maps:
        kernel = each.kernel.get_value()
        kind = (kernel.shape, each.inputs, each.bias is None, each.adapter is None)
        groups.setdefault(
            kind if pays and type(each) is Linear and not isinstance(kernel, Prepared) else id(each), []
        ).append(each)
    results = {}
    for first, *others in groups.values():
        if not others:
            results[id(first)] = first.apply(x, live=live)
            continue
        kernels = [each.kernel.read(x.dtype).broadcast_to(Shape(fused=1)) for each in (first, *others)]
        order = (*kernels[0].shape.without("fused", *first.outputs), "fused", *first.outputs)
        kernel = concatenate([k.transpose(*order) for k in kernels], "fused")
        for each, y in zip((first, *others), unstack(first._product(x, kernel), "fused"), strict=True):
            results[id(each)] = each._finish(x, y)
    return [results[id(each)] for each in maps]

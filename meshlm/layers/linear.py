"""A linear map between named dimensions."""

import jax
from flax import nnx

from meshlm.layers.weights import Initializer, weight
from meshlm.mesh import NamedTensor, Shape, einsum


class Linear(nnx.Module):
    """Maps the dimensions `inputs` to the dimensions `outputs`, and leaves the others alone.

    By default the kernel starts as in Mesh TensorFlow: normal with deviation fan_in^-0.5, cut at two
    deviations.
    """

    def __init__(
        self, inputs: Shape, outputs: Shape, *, use_bias: bool = False, initializer: Initializer | None = None
    ) -> None:
        self.inputs = inputs.names
        initializer = initializer or jax.nn.initializers.truncated_normal(inputs.size**-0.5)
        self.kernel = weight(Shape([*inputs.items(), *outputs.items()]), initializer)
        self.bias = weight(outputs, jax.nn.initializers.zeros) if use_bias else None

    def __call__(self, x: NamedTensor) -> NamedTensor:
        kernel = self.kernel.read(x.dtype)
        if self.bias is None:
            return einsum(x, kernel, over=self.inputs)
        # Added in float32, so that its gradient, a sum over every token, is too.
        return (einsum(x, kernel, over=self.inputs, dtype="float32") + self.bias.read()).astype(x.dtype)

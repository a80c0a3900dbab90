"""The gated delta rule (Yang et al. 2024): linear attention whose state is corrected, and not only added to.

Each head keeps a matrix S from keys to values. A token shrinks it by `decay`, then moves what its key recalls
towards its value by `rate`: S <- decay S + rate k (v - decay S^T k)^T. Its output is S^T q.
"""

import math
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from meshlm.errors import require_positive
from meshlm.layers.context import Context
from meshlm.layers.convolution import ShortConvolution
from meshlm.layers.linear import Linear, project
from meshlm.layers.norms import HeadNorm
from meshlm.layers.recurrent import Chunk, recur
from meshlm.layers.weights import weight
from meshlm.mesh import NamedTensor, Shape, constrain, einsum, lift, named, where
from meshlm.parameters import EXECUTION

_exp, _silu = lift(jnp.exp), lift(jax.nn.silu)


class _Tokens(NamedTuple):
    query: NamedTensor
    key: NamedTensor
    value: NamedTensor
    rate: NamedTensor
    log_decay: NamedTensor


def _one_token(state: NamedTensor, x: _Tokens) -> tuple[NamedTensor, NamedTensor]:
    state = state * _exp(x.log_decay)
    state += x.key * (x.rate * (x.value - (state * x.key).sum("d_kv")))
    return state, (state * x.query).sum("d_kv")


def _one_chunk(state: NamedTensor, x: _Tokens, chunk: Chunk) -> tuple[NamedTensor, NamedTensor]:
    """What a token writes depends on what earlier ones wrote, so the writes solve a triangular system."""
    # Summed under the mask, an example's decay does not even share its rounding with another's.
    total = where(chunk.mask, _as_keys(x.log_decay), 0.0).sum("memory_length")
    between = _exp(where(chunk.mask, total - _as_keys(total), -jnp.inf))
    of_state, keys = _exp(total) * chunk.continues, _as_keys(x.key)

    errors = x.rate * (x.value - of_state * einsum(x.key, state, over="d_kv"))
    writes = _as_keys(_solved(x.rate * between * einsum(x.key, keys, over="d_kv"), errors))

    outputs = einsum(between * einsum(x.query, keys, over="d_kv"), writes, over="memory_length")
    outputs += of_state * einsum(x.query, state, over="d_kv")
    written = einsum(keys * between.select(length=-1), writes, over="memory_length")
    return of_state.select(length=-1) * state + written, outputs


def _as_keys(x: NamedTensor) -> NamedTensor:
    return x.rename(length="memory_length")


def _solved(matrix: NamedTensor, right: NamedTensor) -> NamedTensor:
    """The y with y + L y = right, where L is what the matrix has below its diagonal."""
    rows = ("batch", "heads", "length")
    a, b = matrix.transpose(*rows, "memory_length").array, right.transpose(*rows, "d_value").array
    y = jax.lax.linalg.triangular_solve(a, b, left_side=True, lower=True, unit_diagonal=True)
    return constrain(named(y, *rows, "d_value"))


class GatedDeltaNet(nnx.Module):
    """The gated delta rule in place of self-attention (Yang et al. 2024), as in Qwen3-Next.

    Its state has a fixed size, whatever the length. It reads left to right, also in an encoder, and uses no
    position encoding.

    Args:
        num_heads: the heads, along the dimension `heads`.
        d_kv: the size of a head's queries and keys.
        d_value: the size of a head's values, if it is not `d_kv`.
        convolution_size: each query, key and value is mixed over this many tokens, its own included.
        norm_epsilon: what the RMS norm of each head's output adds to the mean square.
        chunk_size: the tokens that are computed at once, outside decoding steps. It changes no result.
    """

    def __init__(
        self,
        d_model: int,
        *,
        num_heads: int,
        d_kv: int,
        d_value: int | None = None,
        convolution_size: int = 4,
        norm_epsilon: float = 1e-6,
        chunk_size: Annotated[int, EXECUTION] = 64,
    ) -> None:
        require_positive(num_heads=num_heads, d_kv=d_kv, d_value=d_value)
        require_positive(convolution_size=convolution_size, chunk_size=chunk_size)
        # There is no attribute `num_heads`, which would say that the layer applies the stack's positions.
        self.d_kv, self.d_value, self.chunk_size = d_kv, d_value or d_kv, chunk_size
        model, heads = Shape(d_model=d_model), Shape(heads=num_heads)
        keys, values = heads | Shape(d_kv=d_kv), heads | Shape(d_kv=self.d_value)
        self.query, self.key, self.value = Linear(model, keys), Linear(model, keys), Linear(model, values)
        self.query_convolution = ShortConvolution(keys, convolution_size)
        self.key_convolution = ShortConvolution(keys, convolution_size)
        self.value_convolution = ShortConvolution(values, convolution_size)
        self.rate, self.time_step = Linear(model, heads), Linear(model, heads)
        self.time_step_bias = weight(heads, _first_time_steps)
        self.log_speed = weight(heads, _first_speeds)
        self.output_norm = HeadNorm(self.d_value, norm_epsilon)
        self.output_gate, self.output = Linear(model, values), Linear(values, model)

    def __call__(self, x: NamedTensor, context: Context) -> NamedTensor:
        live = context.segment > 0
        query, key, value, gate = project(x, self.query, self.key, self.value, self.output_gate, live=live)
        rate, time_step = (y.astype(jnp.float32) for y in project(x, self.rate, self.time_step, live=live))
        time_step = lift(jax.nn.softplus)(time_step + self.time_step_bias.read())
        tokens = _Tokens(
            query=_unit(_silu(self.query_convolution(query, context.within("query")))) * self.d_kv**-0.5,
            key=_unit(_silu(self.key_convolution(key, context.within("key")))),
            value=_silu(self.value_convolution(value, context.within("value"))).rename(d_kv="d_value"),
            rate=lift(jax.nn.sigmoid)(rate),
            log_decay=-_exp(self.log_speed.read()) * time_step,
        )
        state = self.key.outputs | Shape(d_value=self.d_value)
        read = recur(_one_token, tokens, state, context, chunked=_one_chunk, chunk_size=self.chunk_size)
        gated = _silu(gate.astype(jnp.float32)) * self.output_norm(read.rename(d_value="d_kv"))
        return self.output.apply(gated.astype(x.dtype), live=live)


def _unit(x: NamedTensor) -> NamedTensor:
    return x * lift(jax.lax.rsqrt)((x * x).sum("d_kv") + 1e-6)


def _first_time_steps(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Their softplus is log-uniform from 0.001 to 0.1, so heads start with memories of many lengths."""
    steps = jnp.exp(jax.random.uniform(key, shape, minval=math.log(1e-3), maxval=math.log(0.1)))
    return jnp.log(jnp.expm1(steps))


def _first_speeds(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.log(jax.random.uniform(key, shape, minval=1.0, maxval=16.0))

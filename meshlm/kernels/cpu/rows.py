"""The native kernels that take each row of an array alone: the cross-entropy, norms and rotations."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshlm.kernels import cross_entropy, norm, rotation
from meshlm.kernels.cpu.library import call
from meshlm.kernels.cpu.products import column_sums
from meshlm.kernels.kernel import Kernel

_NORM_ROWS = 64  # For each block of this many rows, the backward pass gives a part of the weights' gradients.


def _rows(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def _matrix(logits: jax.Array) -> jax.Array:
    return logits.reshape(1, -1, logits.shape[-1])


def _labelled(logits: jax.Array, *by_row: jax.Array) -> list[jax.Array]:
    return [_matrix(logits), *(jnp.broadcast_to(x, logits.shape[:-1]).astype(jnp.int32) for x in by_row)]


def _terms(logits: jax.Array, *by_row: jax.Array) -> tuple[jax.Array, jax.Array]:
    [terms] = call("cross_entropy_forward", [(*logits.shape[:-1], 4)], *_labelled(logits, *by_row))
    return terms, terms


def _of_logits(operands: Sequence[Any], terms: jax.Array, cotangent: jax.Array) -> list[jax.Array]:
    given = _labelled(*operands)
    [gradient] = call("cross_entropy_backward", [given[0].shape], *given, terms, cotangent, overwrites=0)
    return [gradient.reshape(operands[0].shape)]


CROSS_ENTROPY = Kernel(cross_entropy.reference, _terms, _of_logits, per_device=True)


def _gap(student: jax.Array, teacher: jax.Array, log_normalizer: jax.Array) -> tuple[jax.Array, None]:
    return call("logit_gap_forward", [student.shape[:-1]], _matrix(student), teacher, log_normalizer)[0], None


def _of_student(operands: Sequence[Any], saved: None, cotangent: jax.Array) -> list[jax.Array]:
    teacher = _matrix(operands[1])
    [gradient] = call("logit_gap_backward", [teacher.shape], teacher, operands[2], cotangent)
    return [gradient.reshape(operands[0].shape)]


LOGIT_GAP = Kernel(cross_entropy.logit_gap, _gap, _of_student, per_device=True)


def _rotated(x: jax.Array, cosine: jax.Array, sine: jax.Array, sign: int = 1) -> jax.Array:
    by_token = x.reshape(len(_rows(cosine)), -1, x.shape[-1])
    return call("rotate", [x.shape], by_token, cosine, sine, sign=sign)[0].astype(x.dtype)


ROTATION = Kernel(
    rotation.reference,
    lambda *operands: (_rotated(*operands), None),
    lambda operands, saved, cotangent: [_rotated(cotangent, operands[1], operands[2], -1)],
    per_device=True,
)


def normalize(spec: norm.Norm) -> Kernel:
    def forward(x: jax.Array, scale: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, None]:
        [y] = call("norm_forward", [x.shape], _rows(x), scale, bias, **vars(spec))
        return y.astype(x.dtype), None

    def backward(operands: Sequence[Any], saved: None, cotangent: jax.Array) -> list[jax.Array]:
        x, scale, _ = operands
        parts = (-(-len(_rows(x)) // _NORM_ROWS), 2, len(scale))
        of_x, of_weights = call("norm_backward", [x.shape, parts], _rows(x), scale, cotangent, **vars(spec))
        return [of_x, *column_sums(of_weights, None, 2)[1]]

    return Kernel(functools.partial(norm.reference, spec), forward, backward, per_device=True)

"""An operation with hand-written forward and backward passes, and a reference for every other transformation.

`jax.custom_vjp` forbids forward mode, and `jax.custom_jvp` cannot name a backward pass. So a kernel is a
primitive of its own. Its value and its gradient run the fast passes. Forward mode, higher derivatives and
`vmap` differentiate or map the reference.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A function of arrays, some of which may be None.

    >>> def backward(operands, result, cotangent):
    ...     return [cotangent * result]
    >>> exp = Kernel(jnp.exp, forward=lambda x: (jnp.exp(x),) * 2, backward=backward)
    >>> float(jax.grad(exp)(0.0)), float(jax.jvp(exp, (0.0,), (2.0,))[1])
    (1.0, 2.0)

    Attributes:
        reference: the definition, in plain JAX.
        forward: gives the result, and what to save for `backward`.
        backward: from the operands, what was saved and the result's cotangent, the gradients of the leading
            operands. A cotangent's leaves that are zero are None. Without it, gradients are the reference's.
        value: gives the result alone, where that is cheaper than `forward`. Without a `forward`, it has a
            gradient of its own, as from `jax.custom_vjp`. With neither, the reference runs.
        per_device: whether the passes must be given one device's shards, as the compiler cannot split them.
    """

    reference: Callable[..., Any]
    forward: Callable[..., tuple[Any, Any]] | None = None
    backward: Callable[[Sequence[Any], Any, Any], Sequence[Any]] | None = None
    value: Callable[..., Any] | None = None
    per_device: bool = False

    def __call__(self, *operands: Any) -> Any:
        if (forward := self.forward) is None:
            return self.reference(*operands) if self.value is None else self._with_own_gradient()(*operands)
        value = self.value or (lambda *operands: forward(*operands)[0])
        return _call(value, self.reference, operands, self._linearized if self.backward else None)

    def _with_own_gradient(self) -> "Kernel":
        def forward(*operands: Any) -> tuple[Any, Any]:
            return jax.vjp(cast(Any, self.value), *operands)

        return dataclasses.replace(
            self, forward=forward, backward=lambda _, pull_back, given: pull_back(given)
        )

    def _linearized(self, operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        """The result and its tangent. Tangents that are zero are None."""
        forward, backward = self.forward, self.backward
        assert forward and backward
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]

        # No rule that goes by the reference reads what was saved, so zeros can stand for it.
        def exact_forward(*operands: Any) -> tuple[Any, Any]:
            saved = jax.eval_shape(forward, *operands)[1]
            return self.reference(*operands), jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), saved)

        def exact_tangent(known: Any, tangents: list[Any]) -> Any:
            return jax.jvp(*_of_some(self.reference, known[0], moving), tangents)[1]

        def exact_gradients(operands: Sequence[Any], saved: Any, cotangent: Any) -> list[Any]:
            function, values = _of_some(self.reference, operands, moving)
            result, pull_back = jax.vjp(function, *values)
            return list(pull_back(filled(result, cotangent)))

        def gradients(operands: Sequence[Any], saved: Any, cotangent: Any) -> list[Any]:
            found = backward(operands, saved, cotangent)
            return [found[i].astype(operands[i].dtype) for i in moving]

        result, saved = _call(forward, exact_forward, operands)
        known, structure = jax.tree.flatten((tuple(operands), saved))
        avals, result_structure = jax.tree.flatten(jax.tree.map(jax.typeof, result))
        count = len(known)  # The rules outlive this trace, and must not hold its arrays.

        def tangent(*arrays: Any) -> list[Any]:
            given = jax.tree.unflatten(structure, arrays[:count])
            return jax.tree.leaves(exact_tangent(given, list(arrays[count:])))

        def transpose(cotangents: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
            given = (
                *jax.tree.unflatten(structure, arrays[:count]),
                jax.tree.unflatten(result_structure, cotangents),
            )
            return [None] * count + _call(gradients, exact_gradients, given)

        found = _primitive.bind(
            *known,
            *(tangents[i] for i in moving),
            program=None,
            rules=_Rules(tangent, tuple(x.to_tangent_aval() for x in avals), transpose=transpose),
        )
        return result, jax.tree.unflatten(result_structure, found)


def _of_some(
    function: Callable[..., Any], operands: Sequence[Any], indices: Sequence[int]
) -> tuple[Any, Any]:
    """The function of the operands at these indices alone, and their values."""

    def restricted(*values: Any) -> Any:
        given = dict(zip(indices, values, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(operands)))

    return restricted, [operands[i] for i in indices]


def filled(result: Any, cotangent: Any) -> Any:
    """The cotangent of a result, with zeros in place of None."""
    return jax.tree.map(
        lambda x, c: ad.zeros_like_aval(jax.typeof(x).to_tangent_aval()) if c is None else c,
        result,
        cotangent,
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Rules:
    """What transformations need of one use of the primitive. Each takes and gives flat lists of arrays."""

    exact: Callable[..., list[Any]]
    results: tuple[Any, ...]
    linearize: Callable[..., Any] | None = None
    transpose: Callable[..., list[Any]] | None = None


def _call(
    fast: Callable[..., Any],
    exact: Callable[..., Any],
    operands: Sequence[Any],
    linearize: Callable[..., Any] | None = None,
) -> Any:
    """`fast(*operands)`, which is transformed as `exact` is, unless there is a rule to `linearize` it."""
    arrays, structure = jax.tree.flatten(tuple(operands))
    traced, shapes = jax.make_jaxpr(lambda *x: fast(*jax.tree.unflatten(structure, x)), return_shape=True)(
        *arrays
    )
    live, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    program, captured = core.ClosedJaxpr(live, traced.consts), []
    if any(isinstance(x, jax.core.Tracer) for x in traced.consts):
        captured = traced.consts
        program = jax.make_jaxpr(lambda x, y: jax.core.eval_jaxpr(live, x, *y))(captured, arrays)
    skipped = len(captured)

    def flat_exact(*arrays: Any) -> list[Any]:
        return jax.tree.leaves(exact(*jax.tree.unflatten(structure, arrays[skipped:])))

    def flat_linearize(arrays: Sequence[Any], tangents: Sequence[Any]) -> Any:
        assert linearize
        if any(x is not None for x in tangents[:skipped]):
            raise TypeError("A kernel has gradients only for its operands, and not for what it closes over.")
        found = linearize(*(jax.tree.unflatten(structure, x[skipped:]) for x in (arrays, tangents)))
        return tuple(map(jax.tree.leaves, found))

    rules = _Rules(flat_exact, tuple(program.out_avals), linearize and flat_linearize)
    return jax.tree.unflatten(
        jax.tree.structure(shapes), _primitive.bind(*captured, *arrays, program=program, rules=rules)
    )


def _run(*arrays: Any, program: core.ClosedJaxpr | None, rules: _Rules) -> list[Any]:
    return rules.exact(*arrays) if program is None else core.jaxpr_as_fun(program)(*arrays)


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, program: Any, rules: _Rules) -> Any:
    given = [
        None if isinstance(x, ad.Zero) or jax.typeof(x).dtype == jax.dtypes.float0 else x for x in tangents
    ]
    if rules.linearize:
        return rules.linearize(arrays, given)
    moving = [i for i, tangent in enumerate(given) if tangent is not None]
    found = jax.jvp(*_of_some(rules.exact, arrays, moving), [given[i] for i in moving])[1]
    return _primitive.bind(*arrays, program=program, rules=rules), found


def _transpose(cotangents: Sequence[Any], *arrays: Any, program: Any, rules: _Rules) -> list[Any]:
    given = [None if isinstance(x, ad.Zero) else x for x in cotangents]
    if all(x is None for x in given):
        return [None] * len(arrays)
    if rules.transpose:
        found = rules.transpose(given, arrays)
    else:  # A kernel that is linear in some operands, under `jax.linear_transpose`.
        points = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in arrays]
        found = jax.vjp(rules.exact, *points)[1]([ad.instantiate_zeros(x) for x in cotangents])
    return [x if ad.is_undefined_primal(each) else None for x, each in zip(found, arrays, strict=True)]


def _batch(axis: Any, arrays: Sequence[Any], axes: Sequence[Any], **parameters: Any) -> Any:
    if all(each is None for each in axes):
        found = _primitive.bind(*arrays, **parameters)
        return found, [None] * len(found)
    found = jax.vmap(parameters["rules"].exact, tuple(axes))(*arrays)
    return found, [0] * len(found)


class _Primitive(core.Primitive):
    def is_high(self, *avals: Any, **params: Any) -> bool:
        """Whether JAX must first expand what the program holds of its `hijax` layer. `lower_fun` does so."""
        return False


_primitive = _Primitive("kernel")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *_, program, rules: list(rules.results))
mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch

"""Operands for every operation, and the implementations that must take them."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from meshlm.kernels import grouped, packed
from meshlm.kernels.attention import Operands, Options, plain
from meshlm.kernels.choice import Backend, backend_for
from meshlm.kernels.flash import flash
from meshlm.kernels.gpu.grouped import implementation
from meshlm.kernels.kernel import Kernel
from meshlm.kernels.norm import Norm
from meshlm.kernels.product import Product
from meshlm.kernels.tpu.flash import Tpu


@dataclasses.dataclass(frozen=True)
class Case:
    """`make` takes a backend and a generator, and gives the kernel and its operands.

    The first `learned` operands are differentiated. Errors are relative to the largest expected value.
    """

    name: str
    native: bool
    make: Callable[[Backend, np.random.Generator], tuple[Kernel, tuple]]
    learned: int
    tolerance: float = 1e-5

    def __str__(self):
        return f"{'native' if self.native else 'jax'}-{self.name}"

    def build(self):
        return self.make(backend_for("cpu", "native" if self.native else "xla"), np.random.default_rng(0))

    def results(self, function, operands):
        """The value and the gradients under a fixed cotangent."""
        learned, rest = operands[: self.learned], operands[self.learned :]
        if not learned:
            return function(*rest), ()
        value, pull_back = jax.vjp(lambda *x: function(*x, *rest), *learned)
        return value, pull_back(normal(np.random.default_rng(1), *value.shape, dtype=value.dtype))


def normal(generator, *shape, dtype="float32"):
    return generator.normal(size=shape).astype(jnp.dtype(dtype))


def tolerance_of(dtype):
    return 1e-5 if dtype == "float32" else 2e-2


def products(equation, *, bias=0, relu=False, dtype="float32", **sizes):
    left, right, result = map(tuple, equation.replace("->", ",").split(","))

    def make(backend, generator):
        x, y = (normal(generator, *(sizes[each] for each in side), dtype=dtype) for side in (left, right))
        added = normal(generator, *(sizes[each] for each in result[-bias:])) if bias else None
        return backend.product(Product(left, right, result, relu), x, y), (x, y, added)

    name = f"product-{equation}-{'x'.join(map(str, sizes.values()))}-{dtype}"
    return [Case(name, native, make, 3, tolerance_of(dtype)) for native in (True, False)]


def grouped_products(kernels, sizes, rows, depth, columns, *, dtype="float32", precision="default"):
    left, right = (*grouped.ROWS, "k"), (*grouped.MATRICES, "k", "n")
    spec = Product(left, right, (*grouped.ROWS, "n"), precision=precision)

    def make(name, backend, generator):
        others = {"triton": implementation(interpret=True), "ragged_dot": grouped.RAGGED_DOT}
        chosen = others.get(name) or backend.grouped_products(dtype, precision)
        shapes = (1, 1, 1, rows, depth), (1, len(sizes), depth, columns)
        return grouped.kernel(spec, dtype, lambda *given: grouped.on_device(*given, chosen)), (
            *(normal(generator, *shape, dtype=dtype) for shape in shapes),
            np.int32([[[sizes]]]),
        )

    label = f"{rows}x{depth}x{columns}-{dtype}-{precision}"
    learned = 2 if precision == "default" else 0  # The reference leaves the cotangent unrounded.
    return [
        Case(f"grouped-{x}-{label}", x == "native", functools.partial(make, x), learned, tolerance_of(dtype))
        for x in kernels.split()
    ]


def packed_products(rows, depth, columns, *, int8=False, bias=False, relu=False, live=False):
    def make(backend, generator):
        weights = packed.pack(normal(generator, depth, columns), backend.panel_width, int8=int8)
        added = normal(generator, columns) if bias else None
        is_live = generator.integers(0, 2, rows, np.int32) if live else None
        return backend.packed_product(columns, relu), (
            normal(generator, rows, depth),
            added,
            is_live,
            *weights,
        )

    # An int8 product also rounds its activations, to 1 part in 255 of their range.
    name = f"packed-{rows}x{depth}x{columns}-{'int8' if int8 else 'float32'}"
    return [Case(name, True, make, 0, 1.5e-2 if int8 else 1e-5)]


def cross_entropies(rows, ids):
    def make(backend, generator):
        logits, count = 5 * normal(generator, *rows, ids), generator.integers(0, ids + 1, rows, np.int32)
        # Where devices share the vocabulary, a label may be another device's.
        labels = generator.integers(-1, ids + 1, rows, np.int32)
        kernel = backend.cross_entropy(logits)
        return _with_masked_logits_as_zero(kernel), (logits, labels, count)

    return [Case(f"cross_entropy-{rows}x{ids}", native, make, 1) for native in (True, False)]


def logit_gaps(rows, ids):
    def make(backend, generator):
        student, teacher = 5 * normal(generator, 2, *rows, ids)
        student[..., -1], teacher[..., -2:] = -1e30, -1e30
        return backend.logit_gap(student), (student, teacher, np.logaddexp.reduce(teacher, -1))

    return [Case(f"logit_gap-{rows}x{ids}", True, make, 1)]


def _with_masked_logits_as_zero(kernel):
    """Beside -1e30, no error would show."""

    def shown(function):
        return lambda *operands: jnp.where((terms := function(*operands)) < -1e29, 0, terms)

    wrapped = shown(kernel)
    wrapped.reference = shown(kernel.reference)
    return wrapped


def norms(rows, width, *, centred, dtype="float32"):
    def make(backend, generator):
        x = (3 + normal(generator, *rows, width)).astype(jnp.dtype(dtype))
        bias = normal(generator, width) if centred else None
        return backend.norm(Norm(centred, 1e-5), x), (x, normal(generator, width), bias)

    return [Case(f"norm-{rows}x{width}-{dtype}", True, make, 3, tolerance_of(dtype))]


def rotations(tokens, heads, size, *, dtype="float32"):
    def make(backend, generator):
        x, angles = (
            normal(generator, *tokens, *heads, size, dtype=dtype),
            normal(generator, *tokens, size // 2),
        )
        return backend.rotation(x), (x, np.cos(angles), np.sin(angles))

    return [Case(f"rotation-{tokens}x{heads}x{size}-{dtype}", True, make, 1, tolerance_of(dtype))]


def convolutions(rows, length, channels, size, *, dtype="float32"):
    def make(backend, generator):
        x = normal(generator, rows, length, *channels, dtype=dtype)
        starts = (generator.random((rows, length)) < 0.2) | (np.arange(length) == 0)
        return backend.convolution(x), (x, normal(generator, size, *channels), starts)

    return [Case(f"convolution-{length}x{channels}x{size}-{dtype}", True, make, 2, tolerance_of(dtype))]


def groups(generator, batch, length):
    """Segments of any length, and then padding."""
    segment = np.cumsum(generator.random((batch, length)) < 3 / length, 1, np.int32) + 1
    return segment * (np.arange(length) < generator.integers(length * 3 // 4, length + 1, (batch, 1)))


def attentions(
    kernels,
    queries,
    keys=None,
    *,
    heads=(2, 2),
    sizes=(16, 16),
    bias=False,
    prefix=False,
    dtype="float32",
    batch=2,
    **options,
):
    cross, keys = keys is not None, keys or queries

    def make(name, backend, generator):
        shapes = [(queries, heads[0], sizes[0]), (keys, heads[1], sizes[0]), (keys, heads[1], sizes[1])]
        x = Operands(*(normal(generator, batch, *shape, dtype=dtype) for shape in shapes))
        if name == "native_step":
            mask = generator.random((batch, queries, keys)) < 0.6
            mask[0, 0] = False
            pair_bias = normal(generator, batch, queries if prefix else 1, heads[0], keys) if bias else None
            x = x._replace(mask=mask.astype(np.int32 if bias else bool), pair_bias=pair_bias)
        else:
            of_queries = groups(generator, batch, queries)
            x = x._replace(
                query_group=of_queries,
                key_group=groups(generator, batch, keys) if cross else of_queries,
                query_place=np.arange(queries, dtype=np.int32),
                key_place=np.arange(keys, dtype=np.int32),
                offset_bias=normal(generator, heads[0], 2 * queries - 1) if bias else None,
                is_open=generator.random((batch, keys)) < 0.1 if prefix else None,
            )
            if prefix and name == "splash":  # It takes open keys only at the start of a group.
                first = (of_queries[:, :, None] == of_queries[:, None]).argmax(-1)
                x = x._replace(is_open=np.arange(keys) - first < 9)
        if options.get("dropout_rate"):
            counters = (generator.integers(0, 2**32, shape, np.uint32) for shape in (x.query.shape[:3], keys))
            x = x._replace(**dict(zip(("query_counter", "key_counter"), counters, strict=True)))
        block_size = 16 if name.endswith("blockwise") else None
        chosen = Options(scale=sizes[0] ** -0.5, block_size=block_size, **options)
        if name == "tpu_flash":
            return flash(chosen, Tpu(), interpret=True), x
        if name.startswith(("gpu_", "tpu_")):  # In plain JAX, as for that device.
            return Kernel(plain(chosen).reference, value=Backend(name[:3]).attention(name[4:], chosen)), x
        return backend.attention(name, chosen), x

    flags = [*(["bias"] * bias), *(["prefix"] * prefix), *options, dtype]
    return [
        Case(
            f"attention-{name}-{queries}x{keys}x{sizes[0]}-{'-'.join(flags)}",
            name.startswith("native"),
            lambda *given, name=name: make(name, *given),
            0 if name == "native_step" else 4,
            tolerance_of(dtype),
        )
        for name in kernels.split()
    ]


CASES = [
    *products("mk,kn->mn", m=1, k=1, n=1),
    *products("mk,kn->mn", m=7, k=300, n=65, bias=1, relu=True),
    *products("km,nk->mn", m=541, k=19, n=263),
    *products("blk,khd->blhd", b=3, l=11, k=33, h=3, d=7, bias=2),
    *products("blhd,hdk->kbl", b=2, l=5, h=3, d=9, k=17),
    *products("ecm,emf->cef", e=3, c=13, m=21, f=35),
    *products("m,n->nm", m=9, n=20),
    *products("k,k->", k=530),
    *products("mk,nk->mn", m=23, k=70, n=37, bias=1, dtype="bfloat16"),
    products("km,kn->mn", m=67, k=531, n=131, bias=1, dtype="bfloat16")[0],
    *grouped_products("native loop triton ragged_dot", [0, 70, 1, 0, 33], 110, 37, 41),
    *grouped_products("native triton", [3, 4], 7, 130, 5, dtype="bfloat16"),
    *grouped_products("loop triton ragged_dot", [9, 0, 30], 41, 20, 9, precision="int8"),
    *grouped_products("triton", [9, 0, 30], 41, 20, 9, precision="fp8"),
    *packed_products(1, 5, 3),
    *packed_products(200, 301, 330, bias=True, relu=True, live=True),
    *packed_products(1, 67, 130, int8=True),
    *packed_products(29, 515, 70, int8=True, bias=True, relu=True, live=True),
    *cross_entropies((1,), 1),
    *cross_entropies((3, 7), 133),
    *logit_gaps((5, 7), 45),
    *norms((67,), 37, centred=True),
    *norms((2, 3), 5, centred=False),
    *norms((5,), 64, centred=True, dtype="bfloat16"),
    *rotations((3, 7), (2, 3), 38),
    *rotations((1, 1), (), 2, dtype="bfloat16"),
    *convolutions(3, 29, (3, 13), 4),
    *convolutions(1, 2, (5,), 7, dtype="bfloat16"),
    *attentions("native flash", 1),
    *attentions("native blockwise flash", 131, causal=True, dropout_rate=0.3, heads=(4, 2), sizes=(7, 70)),
    *attentions(
        "native blockwise flash tpu_blockwise", 77, causal=True, prefix=True, bias=True, score_cap=2.0
    ),
    *attentions("native blockwise flash gpu_blockwise tpu_plain", 150, window=21, bias=True, heads=(3, 1)),
    *attentions("native flash", 300, causal=True, window=70, sizes=(80, 3)),
    *attentions("native blockwise flash", 35, 90, dropout_rate=0.1),
    *attentions("native blockwise plain", 40, causal=True, dtype="bfloat16"),
    *attentions("gpu_blockwise", 70, causal=True, window=18),
    *attentions("splash", 256, causal=True, prefix=True, window=40, score_cap=2.0, heads=(2, 1)),
    *attentions("splash", 128, causal=True, dtype="bfloat16"),
    *attentions("flash tpu_flash", 114, causal=True, bias=True, dropout_rate=0.1, dtype="bfloat16"),
    *attentions(
        "tpu_flash", 300, causal=True, prefix=True, bias=True, window=140, score_cap=2.0, heads=(2, 1)
    ),
    *attentions("tpu_flash", 500, bias=True, batch=1),
    *attentions("tpu_flash", 114, 260, dropout_rate=0.1, sizes=(7, 130)),
    *attentions("native_step", 1, 37, bias=True, heads=(6, 2), sizes=(9, 21)),
    *attentions("native_step", 3, 70, bias=True, prefix=True, score_cap=2.0),
    *attentions("native_step", 2, 5, dtype="bfloat16"),
]

# Large enough for the native kernels to share among threads.
LARGE = [
    products("mk,kn->mn", m=301, k=530, n=270, bias=1, relu=True)[0],
    *grouped_products("native", [600, 0, 5, 90], 700, 300, 270),
    *packed_products(70, 600, 1000, live=True),
    *packed_products(3, 600, 1000, int8=True),
    cross_entropies((90,), 3000)[0],
    *logit_gaps((90,), 3000),
    *norms((700,), 600, centred=True),
    products("mk,nk->mn", m=301, k=531, n=270, dtype="bfloat16")[0],
    *rotations((9, 130), (6,), 64),
    *convolutions(9, 130, (400,), 4),
    *attentions("native", 300, causal=True, bias=True, dropout_rate=0.1, heads=(4, 2)),
    *attentions("native_step", 2, 300, heads=(12, 6), sizes=(64, 64), batch=1),
]

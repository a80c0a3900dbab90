"""The small cases on which kernels prove themselves."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from meshlm.kernels import grouped, packed
from meshlm.kernels.attention import Operands, Options
from meshlm.kernels.cpu import attention as cpu_attention
from meshlm.kernels.cpu import library, products, rows
from meshlm.kernels.cpu.convolution import CONVOLUTION
from meshlm.kernels.kernel import Kernel
from meshlm.kernels.norm import Norm
from meshlm.kernels.product import Precision, Product
from meshlm.kernels.self_check import Trial

# An accelerator rounds the operands of a product even in float32. A wrong mask or bias is off by far more.
_ROUNDED, _EXACT = 4e-2, 1e-4


@dataclasses.dataclass(frozen=True)
class Variant:
    """What a layer asks of an attention kernel, apart from the number of its rows, tokens and heads.

    Attributes:
        sizes: of a head's keys and values.
        shared: whether query heads share a key head.
    """

    options: Options
    dtype: str = "bfloat16"
    sizes: tuple[int, int] = (64, 64)
    shared: bool = False
    bias: bool = False
    prefix: bool = False
    cross: bool = False

    @classmethod
    def of(cls, x: Operands, options: Options, *, cross: bool) -> "Variant":
        """The window and the cap are narrowed, so that a short row with scores near 1 meets them."""
        window = options.window and min(options.window, 70)
        score_cap = options.score_cap and min(options.score_cap, 2.0)
        return cls(
            dataclasses.replace(options, ring=None, window=window, score_cap=score_cap),
            jnp.result_type(*x[:3]).name,
            (x.key.shape[3], x.value.shape[3]),
            shared=x.key.shape[2] < x.query.shape[2],
            bias=x.offset_bias is not None,
            prefix=x.is_open is not None,
            cross=cross,
        )

    def __str__(self) -> str:
        usual, words = vars(Options()), [self.dtype, "heads of {} and {}".format(*self.sizes)]
        words += [name for name in ("shared", "bias", "prefix", "cross") if getattr(self, name)]
        options = {name: value for name, value in vars(self.options).items() if value != usual[name]}
        for name, x in options.items():
            words.append(name if x is True else f"{name} {x:g}" if isinstance(x, float) else f"{name} {x}")
        return ", ".join(words)

    def operands(self, generator: np.random.Generator, length: int) -> Operands:
        """Two rows, each with three segments and then padding."""
        keys, heads = length * 3 // 5 if self.cross else length, 2 if self.shared else 4
        ends = np.array([[0.1, 0.8, 0.9], [0.45, 0.55, 0.98]])

        def groups(tokens: int) -> np.ndarray:
            return ((np.arange(tokens)[:, None] >= ends[:, None] * tokens).sum(-1, np.int32) + 1) % 4

        def normal(*shape: int, gain: float = 1.0) -> Any:
            return (gain * generator.normal(size=(2, *shape))).astype(jnp.dtype(self.dtype))

        def counters(*shape: int) -> Any:
            return generator.integers(0, 2**32, shape, np.uint32) if self.options.dropout_rate else None

        group = groups(keys)
        position = np.arange(keys) - (group[:, :, None] == group[:, None]).argmax(-1)
        return Operands(
            normal(length, 4, self.sizes[0], gain=self.sizes[0] ** -0.5 / self.options.scale),
            normal(keys, heads, self.sizes[0]),
            normal(keys, heads, self.sizes[1]),
            offset_bias=_normal(generator, 4, 2 * length - 1) if self.bias else None,
            query_group=groups(length),
            key_group=group,
            query_place=np.arange(length, dtype=np.int32),
            key_place=np.arange(keys, dtype=np.int32),
            is_open=position < keys // 3 if self.prefix else None,
            query_counter=counters(2, length, 4),
            key_counter=counters(keys),
        )


VARIANTS = (
    Variant(Options(scale=0.125, causal=True, dropout_rate=0.1)),
    Variant(Options(dropout_rate=0.1), bias=True),
    Variant(Options(causal=True, dropout_rate=0.1), bias=True),
    Variant(Options(dropout_rate=0.1), cross=True),
    Variant(Options(scale=128**-0.5, causal=True), sizes=(128, 128), shared=True),
    Variant(Options(scale=32**-0.5, causal=True, dropout_rate=0.1), "float32", (32, 32), prefix=True),
    Variant(Options(causal=True, window=70, score_cap=2.0), "float32", prefix=True),
    Variant(Options(window=70), "float32", (24, 8), shared=True, bias=True),
)
"""Those of GPT-2, T5's three layers and Llama, and some that have the other options between them."""


def attention(name: str, kernel: Callable[[Options], Kernel], variant: Variant, length: int) -> Trial:
    def make(generator: np.random.Generator) -> tuple[Kernel, Operands]:
        return kernel(variant.options), variant.operands(generator, length)

    return Trial(f"{name} attention ({variant})", make, 4, _ROUNDED)


def grouped_product(
    products: Callable[[], grouped.Implementation], dtype: str, precision: Precision
) -> Trial:
    name = f"the grouped product ({dtype if precision == 'default' else f'{dtype}, {precision}'})"
    return Trial(name, lambda generator: _grouped(generator, products(), dtype, precision), 2, _ROUNDED)


def native() -> list[Trial]:
    """One for each of the CPU's kernels. Their library must be loaded."""
    cases = [
        ("product", _product, 3, _EXACT),
        ("bfloat16 product", lambda generator: _product(generator, "bfloat16"), 3, _ROUNDED),
        ("grouped product", lambda generator: _grouped(generator, products.GROUPED), 2, _EXACT),
        ("packed product", lambda generator: _packed_product(generator, int8=False), 0, _EXACT),
        ("int8 product", lambda generator: _packed_product(generator, int8=True), 0, _ROUNDED),
        ("cross-entropy", _cross_entropy, 1, _EXACT),
        ("logit gap", _logit_gap, 1, _EXACT),
        ("norm", _norm, 3, _EXACT),
        ("rotation", _rotation, 1, _EXACT),
        ("convolution", _convolution, 2, _EXACT),
        ("attention", _rows, 4, _EXACT),
        ("attention step", _step, 0, _EXACT),
    ]
    return [Trial(f"the native {name}", *rest, build=library.name()) for name, *rest in cases]  # type: ignore


def _normal(generator: np.random.Generator, *shape: int) -> Any:
    """On the host, so that making a case compiles nothing."""
    return generator.standard_normal(shape, np.float32)


def _product(generator: np.random.Generator, dtype: str = "float32") -> tuple[Kernel, Any]:
    spec = Product(("m", "k"), ("k", "n"), ("m", "n"), relu=True)
    left, right, bias = (_normal(generator, *shape) for shape in ((29, 70), (70, 67), (67,)))
    return products.product(spec), [left.astype(jnp.dtype(dtype)), right.astype(jnp.dtype(dtype)), bias]


def _grouped(
    generator: np.random.Generator,
    implementation: grouped.Implementation,
    dtype: str = "float32",
    precision: Precision = "default",
) -> tuple[Kernel, Any]:
    """Groups that are empty, that end within a block and that take several, and then rows of none."""
    rows, matrices = grouped.ROWS, grouped.MATRICES
    spec = Product((*rows, "k"), (*matrices, "k", "n"), (*rows, "n"), precision=precision)
    arrays = [_normal(generator, *shape) for shape in ((1, 1, 1, 520, 136), (1, 4, 136, 144))]
    kernel = grouped.kernel(
        spec, jnp.float32, functools.partial(grouped.on_device, implementation=implementation)
    )
    # Unlike the kernel's own reference, this one quantizes the cotangent too.
    masked = grouped.kernel(spec, jnp.float32, lambda *given: functools.partial(grouped.reference, *given))
    return Kernel(masked, value=kernel), [
        *(x.astype(jnp.dtype(dtype)) for x in arrays),
        np.array([[[[37, 0, 300, 128]]]], np.int32),
    ]


def _packed_product(generator: np.random.Generator, *, int8: bool) -> tuple[Kernel, Any]:
    weights = packed.pack(_normal(generator, 70, 67), library.panel_width(), int8=int8)
    return products.packed_product(67, False), [_normal(generator, 9, 70), None, None, *weights]


def _cross_entropy(generator: np.random.Generator) -> tuple[Kernel, Any]:
    return rows.CROSS_ENTROPY, [_normal(generator, 5, 67), *generator.integers(0, 67, (2, 5), np.int32)]


def _logit_gap(generator: np.random.Generator) -> tuple[Kernel, Any]:
    student, teacher = _normal(generator, 2, 5, 67)
    return rows.LOGIT_GAP, [student, teacher, np.logaddexp.reduce(teacher, -1)]


def _norm(generator: np.random.Generator) -> tuple[Kernel, Any]:
    return rows.normalize(Norm(True, 1e-5)), [_normal(generator, 5, 67), *_normal(generator, 2, 67)]


def _rotation(generator: np.random.Generator) -> tuple[Kernel, Any]:
    return rows.ROTATION, [_normal(generator, 5, 3, 38), *_normal(generator, 2, 5, 19)]


def _convolution(generator: np.random.Generator) -> tuple[Kernel, Any]:
    starts = np.arange(22).reshape(2, 11) % [[6], [11]] == 0
    return CONVOLUTION, [_normal(generator, 2, 11, 37), _normal(generator, 4, 37), starts]


def _rows(generator: np.random.Generator) -> tuple[Kernel, Any]:
    options = Options(causal=True, dropout_rate=0.1)
    variant = Variant(options, "float32", (24, 24), shared=True, bias=True, prefix=True)
    return cpu_attention.rows(options), variant.operands(generator, 70)


def _step(generator: np.random.Generator) -> tuple[Kernel, Any]:
    query, (key, value) = _normal(generator, 2, 1, 2, 24), _normal(generator, 2, 2, 37, 2, 24)
    mask = _normal(generator, 2, 1, 37) < 0.25
    return cpu_attention.step(Options(scale=0.2)), Operands(query, key, value, mask=mask)

"""The one place that picks an implementation of each operation for a device."""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from meshlm.errors import UserError
from meshlm.kernels import (
    attention,
    convolution,
    cross_entropy,
    exchange,
    grouped,
    norm,
    packed,
    product,
    quantized,
    rotation,
    self_check,
    trials,
)
from meshlm.kernels.attention import Operands, Options
from meshlm.kernels.blockwise import blockwise
from meshlm.kernels.cpu import attention as cpu_attention
from meshlm.kernels.cpu import library, products, rows
from meshlm.kernels.cpu.convolution import CONVOLUTION
from meshlm.kernels.gpu import sizes as gpu_sizes
from meshlm.kernels.kernel import Kernel
from meshlm.kernels.product import Precision
from meshlm.kernels.self_check import Trial
from meshlm.kernels.tpu import sizes as tpu_sizes
from meshlm.kernels.tpu.sizes import LANES, MOST_RESIDENT_BYTES, resident_bytes
from meshlm.kernels.trials import VARIANTS, Variant

_logger = logging.getLogger(__name__)

CpuKernels = Literal["auto", "bfloat16", "native", "xla"]
AttentionName = Literal["auto", "splash", "flash", "blockwise", "plain"]

# Up to these lengths all the scores are small enough to hold, and a loop over blocks would only cost time.
_PLAIN_UP_TO_ON_CPU, _PLAIN_UP_TO = 256, 1024
# Up to this length a TPU's compiler does well with plain attention, where splash attention cannot be used.
_FLASH_ON_TPU_ABOVE = 512
# Each accelerator's fused kernels, the best first, with a length for each size of tile.
_FUSED: dict[str, dict[str, tuple[int, ...]]] = {
    "tpu": {"splash": (1024, 768, 640), "flash": (1000, 750, 600)},
    "gpu": {"flash": (250, 190)},
}
_FULL_PRECISION = ("highest", "float32")
_KERNEL_TYPES = ("float32", "bfloat16")
_GROUPED_FORMS: tuple[tuple[str, Precision], ...] = (
    ("float32", "default"), ("bfloat16", "default"), ("bfloat16", "int8"), ("bfloat16", "fp8"),
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Backend:
    """The kernels for one kind of device. Make one with `backend_for`.

    Attributes:
        platform: "cpu", "gpu" or "tpu".
        native: whether the native CPU kernels are used.
        panel_width: the columns that they take at once on this processor, for which weights are packed.
        rounds: whether their float32 products may round the operands to bfloat16.
    """

    platform: str
    native: bool = False
    panel_width: int = 64
    rounds: bool = False

    def product(self, spec: product.Product, left: Any, right: Any) -> Kernel:
        if spec.precision in quantized.TYPES:
            return quantized.kernel(spec, on_cpu=self.platform == "cpu")
        if self._takes(left, right):
            exact = spec.precision == "highest" or jax.default_matmul_precision.value in _FULL_PRECISION
            return products.product(spec, rounds=self.rounds and not exact)
        return product.xla(spec, on_cpu=self.platform == "cpu")

    def grouped_products(
        self,
        dtype: str,
        precision: Precision,
        device: Any = None,
        passes: Callable[[Trial], bool] = lambda trial: True,
    ) -> grouped.Implementation:
        """For operands of this type, on this device or the default one. `passes` is as for attention."""
        if self.platform == "cpu":
            return products.GROUPED if self.native and dtype in _KERNEL_TYPES else grouped.LOOP
        triton = functools.partial(self._triton_products, device)
        fits = self.platform == "gpu" and dtype in _KERNEL_TYPES and not _before_ampere()
        return (
            triton()
            if fits and passes(trials.grouped_product(triton, dtype, precision))
            else grouped.RAGGED_DOT
        )

    def exchange(self, rows: int, axis: str) -> Kernel:
        all_to_all = exchange.padded_all_to_all if self.platform == "cpu" else jax.lax.ragged_all_to_all
        return exchange.kernel(rows, axis, all_to_all)

    def packed_product(self, columns: int, relu: bool) -> Kernel:
        if self.native:
            return products.packed_product(columns, relu)
        return Kernel(functools.partial(packed.reference, columns, relu))

    def cross_entropy(self, logits: Any) -> Kernel:
        return rows.CROSS_ENTROPY if self._takes(logits) else cross_entropy.XLA

    def logit_gap(self, logits: Any) -> Kernel:
        return rows.LOGIT_GAP if self._takes(logits) else Kernel(cross_entropy.logit_gap)

    def norm(self, spec: norm.Norm, x: Any) -> Kernel:
        return rows.normalize(spec) if self._takes(x) else Kernel(functools.partial(norm.reference, spec))

    def convolution(self, x: Any) -> Kernel:
        return CONVOLUTION if self._takes(x) else Kernel(convolution.reference)

    def rotation(self, x: Any) -> Kernel:
        return rows.ROTATION if self._takes(x) else Kernel(rotation.reference)

    def attention(
        self, name: str, options: Options, constrain: Callable[[jax.Array], jax.Array] = lambda scores: scores
    ) -> Kernel:
        """The kernel that `choose_attention` has named."""
        if self.platform == "tpu":
            options = dataclasses.replace(options, gathers=False)

        def multiply(spec: product.Product, left: jax.Array, right: jax.Array) -> jax.Array:
            common = jnp.result_type(left, right)
            return product.xla(spec, on_cpu=self.platform == "cpu")(
                left.astype(common), right.astype(common), None
            )

        kernels: dict[str, Callable[[], Kernel]] = {
            "plain": lambda: attention.plain(options, multiply, constrain=constrain),
            "blockwise": lambda: blockwise(
                options, multiply, 128 if self.platform == "cpu" else 512, fixed_loop=self.platform == "gpu"
            ),
            "native": lambda: cpu_attention.rows(options),
            "native_step": lambda: cpu_attention.step(options),
            "splash": lambda: self._splash(options),
            "flash": lambda: self._flash(options),
        }
        return kernels[name]()

    def choose_attention(
        self,
        wanted: AttentionName,
        x: Operands,
        options: Options,
        *,
        step: bool,
        cross: bool,
        splits_pairs: bool,
        length_ways: int = 1,
        passes: Callable[[Trial], bool] = lambda trial: True,
    ) -> tuple[str, str | None]:
        """The name of the fastest kernel that can take these operands, and why if it is not the first choice.

        Args:
            step: whether this is a decoding step.
            cross: whether the keys are an encoder's.
            splits_pairs: whether the layout splits `d_kv` or `memory_length`.
            length_ways: among how many devices it splits `length`.
            passes: whether a fused kernel passes its self-check. If not, it gives its own warning.
        """
        native = wanted == "auto" and self._takes(*x[:3])
        if x.mask is not None and step:
            return "native_step" if native and x.mix_scores is None else "plain", None
        longest_plain = _PLAIN_UP_TO_ON_CPU if self.platform == "cpu" else _PLAIN_UP_TO
        short = min(x.query.shape[1], x.key.shape[1]) <= longest_plain
        general = "plain" if wanted == "auto" and short and not options.ring else "blockwise"
        own = "native" if native else next(iter(_FUSED.get(self.platform, ())), general)
        first = (own if x.mask is None else general) if wanted == "auto" else wanted
        if first == "plain":
            return first, None
        if x.mask is not None and (x.pair_bias is not None or splits_pairs):
            general, obstacle = "plain", "an explicit mask together with a position bias or a split length"
        elif x.mix_scores is not None:
            general, obstacle = "plain", "talking heads"
        elif splits_pairs and first != "native":
            general, obstacle = "plain", "a layout that splits d_kv or memory_length"
        elif first in ("native", "blockwise"):
            return first, None
        else:
            candidates, variant = [first], Variant.of(x, options, cross=cross)
            long = options.ring or max(x.query.shape[1], x.key.shape[1]) > _FLASH_ON_TPU_ABOVE
            if wanted == "auto" and first == "splash" and long:
                candidates.append("flash")
            local = _on_one_device(x, length_ways, cross=cross)
            for first in candidates:
                obstacle = self._obstacle(first, variant, local, options)
                if not obstacle and (self.interprets(first) or passes(self._trial(first, variant, local))):
                    return first, None
        return general, f"{first} attention cannot take {obstacle}" if obstacle else None

    def interprets(self, name: str) -> bool:
        """Whether an attention kernel is another device's own, and so runs in JAX's interpreter."""
        return name in ("splash", "flash") and name not in _FUSED.get(self.platform, ())

    def trials(self) -> list[Trial]:
        """Cases for all the fast kernels of this device."""
        if self.native:
            return trials.native()
        forms = _GROUPED_FORMS if self.platform == "gpu" else ()
        of_products = [trials.grouped_product(self._triton_products, *form) for form in forms]
        return [*of_products, *self._attention_trials()]

    def _attention_trials(self) -> Iterator[Trial]:
        """Every variant with the largest tiles, and the first with each of the others."""
        for name, (longest, *shorter) in _FUSED.get(self.platform, {}).items():
            taken = [variant for variant in VARIANTS if name != "splash" or not _splash_obstacle(variant)]
            for variant, length in [(each, longest) for each in taken] + [(taken[0], n) for n in shorter]:
                yield self._trial(name, variant, variant.operands(np.random.default_rng(0), length))

    def _trial(self, name: str, variant: Variant, x: Operands) -> Trial:
        """With the tiles that the kernel would choose for these operands of one device."""
        length = _FUSED[self.platform][name][0]  # Each size of tile fits it several times.
        if name == "splash":
            tile = tpu_sizes.splash_tile(variant.options, x.query.shape[1])
            length = math.lcm(length, tile.side)
        else:
            tile = (tpu_sizes if self.platform == "tpu" else gpu_sizes).flash_tile(x)
        variant = dataclasses.replace(variant, options=dataclasses.replace(variant.options, tile=tile))
        return trials.attention(name, functools.partial(self.attention, name), variant, length)

    # Pallas is slow to import, and a CPU does not need it.

    def _triton_products(self, device: Any = None) -> grouped.Implementation:
        from meshlm.kernels.gpu.grouped import implementation

        return implementation(fp8=not re.match(r"8\.[0-8]", _compute_capability(device)))

    def _splash(self, options: Options) -> Kernel:
        from meshlm.kernels.tpu.splash import splash

        return splash(options, interpret=self.interprets("splash"))

    def _flash(self, options: Options) -> Kernel:
        from meshlm.kernels.flash import flash

        if self.platform == "tpu":
            from meshlm.kernels.tpu.flash import Tpu

            return flash(options, Tpu(), interpret=False)
        from meshlm.kernels.gpu.flash import Gpu

        return flash(options, Gpu(), interpret=self.interprets("flash"))

    def _obstacle(self, kernel: str, variant: Variant, x: Operands, options: Options) -> str:
        """What keeps a fused kernel from these operands, if anything does."""
        found = {
            "a mask that a layer has changed": x.mask is not None,
            f"the type {variant.dtype}": variant.dtype not in _KERNEL_TYPES,
        }
        if kernel == "splash":
            found |= {
                _splash_obstacle(variant): True,
                "a layout that splits length": options.ring is not None,
                f"a length that is not a multiple of {LANES}": x.query.shape[1] % LANES > 0,
            }
        elif self.platform == "tpu":
            found["rows this long on a TPU"] = resident_bytes(x) > MOST_RESIDENT_BYTES
        else:
            found["a GPU older than Ampere"] = _before_ampere()
            found["a d_kv or d_value above 256"] = max(variant.sizes) > 256
        return next((obstacle for obstacle, present in found.items() if obstacle and present), "")

    def _takes(self, *arrays: Any) -> bool:
        return self.native and all(x.size and x.dtype in (jnp.float32, jnp.bfloat16) for x in arrays)


@functools.cache
def backend_for(platform: str, cpu_kernels: CpuKernels) -> Backend:
    """On a CPU the first call builds or loads the native kernels, and says if XLA's must run instead."""
    if platform != "cpu" or cpu_kernels == "xla":
        return Backend(platform)
    if (obstacle := library.obstacle()) is not None:
        problem, advice = (
            f"cannot be built: {obstacle}",
            "Install a C++17 compiler, such as g++, or name one in $CXX",
        )
    elif (fault := _native_fault()) is not None:
        problem, advice = (
            f"fail their self-check: {fault}",
            "Name another compiler in $CXX, or change $CXXFLAGS",
        )
    else:
        return Backend(
            platform, native=True, panel_width=library.panel_width(), rounds=cpu_kernels == "bfloat16"
        )
    if cpu_kernels == "native":
        raise UserError(f"The native CPU kernels {problem}. {advice}, or set cpu_kernels = 'auto'.")
    _logger.warning("Using XLA's slower CPU kernels, as the native ones %s. %s.", problem, advice)
    return Backend(platform)


def _native_fault() -> str | None:
    device = jax.local_devices(backend="cpu")[0]
    faults = ((trial.name, self_check.fault(trial, device)) for trial in trials.native())
    return next((f"in {name}, {fault}" for name, fault in faults if fault is not None), None)


def _on_one_device(x: Operands, length_ways: int, *, cross: bool) -> Operands:
    """With shapes in place of the arrays that are split along `length`."""

    def share(array: Any) -> jax.ShapeDtypeStruct:
        batch, length, *rest = array.shape
        return jax.ShapeDtypeStruct((batch, -(-length // length_ways), *rest), array.dtype)

    x = x._replace(query=share(x.query))
    return x if cross else x._replace(key=share(x.key), value=share(x.value))


def _splash_obstacle(variant: Variant) -> str:
    found = {
        "the keys of an encoder": variant.cross,
        "a position bias": variant.bias,
        "dropout on the probabilities": variant.options.dropout_rate > 0,
    }
    return next((obstacle for obstacle, present in found.items() if present), "")


def _before_ampere() -> bool:
    return bool(re.match(r"[0-7]\.", _compute_capability()))


def _compute_capability(device: Any = None) -> str:
    """Such as "8.0" on a CUDA device."""
    return getattr(device or jax.devices()[0], "compute_capability", "")

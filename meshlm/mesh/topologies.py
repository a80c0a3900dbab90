"""TPU topologies, Mesh TensorFlow's way of making a mesh from one, and the order of devices in a mesh."""

import collections
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.backend
import numpy as np
from jax.experimental import mesh_utils

from meshlm.errors import UserError, require_positive
from meshlm.mesh.chips import CHIPS, Chip
from meshlm.mesh.shapes import Shape

_NUMBER = r"[1-9]\d*"
_BOUNDS = rf"{_NUMBER}(?:x{_NUMBER}){{1,2}}"
_TOPOLOGY = re.compile(rf"(?:({_NUMBER})x)?(v\w+)(?::({_BOUNDS})|-({_NUMBER}))")


@dataclasses.dataclass(frozen=True)
class Topology:
    """Some equal slices, each a block of chips with these `bounds`."""

    chip: Chip
    bounds: tuple[int, ...]
    slices: int = 1

    @property
    def devices(self) -> int:
        return self.slices * math.prod(self.bounds) * self.chip.devices

    @property
    def slice_name(self) -> str:
        return f"{self.chip.name}:{'x'.join(map(str, self.bounds))}"

    def __str__(self) -> str:
        return f"{self.slices}x{self.slice_name}" if self.slices > 1 else self.slice_name


def parse_topology(text: str) -> Topology:
    """Reads "v5e:16x16", Google Cloud's "v4-128", Mesh TensorFlow's "4x4" (of v3), or "2xv5e:4x4" for two.

    >>> str(parse_topology("v4-128")), parse_topology("2xv5e:4x4").devices
    ('v4:4x4x4', 32)
    """
    name = f"v3:{text}" if re.fullmatch(rf"{_NUMBER}x{_NUMBER}", text) else text.replace("v5litepod", "v5e")
    match = _TOPOLOGY.fullmatch(name)
    if not match:
        raise UserError(
            f"The topology {text!r} cannot be read. Write it like 'v5e:16x16', 'v4:4x4x4' or 'v3-32', or "
            "'2xv5e:16x16' for two slices."
        )
    if match[2] not in CHIPS:
        raise UserError(f"The topology {text!r} names an unknown chip. Use one of {', '.join(CHIPS)}.")
    chip = CHIPS[match[2]]
    if match[3]:
        bounds = tuple(map(int, match[3].split("x")))
    else:
        bounds = _most_even(int(match[4]) // chip.cores, chip.rank)
        if math.prod(bounds) * chip.cores != int(match[4]):
            raise UserError(f"The shape of {text!r} is not known. Give it, like {_example(chip)!r}.")
    if len(bounds) != chip.rank:
        raise UserError(
            f"A {chip.name} topology has {chip.rank} sizes, like {_example(chip)!r}, not {text!r}."
        )
    return Topology(chip, bounds, int(match[1] or 1))


def _example(chip: Chip) -> str:
    return Topology(chip, (4,) * chip.rank).slice_name


def _most_even(chips: int, rank: int) -> tuple[int, ...]:
    """The shape closest to a square or a cube, for a power of two. A host has 2x2 chips."""
    if chips == 4 and rank == 3:
        return (2, 2, 1)
    doublings = max(0, chips.bit_length() - 1)
    return tuple(2 ** ((doublings + axis) // rank) for axis in range(rank))


def tpu_mesh_shape(topology: str | None, model_parallelism: int = 1) -> str:
    """The mesh for a topology, made as Mesh TensorFlow makes it.

    Args:
        topology: None stands for whatever devices there are. A shape with no chip's name has two a chip.
        model_parallelism: how many devices share one copy of the model. The others split the batch.

    >>> tpu_mesh_shape("4x4", 8), tpu_mesh_shape("v5e:4x4", 8), tpu_mesh_shape(None, 8)
    ('batch:4,model:8', 'batch:2,model:8', 'batch:-1,model:8')
    """
    require_positive(model_parallelism=model_parallelism)
    replicas = -1
    if topology is not None:
        if bare := re.fullmatch(rf"({_BOUNDS})(_twisted)?", topology):
            devices = 2 * math.prod(map(int, bare[1].split("x")))
        else:
            devices = parse_topology(topology).devices
        # Mesh TensorFlow rounds down, which leaves devices idle or asks for more than there are.
        replicas, spare = divmod(devices, model_parallelism)
        if spare:
            sizes = [str(n) for n in range(1, devices + 1) if devices % n == 0]
            raise UserError(
                f"The {devices} devices of {topology!r} do not divide into groups of {model_parallelism}. "
                f"Make model_parallelism one of {', '.join(sizes)}."
            )
    axes = {"batch": replicas, "model": model_parallelism}
    return ",".join(f"{name}:{size}" for name, size in axes.items() if size != 1) or "batch:1"


def slices_along(mesh: Shape, slices: int) -> dict[str, int]:
    """Over how many slices each axis runs. The first axes take the slow links between slices.

    >>> slices_along(Shape(batch=8, model=4), 2)
    {'batch': 2, 'model': 1}
    """
    spread = {}
    for axis, size in mesh.items():
        spread[axis] = math.gcd(size, slices)
        slices //= spread[axis]
    return spread


def arrange(devices: Sequence[Any], mesh: Shape) -> np.ndarray:
    """Puts devices in a mesh's shape, so that neighbours on its last axes are neighbours in the hardware."""
    members = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    if len(members) == 1:
        return mesh_utils.create_device_mesh(mesh.sizes, devices, allow_split_physical_axes=True)
    if len(set(members.values())) > 1:
        raise UserError(
            f"The mesh {mesh} would take unequal numbers of devices from the slices: "
            f"{', '.join(map(str, members.values()))}. Use whole slices: give one size of mesh_shape as -1."
        )
    across = list(slices_along(mesh, len(members)).values())
    within = [size // slices for size, slices in zip(mesh.sizes, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)


def ignore_absent_tpu() -> None:
    """Keeps JAX from loading libtpu on a machine with no TPU. Call it before any device is used.

    JAX would load it only to fail, with errors on standard error, and libtpu admits one process at a time.
    """
    # Where a TPU is attached, importing JAX has set this.
    if not jax.config.values["jax_platforms"]:
        jax.extend.backend.register_backend_factory("tpu", lambda: None, fail_quietly=True)

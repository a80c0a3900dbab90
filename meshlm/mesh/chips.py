"""What is known about each kind of chip, for planning and for the share of peak speed that a run reaches."""

import dataclasses

_GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Chip:
    """One generation. Figures are for one device as JAX counts them, which on a v3 is half of a chip.

    Memory is what the TPU compiler says that it may use. Speeds are those in JAX's own tables, and in "How
    to Scale Your Model" (Austin et al. 2025).

    Attributes:
        kind: JAX's `device_kind`.
        flops: bfloat16 operations a second, at best.
        link_speed: bytes a second to a neighbour, in one direction.
        network_speed: bytes a second to another slice.
        rank: the dimensions of its topologies.
        cores, devices: of one chip.
    """

    name: str
    kind: str
    memory: int
    flops: float
    link_speed: float
    network_speed: float
    rank: int = 2
    cores: int = 1
    devices: int = 1


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v3", "TPU v3", int(15.48 * _GIB), 70e12, 50e9, 3.125e9, cores=2, devices=2),
        Chip("v4", "TPU v4", int(30.75 * _GIB), 275e12, 45e9, 6.25e9, rank=3, cores=2),
        Chip("v5e", "TPU v5 lite", int(15.75 * _GIB), 197e12, 45e9, 3.125e9),
        Chip("v5p", "TPU v5", int(95.74 * _GIB), 459e12, 90e9, 6.25e9, rank=3, cores=2),
        Chip("v6e", "TPU v6 lite", int(31.25 * _GIB), 920e12, 90e9, 12.5e9),
    )
}


# Dense bfloat16 operations a second, from NVIDIA's data sheets, by JAX's `device_kind`.
_GPU_FLOPS = {
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100-SXM4-80GB": 312e12,
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H200": 989e12,
}


def peak_flops(device_kind: str) -> float | None:
    """The bfloat16 operations a second of the device that JAX calls this, or None if it is not known."""
    return ({chip.kind: chip.flops for chip in CHIPS.values()} | _GPU_FLOPS).get(device_kind)

"""Named tensors, and the layouts that place them on a mesh of devices."""

from meshlm.mesh.active import constrain, unsplit
from meshlm.mesh.contraction import einsum
from meshlm.mesh.hosts import fetch, is_chief
from meshlm.mesh.layout import Layout, bytes_per_device, make_layout
from meshlm.mesh.operations import arange, concatenate, full, softmax, take, unstack, where
from meshlm.mesh.shapes import Dimension, Shape
from meshlm.mesh.tensor import NamedTensor, is_named, lift, named

__all__ = [
    "Dimension",
    "Layout",
    "NamedTensor",
    "Shape",
    "arange",
    "bytes_per_device",
    "concatenate",
    "constrain",
    "einsum",
    "fetch",
    "full",
    "is_chief",
    "is_named",
    "lift",
    "make_layout",
    "named",
    "softmax",
    "take",
    "unsplit",
    "unstack",
    "where",
]

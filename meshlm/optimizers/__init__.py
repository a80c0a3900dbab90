"""Optimizers and learning-rate schedules."""

from meshlm.optimizers.adafactor import Adafactor
from meshlm.optimizers.schedules import (
    CosineDecay,
    LinearDecay,
    LinearWarmup,
    Noam,
    Product,
    Schedule,
    SlantedTriangular,
    TruncatedRsqrt,
)
from meshlm.optimizers.standard import SGD, Adam, AdamW, Optimizer

__all__ = [
    "SGD",
    "Adafactor",
    "Adam",
    "AdamW",
    "CosineDecay",
    "LinearDecay",
    "LinearWarmup",
    "Noam",
    "Optimizer",
    "Product",
    "Schedule",
    "SlantedTriangular",
    "TruncatedRsqrt",
]

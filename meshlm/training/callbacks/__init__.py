"""The callbacks that ship with meshlm."""

from meshlm.training.callbacks.logs import MetricsFile, Reporter, SavedOutputs, TensorBoard
from meshlm.training.callbacks.profiler import Profiler
from meshlm.training.callbacks.progress_bar import ProgressBar
from meshlm.training.callbacks.selection import Checkpoints, EarlyStopping
from meshlm.training.callbacks.transfer import RewriteMonitor

__all__ = [
    "Checkpoints",
    "EarlyStopping",
    "MetricsFile",
    "Profiler",
    "ProgressBar",
    "Reporter",
    "RewriteMonitor",
    "SavedOutputs",
    "TensorBoard",
]

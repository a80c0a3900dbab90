"""The names that gin files can use."""

from collections.abc import Callable, Sequence

from meshlm import data, decoding, evaluation, layers, models, objectives, optimizers, tasks, training
from meshlm.config.registry import register
from meshlm.mesh.topologies import tpu_mesh_shape
from meshlm.pretrained.tokenizer import PretrainedTokenizer
from meshlm.run.experiment import Evaluation, Experiment
from meshlm.run.scorers import Scorers
from meshlm.run.teachers import Teacher
from meshlm.run.trackers import WeightsAndBiases
from meshlm.training import callbacks

CATALOG: dict[tuple[str, ...], Sequence[Callable[..., object]]] = {
    (): [
        Experiment, Evaluation, Scorers, Teacher, tpu_mesh_shape,
        data.Problem, data.TextFiles, data.TsvFiles, data.JsonLinesFiles, data.ParallelFiles,
        data.ChatFiles, data.LabelledTsvFiles, data.AttributeFiles, data.python_documentation,
        data.Mixing, data.Streaming, data.ParallelStreams, tasks.SeqioTask, tasks.Tfds,
        data.Attributes, data.SentenceNoise, data.PseudoPairs,
        data.Bytes, data.Words, data.RankedWords, data.SentencePiece, data.Ids, PretrainedTokenizer,
        data.SpanCorruption, data.PrefixSplit, data.PreferenceFiles,
        objectives.Likelihood, objectives.AutoencoderCycle, objectives.Distillation, objectives.DPO,
        optimizers.SGD, optimizers.Adam, optimizers.AdamW, optimizers.Adafactor, optimizers.Muon,
        optimizers.LinearWarmup, optimizers.LinearDecay, optimizers.CosineDecay, optimizers.TruncatedRsqrt,
        optimizers.Noam, optimizers.SlantedTriangular, optimizers.Product,
        training.Optimization, training.Timetable, training.LoRA, callbacks.EarlyStopping,
        training.SkipSpikes, training.Int8Products, training.Fp8Products, training.MuP,
        decoding.Decoding, decoding.Ranking,
        evaluation.Bleu, evaluation.Chrf, evaluation.Rouge, evaluation.ExactMatch,
    ],
    ("d_model",): [
        layers.LayerStack, layers.SelfAttention, layers.CrossAttention, layers.FeedForward,
        layers.RMSNorm, layers.LayerNorm, layers.ReZero, layers.Dropout, layers.Convolution, layers.Pointer,
        layers.Experts, layers.RNN, layers.LSTM, layers.LatentAttention, layers.GatedDeltaNet,
    ],
    ("d_model", "num_heads"): [
        layers.Positions, layers.LearnedPositions, layers.SinusoidalPositions, layers.RelativePositions,
        layers.RotaryPositions, layers.YaRNPositions, layers.ALiBi,
    ],
    ("num_ids", "d_model", "makes_logits"): [layers.Embedding],
    ("num_ids", "num_input_ids"): [models.Unitransformer, models.Bitransformer],
    ("store",): [callbacks.Checkpoints],
    ("folder",): [
        callbacks.ProgressBar, callbacks.MetricsFile, callbacks.TensorBoard, callbacks.SavedOutputs,
        callbacks.RewriteMonitor, callbacks.Profiler, WeightsAndBiases,
    ],
}  # fmt: skip
"""Everything that gin can name, grouped by the parameters that its caller supplies."""

for _supplied, _entries in CATALOG.items():
    for _entry in _entries:
        register(_entry, supplied=_supplied)

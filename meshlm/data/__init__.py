"""From files to batches, in NumPy: source, token cache, shuffled, noised and packed rows."""

from meshlm.data.chunks import Streaming
from meshlm.data.dataset import Dataset
from meshlm.data.mixtures import Mixing
from meshlm.data.noise import PrefixSplit, SpanCorruption
from meshlm.data.packing import Batch, pack
from meshlm.data.parallel_streams import ParallelStreams
from meshlm.data.prefetching import prefetch
from meshlm.data.problem.settings import Problem
from meshlm.data.reading.labelled import AttributeFiles, LabelledTsvFiles
from meshlm.data.reading.lines import read_lines
from meshlm.data.reading.sources import Example, JsonLinesFiles, ParallelFiles, Source, TextFiles, TsvFiles
from meshlm.data.sample_corpus import python_documentation
from meshlm.data.transfer.attributes import Attributes
from meshlm.data.transfer.pseudo_pairs import PseudoPairs
from meshlm.data.transfer.sentence_noise import SentenceNoise
from meshlm.data.vocabularies.recipes import Bytes, Ids, RankedWords, SentencePiece, Words
from meshlm.data.vocabularies.saved import Vocabularies
from meshlm.data.vocabularies.vocabulary import Vocabulary

__all__ = [
    "AttributeFiles",
    "Attributes",
    "Batch",
    "Bytes",
    "Dataset",
    "Example",
    "Ids",
    "JsonLinesFiles",
    "LabelledTsvFiles",
    "Mixing",
    "ParallelFiles",
    "ParallelStreams",
    "PrefixSplit",
    "Problem",
    "PseudoPairs",
    "RankedWords",
    "SentenceNoise",
    "SentencePiece",
    "Source",
    "SpanCorruption",
    "Streaming",
    "TextFiles",
    "TsvFiles",
    "Vocabularies",
    "Vocabulary",
    "Words",
    "pack",
    "prefetch",
    "python_documentation",
    "read_lines",
]

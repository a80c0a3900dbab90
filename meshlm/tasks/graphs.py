"""What the graph of a tf.data pipeline shows: whether it is random, and whether it has changed."""

import functools
import hashlib
import re
from collections.abc import Sequence
from typing import Any

from meshlm.data.cache.storage import digest
from meshlm.tasks import libraries

_RANDOM = re.compile(r"Random|Shuffle|Multinomial|TruncatedNormal|Sampl(e|ing)")
# These take their seeds from the graph, and give each element the same draw in whatever order they run.
_SEEDED = re.compile(r"Stateless.*|.*Dataset(V\d)?|.*SeedGenerator")
_OPAQUE = re.compile(r".*PyFunc.*|ReadFile|MatchingFiles.*|Timestamp|InitializeTableFromTextFile.*")
_READER = re.compile(r"(TextLine|TFRecord|CSV|FixedLengthRecord|Load|Sql)Dataset(V\d)?")
_NAMES = ("metadata", "shared_name")
_IGNORE_EXTERNAL_STATE = 1


class PipelineGraph:
    def __init__(self, dataset: Any):
        tf = libraries.tensorflow()
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            external_state_policy=_IGNORE_EXTERNAL_STATE,
        )
        self._graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
        self._functions = {function.signature.name: function for function in self._graph.library.function}
        bodies = [self._graph.node, *(function.node_def for function in self._functions.values())]
        self._operations = [node.op for body in bodies for node in body]

    @property
    def random(self) -> bool:
        return any(map(_RANDOM.search, self._operations))

    @property
    def stateful_random(self) -> bool:
        """Whether a draw depends on the draws before it, so that parallel maps race."""
        return any(_RANDOM.search(name) and not _SEEDED.fullmatch(name) for name in self._operations)

    @property
    def opaque(self) -> bool:
        """Whether it depends on what no graph holds: Python code, or files that it finds for itself."""
        # One reader is the source's own, whose files are known.
        readers = sum(_READER.fullmatch(name) is not None for name in self._operations)
        return readers > 1 or any(map(_OPAQUE.fullmatch, self._operations))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of operations, constants and wiring, without the names that TensorFlow numbers as it goes.

        `tf.data.Dataset.fingerprint` would not do: it can be the same for two pipelines that add different
        prefixes.
        """
        return self._digest(self._graph.node, [], [])

    def _digest(self, nodes: Sequence[Any], arguments: Sequence[str], results: Sequence[str]) -> str:
        numbers = {name: n for n, name in enumerate([*arguments, *(node.name for node in nodes)])}

        def renamed(source: str) -> list[object]:
            name, _, port = source.removeprefix("^").partition(":")
            return [source.startswith("^"), numbers[name], port]

        described = [
            [
                self._function_digest(node.op) if node.op in self._functions else node.op,
                [renamed(source) for source in node.input],
                {name: self._attribute(value) for name, value in node.attr.items() if name not in _NAMES},
            ]
            for node in nodes
        ]
        return digest([described, [renamed(source) for source in results]])

    def _function_digest(self, name: str) -> str:
        function = self._functions[name]
        arguments = [argument.name for argument in function.signature.input_arg]
        results = [function.ret[result.name] for result in function.signature.output_arg]
        return self._digest(function.node_def, arguments, results)

    def _attribute(self, value: Any) -> object:
        if functions := [value.func] if value.HasField("func") else value.list.func:
            return [self._function_digest(function.name) for function in functions]
        return hashlib.sha256(value.SerializeToString(deterministic=True)).hexdigest()

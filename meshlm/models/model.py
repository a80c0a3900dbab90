"""What every model is: a decoder that predicts tokens, and a way to condition it on a batch."""

import contextvars
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
from flax import nnx

from meshlm.errors import UserError
from meshlm.features import Features, Tokens
from meshlm.layers import Context, Embedding, LayerStack, Memory, Pointer, Randomness
from meshlm.layers.embedding import Readout
from meshlm.layers.records import Records
from meshlm.mesh import NamedTensor, where
from meshlm.mesh.gathering import gathers_weights
from meshlm.models.chunks import States
from meshlm.models.column_embedding import ColumnEmbedding
from meshlm.models.prediction import Prediction

ComputeType = Literal["float32", "bfloat16"]

COLLECTOR: contextvars.ContextVar[Callable[["Model", Records], Records]] = contextvars.ContextVar(
    "collector", default=lambda model, records: records
)
"""Is handed the records of each call of a model, and returns those that the prediction keeps."""


class Model(nnx.Module):
    """The part that objectives, evaluation and decoding rely on, so that none asks which model it has.

    Attributes:
        embedding: of the decoder's tokens, and the source of logits.
        decoder: the causal stack.
        pointer: mixes tokens that the model has read into its predictions, if it has one.
        dtype: the type of activations. Weights are float32 either way.
        start_id: the first token that the decoder reads, or None if it starts from the example's own.
        joins_inputs: whether the decoder itself reads `inputs`, before their targets.
        loss_on_inputs: whether it also learns to predict them.
        open_inputs: whether tokens that came from `inputs` see each other in both directions.
        objective: the module that the objective's `attach` has put here, if it has weights of its own.
        log_activations: whether a prediction's records have the size of each layer's output.
        decodes_in_shards: whether its weights were prepared for decoding and left in their stored shards.
    """

    embedding: Embedding
    decoder: LayerStack
    pointer: Pointer | None = nnx.data(None)
    dtype: ComputeType
    start_id: int | None
    joins_inputs: bool = False
    loss_on_inputs: bool = False
    open_inputs: bool = False
    objective: Any = None
    log_activations: bool = False
    decodes_in_shards: bool = False

    def embed_column(self, column: str, count: int, *, name: str) -> None:
        """Adds a learned vector for each of a column's `count` classes wherever a target is predicted.

        The weight is `<name>/table`, and its first dimension is called `name` too.
        """
        setattr(self, name, nnx.data(ColumnEmbedding(column, name, count, self.embedding.d_model)))

    def column_embeddings(self, columns: Mapping[str, NamedTensor]) -> list[ColumnEmbedding]:
        return [x for x in vars(self).values() if isinstance(x, ColumnEmbedding) and x.column in columns]

    def numbered_paths(self, path: str) -> list[str]:
        """The path of a weight in each block that has its own, as in `decoder/3/...`, or else just `path`."""
        stack = getattr(self, path.partition("/")[0])
        return stack.numbered_paths(path) if isinstance(stack, LayerStack) else [path]

    def condition(
        self, features: Features, randomness: Randomness | None, records: Records | None = None
    ) -> tuple[Tokens, Memory | None]:
        """The tokens that the decoder is to predict, and what else it may attend to."""
        raise NotImplementedError

    def check_lengths(self, lengths: Mapping[str, int]) -> None:
        """Refuses features whose rows are longer than the model has positions for."""
        raise NotImplementedError

    def max_target_length(self, input_length: int) -> int | None:
        """The most target tokens that can follow an input of this length, or None for any number."""
        limit = self.decoder.positions.max_length
        return limit - input_length if limit is not None and self.joins_inputs else limit

    def __call__(self, features: Features, randomness: Randomness | None = None) -> Prediction:
        """Predicts each target from those before it. Dropout is on if there is `randomness`."""
        model, records = self._with_table_gathered(), Records(activations=self.log_activations)
        labels, memory = model.condition(features, randomness, records)
        tokens = labels.shifted(self.start_id)
        if self.joins_inputs and "inputs_subsegmentation" in features:
            # To a layer, each target with its copy of the input is an example.
            tokens = dataclasses.replace(tokens, segment=where(tokens.segment > 0, tokens.subsegment, 0))
        context = dataclasses.replace(self.context(tokens, memory, randomness), records=records)
        labels = dataclasses.replace(labels, weight=tokens.weight)
        hidden = model.decode(tokens.ids, context)
        return Prediction(
            *model.output(hidden, tokens.ids, context), labels, COLLECTOR.get()(self, records), hidden
        )

    def output(self, hidden: NamedTensor, ids: NamedTensor, context: Context) -> tuple[States, Readout]:
        """The logits in two halves, from what `decode` has made of these ids in this context."""
        vectors, readout = self.embedding.readout(hidden)
        if self.pointer is None:
            return vectors, readout
        with jax.named_scope("pointer"):
            context = dataclasses.replace(context.within("pointer"), ids=ids)
            return self.pointer(hidden, vectors, context), readout

    def predict(self, hidden: NamedTensor, labels: Tokens) -> Prediction:
        """What the model's softmax predicts from any states [batch, length, d_model], as of a head."""
        return Prediction(*self.embedding.readout(hidden), labels, Records(), hidden)

    def context(
        self,
        tokens: Tokens,
        memory: Memory | None,
        randomness: Randomness | None = None,
        cache: dict[str, Any] | None = None,
    ) -> Context:
        """The decoder's context for a pass over whole rows of shifted tokens."""
        mode, randomness = "rows" if cache is None else "prefill", randomness and randomness.fold("decoder")
        rest: dict[str, Any] = {"memory": memory, "columns": tokens.columns, "randomness": randomness}
        rest |= {"mode": mode, "cache": cache, "path": "decoder"}
        visible = tokens.visibility(causal=True, open_inputs=self.open_inputs)
        return Context.over(tokens.segment, tokens.position, visible, **rest)

    def decode(self, ids: NamedTensor, context: Context) -> NamedTensor:
        """The decoder's final states [batch, length, d_model]."""
        x = self.embedding.embed(ids, self.dtype)
        for embedding in self.column_embeddings(context.columns):
            x = x + embedding(context.columns[embedding.column]).astype(x.dtype)
        return self.decoder(x, dataclasses.replace(context, ids=ids))

    def _with_table_gathered(self) -> "Model":
        """Both stacks and the logits may read the embedding table, which need travel only once."""
        if not gathers_weights():
            return self
        model = nnx.clone(self)
        model.embedding.table.gather_once(self.dtype)
        return model


def check_length(stack: LayerStack, length: int, rows: str = "Rows") -> None:
    limit = stack.positions.max_length
    if limit is not None and length > limit:
        raise UserError(
            f"{rows} of {length} tokens are longer than the model's {limit} learned positions. "
            f"For a new model, set LearnedPositions.max_length = {length}. For a trained one, lower "
            "sequence_length."
        )

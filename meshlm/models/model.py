"""What every model is: a decoder that predicts tokens, and a way to condition it on a batch."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from flax import nnx

from meshlm.errors import UserError
from meshlm.features import Features, Tokens
from meshlm.layers import Context, Embedding, LayerStack, Memory, Randomness
from meshlm.layers.embedding import Readout
from meshlm.layers.records import Records
from meshlm.mesh import NamedTensor
from meshlm.models.attributes import AttributeEmbedding

ComputeType = Literal["float32", "bfloat16"]


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A model's prediction of `labels`, whose `weight` says which are scored.

    `records` has the losses and metrics of the layers themselves, for an objective to add to its own.
    """

    states: NamedTensor
    readout: Readout
    labels: Tokens
    records: Records

    @property
    def logits(self) -> NamedTensor:
        """[batch, length, vocab], all at once. `sum_over_tokens` gets by with less memory."""
        return self.readout(self.states)


class Model(nnx.Module):
    """The part that objectives, evaluation and decoding rely on, so that none asks which model it has.

    Attributes:
        embedding: of the decoder's tokens, and the source of logits.
        decoder: the causal stack.
        dtype: the type of activations. Weights are float32 either way.
        start_id: the first token that the decoder reads, or None if it starts from the example's own.
        joins_inputs: whether the decoder itself reads `inputs`, before their targets.
        loss_on_inputs: whether it also learns to predict them.
        open_inputs: whether tokens that came from `inputs` see each other in both directions.
        attributes: what is added to the decoder's embeddings, after `embed_attributes`.
        log_activations: whether a prediction's records have the size of each layer's output.
    """

    embedding: Embedding
    decoder: LayerStack
    dtype: ComputeType
    start_id: int | None
    joins_inputs: bool = False
    loss_on_inputs: bool = False
    open_inputs: bool = False
    attributes: AttributeEmbedding | None = None
    log_activations: bool = False

    def embed_attributes(self, count: int) -> None:
        """Gives the decoder a learned vector for each of `count` attributes."""
        self.attributes = nnx.data(AttributeEmbedding(count, self.embedding.d_model))

    def numbered_paths(self, path: str) -> list[str]:
        """The path of a weight in each block that has its own, as in `decoder/3/...`, or else just `path`."""
        stack = getattr(self, path.partition("/")[0])
        if not isinstance(stack, LayerStack) or stack.share_weights or path.split("/")[1] != "blocks":
            return [path]
        return [stack.numbered(path, turn) for turn in range(stack.turns)]

    def condition(
        self, features: Features, randomness: Randomness | None, records: Records | None = None
    ) -> tuple[Tokens, Memory | None]:
        """The tokens that the decoder is to predict, and what else it may attend to."""
        raise NotImplementedError

    def check_lengths(self, lengths: Mapping[str, int]) -> None:
        """Refuses features whose rows are longer than the model has positions for."""
        raise NotImplementedError

    def room(self, input_length: int) -> int | None:
        """The most target tokens that can follow an input of this length, or None for any number."""
        raise NotImplementedError

    def __call__(self, features: Features, randomness: Randomness | None = None) -> Prediction:
        """Predicts each target from those before it. Dropout is on if there is `randomness`."""
        records = Records(activations=self.log_activations)
        labels, memory = self.condition(features, randomness, records)
        tokens = labels.shifted(self.start_id)
        context = dataclasses.replace(self.context(tokens, memory, randomness), records=records)
        states, readout = self.embedding.readout(self.decode(tokens.ids, context))
        return Prediction(states, readout, dataclasses.replace(labels, weight=tokens.weight), records)

    def context(
        self,
        tokens: Tokens,
        memory: Memory | None,
        randomness: Randomness | None = None,
        cache: dict[str, Any] | None = None,
    ) -> Context:
        """The decoder's context for a pass over whole rows of shifted tokens."""
        visible = tokens.visibility(causal=True, open_inputs=self.open_inputs)
        randomness = randomness and randomness.fold("decoder")
        rest = {"memory": memory, "attribute": tokens.attribute, "randomness": randomness, "cache": cache}
        mode = "rows" if cache is None else "prefill"
        return Context.over(tokens.segment, tokens.position, visible, mode=mode, path="decoder", **rest)

    def decode(self, ids: NamedTensor, context: Context) -> NamedTensor:
        """The decoder's final states [batch, length, d_model]."""
        x = self.embedding.embed(ids, self.dtype)
        if self.attributes is not None and context.attribute is not None:
            x = x + self.attributes(context.attribute).astype(x.dtype)
        return self.decoder(x, context)


def check_length(stack: LayerStack, length: int, rows: str = "Rows") -> None:
    limit = stack.positions.max_length
    if limit is not None and length > limit:
        raise UserError(
            f"{rows} of {length} tokens are longer than the model's {limit} learned positions. "
            f"For a new model, set LearnedPositions.max_length = {length}. For a trained one, lower "
            "sequence_length."
        )

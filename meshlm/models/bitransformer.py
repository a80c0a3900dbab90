"""An encoder-decoder."""

from collections.abc import Mapping
from typing import Annotated

from meshlm.errors import UserError
from meshlm.features import Features, Tokens
from meshlm.layers import Context, Embedding, Memory, Randomness
from meshlm.layers.embedding import EmbeddingFactory
from meshlm.layers.pointer import PointerFactory
from meshlm.layers.records import Records
from meshlm.layers.stack import StackFactory
from meshlm.layers.value_embedding import reading
from meshlm.mesh import constrain
from meshlm.models.model import ComputeType, Model, check_length
from meshlm.parameters import TRAINING


class Bitransformer(Model):
    """An encoder reads `inputs`, and a decoder that attends to it predicts `targets`.

    Args:
        num_ids: the size of the targets' vocabulary.
        num_input_ids: the size of the inputs' vocabulary, if they have their own.
        d_model: the width of each token's state.
        encoder, decoder: the class of each stack, such as `LayerStack`.
        embedding: the class of the token embedding, which also makes the logits.
        pointer: `Pointer`, to let it copy tokens from its input.
        shared_embedding: whether both stacks use one table when they have one vocabulary.
    """

    def __init__(
        self,
        num_ids: int,
        num_input_ids: int | None = None,
        *,
        d_model: int,
        encoder: StackFactory,
        decoder: StackFactory,
        embedding: EmbeddingFactory = Embedding,
        pointer: PointerFactory | None = None,
        shared_embedding: bool = True,
        start_id: int = 0,
        dtype: Annotated[ComputeType, TRAINING] = "float32",
    ) -> None:
        if pointer and num_input_ids is not None:
            raise UserError(
                "A pointer copies ids, so it needs one vocabulary. Unset Problem.input_vocabulary."
            )
        self.start_id, self.dtype = start_id, dtype
        self.embedding = embedding(num_ids, d_model)
        shared = shared_embedding and num_input_ids is None
        self.input_embedding = (
            None if shared else embedding(num_input_ids or num_ids, d_model, makes_logits=False)
        )
        with reading(self.input_embedding or self.embedding):
            self.encoder = encoder(d_model)
        with reading(self.embedding):
            self.decoder = decoder(d_model)
        self.pointer = pointer and pointer(d_model)

    def condition(
        self, features: Features, randomness: Randomness | None, records: Records | None = None
    ) -> tuple[Tokens, Memory]:
        inputs = Tokens.of(features, "inputs")
        visible = inputs.visibility(causal=False)
        randomness = randomness and randomness.fold("encoder")
        context = Context.over(
            inputs.segment,
            inputs.position,
            visible,
            ids=inputs.ids,
            randomness=randomness,
            records=records,
            path="encoder",
        )
        states = self.encoder((self.input_embedding or self.embedding).embed(inputs.ids, self.dtype), context)
        parts = states, inputs.segment, inputs.ids
        memory = Memory(*(constrain(x.rename(length="memory_length")) for x in parts))
        return Tokens.targets(features), memory

    def check_lengths(self, lengths: Mapping[str, int]) -> None:
        if "inputs" not in lengths:
            raise UserError(
                "A Bitransformer needs inputs, and this problem has only targets. Use a paired source, "
                "set Problem.noise = @SpanCorruption(), or use a Unitransformer."
            )
        check_length(self.encoder, lengths["inputs"])
        check_length(self.decoder, lengths["targets"])

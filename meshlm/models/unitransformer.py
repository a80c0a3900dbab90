"""A language model with one stack."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated

from meshlm.errors import UserError
from meshlm.features import Features, Tokens, text2self
from meshlm.layers import Embedding, Randomness
from meshlm.layers.embedding import EmbeddingFactory
from meshlm.layers.pointer import PointerFactory
from meshlm.layers.records import Records
from meshlm.layers.stack import StackFactory
from meshlm.layers.value_embedding import reading
from meshlm.mesh import where
from meshlm.models.model import ComputeType, Model, check_length
from meshlm.parameters import TRAINING


class Unitransformer(Model):
    """A causal or prefix language model. If a batch has `inputs`, text2self puts them before their targets.

    Of several targets for one input, each follows its own copy of it.

    Args:
        num_ids: the size of the vocabulary.
        num_input_ids: the size of a separate vocabulary for inputs, which one stack cannot have.
        d_model: the width of each token's state.
        stack: the class of its stack, such as `LayerStack`.
        embedding: the class of the token embedding, which also makes the logits.
        pointer: `Pointer`, to let it copy tokens from its context.
        open_inputs: let inputs see each other in both directions, which makes it a prefix language model.
        loss_on_inputs: also learn to predict the inputs.
    """

    joins_inputs = True

    def __init__(
        self,
        num_ids: int,
        num_input_ids: int | None = None,
        *,
        d_model: int,
        stack: StackFactory,
        embedding: EmbeddingFactory = Embedding,
        pointer: PointerFactory | None = None,
        open_inputs: Annotated[bool, TRAINING] = False,
        loss_on_inputs: Annotated[bool, TRAINING] = False,
        start_id: int | None = 0,
        dtype: Annotated[ComputeType, TRAINING] = "float32",
    ) -> None:
        if num_input_ids is not None:
            raise UserError("A Unitransformer has one vocabulary. Set Problem.input_vocabulary = None.")
        if open_inputs and loss_on_inputs:
            raise UserError(
                "With open_inputs a model sees the inputs it would predict. Turn off loss_on_inputs."
            )
        self.open_inputs, self.loss_on_inputs = open_inputs, loss_on_inputs
        self.start_id, self.dtype = start_id, dtype
        self.embedding = embedding(num_ids, d_model)
        with reading(self.embedding):
            self.decoder = stack(d_model)
        self.pointer = pointer and pointer(d_model)

    def condition(
        self, features: Features, randomness: Randomness | None, records: Records | None = None
    ) -> tuple[Tokens, None]:
        if "inputs" not in features:
            return Tokens.targets(features), None
        tokens = text2self(features)
        embedded = [each.column for each in self.column_embeddings(tokens.columns)]
        columns = tokens.columns | {x: where(tokens.is_input, -1, tokens.columns[x]) for x in embedded}
        unscored = tokens.is_input & (tokens.target_number > 0) if self.loss_on_inputs else tokens.is_input
        weight = where(unscored, 0.0, tokens.weight)
        return dataclasses.replace(tokens, columns=columns, weight=weight), None

    def check_lengths(self, lengths: Mapping[str, int]) -> None:
        check_length(
            self.decoder,
            sum(lengths.values()),
            "Joined inputs and targets" if "inputs" in lengths else "Rows",
        )

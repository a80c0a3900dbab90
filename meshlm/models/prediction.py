"""What a model returns."""

import dataclasses
from collections.abc import Callable
from typing import Any

from meshlm.features import Tokens
from meshlm.layers.embedding import Readout
from meshlm.layers.pointer import PointingStates
from meshlm.layers.records import Mean, Records
from meshlm.mesh import NamedTensor
from meshlm.models.chunks import States, sum_over_tokens
from meshlm.models.copying import mixture_cross_entropy
from meshlm.models.cross_entropy import TokenScores, token_scores


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A model's prediction of `labels`, whose `weight` says which are scored.

    Attributes:
        states, readout: the logits in two halves. `readout(states)` computes them. With a pointer,
            `states` is a tree of tensors.
        records: what the layers logged. In training their losses are not here, since the step adds them.
        hidden: the decoder's final states [batch, length, d_model], before any scaling for the logits.
    """

    states: States
    readout: Readout
    labels: Tokens
    records: Records
    hidden: Any = None

    @property
    def logits(self) -> NamedTensor:
        """[batch, length, vocab], all at once. `cross_entropy` and `sum_over_tokens` need less memory."""
        return self.readout(self.states)

    def cross_entropy(
        self,
        weight: NamedTensor | None = None,
        token_loss: Callable[[TokenScores], NamedTensor] = lambda scores: -scores.log_probability,
    ) -> tuple[Mean, TokenScores]:
        """The weighted mean loss of the labels, and their scores, from a chunk of logits at a time.

        Both have gradients. A loss that is built on the scores costs a second pass over the logits.

        Args:
            weight: [batch, length], in place of `labels.weight`. It gets no gradient, and may be negative.
            token_loss: each token's loss, in place of its negative log-probability.
        """

        def weighted(logits: NamedTensor, given: Any) -> tuple[NamedTensor, TokenScores]:
            ids, weight = given
            scores = token_scores(logits, ids, self.readout.size)
            return token_loss(scores) * weight, scores

        weight = (self.labels.weight if weight is None else weight).broadcast_to(self.labels.ids.shape)
        weight = weight.astype("float32")
        given = self.labels.ids, weight
        if isinstance(self.states, PointingStates):
            total, scores = mixture_cross_entropy(self.states, self.readout, *given, token_loss)
        else:
            total, scores = sum_over_tokens(weighted, self.states, self.readout, given)
        return Mean(total, abs(weight).sum().array), scores

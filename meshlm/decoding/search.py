"""What sampling and beam search have in common: they pick tokens, and know nothing of models."""

from typing import Any, NamedTuple, Protocol

import jax

from meshlm.layers import Randomness


class Hypotheses(NamedTuple):
    """The results for each row, best first.

    Attributes:
        ids: [batch, n, steps], the new tokens. Those past `length` mean nothing.
        length: [batch, n], EOS included. It is 0 where there were fewer than n results.
        log_probability: [batch, n], under the model itself, with no temperature or penalty.
        ended: [batch, n], whether it ends in EOS and not at the length cap.
    """

    ids: jax.Array
    length: jax.Array
    log_probability: jax.Array
    ended: jax.Array


class Search(Protocol):
    """Keeps `width` hypotheses for each row. Its state has a field `done`, [batch].

    A row that is done never changes again, so that its result does not depend on its neighbours.
    """

    @property
    def width(self) -> int: ...

    def start(self, limit: jax.Array, randomness: Randomness) -> Any:
        """The state before any token, for rows that may have `limit` [batch] new tokens."""

    def extend(self, state: Any, logits: jax.Array, step: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
        """From logits [batch, width, vocab]: the new state, the next ids, and the hypothesis each extends."""

    def result(self, state: Any) -> Hypotheses: ...

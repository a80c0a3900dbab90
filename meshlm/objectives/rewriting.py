"""Rewrites the sentences of packed rows inside a training step, and packs the results again."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from meshlm.decoding import Decoding, generation
from meshlm.decoding.preparation import prepared
from meshlm.features import Features
from meshlm.layers import Randomness, weights_of
from meshlm.mesh import NamedTensor, arange, constrain, lift, named, take, unsplit, where
from meshlm.mesh.active import rounded_up
from meshlm.models import Model
from meshlm.objectives.objective import Mean


@dataclasses.dataclass(frozen=True)
class Rewrites:
    """A rewrite for each sentence of each row. Places with no sentence have length 0.

    Attributes:
        sentences, ids: [batch, segment, token], before and after. Both end in EOS.
        sentence_length, length: [batch, segment], EOS included.
        capped: [batch, segment], whether that EOS was put in place of the last token that there was room for.
        row_length: a length that holds the rewrites of any row.
    """

    sentences: NamedTensor
    sentence_length: NamedTensor
    ids: NamedTensor
    length: NamedTensor
    capped: NamedTensor
    row_length: int

    def as_inputs(self) -> dict[str, NamedTensor]:
        """The rewrites packed into rows, in their sentences' segments and with positions of their own."""
        ends = lift(lambda x: x.cumsum(-1), over=["segment"])(self.length)
        place, count = arange("length", self.row_length), ends.shape["segment"]
        before = (ends <= place).sum("segment")
        real = before < count
        segment = where(real, before, 0)
        position = where(real, place - take(ends - self.length, "segment", segment), 0)
        by_row = self.ids.transpose("batch", "segment", "token").array
        flat = named(by_row.reshape(len(by_row), -1), "batch", "token")
        ids = take(flat, "token", segment * self.ids.shape["token"] + position)
        parts = {"inputs": ids, "inputs_segmentation": segment + 1, "inputs_position": position}
        return {key: constrain(where(real, x, 0).transpose("batch", "length")) for key, x in parts.items()}

    def statistics(self) -> dict[str, Mean]:
        """Shares of the rewrites, and the share of the sentences' tokens that are anywhere in them."""
        real = (self.length > 0).astype(jnp.float32)
        new = self.ids.rename(token="new")
        old_place, new_place = arange("token", self.sentences.shape["token"]), arange("new", new.shape["new"])
        matches = (self.sentences == new) & (new_place < self.length - 1)
        text = old_place < self.sentence_length - 1
        changed = (text & ~(matches & (old_place == new_place)).any("new")).any("token")
        return {
            "copy_rate": Mean.of(~changed & (self.length == self.sentence_length), real),
            "kept_token_rate": Mean.of(matches.any("new"), text.astype(jnp.float32)),
            "empty_rate": Mean.of(self.length == 1, real),
            "capped_rate": Mean.of(self.capped, real),
        }


def rewrite(model: Model, features: Features, decoding: Decoding, extra_tokens: int, step: Any) -> Rewrites:
    """Decodes each sentence alone, with no dropout and no gradient.

    A rewrite's cap and its random draws depend on its sentence and the step, never on its row.
    """
    sentences, row_length = features["rewrite_inputs"], features["inputs"].shape["length"]
    rows, segments = sentences.shape["batch"], sentences.shape["segment"]
    code_length = features["rewrite_targets"].shape["token"] - 1
    steps = min(decoding.max_decode_length, sentences.shape["token"] + extra_tokens, row_length - code_length)
    sentence_length = features["rewrite_inputs_segmentation"].sum("token")
    eos_id = where(arange("token", sentences.shape["token"]) == sentence_length - 1, sentences, 0).max().array

    def ended(ids: NamedTensor, length: NamedTensor) -> NamedTensor:
        return where(arange("token", ids.shape["token"]) == length - 1, eos_id, ids)

    def one_a_row(x: NamedTensor) -> NamedTensor:
        array = x.transpose("batch", "segment", "token").array
        return constrain(named(array.reshape(rows * segments, -1), "batch", "length"))

    def regrouped(array: jax.Array, *names: str) -> NamedTensor:
        return constrain(
            named(array[:, 0].reshape(rows, segments, *array.shape[2:]), "batch", "segment", *names)
        )

    requests = {key.removeprefix("rewrite_"): x for key, x in features.items() if key.startswith("rewrite_")}
    # No rewrite can be longer than `steps`, so reading further would only cost time.
    requests |= {key: x.select(token=slice(steps)) for key, x in requests.items() if key.startswith("inputs")}
    requests["inputs"] = ended(requests["inputs"], lift(jnp.minimum)(sentence_length, steps))
    length = sentence_length.transpose("batch", "segment").array.ravel()
    limit = jnp.where(length > 0, jnp.minimum(length + extra_tokens, steps), 0)
    if decoding.max_length_ratio is not None:
        limit = jnp.minimum(limit, (decoding.max_length_ratio * length + 10).astype(jnp.int32))

    with unsplit("length"):
        requests = {key: one_a_row(x) for key, x in requests.items()}
        example = requests["inputs_example"].select(length=0)
        randomness = Randomness.seeded(decoding.seed).fold("rewriting", step, example)
        search = dataclasses.replace(decoding, max_decode_length=steps).search(eos_id)
        frozen = prepared(
            model, jax.lax.stop_gradient(weights_of(model)), int8=decoding.weight_type == "int8"
        )
        found = generation.generate(frozen, search, requests, limit, randomness)

    new_length = where(sentence_length > 0, regrouped(found.length), 0)
    return Rewrites(
        sentences=sentences,
        sentence_length=sentence_length,
        ids=ended(regrouped(found.ids, "token"), new_length),
        length=new_length,
        capped=~regrouped(found.ended),
        row_length=rounded_up("length", min(row_length + segments * extra_tokens, segments * steps)),
    )

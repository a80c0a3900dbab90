"""Writes a model as a folder that transformers loads."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshlm.data import Vocabularies
from meshlm.errors import UserError
from meshlm.layers import Weights
from meshlm.models import Model
from meshlm.pretrained.architecture import Architecture, Learned, Rotary
from meshlm.pretrained.family import Family
from meshlm.pretrained.gpt2 import GPT2
from meshlm.pretrained.llama import LLAMA
from meshlm.pretrained.options import Options
from meshlm.pretrained.staging import new_folder
from meshlm.pretrained.structure import architecture_of
from meshlm.pretrained.t5 import T5
from meshlm.pretrained.tensor_files import write_json, write_safetensors
from meshlm.pretrained.tokenizer_export import PADDING, as_tokenizer
from meshlm.pretrained.weight_map import Entry, stored_tensors

# Differences that go into the weights or the tokenizer.
_ABSORBED = frozenset({"scaling", "scale_scores", "start_id"})
_GIN_NAMES = {
    "gated": "FeedForward.gated",
    "activation": "FeedForward.activation",
    "feed_forward_bias": "FeedForward.use_bias",
    "attention_bias": "SelfAttention.use_bias",
    "num_memory_heads": "SelfAttention.num_memory_heads",
    "open_inputs": "Unitransformer.open_inputs",
    "shared_embedding": "Bitransformer.shared_embedding",
}


class Export:
    """A model in the terms of transformers. Making one refuses, with the reason, a model that has none.

    Args:
        length: the longest text that the model was trained on.
    """

    def __init__(self, model: Model, vocabularies: Vocabularies, length: int) -> None:
        self._length, self._eos_id = length, vocabularies.targets.eos_id
        try:
            if not vocabularies.shared:
                raise UserError("its inputs and targets have separate vocabularies")
            self._ours = ours = architecture_of(model)
            self.family = _family(ours)
            self._config = self.family.write(ours, length) | {
                "model_type": self.family.name,
                "architectures": [self.family.model_class],
                "vocab_size": ours.rows,
                "tie_word_embeddings": ours.tied,
                "dtype": "float32",
            }
            self._theirs = self.family.read(Options(self._config, "config.json"))[0]
            if differences := _differences(ours, self._theirs):
                raise UserError(f"the nearest is {self.family.model_class}, and {'; '.join(differences)}")
            first_id, last_id = (None, self._eos_id) if ours.encoder else (ours.start_id, None)
            self._tokenizer = as_tokenizer(vocabularies.targets, first_id=first_id, last_id=last_id)
        except UserError as error:
            raise UserError(
                f"transformers cannot express this model: {error}. Models built on gpt2.gin, llama.gin or a "
                "T5 file of gin/models can be exported."
            ) from None

    def write(
        self,
        folder: Path,
        weights: Weights,
        *,
        generation: Mapping[str, Any] | None = None,
        file_bytes: int = 2 * 10**9,
    ) -> None:
        """Writes the whole folder, or after an error, nothing.

        Args:
            generation: further settings for generation_config.json.
            file_bytes: weights are split into files of about this size.
        """
        ids, special = self._special_ids(), self._special_tokens()
        roles = ("eos", "pad") if self._ours.encoder else ("bos", "eos", "pad")
        tokens = {f"{role}_token": self._tokenizer.id_to_token(ids[f"{role}_token_id"]) for role in roles}
        # transformers would cut an ordinary piece that is named here out of every word that has it.
        if tokens.get("bos_token") not in special:
            tokens.pop("bos_token", None)
        # The generic class reads tokenizer.json as it is. A model's own would rebuild parts of it.
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        settings |= {"model_max_length": self._length, "model_input_names": ["input_ids", "attention_mask"]}
        entries = [self._folded(entry) for entry in self.family.entries(self._ours)]
        with new_folder(folder, "--export_dir") as path:
            write_json(path / "config.json", self._config | ids)
            write_json(path / "generation_config.json", {**ids, **(generation or {})})
            write_json(path / "tokenizer_config.json", settings | tokens)
            (path / "tokenizer.json").write_bytes(self._tokenizer.to_str().encode())
            write_safetensors(path, stored_tensors(entries, weights, self._ours.rows), file_bytes)

    def _special_tokens(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {entry.content: token for token, entry in added.items() if entry.special}

    def _special_ids(self) -> dict[str, int]:
        start_id = self._eos_id if self._ours.start_id is None else self._ours.start_id
        if self._ours.encoder is None:
            return {"bos_token_id": start_id, "eos_token_id": self._eos_id, "pad_token_id": self._eos_id}
        special = self._special_tokens()
        padding = special.get(PADDING, special.get("<pad>", self._eos_id))
        return {"decoder_start_token_id": start_id, "eos_token_id": self._eos_id, "pad_token_id": padding}

    def _folded(self, entry: Entry) -> Entry:
        """Multiplies a weight by whatever scale this model applies beside it and transformers does not."""
        ours, theirs, stack = self._ours, self._theirs, entry.path.partition("/")[0]
        table = _input_scale(ours) / _input_scale(theirs)
        factor = 1.0
        if entry.path == "embedding/table":
            factor = table
        elif entry.path.startswith("decoder/final/"):
            factor = _logit_scale(ours) / _logit_scale(theirs) / (table if ours.tied else 1)
        elif "/query/" in entry.path:
            own, other = ours.stacks[stack], theirs.stacks[stack]
            factor = own.d_kv ** ((other.scale_scores - own.scale_scores) / 2)
        return dataclasses.replace(entry, factor=factor)


def _family(architecture: Architecture) -> Family:
    if architecture.encoder:
        return T5
    if not isinstance(architecture.decoder.positions, Learned | Rotary):
        raise UserError("a language model needs LearnedPositions to be GPT-2, or RotaryPositions to be Llama")
    return GPT2 if isinstance(architecture.decoder.positions, Learned) else LLAMA


def _differences(ours: Architecture, theirs: Architecture) -> list[str]:
    pairs: list[tuple[str, Any, Any]] = [("this model", ours, theirs)]
    for name, stack in ours.stacks.items():
        pairs.append((f"this {name if ours.encoder else 'model'}", stack, theirs.stacks[name]))
    return [
        f"{subject} has {_GIN_NAMES.get(name, name)} = {value} where that has {getattr(other, name)}"
        for subject, own, other in pairs
        for name, value in vars(own).items()
        if name not in {*_ABSORBED, "encoder", "decoder"} and value != getattr(other, name)
    ]


def _input_scale(architecture: Architecture) -> float:
    return architecture.d_model**0.5 if architecture.scaling == "inputs" else 1.0


def _logit_scale(architecture: Architecture) -> float:
    return architecture.d_model**-0.5 if architecture.tied and architecture.scaling == "logits" else 1.0

"""Reads the vocabulary of a pretrained model."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from meshlm.data import IdVocabulary, SentencePieceVocabulary, TokenizersVocabulary, Vocabulary
from meshlm.errors import UserError
from meshlm.pretrained.tensor_files import read_json

__all__ = ["T5_SENTINELS", "TOKENIZER_FILES", "chosen_vocabulary", "hugging_face_vocabulary"]

T5_SENTINELS = 100
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "spiece.model",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)


def chosen_vocabulary(choice: str | Vocabulary, rows: int, *, eos_id: int, sentinels: int = 0) -> Vocabulary:
    """The vocabulary that a user names: "ids", a tokenizer.json or a SentencePiece model.

    Args:
        rows: of the embedding.
        sentinels: how many to add to a SentencePiece model, if the embedding has room for them.
    """
    if isinstance(choice, Vocabulary):
        vocabulary = choice
    elif choice == "ids":
        vocabulary = IdVocabulary(rows, eos_id)
    elif choice.endswith(".json"):
        vocabulary = TokenizersVocabulary.from_file(choice, eos_id)
    else:
        vocabulary = SentencePieceVocabulary.from_file(choice)
        if sentinels and vocabulary.size + sentinels <= rows:
            vocabulary = SentencePieceVocabulary.from_file(choice, sentinels)
    if vocabulary.size > rows:
        raise UserError(
            f"The vocabulary has {vocabulary.size:,} ids, and the model's embedding only {rows:,} rows. "
            "Give the vocabulary that the model was trained with."
        )
    return vocabulary


def hugging_face_vocabulary(
    folder: Path, source: str, *, rows: int, eos_ids: list[int], bos_id: int | None, is_t5: bool
) -> tuple[Vocabulary, int | None] | None:
    """A folder's vocabulary and the id that its tokenizer puts first, or None if it has no tokenizer."""
    settings_file = folder / "tokenizer_config.json"
    settings = read_json(settings_file) if settings_file.is_file() else {}
    tokenizer = _tokenizer(folder, source, settings)
    if tokenizer is None:
        for path in (folder / "spiece.model", folder / "tokenizer.model"):
            if path.is_file():
                sentinels = settings.get("extra_ids", T5_SENTINELS) if is_t5 else 0
                vocabulary = chosen_vocabulary(str(path), rows, eos_id=eos_ids[0], sentinels=sentinels)
                return vocabulary, bos_id if settings.get("add_bos_token", not is_t5) else None
        return None
    if is_t5 and str(settings.get("tokenizer_class", "T5")).startswith("T5"):
        _split_at_white_space(tokenizer)
    # A chat model lists several ends. Its tokenizer names the one that ends a turn.
    named = settings.get("eos_token")
    named_id = tokenizer.token_to_id(str(named["content"] if isinstance(named, dict) else named))
    eos_id = named_id if named_id in eos_ids else eos_ids[0]
    vocabulary = TokenizersVocabulary(tokenizer.to_str().encode(), eos_id=eos_id)
    return chosen_vocabulary(vocabulary, rows, eos_id=eos_id), _start_id(tokenizer, source)


def _tokenizer(folder: Path, source: str, settings: dict[str, Any]) -> tokenizers.Tokenizer | None:
    try:
        if (folder / "tokenizer.json").is_file():
            return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        if not (folder / "merges.txt").is_file():
            return None
        model = tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    except Exception as error:  # The library raises bare Exception.
        raise UserError(f"The tokenizer of {source} is damaged ({error}). Get it again.") from None
    # Older GPT-2 folders hold only the pieces, and leave the rest to transformers' GPT2Tokenizer.
    tokenizer = tokenizers.Tokenizer(model)
    add_prefix_space = bool(settings.get("add_prefix_space"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([x for x in ["<|endoftext|>"] if tokenizer.token_to_id(x) is not None])
    return tokenizer


def _split_at_white_space(tokenizer: tokenizers.Tokenizer) -> None:
    """As SentencePiece and transformers do. Flan's file alone would make a token of a trailing space."""
    steps = tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = steps.Sequence([steps.WhitespaceSplit(), steps.Metaspace()])


def _start_id(tokenizer: tokenizers.Tokenizer, source: str) -> int | None:
    processor = json.loads(tokenizer.to_str())["post_processor"] or {}
    ids = []
    for step in processor.get("processors", [processor]):
        for piece in step.get("single", []):
            if "Sequence" in piece:
                break
            ids += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    if len(ids) > 1:
        raise UserError(
            f"The tokenizer of {source} puts {len(ids)} tokens before a text, and meshlm only one."
        )
    return ids[0] if ids else None

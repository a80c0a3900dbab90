"""Writing a token cache: from text, from ready ids, or by joining other caches."""

import collections
import contextlib
import hashlib
import json
import logging
import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from meshlm.data import ragged
from meshlm.data.attribute_names import attribute_number
from meshlm.data.cache.storage import digest
from meshlm.data.cache.tokens import ATTRIBUTE_TYPE, INDEX_TYPE, stored_losses
from meshlm.data.encoding import Encoder, Losses
from meshlm.data.holdout import input_keys
from meshlm.data.reading.sources import Example
from meshlm.data.vocabularies.vocabulary import Vocabulary
from meshlm.errors import UserError

_logger = logging.getLogger(__name__)

_BLOCK_CHARACTERS = 1 << 20
# A text longer than a block is tokenized in parts this long. BPE slows down on longer ones.
_PART_CHARACTERS = 1 << 14
_WORD_GAP = re.compile(r"(?<=\S)[ \n](?=\S)")


@contextlib.contextmanager
def token_writer(
    folder: Path, vocabularies: Mapping[str, Vocabulary], attributes: Sequence[str] = ()
) -> Iterator["TokenWriter"]:
    """Fills `folder` with what is added in the block. `vocabularies` has one for each feature."""
    with contextlib.ExitStack() as stack:
        writer = TokenWriter(stack, folder, vocabularies, attributes)
        yield writer
    (folder / "summary.json").write_text(json.dumps(writer.summary()))


class TokenWriter:
    """Takes examples in order. The result is the same however they are divided among the calls."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        folder: Path,
        vocabularies: Mapping[str, Vocabulary],
        attributes: Sequence[str],
    ):
        self._vocabularies, self._attributes = vocabularies, attributes
        self._features = {key: _FeatureWriter(stack, folder, key, each) for key, each in vocabularies.items()}
        paired = "inputs" in vocabularies
        self._first_targets = _OffsetWriter(stack, folder / "first_targets") if paired else None
        self._labels = stack.enter_context((folder / "attributes").open("wb")) if attributes else None
        self._labels_hash = hashlib.sha256()
        self._keys = stack.enter_context((folder / "input_keys").open("wb"))
        self._count = self._skipped = self._spanning = 0
        self.notes: list[str] = []
        self._last_logged = time.monotonic()

    def add_text(self, examples: Iterable[tuple[str, Example | None]], encoder: Encoder) -> None:
        """Tokenizes `examples`, each with its file's path."""
        for path, block, blanks in _blocks(examples):
            self._skipped += blanks
            self._keys.write(input_keys(block).tobytes())
            try:
                self._add_block(block, encoder)
            except UserError as error:
                raise UserError(f"{path}{_failing_line(block, self._vocabularies)}: {error}") from None
            if self._attributes:
                self._add_labels(_attribute_numbers(path, block, self._attributes).tobytes())
            self._advance(len(block), path)

    def add_ids(self, features: Mapping[str, ragged.Ragged], limits: Mapping[str, int], origin: str) -> None:
        """Takes one run of ids of each feature for each example, and cuts them at `limits`."""
        for key, writer in self._features.items():
            writer.write_ids(features[key], limits[key])
        count = len(features["targets"].lengths)
        if self._first_targets is not None:
            self._first_targets.add(np.ones(count, np.int64))
        self._advance(count, origin)

    def add_cache(self, folder: Path) -> None:
        """Copies a cache that was written with the same vocabularies."""
        summary = json.loads((folder / "summary.json").read_text())
        for key, writer in self._features.items():
            writer.copy(folder, key, summary["features"][key])
        if self._first_targets is not None:
            self._first_targets.copy(folder / "first_targets")
        if self._attributes:
            self._add_labels((folder / "attributes").read_bytes())
        self._count += summary["examples"]
        self._skipped += summary["skipped_blank_lines"]
        self._spanning += summary.get("spanning_tokens", 0)
        self.notes += summary.get("notes", ())
        if (folder / "input_keys").exists():
            self._keys.write((folder / "input_keys").read_bytes())

    def summary(self) -> dict:
        features = {key: writer.summary() for key, writer in self._features.items()}
        hashes = {key: feature["sha256"] for key, feature in features.items()}
        if self._attributes:
            hashes["attributes"] = [list(self._attributes), self._labels_hash.hexdigest()]
        return {
            "examples": self._count,
            "skipped_blank_lines": self._skipped,
            "spanning_tokens": self._spanning,
            "notes": list(dict.fromkeys(self.notes)),
            "features": features,
            "fingerprint": digest([hashes, self._first_targets and self._first_targets.hash.hexdigest()]),
        }

    def _add_block(self, block: list[Example], encoder: Encoder) -> None:
        targets = [encoder.ended(text) for example in block for text in example.targets]
        if self._first_targets is None:
            self._features["targets"].write(targets)
            return
        inputs = [encoder.input_text(example.inputs or "") for example in block]
        self._first_targets.add(np.array([len(example.targets) for example in block], np.int64))
        if encoder.vocabularies.separator:
            self._features["inputs"].write(inputs)
            self._features["targets"].write(targets)
            return
        if len(targets) > len(inputs):
            raise UserError(
                "a target that continues its input needs a copy of it. Set separate_targets = True."
            )
        found = encoder.continued(inputs, targets, least=1)
        self._features["targets"].losses.count(encoder.vocabularies.targets, found.texts, found.whole)
        self._features["inputs"].write_ended(found.prompts)
        self._features["targets"].write_ended(found.continuations)
        self._spanning += found.spanning

    def _add_labels(self, data: bytes) -> None:
        assert self._labels is not None
        self._labels.write(data)
        self._labels_hash.update(data)

    def _advance(self, count: int, origin: str) -> None:
        if not threading.main_thread().is_alive():
            raise SystemExit  # Reading ahead must not hold up the end of the program.
        self._count += count
        if time.monotonic() - self._last_logged > 10:
            _logger.info("Tokenized %s examples; now in %s.", f"{self._count:,}", origin)
            self._last_logged = time.monotonic()


def _blocks(examples: Iterable[tuple[str, Example | None]]) -> Iterator[tuple[str, list[Example], int]]:
    """Yields a path, a bounded number of its examples, and how many blank lines were skipped among them."""
    block: list[Example] = []
    block_path, characters, blanks = "", 0, 0
    for path, example in examples:
        if path != block_path or characters > _BLOCK_CHARACTERS:
            yield block_path, block, blanks
            block, block_path, characters, blanks = [], path, 0, 0
        if example is None:
            blanks += 1
        else:
            block.append(example)
            characters += 16 + len(example.inputs or "") + sum(map(len, example.targets))
    yield block_path, block, blanks


def _attribute_numbers(path: str, block: list[Example], names: Sequence[str]) -> np.ndarray:
    numbers = np.empty(len(block), ATTRIBUTE_TYPE)
    for index, example in enumerate(block):
        try:
            numbers[index] = attribute_number(example.attribute, names)
        except UserError as error:
            raise UserError(f"{path}, line {example.line}: {error}") from None
    return numbers


def _failing_line(block: list[Example], vocabularies: Mapping[str, Vocabulary]) -> str:
    for example in block:
        try:
            for key, vocabulary in vocabularies.items():
                vocabulary.encode_batch(example.targets if key == "targets" else [example.inputs or ""])
        except UserError:
            return f", line {example.line}" if example.line else ""
    return ""


class _OffsetWriter:
    """Writes running totals, from 0."""

    def __init__(self, stack: contextlib.ExitStack, path: Path):
        self._file = stack.enter_context(path.open("wb"))
        self._total = 0
        self.hash = hashlib.sha256()
        self.add(np.zeros(1, np.int64))

    def add(self, lengths: np.ndarray) -> None:
        data = (self._total + np.cumsum(lengths)).astype(INDEX_TYPE).tobytes()
        self._total += int(lengths.sum())
        self._file.write(data)
        self.hash.update(data)

    def copy(self, path: Path) -> None:
        self.add(np.diff(np.fromfile(path, INDEX_TYPE)))


class _FeatureWriter:
    """Writes one feature's tokens and offsets, and counts what is lost."""

    def __init__(self, stack: contextlib.ExitStack, folder: Path, key: str, vocabulary: Vocabulary):
        self._vocabulary = vocabulary
        self._dtype = "<u2" if vocabulary.size <= 1 << 16 else "<i4"
        self._tokens = stack.enter_context((folder / f"{key}.tokens").open("wb"))
        self._offsets = _OffsetWriter(stack, folder / f"{key}.offsets")
        self._hash = hashlib.sha256()
        self.losses = Losses()
        self._ready_ids: collections.Counter[str] = collections.Counter()

    def write(self, texts: list[str]) -> None:
        done = 0
        for index in [index for index, text in enumerate(texts) if len(text) > _BLOCK_CHARACTERS]:
            self.write_ended(self._encode(texts[done:index]))
            self._write_long(texts[index])
            done = index + 1
        self.write_ended(self._encode(texts[done:]))

    def write_ids(self, runs: ragged.Ragged, limit: int) -> None:
        excess, empty = runs.lengths - limit, runs.lengths == 0
        self._ready_ids.update(
            trimmed_examples=int((excess > 0).sum()),
            trimmed_tokens=int(excess.clip(min=0).sum()),
            full_examples=int((excess == 0).sum()),
            empty_examples=int(empty.sum()),
        )
        # A segment with no tokens would have nothing of its own to attend to.
        filling = ragged.Ragged(np.full(empty.sum(), self._vocabulary.eos_id), empty.astype(np.int64))
        values, lengths = runs.cut(np.minimum(runs.lengths, limit)).joined(filling)
        if self._vocabulary.unknown_id is not None:
            self.losses.unknown_tokens += int((values == self._vocabulary.unknown_id).sum())
        self._write_tokens(values)
        self._offsets.add(lengths)

    def copy(self, folder: Path, key: str, summary: dict) -> None:
        with (folder / f"{key}.tokens").open("rb") as file:
            while data := file.read(1 << 22):
                self._write_tokens(np.frombuffer(data, self._dtype))
        self._offsets.copy(folder / f"{key}.offsets")
        self.losses.add(vars(stored_losses(summary)))
        self._ready_ids.update(summary["ready_ids"])

    def write_ended(self, runs: ragged.Ragged) -> None:
        values, lengths = runs.append(self._vocabulary.eos_id)
        self._write_tokens(values)
        self._offsets.add(lengths)

    def _write_long(self, text: str) -> None:
        length, altered = 0, self.losses.altered_texts
        for part in _independent_parts(text, self._vocabulary):
            values = self._encode([part]).values
            self._write_tokens(values)
            length += len(values)
        self._write_tokens(np.array([self._vocabulary.eos_id]))
        self._offsets.add(np.array([length + 1]))
        self.losses.altered_texts = min(self.losses.altered_texts, altered + 1)

    def _write_tokens(self, values: np.ndarray) -> None:
        data = values.astype(self._dtype).tobytes()
        self._tokens.write(data)
        self._hash.update(data)

    def _encode(self, texts: list[str]) -> ragged.Ragged:
        encoded = self._vocabulary.encode_batch(texts)
        self.losses.count(self._vocabulary, texts, encoded)
        return encoded

    def summary(self) -> dict:
        losses = self.losses
        return {
            "dtype": self._dtype,
            "eos_id": self._vocabulary.eos_id,
            "sha256": [self._hash.hexdigest(), self._offsets.hash.hexdigest()],
            **vars(losses),
            "unknown_tokens": losses.unknown_tokens - losses.literal_unknown_tokens,
            "commonest_unknown": dict(losses.unknown_strings.most_common(10)),
            "ready_ids": dict(self._ready_ids),
        }


def _independent_parts(text: str, vocabulary: Vocabulary) -> Iterator[str]:
    """Cuts a long text into parts whose ids, joined, are the ids of the whole.

    Tokenizers take a hundred times a text's size in memory. They differ in what they do at a space, so a
    cut is made only where the text around it encodes the same either way, with the space kept or dropped.
    """
    start, search_from, context = 0, _PART_CHARACTERS, 200
    while gap := _WORD_GAP.search(text, search_from):
        cut = gap.start()
        before, after = text[max(start, cut - context) : cut], text[cut : cut + context]
        whole, first = vocabulary.encode(before + after), vocabulary.encode(before)
        search_from = cut + 10 * context
        for dropped in (0, 1):
            if whole == first + vocabulary.encode(after[dropped:]):
                yield text[start:cut]
                start, search_from = cut + dropped, cut + _PART_CHARACTERS
                break
    yield text[start:]

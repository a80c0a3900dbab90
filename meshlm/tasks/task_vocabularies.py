"""A Task's vocabularies as meshlm's own, so that a model folder works without the Task."""

from collections.abc import Iterable
from typing import Any

from meshlm.data import Vocabulary
from meshlm.data.vocabularies.subwords import SentencePieceVocabulary
from meshlm.data.vocabularies.vocabulary import IdVocabulary, SeqioByteVocabulary
from meshlm.errors import UserError
from meshlm.tasks import libraries


class BorrowedVocabulary(IdVocabulary):
    """A vocabulary that only the Task's code can apply to text. It is saved as plain ids."""

    def __init__(self, theirs: Any):
        # Decoding needs an id that ends it, so a vocabulary without one gets an id that no example has.
        size, eos_id = int(theirs.vocab_size), theirs.eos_id
        super().__init__(*((size + 1, size) if eos_id is None else (size, int(eos_id))))
        self._theirs, self.unknown_id = theirs, theirs.unk_id
        self._has_text = not isinstance(theirs, libraries.seqio().PassThroughVocabulary)

    def encode(self, text: str) -> list[int]:
        return list(map(int, self._theirs.encode(text))) if self._has_text else super().encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        shown = [int(token) for token in ids if token != self.eos_id]
        return self._theirs.decode(shown) if self._has_text else super().decode(shown)


def converted(theirs: Any) -> Vocabulary:
    seqio = libraries.seqio()
    # A subclass may treat text in a way of its own.
    if type(theirs) is seqio.ByteVocabulary:
        return SeqioByteVocabulary(theirs.extra_ids)
    if type(theirs) is not seqio.SentencePieceVocabulary:
        return BorrowedVocabulary(theirs)
    try:
        return SentencePieceVocabulary(theirs.sp_model)  # Its extra ids are pieces of this model.
    except libraries.tensorflow().errors.OpError as error:
        raise UserError(f"Cannot read the Task's vocabulary: {error.message}. Check its path.") from None


def check_same_ids(ours: Vocabulary, of_task: Vocabulary, description: str) -> None:
    """Refuses a model's vocabulary unless the Task's ids mean the same in it. It may be in another format."""
    if ours == of_task:
        return
    fault = None
    if ours.size < of_task.size:
        fault = f"it has {of_task.size:,} ids, and the model {ours.size:,}"
    elif ours.eos_id != of_task.eos_id:
        fault = f"its EOS is {of_task.eos_id}, and the model's {ours.eos_id}"
    elif not isinstance(ours, IdVocabulary):  # Plain ids claim no meaning.
        for token in range(of_task.size):
            text = of_task.decode([token]).strip()
            if text and token != of_task.unknown_id and text != (other := ours.decode([token]).strip()):
                fault = f"its id {token} is {text!r}, and the model's {other!r}"
                break
    if fault:
        raise UserError(
            f"The vocabulary of {description} is not the model's: {fault}. Give the Task the model's "
            "vocabulary, or train a new model without init_checkpoint and Problem.vocabulary."
        )

"""Ranked words and parallel streams."""

import numpy as np
import pytest

from meshlm.data import ParallelStreams, RankedWords
from meshlm.data.vocabularies.saved import load_vocabulary
from meshlm.errors import UserError

IN_ORDER = {"rows": "stream", "shuffle": False}
LINES = [" ".join(map(str, range(first, first + 6))) for first in range(10, 70, 6)]
TOKENS = [int(word) for line in LINES for word in [*line.split(), 1]]


def test_words_are_ranked_by_count_and_then_alphabetically(tmp_path):
    # Counted: d 3, <eos> 2, b 2, a 1, c 1. The last line is past max_tokens.
    vocabulary = RankedWords(size=5, max_tokens=9).build(["d c b d", "b a d", "z z z z"])
    assert (vocabulary.size, vocabulary.eos_id) == (5, 1)
    assert vocabulary.encode("d b a c z") == [0, 2, 3, 4, 4]
    assert vocabulary.unknown_strings("d b a c z") == ["c", "z"]
    assert vocabulary.decode([0, 3, 4, 1]) == "d a <unk>"
    vocabulary.save(tmp_path)
    again = load_vocabulary(tmp_path)
    assert again == vocabulary and again.encode("d b a c") == [0, 2, 3, 4]


def test_the_end_of_a_line_must_get_an_id():
    with pytest.raises(UserError, match=r"Raise RankedWords\.size"):
        RankedWords(size=2).build(["a a"])


@pytest.mark.parametrize(("max_tokens", "streams", "length"), [(None, 3, 4), (50, 4, 5), (1000, 1, 70)])
def test_each_row_of_a_batch_goes_on_with_its_own_stream(dataset, caplog, max_tokens, streams, length):
    options = ParallelStreams(max_tokens=max_tokens)
    train = dataset(LINES, **IN_ORDER, parallel_streams=options, sequence_length=length)
    text = np.array(TOKENS[:max_tokens])
    cut = text[: len(text) // streams * streams].reshape(streams, -1)
    expected = [cut[:, t : t + length] for t in range(0, cut.shape[1] - length + 1, length - 1)]
    batches = train.training_batches(streams, seed=0)
    np.testing.assert_array_equal([x["targets"] for x in batches.epoch(0)], expected)
    later = [x["targets"] for x in batches.epoch(3, len(expected) - 1, slice(streams - 1, None))]
    np.testing.assert_array_equal(later, [expected[-1][-1:]])

    unread = len(text) - streams * (len(expected) * (length - 1) + 1)
    assert (f"{unread} of {len(text)} tokens" in caplog.text) == (unread > 0)
    assert any("first 50 of 70 tokens" in each for each in train.warnings()) == (max_tokens == 50)
    assert train.report().rows == (len(text) - 1) // (length - 1)


def test_streams_that_cannot_be_read_are_refused(dataset):
    with pytest.raises(UserError, match=r"Problem\.shuffle = False"):
        dataset(LINES, rows="stream", parallel_streams=ParallelStreams())
    train = dataset(LINES, **IN_ORDER, parallel_streams=ParallelStreams(), sequence_length=8)
    with pytest.raises(UserError, match="10 streams of 7"):
        train.training_batches(10, seed=0)

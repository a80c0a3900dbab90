import numpy as np
import pytest

from meshlm.data import Bytes, PrefixSplit, SpanCorruption
from meshlm.data.vocabularies.vocabulary import ByteVocabulary
from meshlm.errors import UserError
from tests.data.unpacking import joined, unpack

VOCABULARY = ByteVocabulary(extra_ids=10)
SENTINELS = list(range(267, 257, -1))


@pytest.fixture
def noised(dataset):
    return lambda lines, noise, **settings: dataset(
        lines, vocabulary=Bytes(extra_ids=10), noise=noise, **settings
    )


def rebuild(inputs, targets):
    assert inputs[-1] == targets[-1] == 1
    spans = {}
    for token in targets[:-1]:
        if token in SENTINELS:
            span = spans[token] = []
        else:
            span.append(token)
    assert list(spans) == [token for token in inputs if token in SENTINELS] == SENTINELS[: len(spans)]
    assert all(spans.values())
    return [original for token in inputs[:-1] for original in spans.get(token, [token])]


def test_every_position_is_hidden_equally_often(noised):
    text = "abcdefghijklmnopqrst"
    data = noised([text] * 4000, SpanCorruption(), sequence_length=32)
    found = unpack(data.training_batches(64, seed=0).epoch(0))
    hidden = np.array([[token in targets for token in VOCABULARY.encode(text)] for _, _, targets in found])
    assert (hidden.sum(axis=1) == 3).all()
    np.testing.assert_allclose(hidden.mean(axis=0), 0.15, atol=0.02)


def test_density_and_span_length_are_as_asked(noised):
    noise = SpanCorruption(noise_density=0.25, mean_span_length=5)
    found = unpack(noised(["x" * 100] * 200, noise, sequence_length=128).evaluation_batches(8))
    spans = [sum(token in SENTINELS for token in targets) for _, _, targets in found]
    assert set(spans) == {5, 6}  # Six when one crosses the join.
    assert {len(targets) - 1 - count for (_, _, targets), count in zip(found, spans, strict=True)} == {25}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", ["spans", "prefix"])
def test_inputs_and_targets_rebuild_the_text(noised, kind, seed):
    random = np.random.default_rng(seed)
    lines = [
        "",
        "a",
        "ab",
        *("".join(random.choice(list("abcdef"), random.integers(200))) for _ in range(40)),
    ]
    noise, join = PrefixSplit(), lambda inputs, targets: inputs[:-1] + targets[:-1]
    if kind == "spans":
        noise = SpanCorruption(noise_density=random.uniform(0.05, 0.9), mean_span_length=random.uniform(1, 5))
        join = rebuild
    input_length, length = random.integers(6, 90, 2).tolist()
    data = noised(lines, noise, input_length=input_length, sequence_length=length, task_prefix="T:")

    def pieces(batches):
        found = unpack(batches)
        assert all(inputs[:2] == VOCABULARY.encode("T:") for _, inputs, _ in found)
        return [(number, VOCABULARY.decode(join(inputs[2:], targets))) for number, inputs, targets in found]

    in_order = pieces(data.evaluation_batches(4))
    assert ["".join(text for owner, text in in_order if owner == number) for number in range(43)] == lines
    assert sorted(pieces(data.training_batches(4, seed).epoch(0))) == sorted(in_order)


def test_a_prefix_can_end_anywhere_inside(noised):
    found = unpack(noised(["abcdef"] * 200, PrefixSplit()).evaluation_batches(4))
    assert {VOCABULARY.decode(inputs) for _, inputs, _ in found} == {"a", "ab", "abc", "abcd", "abcde"}


@pytest.mark.parametrize("noise", [SpanCorruption(), PrefixSplit()])
def test_noise_depends_on_seed_epoch_and_example_alone(noised, noise):
    lines = ["the quick brown fox jumps"] * 30
    packed, padded = noised(lines, noise), noised(lines, noise, rows="padded", shuffle=False)

    def draw(data, seed, epoch, batch_size=4):
        return sorted(unpack(data.training_batches(batch_size, seed).epoch(epoch)))

    assert draw(packed, 0, 0) == draw(padded, 0, 0, batch_size=7)
    assert draw(packed, 0, 1) != draw(packed, 0, 0) != draw(packed, 1, 0)
    assert joined(packed.evaluation_batches(2)) == joined(noised(lines, noise).evaluation_batches(2))


def test_noise_that_cannot_work_is_refused(dataset, noised):
    with pytest.raises(UserError, match="extra_ids = 100"):
        dataset(["text"], vocabulary=Bytes(), noise=SpanCorruption())
    for noise in (SpanCorruption(), PrefixSplit()):
        with pytest.raises(UserError, match="Raise sequence_length"):
            noised(["text"], noise, sequence_length=8, task_prefix="a long prefix: ")

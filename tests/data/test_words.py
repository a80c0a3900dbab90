"""Markers are words, however they are typed or divided into tokens."""

import collections
import random

import pytest

from meshlm.data import Bytes, PseudoPairs, SentencePiece
from meshlm.data.ragged import Ragged
from meshlm.data.transfer.words import Lexicon, plain
from meshlm.evaluation.deletion import WordDeletion
from tests.data.test_attributes import problem_of, sentences

WORDS = ["so", "Soup", "soup", "SOUP", "soups", "don't", "don 't", ",", "!", "Über", "über", "42"]


@pytest.mark.parametrize("recipe", [Bytes(), SentencePiece(size=290)], ids=["bytes", "pieces"])
def test_two_words_have_one_id_only_if_their_plain_texts_are_equal(recipe):
    generator, words = random.Random(0), [x for x in WORDS if x.isascii() or not isinstance(recipe, Bytes)]
    texts = [" ".join(generator.choices(words, k=6)).replace(" ,", ",", n % 2) for n in range(60)]
    vocabulary = recipe.build(iter(texts))
    tokens = Ragged.from_lists([[*vocabulary.encode(each), vocabulary.eos_id] for each in texts])
    found = Lexicon(vocabulary, tokens).split(tokens).ids
    expected = [[*plain(each).split(), "EOS"] for each in texts]
    assert found.lengths.tolist() == list(map(len, expected))
    pairs = set(zip(found.values.tolist(), (x for each in expected for x in each), strict=True))
    assert len(pairs) == len({number for number, _ in pairs}) == len({word for _, word in pairs})


def rewrites(tmp_path, rude, civil, **options):
    """The pseudo-pairs of sentences with rude and civil frames, as each sentence's rewrites."""
    generator, things = random.Random(0), ["soup", "film", "book", "trip", "song"]
    lines = [
        (generator.choice((rude, civil)[n % 2]).format(generator.choice(things)), ("rude", "civil")[n % 2])
        for n in range(600)
    ]
    text = "".join(f"{text}\t{name}\n" for text, name in lines)
    problem, found = problem_of(tmp_path, text, {"pseudo_pairs": PseudoPairs(share=1.0)}, **options), {}
    for example, _, rewrite in sentences(problem, key="inputs"):
        found.setdefault(lines[example][0], collections.Counter())[rewrite] += 1
    return found


def test_capitals_and_spacing_are_no_markers_and_follow_the_attribute(tmp_path):
    options = {"vocabulary": Bytes(), "sequence_length": 64}
    found = rewrites(tmp_path, ["the {} , it is darned long ."], ["The {}, it is long."], **options)
    assert set(found["the soup , it is darned long ."]) == {"The soup, it is long."}
    assert set(found["The film, it is long."]) == {"the film , it is darned long ."}


def test_a_marker_comes_with_the_words_that_usually_go_with_it(tmp_path):
    rude = ["what the heck is the {}", "why the heck is the {} here", "the darned {} is here"]
    found = rewrites(tmp_path, rude, ["what is the {}", "why is the {} here", "the {} is here"])
    assert found["what is the soup"].most_common(1)[0][0] == "what the heck is the soup"


def test_a_script_without_spaces_has_markers(tmp_path):
    found = rewrites(tmp_path, ["{}很差"], ["{}很好"], vocabulary=SentencePiece(size=285), sequence_length=32)
    assert set(found["soup很差"]) == {"soup很好"}


def test_deletion_removes_the_markers_of_every_other_attribute():
    rows = [("You darned fool!", "rude"), ("you kind friend .", "civil"), ("you are", "flat")] * 30
    deletion = WordDeletion.counted(rows, ["civil", "flat", "rude"])
    assert deletion.markers == {"civil": ["friend", "kind"], "flat": ["are"], "rude": ["darned", "fool"]}
    text = "You are a kind, DARNED foolish fool!"
    assert deletion([text] * 2, ["civil", "rude"]) == [
        "You a kind, foolish !",
        "You a , DARNED foolish fool!",
    ]

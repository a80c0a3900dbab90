import math

import numpy as np
import pytest
import sacrebleu

from meshlm.data.vocabularies.vocabulary import WordVocabulary
from meshlm.decoding import Score
from meshlm.evaluation.scorers import Classifier, Judge, TokenVectors

SOURCES = ["The soup was bad today .", "the staff were very rude .", "never again"]
REWRITES = ["the soup was good today .", "the staff were very rude .", ""]
REFERENCES = [["the soup was good .", "THE SOUP WAS GOOD TODAY ."], ["the staff were very kind ."], ["again"]]


class Keywords:
    """Stands in for a classifier's model."""

    paired = True

    def score(self, texts, names):
        return [
            Score(-float(("good" in text) != (name == "yes")), 2)
            for text, name in zip(texts, names, strict=True)
        ]


class Uniform:
    """Stands in for a language model that spreads evenly over 20 words, and over 5 in an empty text."""

    paired = False

    def score(self, prompts, texts):
        return [Score(-(n := len(text.split()) + 1) * math.log(20 if text else 5), n) for text in texts]


def test_scores_equal_those_worked_out_by_hand():
    judge = Judge(
        classifier=Classifier(Keywords(), ["no", "yes"]),
        language_model=Uniform(),
        similarity=lambda *_: [0.9, 1.0, 0.2],
    )
    scores = judge(SOURCES, REWRITES, ["yes", "yes", "no"], REFERENCES)
    streams = [[each[0] for each in REFERENCES], [REFERENCES[0][1], None, None]]
    bleu, self_bleu = (sacrebleu.corpus_bleu(REWRITES, x, lowercase=True).score for x in (streams, [SOURCES]))
    perplexity = (20**14 * 5) ** (1 / 15)
    assert "case:lc" in scores.overall.pop("bleu_signature")
    assert scores.overall == pytest.approx(
        {
            "transfer_accuracy": 200 / 3,
            "self_bleu": self_bleu,
            "bleu": bleu,
            "similarity": 0.7,
            "fluency_perplexity": perplexity,
            "copy_rate": 1 / 3,
            "geomean_self_bleu": (200 / 3 * self_bleu) ** 0.5,
            "geomean_bleu": (200 / 3 * bleu) ** 0.5,
            "geomean_all": 100 * (2 / 3 * 0.7 / perplexity) ** (1 / 3),
        }
    )
    assert scores.per_example["transfer_accuracy"] == [100, 0, 100]


def test_a_score_with_no_scorer_is_left_out():
    assert set(Judge()(SOURCES, REWRITES, ["yes"] * 3).overall) == {
        "self_bleu",
        "copy_rate",
        "bleu_signature",
    }


def test_similarity_follows_the_rare_words():
    vocabulary = WordVocabulary(["the", "soup", "broth", *(f"w{n}" for n in range(200))])
    table = np.random.default_rng(0).normal(size=(vocabulary.size, 64)) + 5
    table[5] = table[4] + 0.1
    sources = ["the soup"] * 4 + [f"the the the w{n}" for n in range(200)]
    outputs = ["the soup", "broth", "the w7", "", *sources[4:]]
    same, synonym, other, empty = TokenVectors(vocabulary, table)(sources, outputs)[:4]
    assert same == pytest.approx(1)
    assert synonym > 0.95 and other < 0.7 and empty == 0

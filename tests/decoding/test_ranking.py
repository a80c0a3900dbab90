import numpy as np
import pytest

from meshlm.data.features import Condition
from meshlm.decoding import Decoding, Output, Ranking
from meshlm.decoding.prompts import Line
from meshlm.decoding.ranking import Ranker

NAMES = ["civil", "flat", "rude"]
OUTPUTS = [
    ("rude soup", -1.0, False),
    ("civil", -2.0, False),
    ("civil soup", -3.0, False),
    ("civil s", 0.0, True),
]


def classify(texts):
    return np.array([[0.0 if name in text else -1.0 for text in texts] for name in NAMES])


def rebuild(ways):
    assert {(line.text, name) for line, _, name in ways} == {
        ("rude soup", "rude"),
        ("flat, rude soup", "flat"),
    }
    return [0.0 if "soup" in rewrite else -1.0 for _, rewrite, _ in ways]


@pytest.mark.parametrize(
    ("weights", "first"), [((0, 0), "rude soup"), ((3, 0), "civil"), ((3, 2), "civil soup")]
)
def test_the_weights_trade_likelihood_for_attribute_and_content_and_a_cut_rewrite_is_last(weights, first):
    ranker = Ranker(Ranking(attribute_weight=weights[0], cycle_weight=weights[1]), NAMES, classify)
    lines = [
        Line(x, "", 0, Condition({"attribute": n}, [])) for x, n in [("rude soup", 0), ("flat, rude soup", 2)]
    ]
    outputs = [Output(*each) for each in OUTPUTS]
    to_civil, to_rude = ranker(lines, [outputs, outputs[:2]], rebuild)
    assert (to_civil[0].text, to_civil[-1].text) == (first, "civil s") and set(to_civil) == set(outputs)
    assert to_rude == outputs[:2]


def test_a_beam_size_that_is_given_is_the_number_of_candidates():
    ranker = Ranker(Ranking(candidates=5), NAMES, classify)
    assert [ranker.search(Decoding(beam_size=size)).n_best for size in (1, 3)] == [5, 3]

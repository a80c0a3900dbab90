import pytest

from meshlm.decoding import Decoding, Output, Ranking
from meshlm.decoding.ranking import Ranker


def classifier(texts, wanted):
    return [0.0 if name in text else -1.0 for text, name in zip(texts, wanted, strict=True)]


@pytest.mark.parametrize(("weight", "first"), [(1.0, "rude"), (3.0, "civil")])
def test_the_weight_trades_likelihood_for_the_attribute_and_a_cut_rewrite_is_last(weight, first):
    outputs = [
        Output(text=text, log_probability=value, capped=capped)
        for text, value, capped in [("rude", -1.0, False), ("civil", -3.0, False), ("civil rude", -0.1, True)]
    ]
    ranked = Ranker(Ranking(weight=weight), classifier)([outputs, outputs[:2]], ["civil", "rude"])
    assert [[x.text for x in line] for line in ranked] == [
        [first, *{"rude", "civil"} - {first}, "civil rude"],
        ["rude", "civil"],
    ]


def test_a_beam_size_that_is_given_is_the_number_of_candidates():
    ranker = Ranker(Ranking(candidates=5), classifier)
    assert [ranker.search(Decoding(beam_size=size)).n_best for size in (1, 3)] == [5, 3]

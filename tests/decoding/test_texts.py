"""On every kind of vocabulary, `predict`, `score`, evaluation and an exported tokenizer agree on a text."""

import functools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from meshlm.data import (
    Bytes,
    JsonLinesFiles,
    Problem,
    RankedWords,
    SentencePiece,
    TextFiles,
    Vocabularies,
    Words,
)
from meshlm.data.vocabularies.subwords import TokenizersVocabulary
from meshlm.data.vocabularies.vocabulary import IdVocabulary
from meshlm.decoding import Decoding, Predictor
from meshlm.evaluation import Evaluator
from meshlm.pretrained.tokenizer_export import as_tokenizer
from tests import tiny

CASES = Path(__file__).parents[1] / "cases"
CORPUS = [
    x
    for name in ("prompt-boundary/train.txt", "marker-strings/odd.txt")
    for x in (CASES / name).read_text().splitlines()
]
PIECES = [
    *" ".join(CORPUS).split(),
    *[" "] * 40,
    "  ",
    "\t",
    "\n",
    "\x1c",
    "▁",
    "é",
    "猫",
    "<0x41>",
    "</s>",
    "<extra_id_0>",
]


def byte_level(texts):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 300, show_progress=False, special_tokens=["<|endoftext|>"])
    return TokenizersVocabulary(tokenizer.to_str().encode(), eos_id=0)


MAKERS = {
    "bytes": Bytes(extra_ids=1).build,
    "words": Words().build,
    "ranked_words": RankedWords(size=30).build,
    "bpe": SentencePiece(size=330, extra_ids=1).build,
    "unigram": SentencePiece(size=330, model_type="unigram").build,
    "tokenizers": byte_level,
}


@functools.cache
def vocabulary_of(kind):
    return MAKERS[kind](CORPUS)


@functools.cache
def model_of(**options):
    """One model serves every vocabulary, as a pretrained embedding has spare rows."""
    return tiny.language_model(336, num_layers=1, **options)


def predictor(vocabulary, model=None, *, separator=True, **settings):
    model, layout = model or model_of(), tiny.one_device()
    problem = Problem(**{"source": TextFiles(), "sequence_length": 48} | settings)
    vocabularies, weights = (
        Vocabularies(vocabulary, vocabulary, separator=separator),
        tiny.placed_weights(model, layout),
    )
    return Predictor(model, layout, vocabularies, problem, Decoding(max_decode_length=5), weights=weights)


def cut_lines(count):
    """Prompts that end in a word, a space, punctuation and the middle of a word."""
    generator = random.Random(0)
    lines = generator.choices(CORPUS, k=count)
    return [(line[:cut], line[cut:]) for line in lines for cut in [generator.randrange(1, len(line))]]


@pytest.mark.parametrize("kind", MAKERS)
def test_predict_reports_the_score_of_what_it_wrote(kind):
    made, prompts = predictor(vocabulary_of(kind)), ["", *(prompt for prompt, _ in cut_lines(15))]
    found = [best[0] for best in made.stream(prompts, temperature=1.0)]
    for eos in (False, True):
        pairs = [(prompt, each) for prompt, each in zip(prompts, found, strict=True) if each.capped != eos]
        scores = made.score([prompt for prompt, _ in pairs], [each.text for _, each in pairs], eos=eos)
        assert [x.log_probability for x in scores] == pytest.approx(
            [x.log_probability for _, x in pairs], abs=1e-3
        )


@pytest.mark.parametrize("kind", MAKERS)
def test_score_and_evaluation_of_pairs_are_those_of_the_joined_text(kind, tmp_path):
    vocabulary, pairs = vocabulary_of(kind), cut_lines(16)
    (tmp_path / "pairs").write_text("".join(json.dumps({"inputs": a, "targets": b}) + "\n" for a, b in pairs))
    settings = {"source": JsonLinesFiles(), "test_file": str(tmp_path / "pairs"), "sequence_length": 48}
    plain, paired = predictor(vocabulary), predictor(vocabulary, separator=False, **settings)
    dataset = Problem(**settings).dataset("test", paired.vocabularies)
    evaluated = Evaluator(plain.model, tiny.one_device(), dataset, 16)(
        tiny.random_weights(plain.model)
    ).columns
    found = list(paired.score_tokens(*zip(*pairs, strict=True)))
    assert evaluated["log_probability"] == pytest.approx([sum(x.log_probabilities) for x in found], abs=1e-3)
    joined = plain.score_tokens([""] * len(pairs), [a + vocabulary.joiner + b for a, b in pairs])
    for part, whole in zip(found, joined, strict=True):
        assert part.log_probabilities == pytest.approx(whole.log_probabilities[-len(part.ids) :], abs=1e-3)


@pytest.mark.parametrize("kind", [x for x in MAKERS if x != "ranked_words"])
def test_an_exported_tokenizer_gives_the_trained_ids(kind):
    vocabulary, generator = vocabulary_of(kind), random.Random(0)
    exported = tokenizers.Tokenizer.from_str(as_tokenizer(vocabulary, first_id=None, last_id=None).to_str())
    for text in [
        *CORPUS,
        *("".join(generator.choices(PIECES, k=generator.randint(1, 8))) for _ in range(500)),
    ]:
        assert exported.encode(text).ids == vocabulary.encode(text), text


def test_every_token_of_a_long_text_has_half_a_row_before_it():
    made, ids = (
        predictor(IdVocabulary(336), sequence_length=16),
        np.random.default_rng(0).integers(2, 336, 70).tolist(),
    )
    [found] = made.score_tokens([" ".join(map(str, ids[:32]))], [" ".join(map(str, ids[32:]))], eos=False)
    assert (found.ids, found.input_truncated) == (ids[32:], True)
    logits = tiny.logits_function(made.model)
    for place, value in enumerate(found.log_probabilities, 32):
        rows = [[*ids[place - before : place + 1], *[0] * (15 - before)] for before in range(8, 16)]
        table = logits({"targets": rows})[range(8), range(8, 16)]
        possible = table[:, ids[place]] - np.logaddexp.reduce(table, -1)
        assert abs(possible - value).min() < 1e-4


def test_a_prompt_is_cut_to_leave_learned_positions_for_the_output(caplog):
    made = predictor(IdVocabulary(336), model_of(positions="learned"), sequence_length=64)
    for length in (61, 100):
        caplog.clear()
        [output] = made.predict([" ".join(["3"] * length)], temperature=50.0, max_decode_length=500)
        assert len(output.split()) == 32
        assert "leave room for the output in the model's 64 learned positions" in caplog.text
        assert "max_decode_length" not in caplog.text


@pytest.mark.parametrize("beam_size", [1, 2])
def test_a_repetition_penalty_and_stop_strings(beam_size):
    made, prompts = predictor(IdVocabulary(336)), [f"{n} {n + 1} {n + 2}" for n in range(2, 18)]
    options = {"max_decode_length": 12, "beam_size": beam_size}

    def repeats(outputs):
        return sum(
            len(ids) - len(set(ids))
            for a, b in zip(prompts, outputs, strict=True)
            for ids in [f"{a} {b}".split()]
        )

    usual, found = (
        made.predict(prompts, **options),
        [x[0] for x in made.stream(prompts, repetition_penalty=50.0, **options)],
    )
    assert repeats(usual) > 0 == repeats(each.text for each in found)
    assert found[0].log_probability == pytest.approx(
        made.score(prompts[:1], [found[0].text], eos=not found[0].capped)[0][0], abs=1e-3
    )
    stop = " ".join(usual[0].split()[2:4])
    assert made.predict(prompts, stop=[stop], **options) == [each.partition(stop)[0] for each in usual]

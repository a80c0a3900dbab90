import collections
import copy
import dataclasses
import random

import numpy as np
import pytest

from meshlm.data import (
    AttributeFiles,
    Attributes,
    Bytes,
    LabelledTsvFiles,
    Problem,
    PseudoPairs,
    SentenceNoise,
    Vocabularies,
    Words,
)
from meshlm.data.ragged import Ragged
from meshlm.data.randomness import random_bits, random_key
from meshlm.data.vocabularies.vocabulary import WordVocabulary
from meshlm.errors import UserError

CLEAN = "it was good\tpositive\nit was bad\tnegative\nvery good\tpositive\nso bad\tnegative\n"


def problem_of(tmp_path, text, attributes=None, **options):
    path = tmp_path / "train.tsv"
    path.write_bytes(text.encode())
    defaults = {"source": LabelledTsvFiles(), "vocabulary": Words(), "sequence_length": 12}
    return Problem(train_file=str(path), attributes=Attributes(**attributes or {}), **defaults | options)


def sentences(problem, epoch=0, key="targets"):
    """Each sentence of an epoch as (example, attribute, text)."""
    vocabularies = problem.build_vocabularies()
    for batch in problem.dataset("train", vocabularies).training_batches(4, 0).epoch(epoch):
        for row, segments in enumerate(batch["targets_segmentation"]):
            for segment in range(1, segments.max() + 1):
                example, attribute = (
                    batch[f"targets_{x}"][row][segments == segment][0] for x in ("example", "attribute")
                )
                ids = batch[key][row][batch[f"{key}_segmentation"][row] == segment]
                yield example, vocabularies.attributes[attribute], vocabularies.targets.decode(ids)


@pytest.mark.parametrize(
    "saved",
    ["\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.rstrip(), CLEAN.replace("\n", " \t\n\t\t\n")],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    expected = [(number, *reversed(line.split("\t"))) for number, line in enumerate(CLEAN.splitlines())]
    assert sorted(sentences(problem_of(tmp_path, saved))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "no label\n", "line 5: no tab in 'no label'"),
        (CLEAN + "no label\t \n", "line 5: .* has no attribute"),
        (CLEAN + "\tpositive\n", "line 5: .* has no text"),
        (CLEAN + "a\ttab\tpositive\n", "line 5: 3 columns"),
        (CLEAN + "fine\tPositive\n", "line 5: .* letter case from 'positive' .*line 1"),
        (CLEAN * 3 + "fine\tpostive\n", "line 13: no other line has the attribute 'postive'"),
        ('"fine"\t"positive"\n' + CLEAN, "line 1: .* is in quotes"),
        ("Reviews\t\n" + CLEAN, "line 1: .* looks like a title"),
        ("review\tverdict\n" + CLEAN * 3, "line 1: .* looks like a header"),
        ("\ngood\tpositive\nfine\tpositive\n", "line 2, and every example after it, has the attribute"),
        ("".join(f"positive\tsentence {n}\n" for n in range(2000)), "line 1001: .* Put the text first"),
    ],
)
def test_a_mislabelled_file_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(UserError, match=f"train.tsv, {message}"):
        problem_of(tmp_path, text).build_vocabularies()


def test_an_attribute_that_training_lacks_is_refused_with_its_line(tmp_path):
    (tmp_path / "valid.tsv").write_text("good\tpositive\nso so\tneutral\n")
    problem = problem_of(tmp_path, CLEAN, validation_file=str(tmp_path / "valid.tsv"))
    with pytest.raises(UserError, match=r"valid.tsv, line 2: .*'neutral'.* are 'negative', 'positive'"):
        problem.dataset("validation", problem.build_vocabularies())


def test_an_attribute_in_another_letter_case_than_in_training_is_named(tmp_path):
    (tmp_path / "valid.tsv").write_text("good\tPOS\nbad\tneg\n")
    problem = problem_of(tmp_path, "good\tPOS\nbad\tNEG\n", validation_file=str(tmp_path / "valid.tsv"))
    with pytest.raises(UserError, match=r"valid.tsv, line 2: .*'neg' differs only in letter case from 'NEG'"):
        problem.dataset("validation", problem.build_vocabularies())


def test_a_header_in_every_file_does_not_become_an_attribute(write, tmp_path):
    for name in "abc":
        write(f"{name}.tsv", "the review\tverdict\n" + CLEAN)
    problem = dataclasses.replace(problem_of(tmp_path, CLEAN), train_file=f"{tmp_path}/?.tsv")
    with pytest.raises(UserError, match=r"a.tsv, line 1: only first lines have the attribute 'verdict'"):
        problem.build_vocabularies()


def test_relabelling_is_never_served_from_the_old_cache(tmp_path):
    def fingerprint(text):
        problem = problem_of(tmp_path, text)
        return problem.dataset("train", problem.build_vocabularies()).fingerprint

    assert fingerprint(CLEAN) != fingerprint(CLEAN.replace("so bad\tnegative", "so bad\tpositive"))


def test_a_stand_in_is_read_only_while_the_file_is_missing(tmp_path):
    problem = Problem(
        source=AttributeFiles(attributes={".0": "no", ".1": "yes"}),
        attributes=Attributes(),
        data_dir=str(tmp_path),
        train_file="full",
        stand_ins={"full": "part"},
    )
    for stem in ("part", "full"):
        for suffix in (".0", ".1"):
            (tmp_path / f"{stem}{suffix}").write_text(f"{stem}{suffix}\n\n")
        found = [(each.targets[0], each.attribute) for each in copy.copy(problem).examples("train")]
        assert found == [(f"{stem}.0", "no"), (f"{stem}.1", "yes")]


def test_unbalanced_attributes_are_reported_and_can_be_balanced(tmp_path):
    text = "".join(f"w{n}\t{'rare' if n < 7 else 'common'}\n" for n in range(37))
    problem = problem_of(tmp_path, text)
    (warning,) = problem.dataset("train", problem.build_vocabularies()).warnings()
    assert "common 30 (81%), rare 7 (19%)" in warning
    assert sorted(example for example, _, _ in sentences(problem)) == list(range(37))

    balanced = dataclasses.replace(problem, attributes=Attributes(balance=True))
    epochs = [collections.Counter(example for example, _, _ in sentences(balanced, n)) for n in range(4)]
    for counts in epochs:
        assert sorted(counts[n] for n in range(7)) == [4] * 5 + [5] * 2
        assert all(counts[n] == 1 for n in range(7, 37))
    assert any(counts != epochs[0] for counts in epochs)


def test_control_codes_come_first_and_have_no_weight(tmp_path):
    codes = {"control_codes": {"positive": "P", "negative": "NEG"}}
    text = "ab\tpositive\nc\tnegative\n0123456789\tpositive\n"
    problem = problem_of(tmp_path, text, codes, vocabulary=Bytes(), sequence_length=10)
    dataset = problem.dataset("train", problem.build_vocabularies())
    (batch,) = dataset.evaluation_batches(2)

    def ids(text):
        return [1 if letter == "$" else 0 if letter == "_" else ord(letter) + 2 for letter in text]

    assert batch["codeprefixedtargets"].tolist() == [ids("Pab$NEGc$_"), ids("P012345$__")]
    assert batch["targets"].tolist() == [ids("ab$c$_____"), ids("012345$___")]
    first = {key.removeprefix("codeprefixedtargets_"): value[0].tolist() for key, value in batch.items()}
    assert first["segmentation"] == first["subsegmentation"] == [1, 1, 1, 1, 2, 2, 2, 2, 2, 0]
    assert first["position"] == [0, 1, 2, 3, 0, 1, 2, 3, 4, 0]
    assert first["weights"] == [0, 1, 1, 1, 0, 0, 0, 1, 1, 0]
    assert first["attribute"] == [1, 1, 1, 1, 0, 0, 0, 0, 0, -1]
    assert first["rewrite_targets"][:2] == [ids("NEG_"), ids("P___")]
    assert any("1 targets are truncated, losing 4 tokens" in line for line in dataset.warnings())


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        ("style", "same ids"),
        ({"positive": "p"}, "no code for 'negative'"),
        ({"nice": "n"}, "'nice' is unknown"),
    ],
)
def test_control_codes_must_tell_the_attributes_apart(tmp_path, codes, message):
    problem = problem_of(tmp_path, CLEAN, {"control_codes": codes})
    with pytest.raises(UserError, match=message):
        problem.dataset("train", problem.build_vocabularies())


def test_every_other_attribute_is_a_target_and_never_the_own(tmp_path):
    problem = problem_of(tmp_path, "".join(f"w\t{'abc'[n % 3]}\n" for n in range(300)), rows="padded")
    (batch,) = problem.dataset("train", problem.build_vocabularies()).training_batches(300, 0).epoch(0)
    pairs = collections.Counter(
        zip(batch["targets_attribute"][:, 0], batch["rewrite_targets_attribute"][:, 0, 0], strict=True)
    )
    assert sorted(pairs) == [(a, b) for a in range(3) for b in range(3) if a != b]
    assert min(pairs.values()) > 35


def test_attribute_names_are_part_of_a_saved_vocabulary(tmp_path):
    vocabularies = problem_of(tmp_path, CLEAN).build_vocabularies()
    vocabularies.save(tmp_path / "saved")
    assert Vocabularies.load(tmp_path / "saved") == vocabularies
    assert dataclasses.replace(vocabularies, attributes=("a", "b")).fingerprint != vocabularies.fingerprint


def noised(**options):
    """2,000 copies of the tokens 3 to 22, under a vocabulary so large that a replacement is another token."""
    vocabulary = WordVocabulary(f"w{n}" for n in range(20_000))
    texts = Ragged.from_lists([list(range(3, 23))] * 2000)
    values, lengths = SentenceNoise(**options)(texts, random_bits(random_key(0), np.arange(2000)), vocabulary)
    return np.split(values, np.cumsum(lengths)[:-1])


def test_each_kind_of_noise_has_its_share():
    tokens = np.concatenate(noised(mask=0.1, drop=0.2, replace=0.3))
    shares = np.array([(tokens == 2).sum(), 40_000 - len(tokens), (tokens > 22).sum()]) / 40_000
    np.testing.assert_allclose(shares, [0.1, 0.2, 0.3], atol=0.01)
    assert 1 not in tokens


@pytest.mark.parametrize("distance", [0, 1, 3])
def test_shuffling_moves_a_token_up_to_its_distance(distance):
    rows = np.stack(noised(shuffle=distance))
    assert (np.sort(rows) == np.arange(3, 23)).all()
    assert np.abs(rows - np.arange(3, 23)).max() == distance


def test_a_pseudo_pair_swaps_markers_for_those_that_fit_the_same_place(tmp_path):
    generator = random.Random(0)
    opposites = {"soup was": ("cold", "tasty"), "staff were": ("very rude", "kind")}
    lines, expected = [], {}
    for number in range(200):
        (subject, words), day = (
            generator.choice(list(opposites.items())),
            generator.choice(["today", "again"]),
        )
        lines.append(f"the {subject} {words[number % 2]} {day}\t{('negative', 'positive')[number % 2]}\n")
        expected[number] = f"the {subject} {words[1 - number % 2]} {day}"
    problem = problem_of(tmp_path, "".join(lines), {"pseudo_pairs": PseudoPairs(share=1.0)})
    assert {example: text for example, _, text in sentences(problem, key="inputs")} == expected

    half = dataclasses.replace(problem, attributes=Attributes(pseudo_pairs=PseudoPairs(share=0.5)))
    assert 80 < sum(text == expected[example] for example, _, text in sentences(half, key="inputs")) < 120


def test_noise_depends_on_the_epoch_and_the_example_and_not_on_packing(tmp_path):
    problem = problem_of(tmp_path, CLEAN * 10, {"noise": SentenceNoise(mask=0.3, drop=0.2, shuffle=1)})
    packed = sorted(sentences(problem, key="inputs"))
    assert packed == sorted(sentences(dataclasses.replace(problem, rows="padded"), key="inputs"))
    assert packed != sorted(sentences(problem, epoch=1, key="inputs"))


CLEAR_AND_UNCLEAR = "so good\tpositive\nso bad\tnegative\n" * 45 + "so so\tpositive\nso so\tnegative\n" * 15


def test_unclear_sentences_are_left_out_of_training_and_counted(tmp_path):
    problem = problem_of(
        tmp_path, CLEAR_AND_UNCLEAR, {"skip_unclear": 0.25}, validation_file=str(tmp_path / "train.tsv")
    )
    assert sorted(example for example, _, _ in sentences(problem)) == list(range(90))
    train, validation = (problem.dataset(x, problem.build_vocabularies()) for x in ("train", "validation"))
    assert "30 unclear sentences are left out" in train.warnings()[0]
    assert {n for batch in validation.evaluation_batches(8) for n in batch["targets_example"].flat} >= set(
        range(120)
    )


@pytest.mark.parametrize("key", ["targets", "codeprefixedtargets"])
def test_emphasis_weighs_a_marker_by_its_salience(tmp_path, key):
    options = {"emphasis": 0.5, "control_codes": None if key == "targets" else "{attribute}"}
    problem = problem_of(
        tmp_path, "so good\tpositive\nso bad\tnegative\n" * 30, options, rows="padded", shuffle=False
    )
    batch = next(problem.dataset("train", problem.build_vocabularies()).training_batches(1, 0).epoch(0))
    weights = batch[f"{key}_weights"][batch[f"{key}_segmentation"] > 0]
    np.testing.assert_allclose(weights, [0] * (key != "targets") + [1, ((30 + 2) / (0 + 2)) ** 0.5, 1])


def test_a_word_that_a_small_attribute_merely_lacks_is_no_marker(tmp_path):
    text = "so bad\trare\n" * 50 + "so good\tcommon\n" * 930 + "so tacos\tcommon\n" * 20
    problem = problem_of(tmp_path, text, {"pseudo_pairs": PseudoPairs(salience=3.0)})
    warnings = problem.dataset("train", problem.build_vocabularies()).warnings()
    assert "few tokens mark the attributes ('common': 1, 'rare': 1)" in warnings[-1]

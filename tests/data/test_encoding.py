"""Markers, and what a vocabulary loses of a text."""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from meshlm.data import JsonLinesFiles, Problem, TsvFiles, Vocabularies
from meshlm.data.vocabularies.subwords import TokenizersVocabulary
from meshlm.errors import UserError

CASES = Path(__file__).parents[1] / "cases"


@pytest.fixture(scope="module")
def like_t5():
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFKC(), decoders.Metaspace()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", "</s>", "<unk>", "<s>", "<sep>"], show_progress=False
    )
    tokenizer.train_from_iterator(["".join(map(chr, range(32, 127))) + "\u2044"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    vocabulary = TokenizersVocabulary(tokenizer.to_str().encode(), eos_id=1)
    return Vocabularies(vocabulary, vocabulary)


def dataset(vocabularies, path, source=None):
    return Problem(source=source or TsvFiles(), train_file=str(path)).dataset("train", vocabularies)


def test_outputs_keep_every_token_but_padding_bos_and_eos(like_t5):
    for line in (CASES / "added-token/pairs.tsv").read_text().splitlines():
        target = line.partition("\t")[2]
        assert like_t5.targets.decode([3, *like_t5.targets.encode(target), 1, 0]) == target


def test_a_written_eos_is_the_eos(like_t5, tmp_path):
    (tmp_path / "bare").write_text("a dog\tein Hund\n")
    (tmp_path / "marked").write_text("a dog </s>\tein Hund</s> \n")
    assert (
        dataset(like_t5, tmp_path / "marked").fingerprint == dataset(like_t5, tmp_path / "bare").fingerprint
    )
    assert Problem().encoder(like_t5).ended("ein Hund </s>") == "ein Hund"


def test_what_does_not_survive_is_counted_with_an_example(like_t5):
    path = CASES / "lost-white-space/pairs.jsonl"
    targets = [json.loads(line)["targets"] for line in path.read_text().splitlines()]
    lost = sum(like_t5.targets.decode(like_t5.targets.encode(each)) != each for each in targets)
    [warning] = dataset(like_t5, path, JsonLinesFiles()).warnings()
    assert f"{lost} targets do not survive" in warning and lost >= 3
    assert r"'eggs\nflour\nmilk and honey' becomes 'eggs flour milk and honey'" in warning


def test_text_that_is_mostly_unknown_is_refused_by_its_characters(like_t5):
    path = CASES / "chinese-targets/zh.tsv"
    characters = sum(len(line.partition("\t")[2]) for line in path.read_text().splitlines())
    with pytest.raises(UserError, match=f"{characters} of {characters} characters of the targets"):
        dataset(like_t5, path)

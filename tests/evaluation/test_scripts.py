"""Metrics on text in any script."""

from pathlib import Path

import pytest
import sacrebleu
from rouge_score import rouge_scorer

from meshlm.evaluation import Bleu, Rouge

CHINESE = [
    x.partition("\t")[2]
    for x in (Path(__file__).parents[1] / "cases/chinese-targets/zh.tsv").read_text().splitlines()
]
GERMAN = [
    "Der Zug hat heute Verspätung.",
    "Sie kaufte drei rote Äpfel in 北京, und ging.",
    "Wir gehen am Fluss entlang.",
]
OTHERS = {
    "ja": ["今日は電車が遅れています。", "彼女は赤いりんごを三つ買いました。"],
    "ko": ["오늘 기차가 늦습니다", "그녀는 사과를 샀다"],
    "th": ["วันนี้รถไฟมาสาย", "เธอซื้อแอปเปิลสามผล"],
}


@pytest.mark.parametrize(("language", "references"), [("zh", CHINESE), ("de", GERMAN)])
def test_bleu_is_sacrebleus_with_its_own_choice_of_tokenizer(language, references):
    outputs, theirs = [each[3:] for each in references], sacrebleu.BLEU(trg_lang=language)
    expected = theirs.corpus_score(outputs, [references]).score
    found = Bleu()(outputs, [[each] for each in references]).overall
    assert found == {"bleu": expected, "bleu_signature": str(theirs.get_signature())} and 20 < expected < 100


@pytest.mark.parametrize("texts", [CHINESE[:2], *OTHERS.values()], ids=["zh", *OTHERS])
def test_bleu_and_rouge_tell_right_from_wrong(texts):
    for metric, name in ((Bleu(), "bleu"), (Rouge(), "rougeL")):
        right, near, wrong = (
            metric(outputs, [[each] for each in texts]).overall[name]
            for outputs in (texts, [each[1:] for each in texts], texts[::-1])
        )
        assert right == pytest.approx(100) and 100 > near > 50 > wrong


@pytest.mark.parametrize(
    ("output", "reference", "expected"),
    [("Кошка съела 3 рыбы", "Мост закрыли на 3 дня", 200 / 9), ("schön Bär", "schün Bör", 0)],
)
def test_rouge_counts_words_of_any_script(output, reference, expected):
    assert Rouge()([output], [[reference]]).overall["rouge1"] == pytest.approx(expected)


@pytest.mark.parametrize("stem", [False, True])
def test_rouge_of_english_is_rouge_scores(stem):
    output, reference = "The dogs' owner_1 isn't running 3.5km -- home!", "A dog’s owner runs home, 3 km."
    expected = rouge_scorer.RougeScorer(Rouge.names, use_stemmer=stem).score(reference, output)
    assert Rouge(stem=stem)([output], [[reference]]).overall == {
        k: 100 * x.fmeasure for k, x in expected.items()
    }

#!/usr/bin/env python
"""Prints a table of docs/transfer.md: rewrites under a judge that has no part in any run.

Needs the `peers` extra. The judge is a logistic regression on TF-IDF, fitted on the training split.
"""

import argparse
import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import sacrebleu
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline

import meshlm
from meshlm.data import Example, read_lines
from meshlm.data.transfer.words import plain
from meshlm.run.opening import open_run
from meshlm.run.settings import Settings

_DELETED_ABOVE = 4
_PUBLISHED = {
    "Cross-alignment (Shen et al. 2017)": "cross-alignment",
    "Delete-Retrieve (Li et al. 2018)": "delete-retrieve",
    "Unsupervised translation (Zhang et al. 2018)": "unsupervised-mt",
    "DualRL (Luo et al. 2019)": "dualrl",
    "Style Transformer (Dai et al. 2019)": "style-transformer",
    "NAST (Huang et al. 2021)": "nast",
}

Texts = Sequence[str]


@dataclasses.dataclass
class Contest:
    """A split's judge, the right rewrites of each sentence, and other systems' rewrites."""

    judge: Pipeline
    references: Sequence[Texts]
    systems: dict[str, Texts]


def _fitted(train: Sequence[Example], words: TfidfVectorizer, regression: LogisticRegression) -> Pipeline:
    return make_pipeline(words, regression).fit([x.targets[0] for x in train], [x.attribute for x in train])


def yelp(train: Sequence[Example], examples: Sequence[Example], data: Path, split: str) -> Contest:
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\S+", min_df=2)
    judge = _fitted(train, words, LogisticRegression(C=10, solver="liblinear"))
    if split != "test":
        return Contest(judge, [], {})

    def references(number: int) -> list[str]:
        # One line of reference2.0 is not UTF-8 as published.
        paths = (data / f"multi-reference/reference{number}{suffix}" for suffix in (".0", ".1"))
        return list(itertools.chain(*(path.read_text("utf-8", "replace").splitlines() for path in paths)))

    systems: dict[str, Texts] = {
        name: [
            line for suffix in (".0", ".1") for line in read_lines(data / f"published-outputs/{stem}{suffix}")
        ]
        for name, stem in _PUBLISHED.items()
    }
    return Contest(judge, list(zip(*map(references, range(4)), strict=True)), systems)


def paradetox(train: Sequence[Example], examples: Sequence[Example], data: Path, split: str) -> Contest:
    judge = _fitted(train, TfidfVectorizer(), LogisticRegression(C=10, max_iter=1000))
    rude = set(judge[0].get_feature_names_out()[judge[1].coef_[0] > _DELETED_ABOVE])
    left = [" ".join(word for word in x.targets[0].split() if word.lower() not in rude) for x in examples]
    name = f"Deleting the words that the judge weighs above {_DELETED_ABOVE}"
    return Contest(judge, [x.references for x in examples], {name: left})


def _bleu(rewrites: Texts, references: Sequence[Texts]) -> float:
    streams = list(itertools.zip_longest(*references))
    return float(sacrebleu.corpus_bleu(rewrites, streams, lowercase=True, force=True).score)


def _columns(
    contest: Contest, sources: Texts, wanted: Texts, language_model: str | None
) -> Callable[[Texts], dict[str, float]]:
    model = meshlm.load(language_model) if language_model else None

    def perplexity(texts: Texts) -> float:
        assert model is not None
        log_probabilities, tokens = zip(*model.score([""] * len(texts), texts), strict=True)
        return math.exp(-sum(log_probabilities) / sum(tokens))

    def scores(rewrites: Texts) -> dict[str, float]:
        found = {"Accuracy": 100 * float(np.mean(contest.judge.predict(rewrites) == wanted))}
        if contest.references:
            found["BLEU"] = _bleu(rewrites, contest.references)
            found["Geometric mean"] = math.sqrt(found["Accuracy"] * found["BLEU"])
        found["BLEU against the input"] = _bleu(rewrites, [[each] for each in sources])
        if model:
            found["Perplexity"] = perplexity(rewrites)
            found["Perplexity, typed alike"] = perplexity(list(map(plain, rewrites)))
        return found

    return scores


def _cell(values: Sequence[float]) -> str:
    digits = 0 if min(values) > 100 else 1
    spread = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{spread}"


def main() -> None:
    contests = {"paradetox": paradetox, "yelp": yelp}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", choices=contests)
    parser.add_argument("--data_dir", type=Path, required=True, help="the folder with paradetox/ or yelp/")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--language_model", help="a model folder, for the perplexity of the rewrites")
    parser.add_argument(
        "--runs",
        nargs="+",
        action="append",
        default=[],
        help="a row's name, and the model folder of each seed",
    )
    flags = parser.parse_args()
    data = flags.data_dir / flags.corpus

    settings = Settings(gin_files=[f"gin/runs/{flags.corpus}.gin"], gin_params=[f"data_dir = {str(data)!r}"])
    problem = open_run(settings).experiment.problem
    train, examples = (list(problem.examples(split)) for split in ("train", flags.split))
    sources, names = [each.targets[0] for each in examples], problem.attribute_names()
    wanted = [names[1 - names.index(each.attribute)] for each in examples]
    contest = contests[flags.corpus](train, examples, data, flags.split)

    rows = {"Copying the input": [sources]} | {name: [texts] for name, texts in contest.systems.items()}
    for name, *folders in flags.runs:
        rows[name] = [meshlm.load(each).predict(sources, target_attribute=wanted) for each in folders]
    scores = _columns(contest, sources, wanted, flags.language_model)
    for number, (name, seeds) in enumerate(rows.items()):
        found = list(map(scores, seeds))
        if number == 0:
            print(f"| System | {' | '.join(found[0])} |\n{'|---' * (len(found[0]) + 1)}|")
        print(f"| {name} | {' | '.join(_cell([each[key] for each in found]) for key in found[0])} |")


if __name__ == "__main__":
    main()

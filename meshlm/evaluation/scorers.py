"""Judges rewrites to another attribute: did the attribute change, is the text fluent, is the content kept."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from meshlm.data import Vocabulary
from meshlm.data.transfer.names import attribute_number
from meshlm.data.transfer.words import plain
from meshlm.decoding import Predictor
from meshlm.errors import UserError
from meshlm.evaluation.metrics import BASELINES, Bleu, References, Scores, perplexity

# Arora et al.'s constant: a token that is this share of the text counts half.
_COMMON = 1e-3


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A model that maps a text to the name of its attribute. It picks the likeliest of `attributes`.

    Attributes:
        reads_words: whether it was trained on texts without their capitals and spacing.
    """

    predictor: Predictor
    attributes: Sequence[str]
    reads_words: bool = False

    def __post_init__(self) -> None:
        if not self.predictor.paired:
            raise UserError(
                "The classifier must map inputs to targets, and this one is a plain language model."
            )
        if len(self.attributes) < 2:
            raise UserError("The classifier needs the names of all attributes. Set Scorers.attributes.")

    def __call__(self, texts: Sequence[str], wanted: Sequence[str]) -> list[bool]:
        """Whether each text has the attribute that is wanted of it."""
        numbers = [attribute_number(name, self.attributes) for name in wanted]
        return (self.log_probabilities(texts).argmax(0) == numbers).tolist()

    def log_probabilities(self, texts: Sequence[str]) -> np.ndarray:
        """[attributes, texts]."""
        places: dict[str, int] = {}
        order = [places.setdefault(plain(x) if self.reads_words else x, len(places)) for x in texts]
        found = (self.predictor.score(list(places), [name] * len(places)) for name in self.attributes)
        scores = np.array([[each.log_probability for each in row] for row in found])[:, order]
        return scores - np.logaddexp.reduce(scores)


@dataclasses.dataclass(frozen=True)
class TokenVectors:
    """Embeds a text as a mean of its tokens' vectors, in which common tokens count less (Arora et al. 2017).

    Attributes:
        table: [vocabulary, size], a model's embeddings.
    """

    vocabulary: Vocabulary
    table: np.ndarray

    def __call__(self, sources: Sequence[str], outputs: Sequence[str]) -> list[float]:
        """The cosine of each pair. The sources alone say which tokens are common, and where the centre is."""
        encoded = [[self.vocabulary.encode(text) for text in texts] for texts in (sources, outputs)]
        counts = np.bincount([token for ids in encoded[0] for token in ids], minlength=len(self.table))
        shares = counts / max(1, counts.sum())
        weights, centre = _COMMON / (_COMMON + shares), shares @ self.table
        cosines = []
        for pair in zip(*encoded, strict=True):
            first, second = (weights[ids] @ (self.table[ids] - centre) for ids in pair)
            cosines.append(float(first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-30)))
        return cosines


@dataclasses.dataclass(frozen=True, kw_only=True)
class Judge:
    """Scores any system's rewrites. A score whose scorer is None is left out. BLEU is lower-cased.

    Attributes:
        classifier: from texts and the attributes wanted of them, to whether each has it.
        language_model: gives fluency.
        similarity: from sources and rewrites to a cosine for each pair.
        deletion: from texts and the attributes wanted of them, to a baseline's rewrites.
    """

    classifier: Callable[[Sequence[str], Sequence[str]], Sequence[bool]] | None = None
    language_model: Predictor | None = None
    similarity: Callable[[Sequence[str], Sequence[str]], Sequence[float]] | None = None
    deletion: Callable[[Sequence[str], Sequence[str]], Sequence[str]] | None = None

    def __post_init__(self) -> None:
        if self.language_model and self.language_model.paired:
            raise UserError(
                "The scorer of fluency must be a plain language model, and this one takes inputs."
            )

    def names(self, *, references: bool) -> list[str]:
        """The scores that it gives."""
        classifies, fluency, similarity = (
            x is not None for x in (self.classifier, self.language_model, self.similarity)
        )
        given = {
            "transfer_accuracy": classifies,
            "self_bleu": True,
            "bleu": references,
            "similarity": similarity,
            "fluency_perplexity": fluency,
            "copy_rate": True,
            "geomean_self_bleu": classifies,
            "geomean_bleu": classifies and references,
            "geomean_all": classifies and fluency and similarity,
        }
        return [name for name, present in given.items() if present]

    def baselines(self, sources: Sequence[str], attributes: Sequence[str]) -> dict[str, Sequence[str]]:
        """The rewrites of each baseline, by its name in `BASELINES`."""
        return {"copying": sources} | (
            {"deletion": self.deletion(sources, attributes)} if self.deletion else {}
        )

    def __call__(
        self,
        sources: Sequence[str],
        rewrites: Sequence[str],
        attributes: Sequence[str],
        references: References | None = None,
    ) -> Scores:
        """Scores rewrites of `sources` that were to have `attributes`."""
        bleu = Bleu(lowercase=True)
        to_sources = bleu(rewrites, [[text] for text in sources])
        values: dict[str, float] = collections.defaultdict(float, self_bleu=float(to_sources.overall["bleu"]))
        signature = to_sources.overall["bleu_signature"]
        columns = {"self_bleu": to_sources.per_example["bleu"]}
        if references:
            scores = bleu(rewrites, references)
            values["bleu"], signature = float(scores.overall["bleu"]), scores.overall["bleu_signature"]
            columns |= scores.per_example

        means = {"copy_rate": [float(a.split() == b.split()) for a, b in zip(sources, rewrites, strict=True)]}
        if self.classifier:
            means["transfer_accuracy"] = [100.0 * right for right in self.classifier(rewrites, attributes)]
        if self.similarity:
            means["similarity"] = list(self.similarity(sources, rewrites))
        values |= {name: statistics.fmean(each) for name, each in means.items()}
        if self.language_model:
            log_probabilities, tokens = zip(
                *self.language_model.score([""] * len(rewrites), rewrites), strict=True
            )
            values["fluency_perplexity"] = perplexity(-sum(log_probabilities) / max(1, sum(tokens)))
            columns |= {"fluency_log_probability": list(log_probabilities), "fluency_tokens": list(tokens)}

        accuracy = values["transfer_accuracy"]
        values["geomean_self_bleu"] = math.sqrt(accuracy * values["self_bleu"])
        values["geomean_bleu"] = math.sqrt(accuracy * values["bleu"])
        product = accuracy / 100 * max(0.0, values["similarity"]) / max(1.0, values["fluency_perplexity"])
        values["geomean_all"] = 100 * math.cbrt(product)
        overall = {name: values[name] for name in self.names(references=bool(references))}
        return Scores({**overall, "bleu_signature": signature}, columns | means)


def beside_baselines(scores: Scores, baselines: Mapping[str, Scores]) -> dict[str, float | str]:
    """The scores, and each baseline's under its prefix."""
    found = dict(scores.overall)
    for kind, theirs in baselines.items():
        found |= {BASELINES[kind] + name: x for name, x in theirs.overall.items() if not isinstance(x, str)}
    return found

"""Evaluation of a whole split."""

import copy
import dataclasses
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from meshlm.data import Column, Dataset, Example
from meshlm.data.raw_text import Sizes
from meshlm.decoding import Decoding, Predictor
from meshlm.decoding.scoring import TokenResults, score_tokens
from meshlm.errors import UserError
from meshlm.evaluation.bits import count_bits
from meshlm.evaluation.metrics import BASELINES, Bleu, Metric, perplexity, score_outputs
from meshlm.features import Features
from meshlm.layers import Weights, with_weights
from meshlm.mesh import Layout
from meshlm.mesh.hosts import fetch, on_chief
from meshlm.models import Model
from meshlm.objectives import Mean, Objective, Step, run_objective
from meshlm.objectives.objective import loss_name, pooled

RESERVED = ("loss", "perplexity", "tokens", "examples", "step", "split", "epoch", "capped_outputs", "stride")
"""No other metric may replace these, which compare runs and choose checkpoints."""
_NUMBERS = ("targets_example", "codeprefixedtargets_example")
_LAST_STEP = 2**30  # The same in every validation, so that their results compare.


def describe_metrics(metrics: Mapping[str, Any]) -> str:
    """The numbers among the metrics on a line for each named set, and beside any baselines."""
    lines: dict[str, list[str]] = {}
    for name, x in metrics.items():
        if not isinstance(x, str) and not name.startswith("baseline_"):
            theirs = [
                f"{kind} {metrics[y + name]:.3g}" for kind, y in BASELINES.items() if y + name in metrics
            ]
            baseline = f" ({', '.join(theirs)})" if theirs else ""
            shown = f"{name} {x:,}" if isinstance(x, int) else f"{name} {x:.5g}{baseline}"
            lines.setdefault(name.rpartition("/")[0], []).append(shown)
    return "\n  ".join(map("  ".join, lines.values()))


class Tally:
    """Sums for each example of a split, and of the objective's metrics, in float64."""

    def __init__(self, num_examples: int) -> None:
        self.log_probability, self.correct, self.tokens = np.zeros((3, num_examples))
        self._means: list[tuple[int, dict[str, Mean]]] = []  # Each batch's, with one of its examples.

    @property
    def means(self) -> dict[str, Mean]:
        return pooled(means for _, means in self._means)

    def add(self, results: TokenResults, means: dict[str, Mean]) -> None:
        results, means = fetch((results, means))
        self._means.append((int(results.example.max()), jax.tree.map(float, means)))
        scored = results.weight > 0
        example = results.example[scored]
        np.add.at(self.log_probability, example, results.log_probability[scored].astype(np.float64))
        np.add.at(self.correct, example, results.correct[scored].astype(np.float64))
        np.add.at(self.tokens, example, 1.0)

    def part(self, span: slice) -> "Tally":
        """That of some examples, which shared no batch with others."""
        part = copy.copy(self)
        part.log_probability, part.correct = self.log_probability[span], self.correct[span]
        part.tokens, part._means = (
            self.tokens[span],
            [x for x in self._means if span.start <= x[0] < span.stop],
        )
        return part


def likelihood_metrics(tally: Tally) -> dict[str, Any]:
    """With the objective's metrics."""
    tokens = int(tally.tokens.sum())
    loss = -float(tally.log_probability.sum()) / tokens if tokens else math.nan
    metrics = {
        "loss": loss,
        "perplexity": perplexity(loss),
        "accuracy": float(tally.correct.sum()) / max(tokens, 1),
        "tokens": tokens,
        "examples": int(np.count_nonzero(tally.tokens)),
    }
    return metrics | {name: x.total / x.weight if x.weight else math.nan for name, x in tally.means.items()}


@dataclasses.dataclass(frozen=True)
class Results:
    """The metrics of a split, columns with a value for each example, and the fingerprint of its data.

    Each of the harness's `tasks` that ran with it has examples of its own.
    """

    metrics: dict[str, Any]
    columns: dict[str, Sequence[Any]]
    data: str | None = None
    tasks: Mapping[str, "Results"] = dataclasses.field(default_factory=dict)

    def per_example(self) -> Iterator[dict[str, Any]]:
        for number, values in enumerate(zip(*self.columns.values(), strict=True)):
            yield {"example": number, **dict(zip(self.columns, values, strict=True))}


class OutputEvaluation(Protocol):
    """Decodes a split with some weights, and scores the outputs. It may have a `default_metric`."""

    @property
    def predictor(self) -> Predictor: ...

    @property
    def metric_names(self) -> list[str]: ...

    def settings(self, metric: str) -> object:
        """What one of its metrics depends on besides the outputs and the split's tokens."""

    def __call__(self, weights: Weights) -> Results: ...


class Benchmarks(Protocol):
    """Evaluates tasks that bring their own data. Their metrics are named `task/metric`."""

    higher_is_better: dict[str, bool]
    fingerprints: dict[str, str]

    def __call__(self, weights: Weights) -> dict[str, Results]: ...


@dataclasses.dataclass(frozen=True)
class TextEvaluation:
    """What it takes to decode a split and compare the outputs with its references.

    The model is given those of the source's `columns` that have one value for each example.
    """

    predictor: Predictor
    examples: Sequence[Example]
    metrics: Sequence[Metric]
    columns: Mapping[str, Column] = dataclasses.field(default_factory=dict)

    @property
    def metric_names(self) -> list[str]:
        return [name for metric in self.metrics for name in metric.names]

    def settings(self, metric: str) -> object:
        (owner, *_) = (each for each in self.metrics if metric in each.names)
        owner = owner.for_script_of(self._references) if isinstance(owner, Bleu) else owner
        return owner if dataclasses.is_dataclass(owner) else type(owner).__name__

    @property
    def _references(self) -> list[tuple[str, ...]]:
        return [tuple(map(self.predictor.encoder.ended, each.targets)) for each in self.examples]

    def __call__(self, weights: Weights) -> Results:
        inputs, references = [each.inputs or "" for each in self.examples], self._references
        known = [name for name, x in self.columns.items() if x.per == "example" and name != "weights"]
        given = [{name: each.columns[name] for name in known} for each in self.examples]
        with self.predictor.using(weights):
            found = [
                best[0] for best in self.predictor.stream(inputs, columns=given, scored=False, reported=True)
            ]
        outputs = [each.text for each in found]
        metrics, per_example = score_outputs(self.metrics, outputs, references)
        columns: dict[str, Sequence[Any]] = {"input": inputs, "output": outputs, "references": references}
        return Results(
            metrics | {"capped_outputs": sum(each.capped for each in found)}, columns | per_example
        )


@dataclasses.dataclass(frozen=True, repr=False)
class _StoredDecoding:
    """The settings that decide outputs, as checkpoints store them.

    Those after `batch_size` count only when they are set, so that a new one leaves the best checkpoint best.
    """

    decoding: Decoding

    def __repr__(self) -> str:
        values, defaults = vars(self.decoding) | {"batch_size": 1}, vars(Decoding())
        later = list(values)[list(values).index("batch_size") + 1 :]
        shown = (f"{name}={x!r}" for name, x in values.items() if name not in later or x != defaults[name])
        return f"Decoding({', '.join(shown)})"


class Evaluator:
    """Measures the plain negative log-likelihood of every token of a split, and any metrics of text.

    Attributes:
        objective_metrics: the `validation_metrics` of `objective`, which are measured too.
        teacher: the weights of that objective's teacher, if it has one.
        benchmarks: any tasks to run with the split.
    """

    teacher: Weights | None = None
    benchmarks: Benchmarks | None = None

    def __init__(
        self,
        model: Model,
        layout: Layout,
        dataset: Dataset,
        batch_size: int,
        text: OutputEvaluation | None = None,
        objective: Objective | None = None,
    ) -> None:
        self.layout, self.dataset, self.text = layout, dataset, text
        self.batches = dataset.evaluation_batches(batch_size)
        self._described = dataset.describe(with_inputs=getattr(model, "loss_on_inputs", False))
        self._num_ids = model.embedding.size
        self._objective, self.objective_metrics = objective, getattr(objective, "validation_metrics", {})
        self._check_objective_metrics()

        def infer(weights: Weights, features: Features, teacher: Weights | None) -> Any:
            with layout.active():
                loaded = with_weights(model, weights)
                return score_tokens(loaded, features), self._objective_means(loaded, features, teacher)

        self._infer = jax.jit(infer)

    @property
    def num_examples(self) -> int:
        return self.dataset.num_examples

    @property
    def num_batches(self) -> int:
        return len(self.batches)

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint

    def infer(self, weights: Weights, features: Features) -> tuple[TokenResults, dict[str, Mean]]:
        return self._infer(weights, features, self.teacher if self.objective_metrics else None)

    def _check_objective_metrics(self) -> None:
        wanted = self.objective_metrics
        if not isinstance(wanted, Mapping) or not set(wanted.values()) <= {"min", "max"}:
            raise UserError("validation_metrics must say which way is better, as in {'margin': 'max'}.")
        names = [*RESERVED, *self.metric_names]
        if twice := [name for name in wanted if names.count(name) > 1]:
            raise UserError(f"Validation has its own {twice[0]!r}. Give the objective's another name.")

    def _objective_means(self, model: Model, features: Features, teacher: Weights | None) -> dict[str, Mean]:
        if self._objective is None or not self.objective_metrics:
            return {}
        step = Step(jnp.int32(_LAST_STEP), _LAST_STEP, None, teacher)
        outcome = run_objective(self._objective, model, features, step)
        found = {loss_name(name): x for name, x in outcome.losses.items()} | outcome.metrics
        scalars = [name for name, x in found.items() if np.ndim(x.total) == 0]
        if unknown := [name for name in self.objective_metrics if name not in scalars]:
            raise UserError(
                f"validation_metrics has {unknown[0]!r}. The objective gives {', '.join(scalars)}."
            )
        return {name: found[name] for name in self.objective_metrics}

    @property
    def metric_names(self) -> list[str]:
        of_text = self.text.metric_names if self.text else ()
        own = ["loss", "perplexity", "accuracy", *["bits_per_byte"] * bool(self._sizes)]
        return [*own, *self.objective_metrics, *of_text, *self._task_metrics]

    @property
    def _task_metrics(self) -> dict[str, bool]:
        return self.benchmarks.higher_is_better if self.benchmarks else {}

    @property
    def _sizes(self) -> Sizes | None:
        return self._described.sizes if self._described else None

    @property
    def default_metric(self) -> str | None:
        """What ranks checkpoints unless the user says otherwise, or None if nothing can."""
        of_problem = getattr(self.text, "default_metric", "loss")
        return getattr(self._objective, "default_metric", of_problem)

    def higher_is_better(self, metric: str) -> bool:
        usual = "min" if metric.endswith(("loss", "perplexity", "bits_per_byte")) else "max"
        return self._task_metrics.get(metric, self.objective_metrics.get(metric, usual) == "max")

    def conditions(self, metric: str) -> str:
        """A fingerprint of all that a metric depends on besides the weights."""
        facts: list[object] = [self.fingerprint, self.dataset.lengths]
        facts += filter(None, [self.dataset.stride])
        if self.text and metric in self.text.metric_names:
            facts += [_StoredDecoding(self.text.predictor.decoding), self.text.settings(metric)]
        if self.benchmarks and metric in self._task_metrics:
            facts.append(self.benchmarks.fingerprints[metric.rpartition("/")[0]])
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def __call__(self, weights: Weights) -> Results:
        tally = Tally(self.num_examples)
        for batch in self.placed_batches():
            tally.add(*self.infer(weights, batch))
        return self.finish(weights, tally)

    def placed_batches(self, first_example: int = 0) -> Iterator[Features]:
        """The batches on the mesh, with their examples numbered from `first_example`."""
        size = self.batches.batch_size
        for own in self.batches.read(rows=self.layout.own_rows(size)):
            numbers = {k: np.where(x < 0, x, x + first_example) for k, x in own.items() if k in _NUMBERS}
            yield self.layout.place(own | numbers, size)

    def finish(self, weights: Weights, tally: Tally) -> Results:
        results, tasks = self.of_split(weights, tally), self.benchmarks(weights) if self.benchmarks else {}
        found = (pair for each in tasks.values() for pair in each.metrics.items())
        shown = {name: x for name, x in found if not name.endswith(("_stderr", "/documents"))}
        return dataclasses.replace(results, metrics=results.metrics | shown, tasks=tasks)

    def of_split(self, weights: Weights, tally: Tally) -> Results:
        metrics, described = likelihood_metrics(tally), self._described
        columns: dict[str, Sequence[Any]] = {
            **({"file": described.files, "line": described.lines} if described else {}),
            "log_probability": tally.log_probability.tolist(),
            "tokens": tally.tokens.astype(int).tolist(),
            "correct": tally.correct.astype(int).tolist(),
        }
        if self.dataset.stride:
            metrics["stride"] = self.dataset.stride
        if self._sizes:
            counted, per_example = count_bits(self._sizes, tally.log_probability, tally.tokens, self._num_ids)
            metrics, columns = metrics | counted, columns | per_example
        for key, cut in self.dataset.truncated().items():
            if cut.any():
                metrics[f"truncated_{key}"] = int(cut.sum())
                columns["truncated" if key == "targets" else "input_truncated"] = cut.tolist()
        text = self.text(weights) if self.text else Results({}, {})
        # A user's metric may be random, and hosts that disagree on the best checkpoint would hang.
        metrics |= on_chief(lambda: text.metrics)
        return Results(metrics, columns | text.columns, self.dataset.fingerprint)

"""Builds what evaluates a run: the loss of a split, and whatever scores its kind of output."""

import importlib.util
import logging
from collections.abc import Sequence
from typing import cast

from meshlm.errors import UserError
from meshlm.evaluation.evaluator import Benchmarks, Evaluator, OutputEvaluation, TextEvaluation
from meshlm.evaluation.named_sets import NamedSets
from meshlm.evaluation.scorers import Judge
from meshlm.evaluation.task_evaluation import TaskEvaluation
from meshlm.evaluation.transfer import TransferEvaluation
from meshlm.run.agreement import check_data_agrees
from meshlm.run.experiment import Evaluation
from meshlm.run.opening import load_predictor
from meshlm.run.run import Run
from meshlm.run.scorers import DATA_FILE, OWN_FOLDER, Scorers
from meshlm.run.settings import Settings
from meshlm.tasks.seqio_source import SeqioTask, TaskMixture

_logger = logging.getLogger(__name__)


def make_evaluator(run: Run, split: str) -> Evaluator:
    problem = run.experiment.problem
    if problem.sets(split) == [split]:
        return _of_set(run, split)
    sets = {each.partition("/")[2]: _of_set(run, each) for each in problem.sets(split)}
    check_data_agrees(run.vocabularies, *(each.dataset for each in sets.values()))
    return NamedSets(sets)


def _of_set(run: Run, split: str) -> Evaluator:
    experiment, replicas = run.experiment, run.layout.ways("batch")
    dataset, options = run.dataset(split), experiment.evaluation
    run.model.check_lengths(dataset.lengths)
    text = _output_evaluation(run, split)
    rows = options.batch_size or experiment.optimization.rows_at_once(
        experiment.batch_size, max(dataset.lengths.values()), replicas
    )
    rows = run.layout.rounded_up("batch", rows)
    return Evaluator(run.model, run.layout, dataset, rows, text, experiment.optimization.objective)


def make_harness(run: Run, options: Evaluation) -> Benchmarks:
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError("Tasks need the lm-evaluation-harness. Install it: pip install 'meshlm[harness]'.")
    from meshlm.evaluation.harness.backend import Backend
    from meshlm.evaluation.harness.results import Harness
    from meshlm.evaluation.harness.tasks import Tasks

    backend = Backend(
        run.model, run.layout, run.vocabularies, run.experiment.problem, run.experiment.decoding
    )
    tasks = Tasks(options.tasks, options.task_path, limit=options.task_limit, num_fewshot=options.num_fewshot)
    return Harness(tasks, backend)


def open_judge(run: Run, attributes: Sequence[str]) -> Judge:
    scorers = run.experiment.evaluation.scorers or Scorers()
    judge = scorers.open(lambda folder: load_predictor(Settings(), folder), attributes, run.folder)
    if judge.classifier is None:
        _logger.info("Transfer accuracy needs a classifier. `meshlm scorers` trains one into scorer_dir.")
    return judge


def _output_evaluation(run: Run, split: str) -> OutputEvaluation | None:
    problem, options = run.experiment.problem, run.experiment.evaluation
    if isinstance(problem.source, SeqioTask):
        found = cast(TaskMixture, problem.corpus(split))
        if not options.metrics and not any(each.task.metric_objs for each in found.tasks):
            return None
        return TaskEvaluation(
            run.predictor(), run.layout, found.tasks, options.metrics, prefixed=found.is_mixture
        )
    if not problem.attributes and not options.metrics:
        return None
    examples = list(problem.examples(split))
    if not problem.attributes:
        return TextEvaluation(run.predictor(), examples, options.metrics, problem.columns)
    judge = open_judge(run, run.vocabularies.attributes)
    scorers: object = options.scorers
    if run.folder and (stamp := run.folder.path / OWN_FOLDER / DATA_FILE).exists():
        scorers = (scorers, stamp.read_text())
    return TransferEvaluation(run.predictor(), examples, judge, options.metrics, scorers)

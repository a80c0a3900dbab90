"""Trains the models that judge and rank rewrites. They are ordinary runs, on a copy of a run's text."""

import itertools
import json
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from etils import epath

from meshlm.data import Problem, read_lines
from meshlm.data.transfer.words import MOST_COUNTED, plain
from meshlm.errors import UserError
from meshlm.evaluation.deletion import WordDeletion
from meshlm.mesh.hosts import on_chief
from meshlm.run.run import Run
from meshlm.run.scorers import ATTRIBUTES_FILE, DATA_FILE, MARKERS_FILE, OWN_FOLDER, RANKER
from meshlm.run.settings import Settings
from meshlm.training.folder import ModelFolder
from meshlm.training.stored_files import atomic_text_file

_logger = logging.getLogger(__name__)

Train = Callable[[ModelFolder, Settings], Any]
"""Trains or resumes a run, and returns its summary."""

_JUDGES = ("classifier", "language_model")
_NO_HOLDOUT = "Problem.holdout = 0.0"
_FEWEST_STEPS, _MOST_STEPS, _SENTENCES_A_STEP = 200, 2000, 24
_ROWS = 8  # The batch_size of gin/scorers.


def train_scorers(run: Run, train: Train, gin_params: Sequence[str] = ()) -> dict[str, Any]:
    """Trains, or resumes, the judges in `scorer_dir`. Returns the summary of each."""
    problem, scorers = run.experiment.problem, run.experiment.evaluation.scorers
    if problem.attributes is None:
        raise UserError("Scorers learn from labelled sentences. Pass --gin_file=gin/runs/transfer_tsv.gin.")
    if scorers is None or scorers.folder is None:
        raise UserError("Say where the scorers go: --gin.scorer_dir=DIR.")
    problem.check_files()
    folder = epath.Path(scorers.folder).expanduser()
    if (folder / ATTRIBUTES_FILE).exists() and not (folder / MARKERS_FILE).exists():
        _logger.warning("%s holds an earlier release's scorers, which are kept as they are.", folder)
        return {}
    splits = list(filter(problem.has_split, ("train", "validation")))
    return _train_models(problem, splits, folder, _JUDGES, train, gin_params)


def train_own_scorers(run: Run, home: ModelFolder, data: str, train: Train) -> Any:
    """Adds to a model folder those that its run needs and lacks. Returns the summary of one that was stopped.

    Args:
        data: the fingerprint of the training data. Scorers from other data are replaced.
    """
    experiment, folder = run.experiment, home.path / OWN_FOLDER
    if (scorers := experiment.evaluation.scorers) and scorers.folder:
        scorers.finished_folder()
    judges = scorers and scorers.are_own
    names = [*_JUDGES * bool(judges), *[RANKER] * bool(experiment.ranking)]
    if not names:
        return None

    def missing() -> list[str]:
        stamp = folder / DATA_FILE
        if folder.exists() and not stamp.exists() and any(folder.iterdir()):
            raise UserError(f"This run keeps its scorers in {folder}, which holds other files. Move them.")
        if stamp.exists() and stamp.read_text() != data:
            _logger.warning("The training data has changed, so the scorers are trained anew.")
            folder.rmtree()
        folder.mkdir(parents=True, exist_ok=True)
        stamp.write_text(data)
        models = {name: ModelFolder(folder / name) for name in names}
        return [name for name, x in models.items() if not (x.exists() and "finished_step" in x.facts())]

    with home.locked():
        if not (needed := on_chief(missing)) and on_chief((folder / ATTRIBUTES_FILE).exists):
            return None
        # Whoever is given the model is not thereby given its training text, or any that was held out of it.
        try:
            summaries = _train_models(experiment.problem, ["train"], folder, needed, train, [_NO_HOLDOUT])
        finally:
            on_chief(lambda: (folder / "labelled_train.jsonl").unlink(missing_ok=True))
    return next((each for each in summaries.values() if each.status), None)


def _train_models(
    problem: Problem,
    splits: Sequence[str],
    folder: epath.Path,
    names: Sequence[str],
    train: Train,
    gin_params: Sequence[str],
) -> dict[str, Any]:
    attributes = problem.attribute_names()
    sentences = on_chief(lambda: _write_data(problem, splits, folder, attributes))
    steps = min(max(sentences // _SENTENCES_A_STEP, _FEWEST_STEPS), _MOST_STEPS)
    bindings = [
        f"data_dir = {str(folder)!r}",
        *(f"{split}_file = 'labelled_{split}.jsonl'" for split in splits),
    ]
    bindings.append(f"train_steps = {steps}")
    if _ROWS % jax.device_count():  # The same batches give the same scorers on any machine.
        bindings.append(f"mesh_shape = 'spare:-1,batch:{math.gcd(_ROWS, jax.device_count())}'")
    summaries = {}
    for name in names:
        _logger.info("Training the %s.", name.replace("_", " "))
        settings = Settings(gin_files=[f"gin/scorers/{name}.gin"], gin_params=[*bindings, *gin_params])
        summaries[name] = train(ModelFolder(folder / name), settings)
        if summaries[name].status:
            return summaries
    on_chief(lambda: _write_json(folder / ATTRIBUTES_FILE, attributes))
    return summaries


def _write_data(
    problem: Problem, splits: Sequence[str], folder: epath.Path, attributes: Sequence[str]
) -> int:
    """Returns the number of training sentences."""

    def labelled(split: str) -> Iterable[tuple[str, str]]:
        return ((each.targets[0], str(each.attribute)) for each in problem.examples(split))

    folder.mkdir(parents=True, exist_ok=True)
    for split in splits:
        records = ({"text": text, "words": plain(text), "attribute": name} for text, name in labelled(split))
        _write_or_compare(folder / f"labelled_{split}.jsonl", map(json.dumps, records))
    (folder / ATTRIBUTES_FILE).unlink(missing_ok=True)
    count = sum(1 for _ in labelled("train"))
    counted = itertools.islice(labelled("train"), 0, None, -(-count // MOST_COUNTED))
    _write_json(folder / MARKERS_FILE, WordDeletion.counted(counted, attributes).markers)
    return count


def _write_json(path: epath.Path, value: object) -> None:
    with atomic_text_file(path) as file:
        file.write(json.dumps(value) + "\n")


def _write_or_compare(path: epath.Path, lines: Iterable[str]) -> None:
    if not path.exists():
        with atomic_text_file(path) as file:
            file.writelines(line + "\n" for line in lines)
    elif any(old != new for old, new in itertools.zip_longest(read_lines(path), lines)):
        raise UserError(
            f"The scorers in {path.parent} were begun on other data, or by an earlier release. Use a new "
            "scorer_dir."
        )

"""Which models judge rewrites, and opening them."""

import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Sequence
from typing import Annotated

from etils import epath

from meshlm.decoding import Predictor
from meshlm.decoding.ranking import Ranker, Ranking
from meshlm.errors import UserError
from meshlm.evaluation.deletion import WordDeletion
from meshlm.evaluation.scorers import Classifier, Judge, TokenVectors
from meshlm.mesh.hosts import fetch
from meshlm.parameters import EVALUATION, PATH
from meshlm.training.folder import ModelFolder

_Load = Callable[[ModelFolder], Predictor]
_Folder = Annotated[str | None, PATH | EVALUATION]
ATTRIBUTES_FILE = "attributes.json"
"""It is written last, so a folder that has it holds finished scorers."""
MARKERS_FILE = "markers.json"
"""The words of `WordDeletion`. The first release wrote none, and its classifiers read text as it is typed."""
OWN_FOLDER, RANKER = "scorers", "ranker"
"""Where in a model folder its own scorers are, and among them the classifier of `Ranking`."""
DATA_FILE = "data.txt"
"""There, the fingerprint of the data that they learned from."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scorers:
    """The models that judge rewrites. Each is a model folder, trained or imported, or None for no score.

    Attributes:
        folder: where `meshlm scorers` puts its models. They serve for any that are not named below.
        classifier: a model that maps a text to the name of its attribute.
        language_model: gives fluency.
        embedder: its token embeddings give similarity. By default it is the language model.
        attributes: the names that the classifier chooses from, where neither the run nor `folder` has them.
        automatic: without a `folder` or a `classifier`, `train` makes scorers within the model folder.
    """

    folder: _Folder = None
    classifier: _Folder = None
    language_model: _Folder = None
    embedder: _Folder = None
    attributes: Annotated[Sequence[str], EVALUATION] = ()
    automatic: Annotated[bool, EVALUATION] = False

    @property
    def are_own(self) -> bool:
        """Whether they are those of the model folder."""
        return self.automatic and self.folder is None and self.classifier is None

    def __repr__(self) -> str:
        """Checkpoints store it, to tell whether their scores still hold."""
        shown = (f"{name}={x!r}" for name, x in vars(self).items() if name != "automatic" or self.are_own)
        return f"Scorers({', '.join(shown)})"

    def finished_folder(self, home: ModelFolder | None = None) -> epath.Path | None:
        """That of the scorers, if they have one. `home` is the run's model folder."""
        if (place := home.path / OWN_FOLDER if home and self.are_own else self.folder) is None:
            return None
        folder = epath.Path(place).expanduser()
        if self.are_own and not all((folder / x).exists() for x in (ATTRIBUTES_FILE, "language_model")):
            raise UserError(
                f"{folder} holds no finished scorers. `meshlm train` makes them, or go without by "
                "--gin.Scorers.automatic=False."
            )
        if not (folder / ATTRIBUTES_FILE).exists():
            raise UserError(
                f"{folder} holds no finished scorers. Train them with `meshlm scorers` and the same gin "
                "flags, or set --gin.scorer_dir=None."
            )
        return folder

    def open(self, load: _Load, attributes: Sequence[str] = (), home: ModelFolder | None = None) -> Judge:
        """The judge, for a run that has these `attributes` and this model folder."""
        classifier, language_model, known = self.classifier, self.language_model, self.attributes
        deletion, reads_words = None, False
        if folder := self.finished_folder(home):
            if (folder / MARKERS_FILE).exists():
                deletion = WordDeletion(json.loads((folder / MARKERS_FILE).read_bytes()))
            if classifier is None:
                classifier, reads_words = str(folder / "classifier"), deletion is not None
                known = json.loads((folder / ATTRIBUTES_FILE).read_bytes())
            language_model = language_model or str(folder / "language_model")
        if classifier and known and (unknown := set(attributes) - set(known)):
            raise UserError(f"The classifier in {classifier} knows {list(known)}, and not {sorted(unknown)}.")

        embedder = self.embedder or language_model
        paths = dict.fromkeys(filter(None, (classifier, language_model, embedder)))
        models = {path: _quietly(load, ModelFolder(path)) for path in paths}
        return Judge(
            classifier=Classifier(models[classifier], known or attributes, reads_words)
            if classifier
            else None,
            language_model=models[language_model] if language_model else None,
            similarity=_token_vectors(models[embedder]) if embedder else None,
            deletion=deletion,
        )


def open_ranker(options: Ranking, load: _Load, attributes: Sequence[str], home: ModelFolder) -> Ranker:
    """It is loaded when it is first used."""

    @functools.cache
    def classifier() -> Classifier:
        folder = ModelFolder(home.path / OWN_FOLDER / RANKER)
        if not folder.has_checkpoints():
            raise UserError(
                f"{folder.path} holds no classifier to rank rewrites with. `meshlm train` makes one, or go "
                "without by --gin.Experiment.ranking=None."
            )
        return Classifier(_quietly(load, folder), attributes, reads_words=True)

    return Ranker(options, attributes, lambda texts: classifier().log_probabilities(texts))


def _quietly(load: _Load, folder: ModelFolder) -> Predictor:
    """Its mesh and its checkpoint would be taken for those of the user's model."""
    logger = logging.getLogger("meshlm")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        return load(folder)
    finally:
        logger.setLevel(level)


def _token_vectors(predictor: Predictor) -> TokenVectors:
    table = predictor.loaded_model.embedding.table.read()
    return TokenVectors(predictor.vocabularies.targets, fetch(table.array))

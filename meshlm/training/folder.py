"""A model folder: everything that a trained model needs, under names relative to the folder."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from meshlm.data import Vocabularies
from meshlm.data.reading.locations import as_path
from meshlm.errors import UserError
from meshlm.evaluation import Results
from meshlm.formats import MODEL_FOLDER, NewerFormat
from meshlm.mesh.hosts import from_every_host, on_chief
from meshlm.training.checkpoints import CheckpointStore
from meshlm.training.stored_files import atomic_text_file, only_writer


class ModelFolder:
    """`meshlm.json` is written last, so a folder that has it is complete."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = as_path(path).expanduser()
        self.config_file = self.path / "config.gin"
        self._facts_file = self.path / "meshlm.json"

    def exists(self) -> bool:
        return self._facts_file.exists()

    def has_checkpoints(self) -> bool:
        return bool(CheckpointStore(self.path / "checkpoints").steps())

    def facts(self) -> dict[str, Any]:
        """The format version, the fingerprint of the training data, and any `finished_step`."""
        if not self.exists():
            raise UserError(
                f"{self.path} is not a meshlm model folder: it has no meshlm.json. "
                "Check --model_dir, or make one with `meshlm train` or `meshlm import`."
            )
        try:
            facts = json.loads(self._facts_file.read_bytes())
            MODEL_FOLDER.check(facts, self.path)
        except NewerFormat:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self._facts_file} is damaged ({error}). Restore it from a copy.") from error
        return facts

    def check_writable(self) -> None:
        """Refuses a folder in which a run would replace files that meshlm did not write."""
        if self.exists():
            self.facts()  # Refuses a newer version.
            return
        # The vocabulary is written first, so it marks a folder whose first start was cut short.
        if (self.path / "vocabulary" / "vocabulary.json").exists():
            return
        names = ("config.gin", "operative_config.gin", "metrics.jsonl", "checkpoints")
        if taken := [name for name in names if (self.path / name).exists()]:
            raise UserError(
                f"{self.path} is not a meshlm model folder, and a run would replace its "
                f"{' and '.join(taken)}. Use a new --model_dir."
            )

    def vocabularies(self) -> Vocabularies:
        return Vocabularies.load(self.path / "vocabulary")

    def checkpoints(self, vocabularies: Vocabularies) -> CheckpointStore:
        return CheckpointStore(self.path / "checkpoints", vocabularies.fingerprint)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes this run the folder's only writer."""
        with contextlib.ExitStack() as stack:
            on_chief(lambda: stack.enter_context(only_writer(self.path)))
            if jax.process_count() > 1:
                self._check_shared()
            yield

    def _check_shared(self) -> None:
        def leave_mark() -> str:
            # A new name, since a network file system may remember that a file was missing.
            (self.path / (name := f".mark-{uuid.uuid4().hex}")).write_text("")
            return name

        mark = self.path / on_chief(leave_mark)
        seen = from_every_host(mark.exists())
        on_chief(mark.unlink)
        if not all(seen):
            raise UserError(
                f"Process {seen.index(False)} has another {self.path}. Use a folder that all share."
            )

    def write(
        self, *, config: str, operative_config: str, vocabularies: Vocabularies, data: str | None = None
    ) -> None:
        if not self.has_checkpoints():
            self._facts_file.unlink(missing_ok=True)
            vocabularies.save(self.path / "vocabulary")
        facts = json.dumps(MODEL_FOLDER.stamped({"training_data": data})) + "\n"
        files = {
            self.config_file: config,
            self.path / "operative_config.gin": operative_config,
            self._facts_file: facts,
        }
        for path, text in files.items():
            with atomic_text_file(path) as file:
                file.write(text)

    def finish(self, step: int, results: Results | None) -> None:
        """Saves the last validation and records that training came to its end, until the next `write`."""
        if results is not None:
            self.write_results("validation", step, results)
        facts = self.facts() | {"finished_step": step}
        with atomic_text_file(self._facts_file) as file:
            file.write(json.dumps(facts) + "\n")

    def write_results(self, split: str, checkpoint: int | str, results: Results) -> epath.Path:
        """Saves an evaluation's metrics as `.json`, and its examples as `.jsonl`, whose path is returned."""
        path = self.path / "evaluations" / f"{split}-{checkpoint}.jsonl"
        path.parent.mkdir(exist_ok=True)
        if results.data is not None:
            path.with_suffix(".fingerprint").write_text(results.data + "\n")
        with atomic_text_file(path) as file:
            file.writelines(
                json.dumps(example, ensure_ascii=False) + "\n" for example in results.per_example()
            )
        with atomic_text_file(path.with_suffix(".json")) as file:
            file.write(json.dumps(results.metrics) + "\n")
        return path

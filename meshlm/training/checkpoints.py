"""Checkpoints in `checkpoints/<step>/`: written by Orbax, whole or not at all, and readable on any mesh."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

from meshlm.errors import UserError
from meshlm.layers import Weights
from meshlm.training.atomic_files import atomic_text_file
from meshlm.training.progress import Diverged, Progress

_logger = logging.getLogger(__name__)


class DamagedCheckpoint(UserError):
    """A checkpoint cannot be read, or is not what was written."""


class Rank(NamedTuple):
    """A validation metric, signed so that lower is better. Only ranks of one criterion compare."""

    value: float
    criterion: str = ""


@dataclasses.dataclass(frozen=True)
class Record:
    """What a checkpoint says about itself.

    Attributes:
        vocabulary: the fingerprint of the vocabularies that the weights belong to.
        rank: how it did in validation, if it was validated.
        arrays: the shape and checksum of each array of each part.
    """

    progress: Progress
    vocabulary: str
    rank: Rank | None
    arrays: dict[str, dict[str, Any]]


class CheckpointStore:
    """The checkpoints of one model. A checkpoint has the parts `weights` and, if it can resume, `optimizer`.

    Args:
        vocabulary: the fingerprint of the vocabularies in use. Checkpoints made with others are refused.
    """

    def __init__(self, folder: Path, vocabulary: str = "") -> None:
        self.folder, self.vocabulary = Path(folder).absolute(), vocabulary
        self._background = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def best_step(self) -> int | None:
        """The best of the checkpoints that were validated in the same way as the last one."""
        ranks = {}
        for step in self.steps():
            with contextlib.suppress(DamagedCheckpoint):
                if rank := self.record(step).rank:
                    ranks[step] = rank
        rivals = [step for step, rank in ranks.items() if rank.criterion == ranks[max(ranks)].criterion]
        return min(rivals, key=lambda step: ranks[step].value, default=None)

    def record(self, step: int) -> Record:
        try:
            fields = json.loads(self._record_file(step).read_bytes())
            rank = fields["rank"] and Rank(*fields["rank"])
            return Record(**fields | {"progress": Progress(**fields["progress"]), "rank": rank})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"Checkpoint {self.folder / str(step)} is damaged: {error}") from error

    def save(
        self,
        parts: Mapping[str, Any],
        progress: Progress,
        *,
        rank: Rank | None = None,
        keep: int | None = None,
    ) -> None:
        """Writes in the background, and only then removes all but the `keep` latest and the best."""
        self.wait()
        flat = {part: _flatten(tree) for part, tree in parts.items()}
        checksums, finite = jax.device_get(_inspect(flat))
        if not finite:
            raise Diverged("the weights are not finite", progress.step)
        arrays = {
            part: {
                name: {"shape": x.shape, "checksum": int(checksums[part][name])} for name, x in named.items()
            }
            for part, named in flat.items()
        }
        record = dataclasses.asdict(Record(progress, self.vocabulary, rank, arrays))
        items: dict[str, Any] = {part: ocp.args.StandardSave(named) for part, named in flat.items() if named}
        writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        writer.save(
            self.folder / str(progress.step), ocp.args.Composite(record=ocp.args.JsonSave(record), **items)
        )

        def finish() -> None:
            # Not Orbax's post_finalization_callback, which runs before the checkpoint gets its final name.
            writer.close()
            self.prune(keep)

        self._saving = self._background.submit(finish)

    def amend(self, progress: Progress, *, rank: Rank | None, keep: int | None = None) -> None:
        """Adds the results of a validation to the checkpoint that was saved before it."""
        self.wait()
        record = dataclasses.replace(self.record(progress.step), progress=progress, rank=rank)
        with atomic_text_file(self._record_file(progress.step)) as file:
            json.dump(dataclasses.asdict(record), file)
        self.prune(keep)

    def _record_file(self, step: int) -> Path:
        return self.folder / str(step) / "record" / "metadata"

    def wait(self) -> None:
        """Returns once the last save is complete, or raises what stopped it."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def restore(self, step: int, parts: Mapping[str, Any]) -> tuple[dict[str, Any], Record]:
        """Reads trees with the shapes and shardings of `parts`. Each device reads only its shards."""
        record, path = self.record(step), self.folder / str(step)
        if record.vocabulary != self.vocabulary:
            raise UserError(
                f"Checkpoint {path} was trained with another vocabulary. Put its own vocabulary back."
            )
        wanted = {part: _flatten(tree) for part, tree in parts.items()}
        for part, named in wanted.items():
            saved = {name: tuple(facts["shape"]) for name, facts in record.arrays.get(part, {}).items()}
            check_shapes({name: x.shape for name, x in named.items()}, saved, f"The {part} in {path}")
        try:
            items: dict[str, Any] = {
                part: ocp.args.StandardRestore(named) for part, named in wanted.items() if named
            }
            read = ocp.Checkpointer(ocp.CompositeCheckpointHandler()).restore(
                path, ocp.args.Composite(**items)
            )
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds, bare Exception among them.
            raise DamagedCheckpoint(f"Checkpoint {path} is damaged: {str(error)[:200]}") from error
        flat: dict[str, Any] = {part: read[part] if named else {} for part, named in wanted.items()}
        for part, checksums in jax.device_get(_inspect(flat))[0].items():
            for name, checksum in checksums.items():
                if checksum != record.arrays[part][name]["checksum"]:
                    raise DamagedCheckpoint(f"Checkpoint {path} is damaged: {name} is not what was saved.")
        trees = {
            part: jax.tree.unflatten(jax.tree.structure(tree), [flat[part][name] for name in wanted[part]])
            for part, tree in parts.items()
        }
        return trees, record

    def restore_latest(self, parts: Mapping[str, Any]) -> tuple[dict[str, Any], Record] | None:
        """The newest checkpoint that is whole, or None if there is no checkpoint."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self.restore(step, parts)
            except DamagedCheckpoint as error:
                _logger.warning("%s%s", error, " Trying the one before." if step != steps[0] else "")
        if steps:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Restore a copy, or use a new --model_dir."
            )
        return None

    def weights(self, which: int | str, like: Weights) -> tuple[Weights, int | str]:
        """The weights of one checkpoint, and its step; or an average of several, and a name for it.

        Args:
            which: a step, "latest", "best", or "average:N" for the mean of the N latest.
            like: the shapes and shardings.
        """
        steps, parts = self.steps(), {"weights": like}
        if which == "latest" and (latest := self.restore_latest(parts)):
            return latest[0]["weights"], latest[1].progress.step
        if not steps:
            raise UserError(f"There is no checkpoint in {self.folder} yet. Run `meshlm train` first.")
        if average := re.fullmatch(r"average:([1-9]\d*)", str(which)):
            count = int(average[1])
            if count > len(steps):
                raise UserError(
                    f"Only the checkpoints {steps} are kept. Average fewer, or raise keep_checkpoints."
                )
            each = (self.restore(step, parts)[0]["weights"] for step in steps[-count:])
            total = functools.reduce(optax.tree.add, each)
            return optax.tree.scale(1 / count, total), "average-" + "-".join(map(str, steps[-count:]))
        step = self.best_step() if which == "best" else int(which) if str(which).isdecimal() else -1
        if step is None:
            raise UserError("No checkpoint has been validated, so none is the best. Use 'latest' or a step.")
        if step not in steps:
            raise UserError(
                f"There is no checkpoint {which!r}. Choose latest, best, average:N, or one of {steps}."
            )
        return self.restore(step, parts)[0]["weights"], step

    def resume_from(self, step: int) -> None:
        """Makes way for later steps: sets damaged checkpoints aside, and drops half-made ones."""
        for later in self.steps():
            if later > step:
                aside = self.folder / f"{later}.damaged"
                shutil.rmtree(aside, ignore_errors=True)
                (self.folder / str(later)).rename(aside)
        for pattern in ("*.orbax-checkpoint-tmp*", "*.removed"):
            for leftover in self.folder.glob(pattern):
                shutil.rmtree(leftover)

    def prune(self, keep: int | None) -> None:
        best = self.best_step()
        for step in self.steps()[:-keep] if keep else []:
            if step != best:
                # Renamed first, so that a kill never leaves half a checkpoint under a step's name.
                shutil.rmtree((self.folder / str(step)).rename(self.folder / f"{step}.removed"))


def check_shapes(
    wanted: Mapping[str, tuple[int, ...]], found: Mapping[str, tuple[int, ...]], subject: str
) -> None:
    """Refuses arrays that are missing, left over or of another shape, and lists them."""
    faults = [
        f"  {name}: stored {found.get(name, 'nothing')}, needs {wanted.get(name, 'nothing')}"
        for name in sorted({*wanted, *found})
        if wanted.get(name) != found.get(name)
    ]
    if faults:
        listed = "\n".join(faults[:20]) + (f"\n  and {len(faults) - 20} more" if len(faults) > 20 else "")
        raise UserError(
            f"{subject} do not fit this configuration:\n{listed}\nUse the settings they were made with."
        )


def _flatten(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/array"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


@jax.jit
def _inspect(tree: Any) -> tuple[Any, jax.Array]:
    """Each array's checksum, which is the same on any mesh, and whether all values are finite."""

    def checksum(x: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32).sum()

    return jax.tree.map(checksum, tree), jnp.array(
        [jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]
    ).all()

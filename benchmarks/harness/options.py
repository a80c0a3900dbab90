"""What the user chose, and the commands that follow from it."""

import dataclasses
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness.processes import Command

Macros = Mapping[str, object]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The command's flags, which `--help` describes.

    Attributes:
        work_dir: for what later runs may reuse: models, tokenized data and compiled programs.
        scratch_dir: for what they may not.
        bindings: the user's `--gin.NAME=VALUE` flags, by name.
        untimed_turns: how many turns of training are a warm-up.
    """

    work_dir: Path
    scratch_dir: Path
    bindings: Macros
    data_dir: Path | None
    peers: Sequence[str]
    rounds: int
    steps: int
    init_checkpoint: str | None
    race_steps: Sequence[int]
    peer_steps: int
    beam_sizes: Sequence[int]
    batch_sizes: Sequence[int]
    peer_batch_sizes: Sequence[int]
    peer_workers: Sequence[int]
    lines: int | None
    new_tokens: int
    warm_up: bool
    untimed_turns: int = 1

    @property
    def cache_dir(self) -> Path:
        return self.work_dir / "cache"

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch_dir))

    def meshlm(self, *words: object, macros: Macros | None = None, cache_dir: Path | None = None) -> Command:
        """A command of meshlm. It does not get the user's bindings, unless `macros` is from `bound`."""
        flags = [f"--gin.{name}={value}" for name, value in (macros or {}).items()]
        variables = {"MESHLM_CACHE_DIR": cache_dir or self.cache_dir}
        return Command([sys.executable, "-m", "meshlm", *words, *flags], variables)

    def peer(self, module: str, *words: object) -> Command:
        variables = {"TORCHINDUCTOR_CACHE_DIR": self.work_dir / "inductor"}
        return Command([sys.executable, "-m", f"benchmarks.peers.{module}", *words], variables)

    def bound(self, macros: Macros) -> Macros:
        """A workload's bindings and the user's. Overriding one would give the contenders unequal work."""
        fixed = {name.rpartition(".")[2] for name in macros}
        for name in self.bindings:
            if name.rpartition(".")[2] in fixed:
                sys.exit(f"This workload sets {name} itself. Drop --gin.{name}, and see --help for a flag.")
        return {**macros, **self.bindings}

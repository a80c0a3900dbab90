"""Gathers what a pod needs from this machine, and refuses a command that needs more.

Workers get a sparse mirror of this machine's folders and run in the mirror of the working directory, so
relative paths, gin's search order and PYTHONPATH mean there what they mean here.
"""

from __future__ import annotations

import ast
import glob
import io
import json
import os
import re
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from _launching import UserError

CHECKOUT = Path(__file__).resolve().parents[1]

_INSTALLED = ("meshlm", "flax", "gin", "jax", "optax", "seqio", "tensorflow_datasets")
_OUTPUTS = ("--model_dir", "--output_file", "--dump_graph")
_GIN_INCLUDE = re.compile(r"""^\s*include\s+(['"])(.+?)\1""", re.MULTILINE)
_GIN_IMPORT = re.compile(r"^\s*(?:import|from)\s+(\w+)", re.MULTILINE)
_QUOTED = re.compile(r"""(?:^|[\[(,]\s*)(['"])(.*?)\1""")
_PATH_SETTING = re.compile(r"([_.]file|_dir|_checkpoint|Teacher\.source)$")


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if name not in ("__pycache__", ".git")]
        yield from (Path(folder, name) for name in names)


def _flags(command: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """The index of each word that ends in a flag's value, the flag, and the value."""
    for index, word in enumerate(command):
        if word.startswith("--") and "=" in word:
            flag, _, value = word.partition("=")
            yield index, flag, value
        elif index and not word.startswith("--") and re.fullmatch(r"--[^=]+", command[index - 1]):
            yield index, command[index - 1], word


class Bundle:
    """This checkout, the user's own files that a command reads, and the command as a worker runs it."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        uploads: Sequence[str],
        shared_dirs: Sequence[str],
        packages: Sequence[str],
        variables: dict[str, str],
    ) -> None:
        self.command = [*command, "--distributed"]
        self.own_files: set[Path] = set()
        self._shared_dirs, self._packages, self._variables = shared_dirs, packages, variables
        self._python_path = [
            _absolute(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each
        ]
        self._read: set[Path] = set()
        flags = list(_flags(command))
        self._search_paths = [
            _absolute(path)
            for _, flag, value in flags
            if flag == "--gin_search_paths"
            for path in value.split(",")
        ]
        for name in uploads:
            if not _absolute(name).exists():
                raise UserError(f"--upload={name} does not exist. Name a file or folder of this machine.")
            self.own_files.update(_files_in(_absolute(name)))
        self._uploads = [_absolute(name) for name in uploads]
        for index, flag, value in flags:
            self.command[index] = command[index].removesuffix(value) + self._add_flag(flag, value)

    def _add_flag(self, flag: str, value: str) -> str:
        """Gathers what a flag refers to, and returns its value for the workers."""
        if flag == "--gin_file":
            self._add_gin_file(value, None)
            return os.path.relpath(_absolute(value)) if os.path.isabs(os.path.expanduser(value)) else value
        if flag == "--gin_search_paths":
            return ",".join(os.path.relpath(_absolute(path)) for path in value.split(","))
        if flag == "--module_import":
            self._require_module(value.partition(".")[0])
        elif flag in ("--gin_param", "--gin_bindings"):
            self._add_gin_text(value, None)
            name, _, bound = value.partition("=")
            self._check_input(name.strip(), bound.strip())
        elif flag not in _OUTPUTS:
            self._check_input(flag, value)
        elif "://" not in value and not self._is_shared(value):
            raise UserError(
                f"{flag}={value} would be on each worker's own disk, and be lost with the pod. Use a gs:// "
                "path or, if all workers mount a lasting folder, an absolute path and --shared_dir."
            )
        return value

    def _is_shared(self, path: str) -> bool:
        return any(Path(os.path.normpath(path)).is_relative_to(each) for each in self._shared_dirs)

    def _check_input(self, name: str, value: str) -> None:
        if _PATH_SETTING.search(name):
            for _, path in _QUOTED.findall(value) or [("", value)]:
                self._check_path(name, path)

    def _check_path(self, name: str, value: str) -> None:
        path = os.path.expanduser(value)
        if self._is_shared(value) or not (os.path.exists(path) or glob.glob(path)):
            return
        is_uploaded = any(_absolute(value).is_relative_to(each) for each in self._uploads)
        if not is_uploaded or os.path.isabs(os.path.expanduser(value)):
            relative = os.path.relpath(_absolute(value))
            raise UserError(
                f"{name} names {value}, which only this machine has. Use a gs:// path, or name it as "
                f"{relative} and pass --upload={relative}."
            )

    def _add_gin_file(self, name: str, included_by: Path | None) -> None:
        folders = [*([included_by.parent] if included_by else []), Path.cwd(), *self._search_paths]
        if name.startswith("gin/"):
            folders.append(CHECKOUT)
        candidates = (_absolute(folder / os.path.expanduser(name)) for folder in folders)
        path = next((each for each in candidates if each.is_file()), None)
        if path is None:
            raise UserError(f"Cannot find the gin file {name!r}. Check its path and --gin_search_paths.")
        if self._is_new(path):
            self._add_gin_text(path.read_text(encoding="utf-8-sig", errors="replace"), path)

    def _add_gin_text(self, text: str, path: Path | None) -> None:
        for _, name in _GIN_INCLUDE.findall(text):
            if os.path.isabs(os.path.expanduser(name)):
                raise UserError(
                    f"{path or '--gin_param'} includes {name}, a path that the workers lack. Make the path "
                    "relative, or use --gin_search_paths."
                )
            self._add_gin_file(name, path)
        for name in _GIN_IMPORT.findall(text):
            self._require_module(name)

    def _require_module(self, name: str) -> None:
        if name not in _INSTALLED and not self._add_module(name) and not self._packages:
            raise UserError(
                f"The module {name!r} would not reach the workers: it is not in the working directory or on "
                "PYTHONPATH. Put its folder there, or name its package with --pip_install."
            )

    def _add_module(self, name: str) -> bool:
        """Adds a top-level module or package of the user's, and those that it imports. Is there one?"""
        folders = [Path.cwd(), *self._python_path]
        places = [folder / each for folder in folders for each in (name, f"{name}.py")]
        sources = [path for place in places for path in _files_in(place) if path.suffix == ".py"]
        for path in filter(self._is_new, sources):
            try:
                tree = ast.parse(path.read_bytes())
            except SyntaxError as error:
                raise UserError(f"{path}:{error.lineno}: {error.msg}.") from None
            for node in ast.walk(tree):
                if isinstance(node, ast.Import):
                    imported = [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    imported = [node.module]
                else:
                    continue
                for top in {each.partition(".")[0] for each in imported} - {name, *_INSTALLED}:
                    self._add_module(top)
        return bool(sources)

    def _is_new(self, path: Path) -> bool:
        """Records a file as needed, and says whether it has yet to be searched for others."""
        if path in self._read:
            return False
        self._read.add(path)
        if not path.is_relative_to(CHECKOUT / "gin"):
            self.own_files.add(path)
        return True

    def write(self, archive: Path) -> None:
        parts = ("meshlm", "gin", "setup.cfg", "pyproject.toml", "README.md")
        files = {path for part in parts for path in _files_in(CHECKOUT / part)} | self.own_files
        # The command travels as JSON and is started without a shell, so nothing in it needs quoting.
        job = {
            "command": self.command,
            "checkout": str(CHECKOUT),
            "working_directory": os.getcwd(),
            "python_path": list(map(str, self._python_path)),
            "packages": self._packages,
            "variables": self._variables,
        }
        text = json.dumps(job).encode()
        entry = tarfile.TarInfo("job.json")
        entry.size = len(text)
        with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
            tar.addfile(entry, io.BytesIO(text))
            tar.add(Path(__file__).with_name("_pod_worker.py"), "worker.py")
            # Not among the mirrored files, whose paths can have spaces: uv splits this one at them.
            tar.add(CHECKOUT / "requirements.lock", "requirements.lock")
            for path in sorted(files):
                tar.add(path, f"files{path}")

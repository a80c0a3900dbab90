"""Finding the shards that a problem's settings name for a split."""

import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence

from meshlm.data.holdout import Holdout
from meshlm.data.reading.locations import find_files, is_absolute, is_file, is_folder, within
from meshlm.data.reading.sources import Source
from meshlm.data.reading.splits import FileShard, Split, suffixes_of
from meshlm.errors import UserError


@dataclasses.dataclass(frozen=True)
class SplitFiles:
    """The names or globs that `setting` gives. The other attributes are those of `Problem`."""

    source: Source
    names: Sequence[str]
    setting: str
    data_dir: str | None
    folder: str | None
    stand_ins: Mapping[str, str]

    def find(self, holdout: Holdout | None) -> tuple[Split, list[range]]:
        """Returns the split, and the places of each name's shards in it."""
        found = self.paths()
        shards = [FileShard(self.source, path) for paths in found for path in paths]
        bounds = itertools.pairwise(itertools.accumulate(map(len, found), initial=0))
        return Split(self.source, shards, self.setting, holdout), list(itertools.starmap(range, bounds))

    def paths(self) -> list[list[str]]:
        """Those that each name stands for."""
        folder, suffixes = self._data_folder(), suffixes_of(self.source)
        found = []
        for name in self.names:
            if name in self.stand_ins and not is_file(within(folder, name + suffixes[0])):
                name = self.stand_ins[name]
            found.append(find_files(name, folder=folder, suffixes=suffixes, setting=self.setting))
        return found

    def _data_folder(self) -> str:
        if all(map(is_absolute, self.names)):
            return ""
        if self.data_dir is None:
            if self.folder is not None:
                raise UserError(
                    f"Set data_dir to the folder that holds {self.names[0]}{suffixes_of(self.source)[0]}, "
                    f"directly or in {self.folder}/: --gin.data_dir=PATH."
                )
            return ""
        root = os.path.expanduser(self.data_dir)
        if not is_folder(root or "."):
            raise UserError(f"data_dir is {self.data_dir}, which is not a folder. Check the path.")
        inner = os.path.join(root, self.folder or "")
        return inner if is_folder(inner) else root

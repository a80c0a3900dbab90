"""Puts runs that differ only in their seed together, and finds the settings that tell the groups apart."""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Sequence

from meshlm.errors import UserError, suggestion
from meshlm.research.compare.runs import Found, SavedRun, full_path


@dataclasses.dataclass(eq=False)
class Group:
    """The runs of one variant."""

    name: str
    runs: list[SavedRun]

    @functools.cached_property
    def counted(self) -> list[SavedRun]:
        """Those that make its figures: the finished ones or, until there are any, those under way."""
        finished = [run for run in self.runs if run.status == "finished"]
        chosen = finished or [run for run in self.runs if run.status == "unfinished"]
        return [run for run in chosen if run.metrics] or [run for run in chosen if run.settings]


def group_runs(found: Sequence[Found]) -> list[Group]:
    """Runs with the same settings and the same seed stay apart: they may be from before and after an edit."""
    groups: list[tuple[Hashable, Found, Group]] = []
    for each in found:
        for key, runs in _alike(each.runs).items():
            seeds = {run.seed for run in runs}
            for other_key, _, group in groups:
                if other_key == key and seeds.isdisjoint(run.seed for run in group.runs):
                    group.runs += runs
                    break
            else:
                groups.append((key, each, Group(each.name, runs)))
    names = collections.Counter(group.name for _, _, group in groups)
    used: collections.Counter[str] = collections.Counter()
    for _, source, group in groups:
        name = source.place if names[group.name] > 1 else group.name
        used[name] += 1
        group.name = f"{name} ({used[name]})" if used[name] > 1 else name
    return [group for _, _, group in groups]


def _alike(runs: Sequence[SavedRun]) -> dict[Hashable, list[SavedRun]]:
    def key(run: SavedRun) -> Hashable:
        # Imported models with the same settings can have any weights.
        return frozenset(run.bindings.items()), run.vocabulary, run.training_data or run.path, run.history

    begun = next((run for run in runs if run.settings), runs[0])
    alike: dict[Hashable, list[SavedRun]] = {}
    for run in runs:
        alike.setdefault(key(run if run.settings else begun), []).append(run)
    return alike


def choose_baseline(groups: Sequence[Group], wanted: str | None) -> Group:
    """The group of that name, or in that folder. By default it is the first."""
    if wanted is None:
        return groups[0]
    folder = full_path(wanted)
    matches = [group for group in groups if group.name.replace(" ", "") == wanted.replace(" ", "")] or [
        group
        for group in groups
        if any(folder in (path := full_path(run.path), path.rpartition("/")[0]) for run in group.runs)
    ]
    if len(matches) != 1:
        names = [group.name for group in groups]
        heading = f"--baseline={wanted} does not name one variant.{suggestion(wanted, names)} They are:"
        raise UserError("\n  ".join([heading, *names]))
    return matches[0]


def differing_settings(groups: Sequence[Group]) -> list[dict[str, str | None]]:
    """For each group, the gin text of the settings that differ, or None where it reads no such setting.

    What merely follows from a choice is left out: a macro's uses, and the defaults of a class that only some
    groups build.
    """
    read = [next((run.settings for run in group.runs if run.settings), {}) for group in groups]
    known = [settings for settings in read if settings]

    def owner(key: str) -> str:
        return key.rpartition(".")[0].rpartition("/")[2]

    def differs(key: str) -> bool:
        present = [settings[key] for settings in known if key in settings]
        if len({each.value for each in present}) > 1:
            return True
        lacking = [settings for settings in known if key not in settings]
        chosen = any(each.origin != "default" and not each.origin.startswith("gin/") for each in present)
        built = owner(key) and any(owner(key) in map(owner, settings) for settings in lacking)
        return bool(lacking and (chosen or built))

    every = dict.fromkeys(key for settings in known for key in settings)
    keys = [key for key in every if key not in ("seed", "Experiment.seed") and differs(key)]
    found = [{key: settings[key].value if key in settings else None for key in keys} for settings in read]
    extras = {
        "changed while training": ["; ".join(group.runs[0].history) for group in groups],
        "evaluated with": [
            ", ".join(f"{k} = {x}" for k, x in group.runs[0].overrides.items()) for group in groups
        ],
    }
    shown = {name: column for name, column in extras.items() if any(column)}
    return [row | {name: column[i] or None for name, column in shown.items()} for i, row in enumerate(found)]

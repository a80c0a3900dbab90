"""Draws a comparison: the curves of training and validation, and each difference from the baseline."""

import dataclasses
import io
import itertools
import textwrap
from collections.abc import Sequence
from typing import Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from meshlm.research.compare.comparison import Comparison
from meshlm.research.compare.groups import Group
from meshlm.research.compare.runs import SavedRun, is_number

_Dashes = Literal["-", "--", ":", "-."]
_Style = tuple[str, _Dashes]

# Okabe and Ito's, which colour-blind readers can tell apart. Black is kept for the baseline.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_DASHES: Sequence[_Dashes] = ("-", "--", ":", "-.")
_X_LABELS = {"steps": "steps", "tokens": "target tokens", "time": "seconds of training"}
_LONGEST_LABEL = 48
_STYLE = {
    "text.parse_math": False,  # A name may have a $ in it.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "font.size": 10,
}


@dataclasses.dataclass(frozen=True)
class Curve:
    """`x` is [points], and `y` is [seeds, points]."""

    x: np.ndarray
    y: np.ndarray


def curve_of(runs: Sequence[SavedRun], split: str, metric: str, x_axis: str) -> Curve | None:
    """A metric at the steps at which all these runs logged it. Tokens and time are means over the runs."""
    logs = [
        {
            line["step"]: line[metric]
            for line in run.log
            if line["split"] == split and is_number(line.get(metric))
        }
        for run in runs
    ]
    steps = sorted(set.intersection(*map(set, logs))) if logs else []
    if not steps:
        return None
    x = np.array(steps, np.float64)
    if x_axis != "steps":
        column = ("tokens", "time").index(x_axis)
        spent = [run.spent() for run in runs]
        x = np.mean(
            [np.interp(x, list(each), [pair[column] for pair in each.values()]) for each in spent], axis=0
        )
    return Curve(x, np.array([[log[step] for step in steps] for log in logs]))


def render(comparison: Comparison, groups: Sequence[Group], x_axis: str, file_format: str) -> bytes:
    """The plot of the comparison's first metric, as the content of a png, svg or pdf file."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        file = io.BytesIO()
        _draw(comparison, groups, x_axis).savefig(file, format=file_format, dpi=150)
    return file.getvalue()


def _draw(comparison: Comparison, groups: Sequence[Group], x_axis: str) -> Figure:
    metric = next(iter(comparison.metrics), "loss")
    others = itertools.cycle((colour, dashes) for dashes in _DASHES for colour in _COLOURS)
    styles: dict[str, _Style] = {
        x.name: ("black", "-") if x.name == comparison.baseline else next(others) for x in groups
    }
    groups = [group for group in groups if group.counted]
    labels = [
        textwrap.fill(group.name + " (baseline)" * (group.name == comparison.baseline), 110, max_lines=3)
        for group in groups
    ]
    columns = max(1, min(len(labels), 4, 140 // (8 + max(map(len, labels), default=0))))
    legend_lines = -(-sum(label.count("\n") + 1 for label in labels) // columns)
    changed = any(
        metric in row.metrics and row.metrics[metric].difference is not None for row in comparison.variants
    )

    figure = Figure(figsize=(12, max(3.8, 0.4 * len(groups)) + 0.24 * legend_lines), layout="constrained")
    panels = figure.subplots(1, 2 + changed, width_ratios=[3, 3, 2.4][: 2 + changed])
    for axes, split, name in zip(panels, ("train", "validation"), ("loss", metric), strict=False):
        curves = {x.name: curve for x in groups if (curve := curve_of(x.counted, split, name, x_axis))}
        _draw_curves(axes, curves, styles)
        axes.set(title=f"{'Training' if split == 'train' else 'Validation'} {name}", xlabel=_X_LABELS[x_axis])
    if changed:
        _draw_differences(panels[2], comparison, metric, styles)
    if groups:
        handles = [
            Line2D([], [], color=styles[x.name][0], linestyle=styles[x.name][1], lw=2.5) for x in groups
        ]
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _draw_curves(axes: Axes, curves: dict[str, Curve], styles: dict[str, _Style]) -> None:
    """The mean over seeds, in a band from the lowest to the highest."""
    if not curves:
        axes.text(0.5, 0.5, "not logged", ha="center", color="grey", transform=axes.transAxes)
        return
    for name, curve in curves.items():
        colour, dashes = styles[name]
        marker = "o" if len(curve.x) <= 12 else None
        axes.plot(
            curve.x, curve.y.mean(axis=0), color=colour, linestyle=dashes, marker=marker, ms=3.5, lw=1.5
        )
        axes.fill_between(curve.x, curve.y.min(axis=0), curve.y.max(axis=0), color=colour, alpha=0.15, lw=0)
    # The steep start of a curve would leave no room for the end, where the variants are told apart.
    later = [each.y[:, each.x >= 0.15 * each.x[-1]] for each in curves.values()]
    low, high = min(y.min() for y in later), max(y.max() for y in later)
    if high > low:
        axes.set_ylim(low - 0.05 * (high - low), high + 0.1 * (high - low))
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=axes.get_xlim()[1] > 3))
    if axes.get_xlim()[1] >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _draw_differences(axes: Axes, comparison: Comparison, metric: str, styles: dict[str, _Style]) -> None:
    """A line for each variant, in the order of the legend, with a tick for each of its seeds."""
    measures = {row.name: row.metrics[metric] for row in comparison.variants if metric in row.metrics}
    origin = measures[comparison.baseline].mean
    shown = {
        name: x for name, x in measures.items() if x.difference is not None or name == comparison.baseline
    }
    axes.axvline(0, color="grey", lw=1)
    for place, (name, measure) in enumerate(shown.items()):
        colour, dashes = styles[name]
        if measure.interval:
            axes.plot(measure.interval, [place] * 2, color=colour, linestyle=dashes, lw=2.5)
        axes.plot(np.array(measure.values) - origin, [place] * len(measure.values), "|", color=colour, ms=11)
        axes.plot(measure.mean - origin, place, "o", color=colour, ms=7)
        axes.annotate(
            name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}",
            (0, place),
            xycoords=axes.get_yaxis_transform(),
            xytext=(0, 8),
            textcoords="offset points",
            color=colour,
            fontsize=8,
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
            in_layout=False,
        )
    axes.set(
        yticks=[],
        ylim=(len(shown) - 0.5, -0.7),
        title=f"Change in {comparison.split} {metric}",
    )
    axes.set_xlabel(f"mean, {100 * comparison.bootstrap.confidence:g}% interval and each seed")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.margins(x=0.08)
    axes.spines["left"].set_visible(False)

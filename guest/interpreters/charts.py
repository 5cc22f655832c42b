"""The data in a matplotlib figure, for a client that draws it again. docs/code.md describes the result."""

from __future__ import annotations

import importlib
import re
from typing import Any

Chart = Any

MOST_POINTS = 20_000


def has_type(artist: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(artist).__mro__)


def name_of(artist: Any, kind: str, number: int) -> str:
    """matplotlib gives a series with no label one that starts with an underscore."""
    label = str(artist.get_label() or "_")
    return f"{kind} {number}" if label.startswith("_") else label


def scale_of(axis: Any) -> str:
    converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
    name = type(converter).__name__
    return "datetime" if "Date" in name else "categorical" if "Category" in name else str(axis.get_scale())


def values_on(axis: Any, positions: Any) -> list[object]:
    """What those positions stand for."""
    scale = scale_of(axis)
    if scale == "datetime":
        return [one.isoformat() for one in importlib.import_module("matplotlib.dates").num2date(list(positions))]
    if scale == "categorical":
        return list(axis.get_major_formatter().format_ticks(positions))
    return [float(one) for one in positions]


def label_near(axis: Any, position: float) -> str:
    """That of the nearest tick, if the ticks name things rather than measure them."""
    if scale_of(axis) != "categorical" and not has_type(axis.get_major_locator(), "FixedLocator"):
        value = values_on(axis, [round(position, 9)])[0]
        return f"{value:g}" if isinstance(value, float) else str(value)
    ticks = zip(axis.get_majorticklocs(), axis.get_majorticklabels())
    return str(min(ticks, key=lambda tick: abs(tick[0] - position))[1].get_text())


def captions(across: Any, up: Any) -> Chart:
    found = {}
    for name, axis in (("x", across), ("y", up)):
        unit = re.search(r"\s\(([^)]*)\)|\[([^\]]*)\]", label := axis.get_label_text())
        found.update({f"{name}_label": label or None, f"{name}_unit": unit[1] or unit[2] if unit else None})
    return found


def of_points(axes: Any, kind: str, series: list[tuple[str, Any]]) -> Chart:
    chart = {"type": kind, **captions(axes.xaxis, axes.yaxis)}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart[f"{name}_scale"] = scale = scale_of(axis)
        ticks = axis.get_majorticklocs()
        chart[f"{name}_ticks"] = values_on(axis, ticks) if scale == "datetime" else [float(one) for one in ticks]
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_majorticklabels()]
    chart["elements"] = [
        {"label": label, "points": list(zip(values_on(axes.xaxis, xy[:, 0]), values_on(axes.yaxis, xy[:, 1])))}
        for label, xy in series
    ]
    return chart


def of_bars(axes: Any, groups: list[Any]) -> Chart:
    lying = groups[0].orientation == "horizontal"
    names, values = (axes.yaxis, axes.xaxis) if lying else (axes.xaxis, axes.yaxis)
    bars = [
        {
            "label": label_near(
                names, bar.get_y() + bar.get_height() / 2 if lying else bar.get_x() + bar.get_width() / 2
            ),
            "group": name_of(group, "Group", number),
            "value": float(bar.get_width() if lying else bar.get_height()),
        }
        for number, group in enumerate(groups)
        for bar in group
    ]
    return {"type": "bar", **captions(names, values), "elements": bars}


def of_boxes(axes: Any) -> Chart:
    """`boxplot` draws each as an outline or a patch, and as lines: two whiskers, two caps, a median and outliers."""
    outlines = [patch.get_path().vertices[:5] for patch in axes.patches if has_type(patch, "PathPatch")]
    lines = [line.get_xydata() for line in axes.lines if line.get_linestyle() != "None"]
    outlines += [xy for xy in lines if len(xy) == 5 and (xy[0] == xy[4]).all()]
    strokes = [xy for xy in lines if len(xy) == 2]
    if not outlines or len(strokes) != 5 * len(outlines):
        return None
    marks = [line.get_xydata() for line in axes.lines if line.get_linestyle() == "None"]
    along = 0 if strokes[2][0][1] == strokes[2][1][1] else 1  # a cap lies along the axis of the names
    names, values = (axes.xaxis, axes.yaxis)[along], (axes.xaxis, axes.yaxis)[1 - along]
    boxes = []
    for number in range(len(outlines)):
        low, high, _, _, median = (xy[:, 1 - along] for xy in strokes[5 * number : 5 * number + 5])
        place = strokes[5 * number][0][along]
        beyond = [float(point[1 - along]) for xy in marks for point in xy if point[along] == place]
        box = {"label": label_near(names, place), "min": low[1], "first_quartile": low[0], "median": median[0]}
        box.update(third_quartile=high[0], max=high[1], outliers=[v for v in beyond if not low[1] <= v <= high[1]])
        boxes.append(box)
    return {"type": "box_and_whisker", **captions(names, values), "elements": boxes}


def of_axes(axes: Any) -> Chart:
    groups = [one for one in axes.containers if has_type(one, "BarContainer")]
    wedges = [one for one in axes.patches if has_type(one, "Wedge")]
    clouds = [one for one in axes.collections if has_type(one, "PathCollection")]
    lines = [one for one in axes.lines if one.get_transform() == axes.transData]  # as a rule across the axes is not
    if axes.name != "rectilinear":
        chart = None
    elif groups:
        chart = of_bars(axes, groups)
    elif wedges:
        slices = [
            {"label": w.get_label(), "angle": round(float(w.theta2 - w.theta1), 4), "radius": w.r} for w in wedges
        ]
        chart = {"type": "pie", "elements": slices}
    elif clouds:
        series = [(name_of(one, "Series", at), one.get_offsets()) for at, one in enumerate(clouds)]
        chart = of_points(axes, "scatter", series)
    else:
        series = [(name_of(one, "Line", at), one.get_xydata()) for at, one in enumerate(lines)]
        chart = of_boxes(axes) or (series and of_points(axes, "line", series))
    return {**(chart or {"type": "unknown", "elements": []}), "title": axes.get_title() or None}


def count_points(axes: Any) -> int:
    in_lines = sum(len(line.get_xydata()) for line in axes.lines)
    return in_lines + sum(len(cloud.get_offsets()) for cloud in axes.collections) + 10 * len(axes.patches)


def describe(figure: Any) -> Chart:
    """None if it is empty or has too many points."""
    drawn = [axes for axes in figure.axes if axes.has_data() and axes.get_label() != "<colorbar>"]
    if not drawn or sum(map(count_points, drawn)) > MOST_POINTS:
        return None
    if len(drawn) == 1:
        return of_axes(drawn[0])
    title = figure._suptitle.get_text() if figure._suptitle else None
    return {"type": "superchart", "title": title, "elements": [of_axes(axes) for axes in drawn]}

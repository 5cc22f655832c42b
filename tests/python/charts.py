"""Figures of each kind whose data a result has, and that data."""

CHARTS = """
import datetime
figure, ((a, b), (c, d)) = plt.subplots(2, 2, figsize=(3, 3))
figure.suptitle("four")
a.plot([datetime.date(2020, 1, 1), datetime.date(2020, 1, 3)], [1, 10], label="up"); a.axhline(2)
a.set(title="line", yscale="log", ylabel="mass (kg)")
b.scatter(["x", "y"], [3, 4])
c.barh(["p", "q"], [5, 5]); c.set_xlabel("n")
d.pie([1, 3], labels=["less", "more"])
figure, (e, f, g) = plt.subplots(1, 3, figsize=(3, 2))
e.boxplot([[1, 2, 3, 4, 50], [2, 3, 4]]); e.set_xticklabels(["one", "two"])
f.bar([-0.2, 0.8], [1, 2], 0.4, label="m"); f.bar([0.2, 1.2], [3, 4], 0.4); f.set_xticks([0, 1], ["r", "s"])
figure.colorbar(g.imshow([[1, 2]]));
"""


def check_charts(charts):
    assert [(one["type"], one["title"]) for one in charts] == [("superchart", "four"), ("superchart", None)]
    line, scatter, lying, pie, boxes, bars, image = (one for chart in charts for one in chart["elements"])
    assert [line[key] for key in ("type", "title", "x_scale", "y_scale", "y_unit")] == [
        *("line", "line", "datetime", "log", "kg")
    ]
    points = [["2020-01-01T00:00:00+00:00", 1], ["2020-01-03T00:00:00+00:00", 10]]
    assert line["elements"] == [{"label": "up", "points": points}]
    assert (scatter["x_scale"], scatter["elements"][0]["points"]) == ("categorical", [["x", 3], ["y", 4]])
    assert ([(one["label"], one["value"]) for one in lying["elements"]], lying["y_label"]) == (
        [("p", 5), ("q", 5)],
        "n",
    )
    assert [(one["label"], one["angle"]) for one in pie["elements"]] == [("less", 90), ("more", 270)]
    assert [list(one.values()) for one in boxes["elements"]] == [
        ["one", 1, 2, 3, 4, 4, [50]],
        ["two", 2, 2.5, 3, 3.5, 4, []],
    ]
    assert [tuple(one.values()) for one in bars["elements"]] == [
        *(("r", "m", 1), ("s", "m", 2), ("r", "Group 1", 3), ("s", "Group 1", 4))
    ]
    assert image["type"] == "unknown"

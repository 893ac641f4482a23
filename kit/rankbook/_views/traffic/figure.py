"""Bars of bytes and time that show which dimension and layer dominate, with a table."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from rankbook._core import totals
from rankbook._core.records import CellResult
from rankbook._core.text import bytes_label, duration_label, plural, ranks_label
from rankbook._core.totals import Site
from rankbook._plot import captions
from rankbook._plot.captions import bold, escape, muted, shorten
from rankbook._plot.theme import Figure, figure, rank_colour
from rankbook._views.traffic import matrix
from rankbook._views.traffic.rows import TrafficRow, add_up, read_keys

BARS, COLOURS, LISTED = 12, 6, 12
_TOP, _AXIS, _BAR = 88, 48, 24
_MISSING = {"mesh_dim": "no mesh", "module": "no module", "phase": "no phase", "line": "no line"}
_OTHERS = "others"


class TrafficFigure(Figure):
    _rows: list[dict[str, Any]]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """A dict for each combination of the keys, with `calls`, `nbytes` and `seconds`."""
        return self._rows


def traffic_figure(
    result: CellResult,
    by: str | Iterable[str] | None = None,
    rank: int | None = None,
    time: str | None = "time in calls",
) -> TrafficFigure:
    """`time` says what the calls' times are. With None they have none."""
    keys, everyone = read_keys(by), totals.by_rank(result)
    rank = min(everyone, default=0) if rank is None else rank
    if isinstance(rank, str) and rank.strip().isdecimal():
        rank = int(rank)
    if everyone and (isinstance(rank, bool) or rank not in list(everyone)):
        raise ValueError(f"There are calls for {ranks_label(everyone)}, not for rank {rank!r}.")
    rows, title = add_up(everyone.get(rank, {}), keys), f"Traffic of rank {rank}"
    if rows:
        exchange = matrix.busiest(everyone, result.calls, rank)
        drawn = _draw(title, rows, keys, result._file, exchange, time)
    else:
        reason = ["The rank made no collective or point-to-point call."]
        drawn = captions.notice(title, reason if result._watched else captions.UNWATCHED)
    made = TrafficFigure(drawn)
    made._rows = [row.as_dict(keys) for row in rows]
    return made


def _label(site: Site, key: str, cell: str) -> str:
    if key == "line":
        return captions.place(site.file, site.line, cell, 44) or _MISSING[key]
    return getattr(site, key) or (key == "module" and site.model) or _MISSING[key]


def _folded(rows: list[TrafficRow], key: str, cell: str, most: int) -> list[str]:
    """Each row's label, of which at most `most` differ. Like layers go together first."""
    labels = [_label(row.site, key, cell) for row in rows]
    if key == "module" and len({*labels}) > most:
        labels = [re.sub(r"\b\d+\b", "*", label) for label in labels]
    sizes = _sums(labels, [row.nbytes for row in rows])
    kept = {label for label, _ in sizes.most_common(most - (len(sizes) > most))}
    return [label if label in kept else _OTHERS for label in labels]


def _sums(labels: Iterable[Any], values: Iterable[Any]) -> Counter[Any]:
    sums: Counter[Any] = Counter()
    for label, value in zip(labels, values, strict=True):
        sums[label] += value
    return sums


def _draw(
    title: str,
    rows: list[TrafficRow],
    keys: list[str],
    cell: str,
    exchange: matrix.Exchange | None,
    time: str | None,
) -> Figure:
    # A key that no call has, such as the mesh dimension under plain DDP, tells nothing.
    keys = [key for key in keys if any(getattr(r.site, key) is not None for r in rows)] or keys[:1]
    down = next((key for key in ("module", "line") if key in keys), keys[-1])
    across = next((key for key in keys if key != down), down)
    names, colours = _folded(rows, down, cell, BARS), _folded(rows, across, cell, COLOURS)
    sizes = [row.nbytes for row in rows]
    order = [name for name, _ in _sums(names, sizes).most_common()]
    bars, axes = _bars(rows, names, colours, order, time)

    left = 24 + 7 * max(12, *(len(shorten(name, 30)) for name in order))
    below = _table(rows, keys, cell, bool(time))
    height, lower = _BAR * len(order) + 8, 0
    notes = [captions.caption(_verdict(rows, names, colours), y=1, dy=_TOP - 36, dx=11 - left)]
    if exchange:
        side = min(_BAR * len(exchange.rows), 320)
        lower = side + _AXIS + 44
        trace, own = matrix.heatmap(exchange, side / (height + lower))
        bars.append(trace)
        axes |= own
        notes.append(captions.caption(_about(exchange, cell), y=0, dy=side + 38, dx=11 - left))
    gap = _AXIS + 18 * bool(exchange)
    bottom = gap + captions.LINE_HEIGHT * len(below) + 14
    return figure(
        bars,
        title=captions.title(title),
        height=_TOP + height + lower + bottom,
        margin={"l": left, "r": 24, "t": _TOP, "b": bottom, "autoexpand": False},
        barmode="stack",
        showlegend=across != down,
        legend={"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        yaxis={
            "domain": [lower / (height + lower), 1],
            "tickvals": list(range(len(order))),
            "ticktext": [f"{_noun(name)}{escape(shorten(name, 30))} " for name in order],
            "range": [len(order) - 0.5, -0.5],
            "fixedrange": True,
            "showgrid": False,
            "zeroline": False,
        },
        annotations=[*notes, captions.footer(below, dy=-gap, dx=12 - left)],
        **axes,
    )


def _bars(
    rows: list[TrafficRow], names: list[str], colours: list[str], order: list[str], time: str | None
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    pairs = list(zip(colours, names, strict=True))
    sizes, times = _sums(pairs, [r.nbytes for r in rows]), _sums(pairs, [r.seconds for r in rows])
    power = min((max(sizes.values()) or 1).bit_length() - 1, 30) // 10
    unit, scale = ("s", 1) if max(times.values()) >= 1 else ("ms", 1000)
    bars: list[dict[str, Any]] = []
    for number, (colour, _) in enumerate(_sums(colours, [r.nbytes for r in rows]).most_common()):
        own = [(colour, name) for name in order if (colour, name) in sizes]
        bar = {
            "type": "bar",
            "orientation": "h",
            "name": escape(colour),
            "legendgroup": str(number),
            "y": [order.index(name) for _, name in own],
            "marker": {"color": rank_colour(number)},
            "hoverinfo": "text",
            "hovertext": [
                f"{escape(', '.join(dict.fromkeys(pair)))}<br>"
                f"{bytes_label(sizes[pair])}" + f" in {duration_label(times[pair])}" * bool(time)
                for pair in own
            ],
        }
        bars.append(bar | {"x": [sizes[pair] / 1024**power for pair in own]})
        seconds = [times[pair] * scale for pair in own]
        bars += [bar | {"x": seconds, "xaxis": "x2", "showlegend": False}] * bool(time)

    def axis(text: str, domain: list[float]) -> dict[str, Any]:
        title = {"text": text, "standoff": 4}
        return {"title": title, "domain": domain, "anchor": "y", "rangemode": "nonnegative"}

    size = ("B", "KiB", "MiB", "GiB")[power]
    if not time:
        return bars, {"xaxis": axis(f"size ({size})", [0, 1])}
    return bars, {
        "xaxis": axis(f"size ({size})", [0, 0.56]),
        "xaxis2": axis(f"{time} ({unit})", [0.62, 1]),
    }


def _noun(label: str) -> str:
    """A layer of a Sequential has only a number, which would pass for a rank."""
    return "module " * label.isdigit()


def _verdict(rows: list[TrafficRow], *labellings: list[str]) -> str:
    sizes = [row.nbytes for row in rows]
    text = f"{bytes_label(sum(sizes))} in {plural(sum(row.calls for row in rows), 'call')}."
    most, whole = {}, sum(sizes)
    for labels in reversed(labellings):
        if len({*labels}) > 1 and whole:
            ((label, size),) = _sums(labels, sizes).most_common(1)
            named = _noun(label) + bold(escape(shorten(label, 30)))
            most[label] = f"{named} has {size / whole:.0%}"
    return f"{text} Of that, {' and '.join(most.values())}." if most else text


def _about(exchange: matrix.Exchange, cell: str) -> str:
    site = exchange.site
    inside = f" in {_label(site, 'module', cell)}" * (site.module is not None)
    during = f" during {site.phase}" * bool(site.phase)
    heading = escape(f"Rows of the busiest all_to_all{inside}{during}.")
    place = escape(captions.place(site.file, site.line, cell, 80))
    return f"{heading} {bold(exchange.verdict())}<br>{muted(place)}"


def _table(rows: list[TrafficRow], keys: list[str], cell: str, timed: bool) -> list[str]:
    body = [
        (
            *(shorten(_label(row.site, key, cell), 44) for key in keys),
            f"{row.calls:,}",
            bytes_label(row.nbytes),
            duration_label(row.seconds),
        )
        for row in rows[:LISTED]
    ]
    right = range(len(keys), len(keys) + 3)
    table = [(*keys, "calls", "size", "time"), *body]
    lines = captions.table([row if timed else row[:-1] for row in table], right=right)
    if rest := rows[LISTED:]:
        lines.append(muted(f"and {plural(len(rest), 'smaller row')}, which .rows has"))
    return lines

"""Bars of bytes and time that show which dimension and layer dominate, with a table."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from rankbook._core import totals
from rankbook._core.records import CellResult
from rankbook._core.text import bytes_label, duration_label, plural, ranks_label
from rankbook._core.totals import Site
from rankbook._plot import captions
from rankbook._plot.captions import bold, escape, muted, shorten
from rankbook._plot.theme import Figure, figure, rank_colour
from rankbook._views.traffic import matrix
from rankbook._views.traffic.folding import OTHERS, fold, sums
from rankbook._views.traffic.rows import TrafficRow, add_up, read_keys

BARS, COLOURS, LISTED = 12, 6, 12
_TITLE, _AXIS, _BAR, _LABEL = 38, 48, 24, 22
_TERMINAL = 96
_BOTH_WAYS = (
    "A link carries both ways at once, so the sums count the greater of sends and receives."
)
_MISSING = {"mesh_dim": "no mesh", "module": "no module", "phase": "no phase", "line": "no line"}


class _Bars(NamedTuple):
    keys: list[str]
    # For each row, the name of its bar and that of its colour.
    names: list[str]
    colours: list[str]
    # Layers that send more than those like them, with the factor.
    outliers: dict[str, float]


class TrafficFigure(Figure):
    _rows: list[dict[str, Any]]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """A dict for each combination of the keys, with the sums over its calls."""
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
    rows, title = add_up(everyone.get(rank, {}), keys, rank), f"Traffic of rank {rank}"
    if rows:
        exchange = matrix.busiest(everyone, result.calls, rank)
        drawn = _draw(title, rows, keys, result._file, exchange, time)
    else:
        drawn = captions.notice(title, captions.flow(" ".join(_no_calls(result))))
    made = TrafficFigure(drawn)
    made._rows = [row.as_dict(keys) for row in rows]
    return made


def traffic_text(result: CellResult) -> str:
    """For a terminal."""
    everyone = totals.by_rank(result)
    rank, keys = min(everyone, default=0), read_keys(None)
    if not (rows := add_up(everyone.get(rank, {}), keys, rank)):
        return " ".join([f"Traffic of rank {rank}.", *_no_calls(result)])
    bars = _arrange(rows, keys, result._file)
    exchange = matrix.busiest(everyone, result.calls, rank)
    said = f"Traffic of rank {rank}: {captions.plain(_verdict(rows, bars))}"
    table = _table(rows, bars.keys, result._file, True, _TERMINAL)
    lines = [said, *(f"  {captions.plain(line)}" for line in table), *_notes(rows, "")]
    if exchange and exchange.verdict():
        lines += map(captions.plain, _about(exchange, result._file))
    return "\n".join(lines)


def _no_calls(result: CellResult) -> list[str]:
    if not result._watched:
        return captions.UNWATCHED
    return ["The rank made no collective or point-to-point call."]


def _label(site: Site, key: str, cell: str) -> str:
    if key == "line":
        return captions.place(site.file, site.line, cell, 44) or _MISSING[key]
    return getattr(site, key) or (key == "module" and site.model) or _MISSING[key]


def _arrange(rows: list[TrafficRow], keys: list[str], cell: str) -> _Bars:
    # A key that no call has, such as the mesh dimension under plain DDP, tells nothing.
    keys = [key for key in keys if any(getattr(r.site, key) is not None for r in rows)] or keys[:1]
    down = next((key for key in ("module", "line") if key in keys), keys[-1])
    across = next((key for key in keys if key != down), down)
    sizes = [row.load for row in rows]
    (names, outliers), (colours, _) = (
        fold([_label(row.site, key, cell) for row in rows], sizes, most, layers=key == "module")
        for key, most in ((down, BARS), (across, BARS if across == down else COLOURS))
    )
    return _Bars(keys, names, colours, outliers)


def _draw(
    title: str,
    rows: list[TrafficRow],
    keys: list[str],
    cell: str,
    exchange: matrix.Exchange | None,
    time: str | None,
) -> Figure:
    arranged = keys, names, colours, _ = _arrange(rows, keys, cell)
    order, shades = ([n for n, _ in _loads(rows, each).most_common()] for each in (names, colours))
    bars, axes = _bars(rows, names, colours, order, time)

    ticks = [_noun(name) + _clipped(name) for name in order]
    left = 24 + round(6.5 * max(12, *map(len, ticks)))
    below = _table(rows, keys, cell, bool(time), captions.NARROW_TABLE)
    below += captions.remarks(_notes(rows, ", which .rows has"))
    verdict = captions.flow(_verdict(rows, arranged))
    key = {shorten(name, 24): rank_colour(number) for number, name in enumerate(shades)}
    legend = captions.legend(key) if colours != names else []
    top = _TITLE + captions.HEADLINE_HEIGHT * len(verdict + legend) + 16
    height, lower = _BAR * len(order) + 8, 0
    notes = [captions.caption(" <br>".join(verdict), y=1, dy=top - _TITLE, dx=11 - left)]
    if legend:
        notes.append(captions.caption("<br>".join(legend), y=1, dx=11 - left, yanchor="bottom"))
    if exchange:
        heading, place = _about(exchange, cell)
        about = [*captions.flow(heading), place]
        side = min(_BAR * len(exchange.rows), 320)
        lower = side + _AXIS + 12 + captions.HEADLINE_HEIGHT * len(about)
        trace, own = matrix.heatmap(exchange, side / (height + lower))
        bars.append(trace)
        axes |= own
        text = " <br>".join(about)
        notes.append(captions.caption(text, y=0, dy=side + 4, dx=11 - left, yanchor="bottom"))
    gap = _AXIS + 18 * bool(exchange)
    bottom = gap + captions.LINE_HEIGHT * len(below) + 14
    return figure(
        bars,
        title=captions.title(title),
        height=top + height + lower + bottom,
        margin={"l": left, "r": 24, "t": top, "b": bottom, "autoexpand": False},
        barmode="stack",
        showlegend=False,
        yaxis={
            "domain": [lower / (height + lower), 1],
            "tickvals": list(range(len(order))),
            "ticktext": [f"{escape(tick)} " for tick in ticks],
            "range": [len(order) - 0.5, -0.5],
            "fixedrange": True,
            "showgrid": False,
            "zeroline": False,
        },
        annotations=[*notes, captions.footer(below, dy=-gap, dx=12 - left)],
        **axes,
    )


def _loads(rows: list[TrafficRow], labels: Iterable[Any]) -> Counter[Any]:
    return sums(labels, [row.load for row in rows])


def _clipped(name: str) -> str:
    """Modules' names differ at their ends."""
    if " " in name or len(name) <= _LABEL:
        return shorten(name, _LABEL)
    return f"…{name[1 - _LABEL :]}"


def _bars(
    rows: list[TrafficRow], names: list[str], colours: list[str], order: list[str], time: str | None
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    pairs = list(zip(colours, names, strict=True))
    sizes, times = _loads(rows, pairs), sums(pairs, [row.seconds for row in rows])
    power = min(round(max(sizes.values()) or 1).bit_length() - 1, 30) // 10
    unit, scale = ("s", 1) if max(times.values()) >= 1 else ("ms", 1000)
    bars: list[dict[str, Any]] = []
    for number, (colour, _) in enumerate(_loads(rows, colours).most_common()):
        own = [(colour, name) for name in order if (colour, name) in sizes]
        bar = {
            "type": "bar",
            "orientation": "h",
            "name": escape(colour),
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
        bars += [bar | {"x": seconds, "xaxis": "x2"}] * bool(time)

    def axis(text: str, domain: list[float]) -> dict[str, Any]:
        title = {"text": text, "standoff": 4, "font": {"size": 11}}
        return {"title": title, "domain": domain, "anchor": "y", "rangemode": "nonnegative"}

    size = ("B", "KiB", "MiB", "GiB")[power]
    if not time:
        return bars, {"xaxis": axis(f"on the wire ({size})", [0, 1])}
    return bars, {
        "xaxis": axis(f"on the wire ({size})", [0, 0.52]),
        "xaxis2": axis(f"{time} ({unit})", [0.6, 1]),
    }


def _noun(label: str) -> str:
    """A layer of a Sequential has only a number, which would pass for a rank."""
    return "module " * (label.isdigit() or label == "*")


def _verdict(rows: list[TrafficRow], bars: _Bars) -> str:
    whole, calls = sum(row.load for row in rows), sum(row.calls for row in rows)
    text, most = f"{bytes_label(whole)} on the wire in {plural(calls, 'call')}.", {}
    for labels in (bars.colours, bars.names):
        loads = _loads(rows, labels)
        if whole and len(loads) > 1:
            loads.pop(OTHERS, None)
            ((label, size),) = loads.most_common(1)
            share = "over 99%" if 0.99 * whole < size < whole else f"{size / whole:.0%}"
            tied = [other for other in loads if loads[other] == size and other != label]
            rest = _named(tied[0]) if len(tied) == 1 else plural(len(tied), "other")
            verb = f"and {rest} have {share} each" if tied else f"has {share}"
            most[label] = f"{_named(label)} {verb}"
    if most:
        joint = ", and " if any(part.endswith("each") for part in most.values()) else " and "
        text += f" Of that, {joint.join(most.values())}."
    for label, times in Counter(bars.outliers).most_common(1):
        text += f" Layer {bold(escape(shorten(label, 44)))} sends {times:.1f} times the usual."
    return text


def _named(label: str) -> str:
    return _noun(label) + bold(escape(shorten(label, 44)))


def _about(exchange: matrix.Exchange, cell: str) -> tuple[str, str]:
    site = exchange.site
    inside = f" in {shorten(_label(site, 'module', cell), 44)}" * (site.module is not None)
    during = f" during {site.phase}" * bool(site.phase)
    heading = escape(f"Rows of the busiest all_to_all{inside}{during}.")
    place = escape(captions.place(site.file, site.line, cell, captions.NARROW_TABLE))
    return f"{heading} {bold(exchange.verdict())}", muted(place)


def _table(
    rows: list[TrafficRow], keys: list[str], cell: str, timed: bool, width: int
) -> list[str]:
    body = [
        (
            *(
                _noun(name) + shorten(name, 44)
                for name in (_label(row.site, k, cell) for k in keys)
            ),
            f"{row.calls:,}",
            bytes_label(row.wire_bytes),
            duration_label(row.seconds),
        )
        for row in rows[:LISTED]
    ]
    right = range(len(keys), len(keys) + 3)
    table = [row if timed else row[:-1] for row in [(*keys, "calls", "wire", "time"), *body]]
    loose = [keys.index(key) for key in ("line", "module", "mesh_dim", "phase") if key in keys]
    return captions.narrow_table(table, right, loose, width)


def _notes(rows: list[TrafficRow], more: str) -> list[str]:
    notes = [f"and {plural(len(rows) - LISTED, 'smaller row')}{more}"] * (len(rows) > LISTED)
    return notes + [_BOTH_WAYS] * any(row.load < row.wire_bytes for row in rows)

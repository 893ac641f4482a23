"""Draws an excerpt of an array on a sheet, with the indices of its rows and columns."""

import math
from itertools import pairwise, product

from rankbook._plot.captions import bold, escape, muted, shorten
from rankbook._plot.layout import CHARACTER, COLUMN_GAP, LINE, MARGIN, WIDTH, Index
from rankbook._plot.sheet import Sheet, Tile

_ROOM = WIDTH - 2 * MARGIN
_GAP = 10


def add_grids(
    sheet: Sheet, grids: dict[str, dict[Index, Tile]], drawn: tuple[Index, ...], shape: Index
) -> None:
    """Titled grids side by side. The last dim runs across, and the others down."""
    if not grids:
        return
    rows, columns = list(product(*drawn[:-1])), list(product(*drawn[-1:]))
    row_names = {row: ",".join(map(str, row)) for row in rows}
    indent = max(map(len, row_names.values())) * CHARACTER + (8 if drawn[1:] else 0)
    longest = max(2, *(len(cell.text) for grid in grids.values() for cell in grid.values()))
    wanted = longest * CHARACTER + 11
    step = max(3, min(wanted, (_ROOM - indent - _GAP - _offsets(columns, 0)[1]) // len(columns)))
    (lefts, width), (tops, height) = _offsets(columns, step), _offsets(rows, LINE)
    titles = [shorten(title, 60) for title in grids]
    pitch = max(indent + width, *(len(title) * CHARACTER for title in titles)) + COLUMN_GAP
    across = max(1, (_ROOM + COLUMN_GAP) // pitch)
    header = (LINE if any(titles) else 4) + (18 if drawn else 0)

    for n, grid in enumerate(grids.values()):
        left = MARGIN + n % across * pitch
        top = sheet.height + 2 + n // across * (header + height + 8) + header
        sheet.label(left, top - header, bold(escape(titles[n])))
        for row, name in row_names.items():
            sheet.label(left, top + tops[row], muted(name))
            if drawn and drawn[-1][-1] < shape[-1] - 1:
                sheet.label(left + indent + width + 2, top + tops[row], muted("…"))
        free = 0
        for column, x in lefts.items():
            if column and x >= free:
                centred = max(0, step - 2 - len(str(column[0])) * CHARACTER) // 2
                sheet.label(left + indent + x + centred, top - 19, muted(str(column[0])))
                free = x + (len(str(column[0])) + 1) * CHARACTER
        for index, cell in grid.items():
            x, y = left + indent + lefts[index[-1:]], top + tops[index[:-1]]
            sheet.cell(x, y, step, LINE, cell if step == wanted else cell._replace(text=""))
    sheet.height += math.ceil(len(grids) / across) * (header + height + 8)
    if step < wanted:
        sheet.write("Too many numbers to print; hover to read.")


def _offsets(indices: list[Index], step: int) -> tuple[dict[Index, int], int]:
    """Each row's or column's offset, and the total. A gap stands for what is left out."""
    offsets = {indices[0]: 0}
    for before, index in pairwise(indices):
        adjacent = index == (*before[:-1], before[-1] + 1)
        offsets[index] = offsets[before] + step + (0 if adjacent else _GAP)
    return offsets, offsets[indices[-1]] + step

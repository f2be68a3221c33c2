"""A picture becomes an overview and, if it is large, a grid of slices. Each of them is a tile."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

PATCH = 14
TILE_EMBEDDINGS = 64
_TILE_SIDE = 448  # a tile keeps its proportions, and has about the area of a square with this side

Tile = NDArray[np.uint8]
"""[height, width, 3], in whole patches."""


class Grid(NamedTuple):
    """A `Grid` says how a picture is sliced. One that has only its overview has no cells."""

    columns: int = 0
    rows: int = 0

    @property
    def tiles(self) -> int:
        return 1 + self.columns * self.rows


def grid_for(width: int, height: int, max_slices: int) -> Grid:
    """Of the grids with about as many cells as the picture has tiles, take the one most like it."""
    needed = min(math.ceil(width * height / _TILE_SIDE**2), max_slices)
    if needed == 1:
        return Grid()
    grids = [
        Grid(columns, cells // columns)
        for cells in range(max(2, needed - 1), min(needed + 1, max_slices) + 1)
        for columns in range(1, cells + 1)
        if cells % columns == 0
    ]
    aspect = math.log(width / height)
    return min(grids, key=lambda grid: abs(aspect - math.log(grid.columns / grid.rows)))


def tiles_of(picture: Image.Image, grid: Grid) -> list[Tile]:
    """Return the overview, and then the cells row by row."""
    overview = _resized(picture, *_tile_size(*picture.size))
    if not grid.rows:
        return [overview]
    cell = (max(1, round(side / count)) for side, count in zip(picture.size, grid, strict=True))
    width, height = _tile_size(*cell)
    whole = _resized(picture, width * grid.columns, height * grid.rows)
    rows = np.split(whole, grid.rows)
    return [overview, *(tile for row in rows for tile in np.split(row, grid.columns, axis=1))]


def _tile_size(width: int, height: int) -> tuple[int, int]:
    aspect = width / height
    high = int(_TILE_SIDE / math.sqrt(aspect))
    return _in_patches(int(high * aspect)), _in_patches(high)


def _in_patches(pixels: int) -> int:
    return PATCH * max(1, round(pixels / PATCH))


def _resized(picture: Image.Image, width: int, height: int) -> Tile:
    return np.asarray(picture.resize((width, height), Image.Resampling.BICUBIC))

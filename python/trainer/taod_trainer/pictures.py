"""Drawing, for people who want to see what a model did."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from .images import scaled

SIDE = 512
LINE = 20
CELL = 44
MOST_CLASSES = 30
FONT = ImageFont.load_default(13)


def colour(label: int) -> tuple[int, int, int]:
    """Neighbours are a golden angle apart."""
    red, green, blue = colorsys.hsv_to_rgb(label * 0.382 % 1, 0.9, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def to_draw_on(image: Image.Image) -> Image.Image:
    return image.resize(scaled(image.size, SIDE / max(image.size)), Image.Resampling.BICUBIC)


def tag(image: Image.Image, at: tuple[float, float], text: str, label: int) -> None:
    pen = ImageDraw.Draw(image)
    pen.rectangle(pen.textbbox(at, text, FONT), colour(label))
    pen.text(at, text, "black", FONT)


def side_by_side(panels: Sequence[tuple[str, Image.Image]]) -> Image.Image:
    """Each under its title."""
    widths = [max(image.width, int(FONT.getlength(title[:100])) + 8) + 4 for title, image in panels]
    sheet = Image.new("RGB", (sum(widths) - 4, LINE + max(image.height for _, image in panels)), "white")
    for place, (title, image) in enumerate(panels):
        left = sum(widths[:place])
        sheet.paste(image, (left, LINE))
        ImageDraw.Draw(sheet).text((left + 4, 2), title[:100], "black", FONT)
    return sheet


def confusion(matrix: NDArray[numpy.int64], names: list[str]) -> Image.Image:
    """Shaded by each cell's share of its row. Of many classes, it shows those that are confused most."""
    errors = matrix.sum(0) + matrix.sum(1) - 2 * matrix.diagonal()
    shown = sorted(numpy.argsort(-errors, kind="stable")[:MOST_CLASSES].tolist())
    labels = [names[label][:30] for label in shown]
    margin = int(max(map(FONT.getlength, labels))) + 12
    side = margin + CELL * len(shown)
    grid, headings = Image.new("RGB", (side, side), "white"), Image.new("RGB", (margin, side - margin), "white")
    pen = ImageDraw.Draw(grid)
    for row, true in enumerate(shown):
        top = margin + row * CELL
        pen.text((margin - 6, top + CELL // 2), labels[row], "black", FONT, anchor="rm")
        ImageDraw.Draw(headings).text((6, row * CELL + CELL // 2), labels[row], "black", FONT, anchor="lm")
        for column, predicted in enumerate(shown):
            count, left = int(matrix[true, predicted]), margin + column * CELL
            share = count / max(int(matrix[true].sum()), 1)
            shade = tuple(round(255 - share * (255 - full)) for full in (20, 80, 160))
            pen.rectangle((left, top, left + CELL - 1, top + CELL - 1), shade, "lightgrey")
            ink = "white" if share > 0.5 else "black"
            pen.text((left + CELL // 2, top + CELL // 2), _short(count) if count else "", ink, FONT, anchor="mm")
    grid.paste(headings.transpose(Image.Transpose.ROTATE_90), (margin, 0))
    some = f", of the {len(shown)} most confused" if len(shown) < len(names) else ""
    return side_by_side([(f"Rows are true classes, and columns predicted ones{some}", grid)])


def save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=90)


def _short(count: int) -> str:
    for unit, size in (("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if count >= 10 * size:
            return f"{count // size}{unit}"
    return str(count)

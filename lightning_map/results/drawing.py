"""Draw shapes and their captions on a photo, or on a part of it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from lightning_map.geometry.base import DrawnAs
from lightning_map.results.cases import Cases, Sketch
from lightning_map.results.text import shortened

Colour = tuple[int, int, int]
#: Left, top, right and bottom.
Window = tuple[float, float, float, float]

TRUE_POSITIVE, FALSE_POSITIVE, FALSE_NEGATIVE = (0, 200, 110), (255, 90, 70), (255, 215, 0)
_FARTHEST = 1e5  # pixels; Pillow's integer coordinates overflow on a diverged model's boxes
_MASK_OPACITY = 60
_SHADE = (0, 0, 0, 150)
_CAPTION_SHARE = 0.08  # of a picture, at most, is under captions
_LONGEST_CAPTION = 20
# Among COCO's 17 keypoints: the face, the arms, the trunk and the legs.
_COCO_KEYPOINTS = 17
_COCO_LIMBS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (5, 11, 12, 6), (11, 13, 15), (12, 14, 16))


class Mark(NamedTuple):
    sketch: Sketch
    colour: Colour
    caption: str = ""


class Pen:
    """One typeface, in any size."""

    def __init__(self, font: str | None) -> None:
        self._file = font
        self._sizes: dict[int, ImageFont.FreeTypeFont | ImageFont.ImageFont] = {}

    def font(self, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
        if size not in self._sizes:
            self._sizes[size] = ImageFont.truetype(self._file, size) if self._file else ImageFont.load_default(size)
        return self._sizes[size]


def check_drawable(drawn_as: DrawnAs | None) -> None:
    if drawn_as is None:
        raise ValueError(
            "These shapes cannot be drawn on a photo: only 2D boxes, rotated boxes, masks and keypoints can"
        )


def whole_image(photo: Image.Image, cases: Cases, image: int, size: tuple[int, int], pen: Pen) -> Image.Image:
    """The `photo` at `size`, with the true positives, false positives and false negatives of its `image`."""
    (found, missed), verdicts = cases.in_image(image), cases.detections

    def name(label: Tensor) -> str:
        return shortened(cases.examination.scoring.name_of(int(label)), _LONGEST_CAPTION)

    hits, marks = list[Mark](), list[Mark]()
    for row, is_tp in zip(found, verdicts.is_tp[found].tolist(), strict=True):
        caption = f"{name(verdicts.label[row])} {verdicts.score[row]:.2f}"
        mark = Mark(cases.sketch(row, False), TRUE_POSITIVE if is_tp else FALSE_POSITIVE, caption)
        (hits if is_tp else marks).append(mark)
    marks += [Mark(cases.sketch(row, True), FALSE_NEGATIVE, name(cases.ground_truth.label[row])) for row in missed]
    return marked(photo, marks + hits, (0, 0, *photo.size), size, pen)


def corners_in(photo: Image.Image, sketch: Sketch) -> np.ndarray:
    """`[4, 2]`, in the photo's pixels."""
    corners: np.ndarray = sketch.corners.numpy() * (photo.size if sketch.is_relative else 1)
    return corners


def marked(photo: Image.Image, marks: Sequence[Mark], window: Window, size: tuple[int, int], pen: Pen) -> Image.Image:
    """The `window` of the `photo` at `size`. The first `marks` are drawn on top, and are the first to get captions."""
    picture = photo.resize(size, Image.Resampling.BILINEAR, window)
    draw, width = ImageDraw.Draw(picture, "RGBA"), max(2, max(size) // 500)
    origin, scale = np.array(window[:2]), np.array(size) / np.subtract(window[2:], window[:2])

    def placed(points: np.ndarray) -> np.ndarray:
        return np.asarray(((points - origin) * scale).clip(-_FARTHEST, _FARTHEST).round())

    marks = [mark for mark in marks if mark.sketch.corners.isfinite().all()]
    outlines = [placed(corners_in(photo, mark.sketch)) for mark in marks]
    for (sketch, colour, _), outline in zip(marks[::-1], outlines[::-1], strict=True):
        if sketch.mask is not None:
            _paint_mask(picture, sketch.mask, np.divide(window, photo.size * 2), colour, width)
        elif sketch.keypoints is not None:
            _draw_keypoints(
                draw, placed(sketch.keypoints.numpy() * (photo.size if sketch.is_relative else 1)), colour, width
            )
            _draw_outline(draw, outline, colour, 1)
        else:
            _draw_outline(draw, outline, colour, width)
    _write_captions(draw, size, marks, outlines, pen)
    return picture


def _draw_outline(draw: ImageDraw.ImageDraw, corners: np.ndarray, colour: Colour, width: int) -> None:
    points = np.concatenate([corners, corners[:2]]).ravel().tolist()
    draw.line(points, _SHADE, width + 2, joint="curve")  # so that red shows on a red object
    draw.line(points, colour, width, joint="curve")


def _paint_mask(picture: Image.Image, mask: Tensor, shares: np.ndarray, colour: Colour, width: int) -> None:
    """A tint with a solid rim. `shares` `[4]` is the part of the `mask` `[H, W]` that the picture shows."""
    source = Image.fromarray(mask.numpy().astype(np.uint8) * 255)
    scaled = source.resize(picture.size, Image.Resampling.BILINEAR, tuple(shares.clip(0, 1) * (source.size * 2)))
    if (box := scaled.getbbox()) is None:
        return
    core = inside = np.asarray(scaled.crop(box)) > 100
    for _ in range(width):
        padded = np.pad(core, 1)
        core = core & padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    picture.paste(colour, box, Image.fromarray(np.where(core, _MASK_OPACITY, inside * 255).astype(np.uint8)))


def _draw_keypoints(draw: ImageDraw.ImageDraw, points: np.ndarray, colour: Colour, width: int) -> None:
    is_there = np.isfinite(points).all(1)
    for limb in _COCO_LIMBS if len(points) == _COCO_KEYPOINTS else ():
        for bone in map(list, pairwise(limb)):
            if is_there[bone].all():
                draw.line(points[bone].ravel().tolist(), colour, width)
    for x, y in points[is_there].tolist():
        draw.ellipse((x - width - 1, y - width - 1, x + width + 1, y + width + 1), colour, "black")


def _write_captions(
    draw: ImageDraw.ImageDraw, size: tuple[int, int], marks: Sequence[Mark], outlines: list[np.ndarray], pen: Pen
) -> None:
    """On a band that the photo shows through, above or below each shape, wherever no other caption is."""
    height = max(12, max(size) // 55)
    font, room, taken = pen.font(height), max(_CAPTION_SHARE * size[0] * size[1], 30 * height**2), np.empty((0, 4))
    for (_, colour, caption), outline in zip(marks, outlines, strict=True):
        (left, top), (right, bottom) = outline.min(0), outline.max(0)
        if not caption or room <= 0 or min(right, bottom) < 0 or left > size[0] or top > size[1]:
            continue
        length = font.getlength(caption) + 2
        x = max(min(left, size[0] - length), 1)
        for y in (max(top - height - 4, 0), min(bottom + 2, size[1] - height - 3)):
            place = np.array([x, y, x + length, y + height + 2])
            if not ((taken[:, :2] < place[2:]) & (taken[:, 2:] > place[:2])).all(1).any():
                draw.rectangle(place.tolist(), _SHADE)
                draw.text((x + 1, y), caption, tuple((channel + 255) // 2 for channel in colour), font)
                room, taken = room - length * height, np.vstack([taken, place])
                break

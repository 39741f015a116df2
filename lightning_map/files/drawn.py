"""The shapes that labelling tools save: CVAT's XML, and LabelMe's JSON for each image."""

import math
import re
import warnings
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import msgspec
import numpy as np

from lightning_map.files.annotations import Annotations, ImageInfo, numbered, refuse, stem_of
from lightning_map.files.disk import read_text, with_progress
from lightning_map.files.formats import refuse_format

_CIRCLE = np.exp(2j * math.pi * np.arange(64) / 64)


class _Object(NamedTuple):
    image: int
    name: str
    #: `[n]` complex, `x + iy`; `None` for a shape that encloses nothing, such as a line.
    outline: np.ndarray | None
    place: str
    #: The shapes of one image and class with the same group are parts of one object.
    group: int | str | None = None


class _Shape(msgspec.Struct):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None


class _LabelMeFile(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_height: float | None = None
    image_width: float | None = None


def read_labelme(folder: Path, files: list[Path]) -> Annotations:
    images, objects = [], []
    for index, path in enumerate(with_progress(files, f"Reading {folder.name}")):
        try:
            content = msgspec.json.decode(read_text(path), type=_LabelMeFile, strict=False)
        except (msgspec.DecodeError, RecursionError) as error:
            refuse_format(path, f"is not a LabelMe file ({error}); for a COCO file, name the file itself")
        images.append(ImageInfo(stem=path.stem, size=_size(content.image_height, content.image_width), file=str(path)))
        for number, shape in enumerate(content.shapes, 1):
            points, outline = np.array([complex(*point) for point in shape.points]), None
            if shape.shape_type in ("rectangle", "mask") and len(points) == 2:
                outline = _rectangle(*points)
            elif shape.shape_type == "circle" and len(points) == 2:
                outline = points[0] + abs(points[1] - points[0]) * _CIRCLE
            elif (
                shape.shape_type in (None, "polygon", "rectangle", "rotation", "oriented_rectangle") and len(points) > 2
            ):
                outline = points
            group = shape.group_id if shape.shape_type in (None, "polygon") else None
            objects.append(_Object(index, shape.label.strip(), outline, f"{path}, shape {number}", group))
            if shape.shape_type == "mask":
                objects[-1] = objects[-1]._replace(outline=points[:2])
    return _annotations(folder, images, objects)


def read_cvat(path: Path, root: Element) -> Annotations:
    """Both layouts: shapes in each `<image>`, and a video's in each `<track>`."""
    images: list[ImageInfo] = []
    objects = []
    element = root
    try:
        for entry in root.findall("image"):
            element, name = entry, entry.attrib["name"]
            size = _size(float(entry.get("height", 0)), float(entry.get("width", 0)))
            for element in entry:
                if element.tag != "tag":
                    label = element.attrib["label"].strip()
                    objects.append(
                        _Object(len(images), label, _outline(element), f"{path}, line {element.get('line')}")
                    )
            images.append(ImageInfo(stem=stem_of(name), size=size, file=name))
        frames: dict[int, int] = {}
        size = _size(*(float(root.findtext(f".//original_size/{side}", "0")) for side in ("height", "width")))
        for track in root.findall("track"):
            for element in track:
                if element.get("outside") != "1":
                    index = frames.setdefault(int(element.attrib["frame"]), len(images) + len(frames))
                    label = track.attrib["label"].strip()
                    objects.append(_Object(index, label, _outline(element), f"{path}, line {element.get('line')}"))
    except (KeyError, ValueError) as error:
        problem = f"has no attribute {error}" if isinstance(error, KeyError) else f"has a bad number: {error}"
        refuse(f"{path}, line {element.get('line')}", f"<{element.tag}> {problem}")
    images += [ImageInfo(stem=f"frame_{frame:06}", size=size) for frame in frames]
    ground_truth = _annotations(path, images, objects)
    ground_truth.lists_all_images = not frames
    return ground_truth


def _outline(shape: Element) -> np.ndarray | None:
    def point(x: str, y: str) -> complex:
        return complex(float(shape.attrib[x]), float(shape.attrib[y]))

    if shape.tag == "polygon":
        numbers = np.array(re.split("[,;]", shape.attrib["points"]), dtype=np.float64)
        return numbers.view(np.complex128)
    if shape.tag == "mask":
        return np.array([point("left", "top"), point("left", "top") + point("width", "height")])
    if shape.tag == "box":
        outline = _rectangle(point("xtl", "ytl"), point("xbr", "ybr"))
    elif shape.tag == "ellipse":
        radii = point("rx", "ry")
        outline = point("cx", "cy") + radii.real * _CIRCLE.real + 1j * radii.imag * _CIRCLE.imag
    else:
        return None
    if angle := math.radians(float(shape.get("rotation", 0))):
        outline = outline.mean() + (outline - outline.mean()) * np.exp(1j * angle)
    return outline


def _rectangle(first: complex, second: complex) -> np.ndarray:
    return np.array([first, complex(second.real, first.imag), second, complex(first.real, second.imag)])


def _size(height: float | None, width: float | None) -> tuple[float, float] | None:
    return (height, width) if height and width else None


def _annotations(path: Path, images: list[ImageInfo], shapes: list[_Object]) -> Annotations:
    if open_shapes := [shape.place for shape in shapes if shape.outline is None]:
        message = f"{len(open_shapes):,} shape(s) that enclose nothing, such as points and lines, are left out"
        warnings.warn(f"{message}: see {open_shapes[0]}.", stacklevel=2)
    grouped: dict[object, tuple[_Object, list[np.ndarray]]] = {}
    for index, shape in enumerate(shapes):
        if shape.outline is not None:
            key = index if shape.group is None else (shape.image, shape.name, shape.group)
            grouped.setdefault(key, (shape, []))[1].append(shape.outline.view(np.float64))
    objects, parts = [own for own, _ in grouped.values()], [own for _, own in grouped.values()]
    points = [np.concatenate(own).reshape(-1, 2) for own in parts]
    is_oriented = bool(points) and all(len(own) == 4 for own in points)
    boxes = [own.ravel() if is_oriented else [*own.min(0), *np.ptp(own, axis=0)] for own in points]
    return Annotations(
        path,
        images,
        np.array([own.image for own in objects], dtype=np.int64),
        *numbered([own.name for own in objects]),
        np.array(boxes, dtype=np.float64).reshape(-1, 8 if is_oriented else 4),
        [own.place for own in objects].__getitem__,
        # Of a painted mask only the two corners are read, so it has no segmentation.
        masks=[[part.tolist() for part in own if len(part) > 4] for own in parts],
        spells_classes=True,
    )

"""Pascal VOC XML, one file for each image."""

from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from lightning_map.files.annotations import Annotations, ImageInfo, numbered, refuse, to_xywh
from lightning_map.files.disk import read_text, with_progress
from lightning_map.files.formats import refuse_format

MAX_DEPTH = 100
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def read_voc(folder: Path, files: list[Path]) -> Annotations:
    images, image, names, corners, difficult, places = [], [], [], [], [], []
    for index, path in enumerate(with_progress(files, f"Reading {folder.name}")):
        root = parse_xml(path)
        if root.tag != "annotation":
            refuse_format(path, f"is not a Pascal VOC file: it starts with <{root.tag}>, not <annotation>")
        height, width = (_number(path, root, f"size/{side}", default="0") for side in ("height", "width"))
        images.append(ImageInfo(stem=path.stem, size=(height, width) if height > 0 and width > 0 else None))
        for item in root.findall("object"):
            place = f"{path}, line {item.get('line')}"
            name, flag = item.findtext("name", "").strip(), item.findtext("difficult", "").strip().lower()
            if not name or flag not in _FLAGS:
                refuse(place, f"<difficult> must be 0 or 1, got {flag!r}" if name else "the object has no <name>")
            corners.append([_number(place, item, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")])
            image.append(index)
            names.append(name)
            difficult.append(_FLAGS[flag])
            places.append(place)
    return Annotations(
        folder,
        images,
        np.array(image, dtype=np.int64),
        *numbered(names),
        to_xywh(np.array(corners, dtype=np.float64).reshape(-1, 4), "xyxy"),
        places.__getitem__,
        {"difficult": np.array(difficult, dtype=bool)},
        spells_classes=True,
    )


def _number(place: object, element: Element, child: str, default: str = "") -> float:
    text = element.findtext(child, "").strip() or default
    try:
        return float(text)
    except ValueError:
        refuse(place, f"<{child}> must be a number, got {text[:40]!r}")


def parse_xml(path: Path) -> Element:
    """With lower-case tags, and each element's line among its attributes."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    data = read_text(path)
    blank_lines = data.count("\n", 0, len(data) - len(data.lstrip()))
    open_tags: list[str] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        open_tags.append(tag.lower())
        if len(open_tags) > MAX_DEPTH:
            raise ValueError(f"elements are nested more deeply than the limit of {MAX_DEPTH}")
        builder.start(open_tags[-1], attributes | {"line": str(parser.CurrentLineNumber + blank_lines)})

    def refuse_entity(*_: object) -> None:
        raise ValueError("entity declarations are refused, as they can expand without limit")

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: builder.end(open_tags.pop())
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entity
    try:
        parser.Parse(data.lstrip(), True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        problem = expat.ErrorString(error.code) if isinstance(error, expat.ExpatError) else str(error)
        refuse(f"{path}, line {parser.CurrentLineNumber + blank_lines}", f"cannot be read as XML: {problem}")
    return builder.close()

"""One side of an evaluation, as a file or a folder gives it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np


@dataclass
class ImageInfo:
    """Whatever the format knows of an image."""

    id: int | str | None = None
    #: The file name without its folder and extension.
    stem: str | None = None
    #: Height and width.
    size: tuple[float, float] | None = None
    #: What a target would say of the whole image, such as LVIS's `neg_category_ids`.
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(self.id if self.stem is None else self.stem)


@dataclass
class Annotations:
    """`n` objects in file order."""

    path: Path
    images: list[ImageInfo]
    #: `[n]` indices into `images`.
    image: np.ndarray
    #: `[n]` class numbers, and the names of those that have one.
    label: np.ndarray
    names: dict[int, str]
    #: `[n, 4]` `xywh` or `[n, 8]` corners, float64. NaN where a record has no box.
    boxes: np.ndarray
    #: Where an object is written, such as "labels/7.txt, line 3".
    locate: Callable[[int], str]
    #: `[n, ...]` each, of those that the format has: `scores`, `iscrowd`, `difficult`, `area`, `keypoints`.
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    #: COCO segmentations, if masks were asked for.
    masks: list[Any] = field(default_factory=list)
    #: Whether boxes are fractions of the image's sides.
    normalised: bool = False
    #: Whether `images` has every image, those without objects too.
    lists_all_images: bool = False
    #: Whether `images` is in the order that breaks ties between scores.
    orders_images: bool = False
    #: Whether the files spell classes out, so that `label` only numbers the `names`.
    spells_classes: bool = False
    #: Whether `label` holds COCO-style category ids, not positions in a class list.
    has_category_ids: bool = False
    #: Whether it is a bare list of results, whose class numbers tools write in several ways.
    is_results_list: bool = False
    frequencies: dict[int, str] = field(default_factory=dict)
    #: Where the image files may be, for their sizes.
    image_files: list[Path] = field(default_factory=list)

    def refuse(self, bad: np.ndarray | np.bool_, problem: str) -> None:
        """Raise for the first object where `bad` holds, if there is one."""
        if bad.any():
            refuse(self.locate(int(bad.argmax())), problem)


def refuse(where: object, problem: str) -> NoReturn:
    raise ValueError(f"{where}: {problem}") from None


def numbered(names: list[str]) -> tuple[np.ndarray, dict[int, str]]:
    """Number the distinct `names` in alphabetical order: each one's number, and the name of each number."""
    number = {name: index for index, name in enumerate(sorted(set(names)))}
    return np.fromiter(map(number.__getitem__, names), np.int64, len(names)), dict(enumerate(number))


def to_xywh(boxes: np.ndarray, box_format: str) -> np.ndarray:
    near, other = boxes[:, :2], boxes[:, 2:]
    if box_format == "xyxy":
        return np.hstack([near, other - near])
    return np.hstack([near - other / 2, other]) if box_format == "cxcywh" else boxes

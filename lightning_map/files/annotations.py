"""One side of an evaluation, as a file or a folder gives it."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

IMAGE_SUFFIXES = tuple(f".{name}" for name in "jpg jpeg png bmp tif tiff webp avif heic heif jp2 dng mpo pfm".split())  # noqa: SIM905
_NORMALISED_LIMIT = 2.0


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
    #: The path of the image or of its label file, as far as it is given.
    file: str | None = None
    #: Its entry in a COCO file, or a video's in ActivityNet's.
    entry: dict[str, Any] | None = None
    #: Whether the protocol leaves it out, and its predictions with it.
    is_skipped: bool = False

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
    #: `[n, 4]` `xywh`, `[n, 8]` corners or `[n, 2]` segments in time, float64. NaN where a record has no box.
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
    #: The box format that the numbers were read in, if nobody stated it and they may be in another.
    assumed_format: str | None = None
    #: Whether `names` is from a class list that merely lay nearby.
    has_found_names: bool = False
    #: Whether `names` holds just numbers, as the file says only how many classes there are.
    has_only_class_count: bool = False
    #: The protocol that the format of the ground truth stands for, if any.
    protocol: str | None = None
    is_yolo: bool = False
    keypoint_count: int | None = None

    @property
    def has_segments(self) -> bool:
        return bool(self.boxes.shape[1] == 2)

    def keep(self, is_kept: np.ndarray) -> None:
        """Drop the other objects."""
        rows, locate = np.flatnonzero(is_kept), self.locate
        self.image, self.label, self.boxes = self.image[rows], self.label[rows], self.boxes[rows]
        self.columns = {key: values[rows] for key, values in self.columns.items()}
        self.masks = self.masks and [self.masks[row] for row in rows.tolist()]
        self.locate = lambda index: locate(int(rows[index]))

    def refuse(self, bad: np.ndarray, problem: str) -> None:
        """Raise for the first object where `bad` holds, if there is one."""
        if bad.any():
            refuse(self.locate(int(np.nonzero(bad)[0][0])), problem)


def refuse(where: object, problem: str) -> NoReturn:
    raise ValueError(f"{where}: {problem}") from None


def numbered(names: list[str]) -> tuple[np.ndarray, dict[int, str]]:
    """Number the distinct `names` in alphabetical order: each one's number, and the name of each number."""
    composed = {name: unicodedata.normalize("NFC", name) for name in set(names)}
    position = {name: index for index, name in enumerate(sorted(set(composed.values())))}
    number = {name: position[own] for name, own in composed.items()}
    return np.fromiter(map(number.__getitem__, names), np.int64, len(names)), dict(enumerate(position))


def stem_of(file: str) -> str:
    """Without its folders, and without its extension if that is an image's: a name may have dots of its own."""
    name = file.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def closest_path(file: str | None, others: list[str | None] | list[str]) -> int | None:
    """Which of the `others`, files of one name, ends in the most of `file`'s folders, if one does."""

    def folders(path: str | None) -> list[str]:
        return folded(path or "").replace("\\", "/").split("/")[-2::-1]

    def shared(other: str | None) -> int:
        pairs = list(zip(own, folders(other), strict=False))
        return next((count for count, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))

    own = folders(file)
    counts = list(map(shared, others))
    return counts.index(max(counts)) if max(counts) and counts.count(max(counts)) == 1 else None


def envelopes(shapes: np.ndarray, is_points: bool = False) -> np.ndarray:
    """The `xywh` boxes round `[n, 2k]` points. Four columns are such boxes already, unless `is_points`."""
    if shapes.shape[1] == 4 and not is_points:
        return shapes
    points = shapes.reshape(len(shapes), shapes.shape[1] // 2, 2)
    return np.hstack([points.min(1), np.ptp(points, axis=1)])


def is_normalised(boxes: np.ndarray) -> bool:
    return not len(boxes) or bool((np.abs(boxes[:: len(boxes) // 1000 + 1]) > _NORMALISED_LIMIT).any(1).mean() < 0.5)


def share_inside(boxes: np.ndarray) -> float:
    """Of normalised `xywh` boxes, with a little room for detectors that do not clip."""
    near, sides = np.hsplit(boxes[:: len(boxes) // 2000 + 1], 2)
    return float(((near > -0.03) & (sides >= 0) & (near + sides < 1.03)).all(1).mean())


def to_xywh(boxes: np.ndarray, box_format: str) -> np.ndarray:
    near, other = boxes[:, :2], boxes[:, 2:]
    if box_format == "xyxy":
        return np.hstack([near, other - near])
    return np.hstack([near - other / 2, other]) if box_format == "cxcywh" else boxes

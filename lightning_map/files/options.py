"""What the user says about the files."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

from lightning_map.choices import BOX_FORMATS, FORMATS, JOINS, PREDICTION_FORMATS, YOLO_TASKS
from lightning_map.settings import check_choice

AnyPath = str | PathLike[str]


@dataclass(frozen=True)
class FileOptions:
    """How to read the files; `evaluate_files` documents each."""

    truth_format: str | None = None
    prediction_format: str | None = None
    box_format: str | None = None
    split: str | None = None
    names: AnyPath | None = None
    prediction_names: AnyPath | None = None
    images: AnyPath | None = None
    image_list: AnyPath | None = None
    prediction_box_format: str | None = None
    join_by: str | None = None
    yolo_task: str | None = None
    class_hierarchy: AnyPath | Mapping[Any, Any] | None = None
    image_labels: AnyPath | None = None

    def __post_init__(self) -> None:
        for name, allowed in (
            ("truth_format", FORMATS),
            ("prediction_format", PREDICTION_FORMATS),
            ("box_format", BOX_FORMATS),
            ("prediction_box_format", BOX_FORMATS),
            ("join_by", JOINS),
            ("yolo_task", YOLO_TASKS),
        ):
            if getattr(self, name):
                check_choice(name, getattr(self, name), allowed)

"""Name a format that is not read, so that its files are not taken for damaged ones of another."""

import re
from typing import NoReturn

from lightning_map.files.annotations import refuse

_READ = (
    "The formats that are read are COCO and LVIS JSON, YOLO text and data.yaml, Pascal VOC, CVAT XML, LabelMe, DOTA, "
    "ActivityNet JSON, CSV with a header, and plain text"
)
_NUMBER = r"[-+\d.eE]+"
_BY_LINE = {
    "KITTI labels": rf"[A-Za-z]\S*(\s+{_NUMBER}){{14,15}}",
    "VisDrone or MOT lines, or a table without a header": rf"{_NUMBER}(\s*,\s*{_NUMBER}){{5,}},?",
}
_BY_KEYS = {
    "Darknet's result.json": ("frame_id", "objects"),
    "a Label Studio export": ("annotations", "result"),
    "a Label Studio JSON-MIN export": ("rectanglelabels",),
    "CreateML JSON": ("image", "coordinates"),
    "a VGG Image Annotator export": ("shape_attributes",),
    "BDD100K labels": ("box2d",),
    "a Supervisely export": ("classTitle",),
}


def refuse_format(where: object, problem: str) -> NoReturn:
    refuse(where, f"{problem}. {_READ}")


def refuse_foreign_line(where: object, line: str) -> None:
    for name, pattern in _BY_LINE.items():
        if re.fullmatch(pattern, line.strip()):
            refuse_format(where, f"looks like {name}, a format that is not read")


def refuse_foreign_json(where: object, text: str) -> None:
    start = text[:20_000]
    if '"sample_token"' in start and '"detection_name"' in start:
        refuse(where, "has nuScenes' records, which are evaluated in Python, through `adapters.from_nuscenes`")
    for name, keys in _BY_KEYS.items():
        if '"image_id"' not in start and all(f'"{key}"' in start for key in keys):
            refuse_format(where, f"looks like {name}, a format that is not read")

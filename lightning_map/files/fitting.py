"""Let the ground truth choose its protocol, and refuse the settings and options that its shapes rule out."""

from dataclasses import replace

from lightning_map.files.annotations import Annotations, refuse
from lightning_map.files.open_images import takes_image_labels
from lightning_map.files.options import FileOptions
from lightning_map.geometry import BY_NAME, Boxes, RotatedBoxes
from lightning_map.protocols import PROTOCOLS, Protocol
from lightning_map.settings import Settings

SEGMENTS = "start_end"
_READ_SHAPES = {*Boxes.widths, *RotatedBoxes.widths, *BY_NAME, SEGMENTS}
_OF_OPEN_IMAGES = ("class_hierarchy", "image_labels")
_OF_IMAGES = ("box_format", "prediction_box_format", "yolo_task", "images", *_OF_OPEN_IMAGES)


def refuse_3d(protocol: object) -> None:
    """Before the settings are checked, whose advice on such a protocol would lead nowhere."""
    rules = PROTOCOLS.get(protocol) if isinstance(protocol, str) else protocol
    if isinstance(rules, Protocol) and rules.shapes and _READ_SHAPES.isdisjoint(rules.shapes):
        raise ValueError(
            f"The protocol {rules.name!r} is for 3D boxes, which are not read from files. Pass them to "
            "`MeanAveragePrecision`; `adapters.from_nuscenes` converts nuScenes' records"
        )


def fit_settings(settings: Settings, ground_truth: Annotations, options: FileOptions, by_file: bool) -> Settings:
    """With `by_file`, nobody has chosen a protocol."""
    path, of_open_images = ground_truth.path, _given(options, _OF_OPEN_IMAGES)
    protocol = ground_truth.protocol or ("openimages" if of_open_images else None)
    changes = {"protocol": protocol} if by_file and protocol else {}
    if ground_truth.has_segments:
        unfit = _given(options, _OF_IMAGES) + [f"--iou-type {name}" for name in settings.geometries if name in BY_NAME]
        if unfit:
            refuse(path, f"has segments in time, for which {unfit[0]} makes no sense")
        changes["box_format"] = SEGMENTS
    elif settings.layout.box_format == SEGMENTS:
        name = settings.scoring.first_protocol.name
        refuse(path, f"has shapes in images, but the protocol {name!r} is for segments in time")
    settings = replace(settings, **changes)  # type: ignore[arg-type]
    if of_open_images and not takes_image_labels(settings.layout):
        name = settings.scoring.first_protocol.name
        raise ValueError(f"{of_open_images[0]} needs --protocol openimages, not {name!r}")
    return settings


def _given(options: FileOptions, names: tuple[str, ...]) -> list[str]:
    """As the command spells them."""
    return [f"--{name.replace('_', '-')}" for name in names if getattr(options, name) is not None]

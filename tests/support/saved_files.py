"""One small data set, saved in every format."""

import functools
import itertools
import json

import numpy as np
import pytest
from PIL import Image

from lightning_map import evaluate_files
from tests.support.scenes import filled, image

NAMES = ["cat", "traffic light", "no", "강아지"]
CATEGORY_IDS = [1, 2, 5, 9]
WIDTH, HEIGHT = 512, 256


def _scene():
    rng = np.random.default_rng(0)
    preds, target = [], []
    for _ in range(8):
        corners = np.array([[20 + 120 * i, 20 + 16 * i] for i in range(4)]) + rng.integers(0, 8, (4, 2))
        true = np.hstack([corners, corners + rng.integers(20, 100, (4, 2))])
        labels = rng.permutation(4).tolist()
        found = np.vstack([true + rng.integers(-4, 5, (4, 4)), true[:2] + 14])
        preds.append(image(found.tolist(), labels + labels[:2], (rng.permutation(64)[:6] / 64 + 1 / 128).tolist()))
        target.append(image(true.tolist(), labels))
    target[2], preds[5] = image([]), image([], scores=[])
    return preds, target


PREDS, TARGET = _scene()
STEMS = [f"{index:06}" for index in range(3, 3 + len(PREDS))]


def expected(**arguments):
    return filled(PREDS, TARGET, **arguments).report().scalars()


def objects_of(images):
    for stem, item in zip(STEMS, images):
        scores = item["scores"].tolist() if "scores" in item else [None] * len(item["labels"])
        yield stem, list(zip(item["labels"].tolist(), item["boxes"].tolist(), scores))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def _per_image(folder, images, line):
    for stem, objects in objects_of(images):
        if objects:
            rows = (" ".join(str(word) for word in line(*item) if word is not None) for item in objects)
            write(folder / f"{stem}.txt", "\n".join(rows) + "\n")
    return folder


def xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def _normalised(box):
    x, y, width, height = xywh(box)
    return [(x + width / 2) / WIDTH, (y + height / 2) / HEIGHT, width / WIDTH, height / HEIGHT]


def _quadrilateral(box):
    return [box[0], box[1], box[2], box[1], box[2], box[3], box[0], box[3]]


def yolo(folder, images, renumber=lambda label: label):
    return _per_image(folder, images, lambda label, box, score: [renumber(label), *_normalised(box), score])


def text(folder, images, convert=lambda box: box):
    return _per_image(folder, images, lambda label, box, score: [NAMES[label], score, *convert(box)])


def dota(folder):
    _per_image(folder, TARGET, lambda label, box, _: [*_quadrilateral(box), NAMES[label].replace(" ", "-"), 0])
    for path in folder.iterdir():
        write(path, "imagesource:GoogleEarth\ngsd:0.1\n" + path.read_text(encoding="utf-8"))
    return folder


def per_class(folder, prefix):
    convert = _quadrilateral if prefix == "Task1_" else list
    for label, name in enumerate(NAMES):
        rows = [
            [stem, score, *convert(box)]
            for stem, objects in objects_of(PREDS)
            for own, box, score in objects
            if own == label
        ]
        write(folder / f"{prefix}{name}.txt", "".join(" ".join(map(str, row)) + "\n" for row in rows))
    return folder


def voc(folder):
    for stem, objects in objects_of(TARGET):
        lines = ['<?xml version="1.0"?>', f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"]
        for label, box, _ in objects:
            sides = "".join(f"<{side}>{value}</{side}>" for side, value in zip(("xmin", "ymin", "xmax", "ymax"), box))
            lines.append(f"<object><name>{NAMES[label]}</name><bndbox>{sides}</bndbox></object>")
        write(folder / f"{stem}.xml", "\n".join([*lines, "</annotation>"]))
    return folder


def coco(path):
    """Without `area`, `iscrowd` or `info`, and with annotation ids from 0."""
    records = _records(TARGET, int, CATEGORY_IDS)
    content = {
        "images": [
            {"id": int(stem), "file_name": f"val/{stem}.jpg", "width": WIDTH, "height": HEIGHT} for stem in STEMS[::-1]
        ],
        "categories": [{"id": number, "name": name} for number, name in zip(CATEGORY_IDS, NAMES)],
        "annotations": [record | {"id": index} for index, record in enumerate(records)],
    }
    return write(path, json.dumps(content, indent=1))


def results(path, image_id=int, category_ids=CATEGORY_IDS):
    return write(path, "[\n" + ",\n".join(map(json.dumps, _records(PREDS, image_id, category_ids))) + "\n]")


def _records(images, image_id, category_ids):
    return [
        {"image_id": image_id(stem), "category_id": category_ids[label], "bbox": xywh(box)}
        | ({"score": score} if score else {})
        for stem, objects in objects_of(images)
        for label, box, score in objects
    ]


def yolo_data_set(root, with_images=True):
    yolo(root / "labels" / "val", TARGET)
    for stem in STEMS if with_images else []:
        (root / "images" / "val").mkdir(parents=True, exist_ok=True)
        Image.new("L", (WIDTH, HEIGHT)).save(root / "images" / "val" / f"{stem}.JPG", "JPEG")
    return write(root / "data.yaml", f"path: ../elsewhere\nval: images/val\nnames: [{', '.join(NAMES)}]\n")


def table(path, images, header="image_path,xmin,ymin,xmax,ymax,label,score", convert=list):
    rows = [
        [f"{stem}.jpg", *convert(box), NAMES[label], *([score] if score else [])]
        for stem, objects in objects_of(images)
        for label, box, score in objects
    ]
    return write(path, "\n".join(",".join(map(str, row)) for row in [header.split(",")[: len(rows[0])], *rows]) + "\n")


def cvat(path):
    lines = ["<annotations><version>1.1</version>"]
    for stem, objects in objects_of(TARGET):
        lines.append(f'<image name="val/{stem}.jpg" width="{WIDTH}" height="{HEIGHT}"><tag label="day"/>')
        for label, (x1, y1, x2, y2), _ in objects:
            box = f'box xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"'
            triangle = f'polygon points="{x1},{y1};{x2},{y1};{x1},{y2}"'
            lines.append(f'<{triangle if label else box} label="{NAMES[label]}"/>')
        lines.append("</image>")
    return write(path, "\n".join([*lines, "</annotations>"]))


def labelme(folder):
    """With the rectangles drawn backwards."""
    for stem, objects in objects_of(TARGET):
        shapes = [{"label": NAMES[n], "shape_type": "rectangle", "points": [box[2:], box[:2]]} for n, box, _ in objects]
        write(folder / f"{stem}.json", json.dumps({"shapes": shapes, "imageHeight": HEIGHT, "imageWidth": WIDTH}))
    return folder


def yolo_shape(task, box):
    """A line's numbers, for a shape that fills the box."""
    corners = (np.reshape(_quadrilateral(box), (4, 2)) / (WIDTH, HEIGHT)).tolist()
    polygon = [value for corner in corners for value in corner]
    return {
        "detect": _normalised(box),
        "obb": polygon,
        "segment": polygon + polygon[-2:] * (1 + int(box[0]) % 2),
        "pose": _normalised(box) + [value for corner in corners for value in (*corner, 2)],
        "flat pose": _normalised(box) + polygon,
    }[task]


def yolo_task(folder, images, task, tracked=False):
    ids = itertools.count(1)
    return _per_image(
        folder, images, lambda label, box, score: [label, *yolo_shape(task, box), score, next(ids) if tracked else None]
    )


@functools.cache
def _expected_by_default():
    return expected()


def assert_expected(truth, predictions, **options):
    scalars = evaluate_files(truth, predictions, **options).scalars()
    assert scalars == pytest.approx(_expected_by_default(), abs=1e-9, nan_ok=True)


def refused(truth, predictions, message, **options):
    with pytest.raises(ValueError, match=message):
        evaluate_files(truth, predictions, **options)


def edit_json(path, change):
    """`change` alters the content in place."""
    content = json.loads(path.read_text())
    change(content)
    return write(path, json.dumps(content))


def rows(path, *lines):
    return write(path, "\n".join(lines) + "\n")


def as_json(path, content):
    return write(path, json.dumps(content))

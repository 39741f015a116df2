"""The reference data sets as `(preds, target)`, read without the package's readers."""

import csv
import json
import math
from collections import defaultdict

import torch

from tests.support.naive_nuscenes import CLASSES


def read_json(path):
    return json.loads(path.read_text())


def floats(values, *shape):
    return torch.tensor(values, dtype=torch.float64).view(len(values), *shape)


def mapping(boxes, width, labels, scores=None):
    result = {"boxes": floats(boxes, width), "labels": torch.tensor(labels).long()}
    return result if scores is None else result | {"scores": floats(scores)}


def from_records(records, box_of, width, label_of, score_key):
    """One image's mapping. Only detections have a `score_key`."""
    scores = score_key and [float(record[score_key]) for record in records]
    return mapping(list(map(box_of, records)), width, list(map(label_of, records)), scores)


def scenes_3d(folder, width):
    scenes = read_json(folder / "scenes.json")
    return [[mapping(width=width, **scene[side]) for scene in scenes] for side in ("pred", "target")]


def thumos(folder):
    """With the class names."""
    videos, results = read_json(folder / "gt.json")["database"], read_json(folder / "dt.json")["results"]
    names = sorted({own["label"] for video in videos.values() for own in video["annotations"]})

    def side(records, score_key=None):
        return from_records(records, lambda own: own["segment"], 2, lambda own: names.index(own["label"]), score_key)

    preds = [side(results.get(name, []), "score") for name in videos]
    return preds, [side(video["annotations"]) for video in videos.values()], names


def nuscenes_samples(folder):
    """In the order of the results, which settles equal scores."""
    truth, results = read_json(folder / "gt.json"), read_json(folder / "results.json")["results"]
    attributes = defaultdict(lambda: len(attributes), {"": -1})

    def box_of(record):
        (width, length, height), (w, x, y, z) = record["size"], record["rotation"]
        yaw = math.atan2(2 * (x * y + w * z), w * w + x * x - y * y - z * z)
        return [*record["translation"], length, width, height, yaw]

    def side(records, score_key=None):
        velocities = [[math.nan if v is None else v for v in own["velocity"]] for own in records]
        return from_records(records, box_of, 7, lambda own: CLASSES.index(own["detection_name"]), score_key) | {
            "velocities": floats(velocities, 2),
            "attributes": torch.tensor([attributes[own["attribute_name"]] for own in records]).long(),
        }

    target = [
        side(truth["annotations"][token])
        | {
            "num_points": torch.tensor([own["num_pts"] for own in truth["annotations"][token]]).long(),
            "ego_position": floats(truth["ego_translation"][token]),
            "bicycle_racks": floats(list(map(box_of, truth["bicycle_racks"].get(token, []))), 7),
        }
        for token in results
    ]
    return [side(records, "detection_score") for records in results.values()], target


def open_images(folder, names):
    def by_image(name):
        rows = defaultdict(list)
        for row in csv.DictReader((folder / name).read_text().splitlines()):
            rows[row["ImageID"]].append(row)
        return rows

    def label_of(row):
        return names.index(row["LabelName"])

    def box_of(row):
        return [float(row[key]) for key in ("XMin", "YMin", "XMax", "YMax")]

    boxes, labels, found = map(by_image, ("boxes.csv", "labels.csv", "predictions.csv"))
    images = sorted({*boxes, *labels, *found})
    target = [
        from_records(boxes[image], box_of, 4, label_of, None)
        | {
            "is_group_of": torch.tensor([row["IsGroupOf"] == "1" for row in boxes[image]]).bool(),
            "pos_category_ids": [label_of(row) for row in labels[image] if row["Confidence"] == "1"],
            "neg_category_ids": [label_of(row) for row in labels[image] if row["Confidence"] == "0"],
        }
        for image in images
    ]
    return [from_records(found[image], box_of, 4, label_of, "Score") for image in images], target


def parents_in(tree, names):
    """Open Images' nested hierarchy as `{label: labels of its parents}`."""
    parents, nodes = defaultdict(set), list(tree["Subcategory"])
    for node in nodes:
        for child in node.get("Subcategory", []):
            parents[names.index(child["LabelName"])].add(names.index(node["LabelName"]))
            nodes.append(child)
    return dict(parents)


def lvis(truth_file, results_file):
    """By ascending id, with the class frequencies."""
    truth, sides = read_json(truth_file), (defaultdict(list), defaultdict(list))
    for by_image, records in zip(sides, (read_json(results_file), truth["annotations"])):
        for record in records:
            by_image[record["image_id"]].append(record)

    def side(records, score_key=None):
        result = from_records(records, lambda own: own["bbox"], 4, lambda own: own["category_id"], score_key)
        result["boxes"][:, 2:] += result["boxes"][:, :2]
        return result

    images = sorted(truth["images"], key=lambda image: image["id"])
    target = [
        side(sides[1][image["id"]])
        | {key: image[key] for key in ("neg_category_ids", "not_exhaustive_category_ids")}
        | {"area": floats([own["area"] for own in sides[1][image["id"]]]), "image_id": image["id"]}
        for image in images
    ]
    frequencies = {category["id"]: category["frequency"] for category in truth["categories"]}
    return [side(sides[0][image["id"]], "score") for image in images], target, frequencies

"""Spoil one label in each of some images, and count how many of them `suspect_labels` finds."""

import random

import torch

from tests.support.scenes import filled, quietly


def corrupted(target, kind, seed, images=20):
    """The `xywh` targets with a random label spoilt in each of some random images, and by id its box, old and new."""
    rng, target, spoilt = random.Random(seed), list(target), {}
    classes = torch.cat([item["labels"] for item in target]).unique().tolist()
    choices = [(item["iscrowd"] == 0).nonzero()[:, 0].tolist() for item in target]
    for index in rng.sample([index for index, rows in enumerate(choices) if rows], images):
        item, row = {key: value.clone() for key, value in target[index].items()}, rng.choice(choices[index])
        old = item["boxes"][row].clone()
        if kind == "wrong_class":
            item["labels"][row] = rng.choice([label for label in classes if label != item["labels"][row]])
        elif kind == "misplaced":  # by half its width or height, which leaves an IoU of a third
            axis = rng.randrange(2)
            item["boxes"][row, axis] += rng.choice([-0.5, 0.5]) * old[2 + axis]
        spoilt[int(item["image_id"])] = old.tolist(), item["boxes"][row].tolist()
        if kind == "missing":
            kept = torch.arange(len(item["labels"])) != row
            item = {key: value if key == "image_id" else value[kept] for key, value in item.items()}
        target[index] = item
    return target, spoilt


def found_among_the_top(preds, target, kind, seed, count=20):
    """How many spoilt labels are among the first `count` suspects of all types, and among those of their own type."""
    target, spoilt = corrupted(target, kind, seed, count)
    diagnosis = quietly(filled(preds, target, batch=len(preds), box_format="xywh").diagnose)

    def is_spoilt(row):
        if row["type"] != kind or row["image_id"] not in spoilt:
            return False
        old, new = spoilt[row["image_id"]]
        return _iou(row["box"], old) >= 0.5 if kind == "missing" else _iou(row["true_box"], new) > 0.999

    lists = diagnosis.suspect_labels(count), diagnosis.suspect_labels(count, kind)
    return [len({row["image_id"] for row in rows if is_spoilt(row)}) for rows in lists]


def _iou(first, second):
    width, height = (
        max(min(first[i] + first[i + 2], second[i] + second[i + 2]) - max(first[i], second[i]), 0) for i in (0, 1)
    )
    return width * height / (first[2] * first[3] + second[2] * second[3] - width * height)

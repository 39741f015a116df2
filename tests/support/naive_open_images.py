"""The Open Images challenge as a plain loop. `parents` maps a label to the labels just above it."""

from collections import Counter, defaultdict

from tests.support.naive_reference import average_precision
from tests.support.naive_shapes import by_score, objects, overlap


def lineage(label, parents):
    """The label and all its ancestors."""
    return {label}.union(*(lineage(parent, parents) for parent in parents.get(label, ())))


def is_verified(label, item, parents):
    present = [*item["labels"].tolist(), *item["pos_category_ids"]]
    is_absent = not lineage(label, parents).isdisjoint(item["neg_category_ids"])
    return is_absent or any(label in lineage(other, parents) for other in present)


def judge(detections, singles, groups, threshold, groups_count):
    """`(score, is a hit)` for the detections of one image and class that count."""
    taken, outcomes = set(), []
    for detection in detections:
        best = max(singles, key=lambda truth: overlap(detection, truth), default=None)
        group = max(groups, key=lambda truth: overlap(detection, truth, over_own_size=True), default=None)
        if best and best not in taken and overlap(detection, best) >= threshold:
            taken.add(best)
            outcomes.append((detection.score, True))
        elif group and overlap(detection, group, over_own_size=True) >= threshold:
            if groups_count and group not in taken and detection.score > 0:
                outcomes.append((detection.score, True))
            taken.add(group)
        else:
            outcomes.append((detection.score, False))
    return outcomes


def open_images_ap(preds, target, parents, thresholds=(0.5,), groups_count=True):
    outcomes, truth_counts, labels = defaultdict(list), Counter(), set()
    for pred, item in zip(preds, target):
        truths = defaultdict(lambda: ([], []))
        for truth, is_group in zip(objects(item), item["is_group_of"].tolist()):
            for label in lineage(truth.label, parents):
                truths[label][is_group].append(truth)
                truth_counts[label] += groups_count or not is_group
        detections = by_score(objects(pred))
        labels |= {*truths, *pred["labels"].tolist()}
        for label in set(pred["labels"].tolist()):
            if is_verified(label, item, parents):
                own = [found for found in detections if found.label == label and found.area > 0]
                for threshold in thresholds:
                    outcomes[label, threshold] += judge(own, *truths[label], threshold, groups_count)

    def ap(label, threshold):
        ranking = sorted(outcomes[label, threshold], key=lambda outcome: -outcome[0])
        return average_precision(ranking, truth_counts[label], "all-point")

    return {label: [ap(label, threshold) for threshold in thresholds] for label in sorted(labels)}

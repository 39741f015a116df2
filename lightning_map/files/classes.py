"""Give the predictions the ground truth's class numbers.

Tools number classes in several ways, and a wrong guess gives a plausible but wrong mAP. So numbers are checked against
the evidence: where a confident prediction sits on a ground truth, their classes should mostly agree.
"""

import re
import unicodedata
import warnings
from collections import Counter

import numpy as np

from lightning_map.analysis.wiring_readings import COCO_IDS
from lightning_map.files.annotations import Annotations, refuse

#: How often each predicted number sits on each true one.
Evidence = Counter[tuple[int, int]]
_Mapping = dict[int, int]

_ENOUGH = 8
_COCO_POSITIONS = {number: position for position, number in enumerate(COCO_IDS.tolist())}
_WITHOUT_LIST = "positions in the ground truth's class list, not in the class list that lies near them"


def join_classes(ground_truth: Annotations, side: Annotations, evidence: Evidence, is_stated: bool) -> None:
    """Renumber `side.label`, and name new classes in the ground truth. `is_stated` trusts the side's names."""
    if not len(side.label):
        return
    used = np.unique(side.label).tolist()
    if side.names and ground_truth.names:
        listed = _by_name(ground_truth, side)
    elif side.spells_classes or ground_truth.spells_classes:
        numbered, spelled = (ground_truth, side) if side.spells_classes else (side, ground_truth)
        refuse(numbered.path, f"has class numbers, but {spelled.path} has names; give the class list as the names")
    else:
        listed = None
    readings = _readings(ground_truth, side, used, listed)
    if side.has_found_names and not ground_truth.spells_classes:  # the list may be another model's
        readings[_WITHOUT_LIST] = next(iter(_readings(ground_truth, side, used, None).values()))
    mapping = _choose(ground_truth, side, readings, evidence, is_stated)
    if not (is_stated or side.spells_classes):
        _check_agreement(ground_truth, side, mapping, evidence)
    _name_new_classes(ground_truth, side, listed or {}, set(mapping.values()))
    if any(old != new for old, new in mapping.items()):
        side.label = np.array([mapping[number] for number in used])[np.searchsorted(used, side.label)]


def _by_name(ground_truth: Annotations, side: Annotations) -> _Mapping:
    """The ground truth's label for each entry of the side's class list, or a new label where they have none."""
    if side.names == ground_truth.names:
        return {number: number for number in side.names}
    exact = {name: label for label, name in ground_truth.names.items()}
    loose = {_loosely(name): label for name, label in exact.items()}
    if not any(_loosely(name) in loose for name in side.names.values()):
        ours, theirs = (list(names.values())[:3] for names in (side.names, ground_truth.names))
        refuse(side.path, f"has no class name in common with {ground_truth.path}: {ours} here, {theirs} there")
    numbers = enumerate(side.names.items(), max(*ground_truth.names, int(ground_truth.label.max(initial=0))) + 1)
    return {number: exact.get(name, loose.get(_loosely(name), new)) for new, (number, name) in numbers}


def _readings(
    ground_truth: Annotations, side: Annotations, used: list[int], listed: _Mapping | None
) -> dict[str, _Mapping]:
    """The ways in which tools may have meant the `used` numbers, the likeliest first."""
    categories = sorted(ground_truth.names) if ground_truth.has_category_ids and listed is None else []
    table = dict(enumerate(categories)) or listed

    def at(positions: list[int]) -> _Mapping:
        if table is None:
            return dict(zip(used, positions, strict=True)) if min(positions) >= 0 else {}
        fits = all(position in table for position in positions)
        return {number: table[position] for number, position in zip(used, positions, strict=True)} if fits else {}

    same = {} if listed else {"the ground truth's own numbers": dict(zip(used, used, strict=True))}
    from_zero = {"positions from 0 in the class list": at(used)}
    without_dummy = {"positions in the class list without its unused category 0": at([n + 1 for n in used])}
    has_dummy = bool(categories) and _has_dummy_category(ground_truth)
    if side.is_results_list:
        readings = same | (without_dummy if has_dummy else {}) | from_zero
        readings["positions from 1 in the class list"] = at([number - 1 for number in used])
        readings["COCO's category ids"] = at([_COCO_POSITIONS.get(n, -1) for n in used])
    elif has_dummy:
        readings = without_dummy | from_zero | same
    else:
        readings = from_zero | same
    possible = {reading: mapping for reading, mapping in readings.items() if mapping}
    if not possible:
        beyond = max(set(used) - set(side.names))
        side.refuse(side.label == beyond, f"class {beyond} is not in the predictions' list of {len(side.names)}")
    return possible


def _has_dummy_category(ground_truth: Annotations) -> bool:
    """Roboflow's exports start with a category 0 that nothing has, and that most models do not count."""
    return min(ground_truth.names, default=None) == 0 and 0 not in ground_truth.label


def _choose(
    ground_truth: Annotations, side: Annotations, readings: dict[str, _Mapping], evidence: Evidence, is_stated: bool
) -> _Mapping:
    """The first reading, unless it gives unknown classes or the evidence is clearly for another."""
    # Classes that all readings agree on must not drown the evidence of the others.
    contested = {number for number, _ in evidence if len({mapping[number] for mapping in readings.values()}) > 1}
    support = {
        reading: sum(count for (own, true), count in evidence.items() if own in contested and mapping[own] == true)
        for reading, mapping in readings.items()
    }
    is_whole = {
        reading: bool(side.names) or not ground_truth.names or ground_truth.names.keys() >= set(mapping.values())
        for reading, mapping in readings.items()
    }
    first, best = next(iter(readings)), max(readings, key=lambda reading: (support[reading], is_whole[reading]))
    is_clear = support[best] > 4 * support[first]
    # Results for a COCO file should use its ids, so a few wrong labels must not be explained away.
    is_standard = side.is_results_list and ground_truth.has_category_ids and not side.names
    is_standard = is_standard and not (_has_dummy_category(ground_truth) and 0 in readings[first])
    if (is_whole[best] and not is_whole[first]) or (is_clear and (support[best] >= _ENOUGH or not is_standard)):
        warnings.warn(
            f"The class numbers of {side.path} are read as {best}, which fits the ground truth.", stacklevel=2
        )
        return readings[best]
    is_ahead = support[best] >= max(_ENOUGH, 2 * support[first]) or (side.has_found_names and best != first)
    if is_ahead and not is_stated:
        problem = f"its class numbers may be {first} or {best}, and neither clearly fits the ground truth"
        refuse(side.path, f"{problem}; give the model's own class list as --prediction-names")
    if is_clear:
        warnings.warn(f"The class numbers of {side.path} are read as {first}, but would fit as {best}.", stacklevel=2)
    return readings[first]


def _name_new_classes(ground_truth: Annotations, side: Annotations, listed: _Mapping, predicted: set[int]) -> None:
    if not ground_truth.names:
        ground_truth.names = side.names
        return
    names = {label: side.names[number] for number, label in listed.items()}
    new = {label: names.get(label, str(label)) for label in sorted(predicted - ground_truth.names.keys())}
    unpredicted = sorted(name for label, name in ground_truth.names.items() if label not in predicted)
    if new and (unpredicted or not listed):  # perhaps one class under two names, such as "sofa" and "couch"
        extra = list(new.values())[:5]
        warnings.warn(
            f"Only the predictions have classes such as {extra}, and only the ground truth {unpredicted[:5]}.",
            stacklevel=2,
        )
    ground_truth.names = ground_truth.names | new


def _check_agreement(ground_truth: Annotations, side: Annotations, mapping: _Mapping, evidence: Evidence) -> None:
    """Refuse if several classes are steadily taken for others, as when two class lists differ in order."""
    of_predicted, of_true = Counter[int](), Counter[int]()
    for (predicted, true), count in evidence.items():
        of_predicted[predicted] += count
        of_true[true] += count
    swapped = [
        (predicted, true, count)
        for (predicted, true), count in evidence.most_common()
        if mapping[predicted] != true and count >= max(2, 0.7 * of_predicted[predicted], 0.7 * of_true[true])
    ]
    pairs = {(mapping[predicted], true) for predicted, true, _ in swapped}
    mutual = sum(count for predicted, true, count in swapped if (true, mapping[predicted]) in pairs)
    is_widespread = len(swapped) >= 2 and sum(count for _, _, count in swapped) >= max(_ENOUGH, evidence.total() / 10)
    if is_widespread or mutual >= (4 if side.has_found_names else 2 * _ENOUGH):
        predicted, true, count = swapped[0]
        problem = (
            f"its classes seem to be in another order than those of {ground_truth.path}: class {predicted} sits on "
            f"{ground_truth.names.get(true, true)!r} {count} times out of {of_predicted[predicted]}. Give the "
            "model's own class list as --prediction-names"
        )
        refuse(side.path, problem)


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name).casefold())

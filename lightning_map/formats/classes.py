"""Give the predictions the truths' class numbers.

Tools number classes in several ways, and a wrong guess gives a plausible but wrong mAP. So numbers are checked against
the evidence: where a confident prediction sits on a truth, their classes should mostly agree.
"""

import re
import unicodedata
import warnings
from collections import Counter

import numpy as np

from lightning_map.formats.annotations import Annotations, refuse

#: How often each predicted number sits on each true one.
Evidence = Counter[tuple[int, int]]

_ENOUGH = 8
_COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def join_classes(truths: Annotations, side: Annotations, evidence: Evidence, is_stated: bool) -> None:
    """Renumber `side.label`, and add the names of new classes to the truths'. `is_stated` trusts the side's names."""
    if not len(side.label):
        return
    lowest = int(side.label.min())
    is_compact = int(side.label.max()) - lowest < 1 << 20
    used = np.flatnonzero(np.bincount(side.label - lowest)) + lowest if is_compact else np.unique(side.label)
    if side.names and truths.names:
        mapping = _by_name(truths, side, used.tolist())
    elif side.spells_classes or truths.spells_classes:
        numbered, spelled = (truths, side) if side.spells_classes else (side, truths)
        refuse(numbered.path, f"has class numbers, but {spelled.path} has names; give the class list as the names")
    else:
        mapping = _by_number(truths, side, used.tolist(), evidence)
        truths.names = truths.names or side.names
    if not (is_stated or side.spells_classes):
        _check_agreement(truths, side, mapping, evidence)
    if any(old != new for old, new in mapping.items()):
        side.label = np.array([mapping[number] for number in used.tolist()])[np.searchsorted(used, side.label)]


def _by_name(truths: Annotations, side: Annotations, used: list[int]) -> dict[int, int]:
    if side.names == truths.names:
        return {number: number for number in used}
    for number in used:
        if number not in side.names:
            side.refuse(side.label == number, f"class {number} is not in the predictions' list of {len(side.names)}")
    exact = {name: number for number, name in truths.names.items()}
    loose = {_loosely(name): number for name, number in exact.items()}
    found = {number: exact.get(side.names[number], loose.get(_loosely(side.names[number]))) for number in used}
    if not any(_loosely(name) in loose for name in side.names.values()):
        ours, theirs = (list(names.values())[:3] for names in (side.names, truths.names))
        refuse(side.path, f"has no class name in common with {truths.path}: {ours} here, {theirs} there")

    mapping = {number: label for number, label in found.items() if label is not None}
    unknown = [number for number in used if number not in mapping]
    unpredicted = set(truths.names.values()) - {truths.names[label] for label in mapping.values()}
    if unknown and unpredicted:  # perhaps one class under two names, such as "sofa" and "couch"
        extra, missing = [side.names[number] for number in unknown[:5]], sorted(unpredicted)[:5]
        warnings.warn(
            f"Only the predictions have classes such as {extra}, and only the truths {missing}.", stacklevel=2
        )
    for label, number in enumerate(unknown, max(*truths.names, int(truths.label.max(initial=0))) + 1):
        truths.names[label], mapping[number] = side.names[number], label
    return mapping


def _by_number(truths: Annotations, side: Annotations, used: list[int], evidence: Evidence) -> dict[int, int]:
    """Choose among the ways in which tools number classes."""
    known = sorted(truths.names) or np.unique(truths.label).tolist()
    listed = known if truths.has_category_ids else None

    def at(positions: list[int]) -> dict[int, int] | None:
        if min(positions) < 0 or (listed is not None and max(positions) >= len(listed)):
            return None
        return dict(
            zip(used, positions if listed is None else [listed[position] for position in positions], strict=True)
        )

    as_ids = {"the same numbers as the truths'": {number: number for number in used}}
    as_positions = {"positions from 0 in the truths' class list": at(used)}
    readings = {
        **(as_ids | as_positions if side.has_category_ids else as_positions | as_ids),
        "positions from 1 in the truths' class list": at([number - 1 for number in used]),
        "COCO's category ids": at([_COCO_IDS.index(n) if n in _COCO_IDS else -1 for n in used]),
    }
    possible = {reading: mapping for reading, mapping in readings.items() if mapping is not None}
    support = {reading: _agreeing(mapping, evidence) for reading, mapping in possible.items()}
    is_whole = {reading: not truths.names or set(m.values()) <= set(known) for reading, m in possible.items()}

    usual = next(iter(readings))
    chosen = first = next(iter(possible))
    best = max(possible, key=lambda reading: (support[reading], is_whole[reading]))
    gain = support[best] - support[first]
    if (is_whole[best] and not is_whole[first]) or gain >= max(_ENOUGH, evidence.total() / 10):
        chosen = best
    if chosen != usual and possible[chosen] != readings[usual]:
        warnings.warn(f"The class numbers of {side.path} are read as {chosen}, which fits the truths.", stacklevel=2)
    if not is_whole[chosen]:
        unknown = sorted(set(possible[chosen].values()) - set(known))
        warnings.warn(f"{side.path} has classes that the truths do not list, such as {unknown[:5]}.", stacklevel=2)
    return possible[chosen]


def _agreeing(mapping: dict[int, int], evidence: Evidence) -> int:
    return sum(count for (predicted, true), count in evidence.items() if mapping[predicted] == true)


def _check_agreement(truths: Annotations, side: Annotations, mapping: dict[int, int], evidence: Evidence) -> None:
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
    if len(swapped) >= 2 and sum(count for _, _, count in swapped) >= max(_ENOUGH, evidence.total() / 10):
        predicted, true, count = swapped[0]
        problem = (
            f"its classes seem to be in another order than those of {truths.path}: class {predicted} sits on "
            f"{truths.names.get(true, true)!r} {count} times out of {of_predicted[predicted]}. Give the model's own "
            "class list as the prediction names"
        )
        refuse(side.path, problem)


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name).casefold())

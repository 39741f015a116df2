"""Open Images: group-of boxes, verified labels and the hierarchy."""

from dataclasses import replace

import pytest

from lightning_map import MeanAveragePrecision
from lightning_map.functional import mean_average_precision
from lightning_map.protocols import PROTOCOLS
from tests.support.naive_open_images import open_images_ap
from tests.support.scenes import assert_identical, computed, image
from tests.support.shape_checks import assert_ap, report_of
from tests.support.shape_scenes import PARENTS, THRESHOLDS, open_images_scene

NAMES = ["animal", "mammal", "marine", "whale", "dog", "tail"]
WHOLE, LEFT, RIGHT, AWAY = [0, 0, 0.5, 0.5], [0, 0, 0.125, 0.5], [0.375, 0, 0.5, 0.5], [0.75, 0.75, 1, 1]


def node(name, *children, **more):
    return {"LabelName": name, **({"Subcategory": list(children)} if children else {}), **more}


def counts(found, scores, true, is_group_of, **arguments):
    """TP, FP and FN of one image and class."""
    target = [image(true, is_group_of=is_group_of, pos_category_ids=(), neg_category_ids=())]
    point = report_of([image(found, scores=scores)], target, protocol="openimages", **arguments).operating_point(-99)
    return int(point.tp), int(point.fp), int(point.fn)


@pytest.mark.parametrize("groups_count", [True, False])
@pytest.mark.parametrize("parents", [{}, PARENTS], ids=["flat", "hierarchy"])
def test_ap_equals_a_plain_loop(parents, groups_count):
    protocol = "openimages" if groups_count else replace(PROTOCOLS["openimages"], crowds="ignored_group")
    for seed in range(20):
        sides = open_images_scene(seed, classes=(2, 4, 6)[seed % 3], found=(0, 25))
        report = report_of(*sides, protocol=protocol, class_hierarchy=parents or None, iou_thresholds=THRESHOLDS)
        assert_ap(report, open_images_ap(*sides, parents, THRESHOLDS, groups_count), note=f"seed {seed}")


def test_every_spelling_of_a_hierarchy_agrees():
    """A `Part` is no subclass, and the root is no class."""
    mammal = node("mammal", node("whale"), node("dog", Part=[node("tail")]))
    tree = node("entity", node("animal", mammal, node("marine", node("whale"))), node("tail"))
    by_name = {"mammal": "animal", "marine": "animal", "whale": ["mammal", "marine"], "dog": "mammal"}
    sides, arguments = open_images_scene(0, images=12), {"protocol": "openimages", "class_metrics": True}
    expected = computed(*sides, class_hierarchy=PARENTS, **arguments)
    assert expected["map"] != computed(*sides, **arguments)["map"]
    via_unnamed = by_name | {"dog": "canine", "canine": "mammal"}
    for hierarchy in (tree, by_name, via_unnamed, {1: 0, 2: 0, 3: (1, 2), 4: 1}):
        result = mean_average_precision(*sides, class_names=NAMES, class_hierarchy=hierarchy, **arguments)
        assert_identical(result, expected)


@pytest.mark.parametrize(
    ("found", "scores", "true", "is_group_of", "expected"),
    [
        pytest.param([LEFT, RIGHT, AWAY], [0.9, 0.8, 0.7], [WHOLE], [1], (1, 1, 0), id="a group gives one hit"),
        pytest.param([LEFT], [0.9], [LEFT, WHOLE], [0, 1], (1, 0, 1), id="an ordinary truth comes first"),
        pytest.param([LEFT, LEFT], [0.9, 0.8], [LEFT, WHOLE], [0, 1], (2, 0, 0), id="a duplicate finds the group"),
        pytest.param([LEFT, LEFT], [0.9, 0.8], [LEFT, LEFT], [0, 0], (1, 1, 1), id="no second truth"),
        pytest.param([LEFT, LEFT], [0.9, 0.8], [WHOLE, WHOLE], [1, 1], (1, 0, 1), id="no second group"),
        pytest.param([LEFT], [0.0], [WHOLE], [1], (0, 0, 1), id="a group needs a score above 0"),
        pytest.param([[0, 0, 0, 1], [1, 1, 0.5, 0.5]], [0.9, 0.8], [LEFT], [0], (0, 0, 1), id="no size is dropped"),
        pytest.param([AWAY, AWAY, LEFT], [-9, -10, -11], [LEFT], [0], (0, 1, 1), id="scores must exceed -10"),
    ],
)
def test_matching(found, scores, true, is_group_of, expected):
    assert counts(found, scores, true, is_group_of) == expected


def test_the_cap_is_for_each_image_and_class():
    assert MeanAveragePrecision(protocol="openimages").max_detection_thresholds == [10_000]
    assert counts([AWAY, AWAY, LEFT], [0.9, 0.8, 0.7], [LEFT], [0], max_detection_thresholds=[2]) == (0, 2, 1)


@pytest.mark.parametrize(
    ("positive", "negative", "verified"),
    [((), (), []), ((3,), (), [0, 1, 2, 3]), ((), (1,), [1, 3, 4]), ((0,), (5,), [0, 5])],
)
def test_positive_labels_extend_upwards_and_negative_ones_downwards(positive, negative, verified):
    preds = [image([LEFT] * 6, list(range(6)), [0.5] * 6)]
    target = [image([], pos_category_ids=positive, neg_category_ids=negative)]
    report = report_of(preds, target, protocol="openimages", class_hierarchy=PARENTS)
    assert report.classes[report.operating_point(0).fp > 0].tolist() == verified


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"class_hierarchy": {0: 1, 1: 2, 2: 0}}, "class_hierarchy"),
        ({"class_hierarchy": {"dog": "mammal"}}, "class_names"),
        ({"class_hierarchy": {"oak": "plant"}, "class_names": NAMES}, "oak"),
        ({"class_hierarchy": PARENTS, "protocol": "coco"}, "openimages"),
        ({"class_hierarchy": PARENTS, "average": "micro"}, "micro"),
        ({"class_hierarchy": "hierarchy.json"}, "class_hierarchy"),
    ],
    ids=["a cycle", "no names", "no known name", "another protocol", "no classes", "a path"],
)
def test_a_faulty_hierarchy_is_refused(arguments, named):
    with pytest.raises(ValueError, match=named):
        MeanAveragePrecision(**{"protocol": "openimages"} | arguments)

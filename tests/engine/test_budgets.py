"""On a GPU, the cost is launches and waits. They are counted on the simulated device."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from lightning_map import MeanAveragePrecision, adapters
from tests.support.ranks import as_ranks
from tests.support.scenes import computed, filled, quietly, tied_scene, to_device, whole_batch
from tests.support.simulated_device import recording
from tests.support.workloads import WORKLOADS, Workload, generate


def cost(call, *args, **kwargs):
    """`(launches, waits)`"""
    with recording() as record:
        quietly(call, *args, **kwargs)
    return len(record.launches), record.waits.total()


def test_compute_on_coco(sim):
    metric = filled(*generate(WORKLOADS["coco"]), batch=16).to(sim)
    metric.compute()  # fills the caches of constants
    with recording() as record:
        metric.compute()
    assert len(record.launches) <= 580
    assert record.waits.total() <= 20
    assert 0 < max(launch.shapes[0][-1] for launch in record.launches if launch.op == "cummax") <= 16_384


def test_compute_costs_no_more_for_more_images_or_classes(sim):
    workloads = Workload(200, 10, 7, 100), Workload(1000, 300, 7, 100)
    small, large = (cost(filled(*generate(workload), batch=16).to(sim).compute) for workload in workloads)
    assert large[0] < 1.3 * small[0]
    assert large[1] <= small[1] + 2


def test_update_of_a_whole_batch(sim):
    preds, target = generate(replace(WORKLOADS["coco"], images=16))
    preds, target = whole_batch(preds), whole_batch(target) | {"image_id": torch.arange(16)}
    launches, waits = cost(MeanAveragePrecision().to(sim).update, to_device(preds, sim), to_device(target, sim))
    assert launches <= 12
    assert waits == 0


def test_update_of_16_images_of_masks(sim):
    generator = torch.Generator().manual_seed(0)
    images = [{"masks": torch.rand(5, 30, 41, generator=generator) > 0.9, "labels": torch.arange(5)} for _ in range(16)]
    preds, target = to_device([item | {"scores": torch.ones(5)} for item in images], sim), to_device(images, sim)
    metric = MeanAveragePrecision(iou_type="segm").to(sim)
    launches, waits = cost(metric.update, preds, target)
    assert launches <= 200
    assert waits <= 6
    assert metric.compute()["map"] == 1


@pytest.mark.parametrize("is_padded", [False, True])
def test_from_detr_and_update(is_padded, sim):
    outputs = SimpleNamespace(logits=torch.randn(16, 100, 92).to(sim), pred_boxes=torch.rand(16, 100, 4).to(sim))
    labels = {
        "class_labels": torch.arange(7),
        "boxes": torch.rand(7, 4),
        "area": torch.ones(7),
        "iscrowd": torch.zeros(7),
    }
    labels |= {"orig_size": torch.tensor([480, 640]), "size": torch.tensor([800, 1066]), "image_id": torch.tensor([1])}
    targets, metric = to_device([labels] * 16, sim), MeanAveragePrecision().to(sim)
    pixel_mask = torch.ones(16, 8, 8).to(sim) if is_padded else None
    launches, waits = cost(lambda: metric.update(*adapters.from_detr(outputs, targets, pixel_mask=pixel_mask)))
    assert launches <= 80
    assert waits <= 1


def test_more_ranks_cost_no_more_launches_or_waits(sim):
    preds, target = generate(Workload(128, 5, 4, 10))

    def on_rank_0(world):
        own = [
            (preds[:2], target[:2]),
            *((preds[2:][rank :: world - 1], target[2:][rank :: world - 1]) for rank in range(world - 1)),
        ]
        metrics = [filled(*images) for images in own]
        as_ranks(MeanAveragePrecision.compute, metrics)
        messages = [message.to(sim) for message in metrics[0].dist_sync_fn(None, None)]
        metrics[0].dist_sync_fn = lambda message, group: messages
        return cost(metrics[0].to(sim).compute)

    on_rank_0(2)
    few, many = on_rank_0(4), on_rank_0(64)
    assert many[0] <= few[0]
    assert many[1] <= few[1]


def kept_rows(metric):
    return sum(len(labels) for side in ("pred", "target") for labels in metric.metric_state[f"{side}_labels"])


def test_padding_does_not_pile_up():
    preds, target = tied_scene(0, images=8)
    rows = 300
    found, true = (
        {
            key: torch.cat([value, value[:, -1:].repeat_interleave(rows, 1)], 1)
            for key, value in whole_batch(side).items()
        }
        for side in (preds, target)
    )
    metric = MeanAveragePrecision()
    for _ in range(200):
        metric.update(found, true)
    assert kept_rows(metric) < 2 * 200 * sum(len(item["labels"]) for item in preds + target)
    assert metric.compute()["map"] == computed(preds * 200, target * 200)["map"]


def test_tiny_batches_do_not_pile_up():
    preds, target = generate(Workload(400, 5, 4, 100))
    metric = filled(preds, target, batch=1)
    assert len(tree_leaves(metric.metric_state["pred_scores"])) < 100
    assert metric.update_count == 400
    assert metric.compute()["map"] == computed(preds, target)["map"]

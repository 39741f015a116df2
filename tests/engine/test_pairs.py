"""The cheap tests that spare most pairs their exact overlap must never cost an edge."""

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert

from lightning_map.engine import candidates
from lightning_map.engine.assignment import Assignment
from lightning_map.inputs.batch import read_batch
from lightning_map.inputs.instances import Instances
from lightning_map.inputs.state import State
from lightning_map.settings import Settings


def crowded_image(rng, scale, shift, box_format, dtype):
    """Boxes on a grid, so that many overlaps equal a threshold and many cores just touch their windows."""

    def side(count):
        corner = rng.integers(-6, 7, (count, 2))
        boxes = torch.tensor(np.hstack([corner, corner + rng.choice([1, 2, 3, 4, 6, 8, 12], (count, 2))])).double()
        boxes = box_convert(boxes * scale + shift, "xyxy", box_format).to(dtype)
        return {"boxes": boxes, "labels": torch.zeros(count).long()}

    return side(400) | {"scores": torch.tensor(rng.random(400))}, side(60) | {"iscrowd": rng.random(60) < 0.2}


@pytest.mark.parametrize("protocol", ["coco", "voc12", "yolov5"])
@pytest.mark.parametrize(
    ("scale", "shift"),
    [
        (1, 0),
        (0.3, 2047),
        (1 / 3, -50),
        (1e4, 0),
        (7, 65_500),
        (1, -1e6),
        (1e-8, 0),
        (1e-3, 0.5),
        (1, 5e6),
        (1e-5, 47.3),
    ],
)
def test_no_edge_is_lost(protocol, scale, shift, device, monkeypatch):
    if protocol == "voc12" and scale < 0.1:
        pytest.skip("the protocol refuses normalised boxes")
    monkeypatch.setattr(candidates, "is_many", lambda *_: True)
    rng = np.random.default_rng(0)
    for box_format in ("xyxy", "xywh", "cxcywh"):
        for dtype in (torch.float32, torch.float64):
            settings = Settings(box_format, protocol=protocol, max_detection_thresholds=[400])
            images = [crowded_image(rng, scale, shift, box_format, dtype) for _ in range(2)]
            instances = Instances(State(settings.layout, [read_batch(*zip(*images), settings.layout)]), device)
            rules = settings.scoring.protocols["bbox"]
            assignment = Assignment(settings.geometries["bbox"](instances, settings.shape_options, rules), rules)
            every_pair = assignment.edges(0.0)
            pairs, overlap = torch.stack([every_pair.row, every_pair.gt]).cpu(), every_pair.overlap.cpu()
            for least in (0.01, 0.1, 0.25, 1 / 3, 0.5, 0.75, 1 - 1e-10):
                expected = pairs[:, overlap >= least]
                for crowded in (0, 1000):
                    monkeypatch.setattr(candidates, "CROWDED", crowded)
                    edges = assignment.edges(least)
                    assert torch.equal(torch.stack([edges.row, edges.gt]).cpu(), expected), (least, crowded)

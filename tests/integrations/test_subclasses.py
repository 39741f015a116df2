"""What projects that subclass torchmetrics' metric, script it or compile round it rely on."""

import pytest
import torch
import torchmetrics.detection
from pytorch_lightning import LightningModule

from lightning_map import MeanAveragePrecision
from tests.support.scenes import assert_identical, computed, filled, mask_scene, quietly, tied_scene

PREDS, TARGET = tied_scene(0, images=8)
FIRST, SECOND = (PREDS[:4], TARGET[:4]), (PREDS[4:], TARGET[4:])


def project_metric(base):
    class Metric(base):
        def __init__(self, **arguments):
            self.class_names = {"cat": 0, "dog": 1}
            super().__init__(**arguments)
            self.iou_type = ("bbox",)
            self.add_state("weight", torch.tensor(0.0), "sum")
            self.add_state("sizes", [], "cat")

        def update(self, preds, target, weight=1.0):
            super().update(preds, target)
            self.weight += weight
            self.sizes.append(torch.tensor([len(preds)]))

        def compute(self):
            result = super().compute()
            first = {f"ap_{name}": result["map_per_class"][label] for name, label in list(self.class_names.items())[:1]}
            return first | {"map_50": result["map_50"], "weight": self.weight[None], "images": sum(self.sizes)}

    return Metric


@pytest.mark.parametrize("class_metrics", [False, True])
def test_a_subclass_behaves_as_on_torchmetrics(class_metrics):
    runs = []
    for base in (MeanAveragePrecision, torchmetrics.detection.MeanAveragePrecision):
        metric = project_metric(base)(class_metrics=class_metrics, iou_thresholds=[0.5], rec_thresholds=[0, 0.25, 0.5])
        runs.append([metric(*FIRST, 2.0), metric(*SECOND, weight=0.5), metric.compute()])
        assert metric.update_count == 2
        metric.reset()
        assert (metric.weight, metric.sizes) == (0, [])
    torch.testing.assert_close(*runs)


def test_a_subclasss_compute_and_arguments_without_states_of_its_own():
    class Confident(MeanAveragePrecision):
        def update(self, preds, target, least):
            super().update([{key: value[p["scores"] >= least] for key, value in p.items()} for p in preds], target)

        def compute(self):
            return super().compute()["map"] * 100

    metric, kept = Confident(), [{key: value[p["scores"] >= 0.5] for key, value in p.items()} for p in PREDS]
    assert metric(*FIRST, 0.5) == computed(kept[:4], TARGET[:4])["map"] * 100
    metric(*SECOND, least=0.5)
    assert metric.compute() == computed(kept, TARGET)["map"] * 100


def test_names_set_before_the_constructor_reach_the_report():
    metric = project_metric(MeanAveragePrecision)()
    metric.update(PREDS, TARGET)
    assert metric.class_names == {"cat": 0, "dog": 1}
    assert metric.report().class_names == ["cat", "dog", "2"]


def test_direct_callers_get_scalar_placeholders():
    result = computed(PREDS, TARGET)
    assert result["map_per_class"].shape == result["mar_100_per_class"].shape == ()


def test_the_iou_type_can_be_assigned():
    preds, target = mask_scene(0)
    metric = MeanAveragePrecision()
    metric.iou_type = ("bbox", "segm")
    metric.update(preds, target)
    metric.iou_type = "segm"
    assert metric.iou_type == "segm"
    assert_identical(quietly(metric.compute), computed(preds, target, iou_type="segm"))
    with pytest.raises(ValueError, match="before any `update`"):
        filled(preds, target).iou_type = "segm"


@pytest.mark.filterwarnings("ignore:.*(deprecated|TorchScript|will be removed)")
def test_a_module_with_the_metric_can_be_scripted():
    class Detector(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.map = torch.nn.Linear(2, 2), filled(PREDS, TARGET)

        def forward(self, images):
            return self.layer(images)

    model, images = Detector(), torch.ones(1, 2)
    assert torch.equal(model.to_torchscript()(images), model(images))
    assert isinstance(torch.jit.script(MeanAveragePrecision()), torch.jit.ScriptModule)


@pytest.mark.parametrize("call", [lambda metric: metric.update, lambda metric: metric], ids=["update", "forward"])
def test_a_compiled_step_breaks_its_graph_once(call):
    metric = MeanAveragePrecision()
    feed = call(metric)

    def step(scores):
        feed([{**PREDS[0], "scores": scores.sqrt()}], TARGET[:1])
        return scores.cos()

    torch.compiler.reset()
    assert torch._dynamo.explain(step)(PREDS[0]["scores"]).graph_break_count == 1
    assert_identical(metric.compute(), computed(PREDS[:1], TARGET[:1]))


def test_emptying_torchmetrics_lists_by_hand_is_refused():
    metric = filled(*tied_scene(0))
    with pytest.raises(AttributeError, match=r"Call `reset\(\)`"):
        metric.detection_box = []


@pytest.mark.filterwarnings("error:.*beyond the maximum")
@pytest.mark.parametrize("where", ["body", "early"])
def test_a_subclass_may_turn_the_warning_off_as_in_torchmetrics(where):
    class InBody(MeanAveragePrecision):
        warn_on_many_detections = False

    class Early(MeanAveragePrecision):
        def __init__(self, **arguments):
            self.warn_on_many_detections = False
            super().__init__(**arguments)

    metric = {"body": InBody, "early": Early}[where](max_detection_thresholds=[1])
    found = {"boxes": [[0, 0, 9, 9]] * 2, "scores": [0.9, 0.8], "labels": [0, 0]}
    metric.update([found], [found])
    assert metric.compute()["mar_1"] == 0.5

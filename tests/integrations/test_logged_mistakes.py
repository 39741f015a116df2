"""What `log_to` logs of the gallery and of slices, and at which confidence it diagnoses."""

import io
from unittest import mock

import pytest
from lightning_fabric import Fabric
from lightning_fabric.loggers import CSVLogger, TensorBoardLogger
from matplotlib.figure import Figure
from PIL import Image

from lightning_map import Diagnosis
from lightning_map.integrations.lightning import EpochLog, _rendered
from tests.support.detectors import events
from tests.support.scenes import filled, image

HIT, FALSE = [20, 20, 60, 60], [100, 20, 140, 60]
PREDS, TARGET = [image([HIT, FALSE], scores=[0.9, 0.4])], [image([HIT], image_id=7)]


@pytest.fixture
def logged(tmp_path):
    def log(metric, **arguments):
        board = TensorBoardLogger(tmp_path)
        with mock.patch("lightning_map.integrations.lightning._rendered", return_value=Image.new("RGB", (4, 3))):
            metric.log_to(Fabric(accelerator="cpu", devices=1, loggers=board), **arguments)
        board.finalize("success")
        return events(board.log_dir)

    return log


def test_images_bring_the_diagnosis_and_its_gallery(logged):
    found = logged(filled(PREDS, TARGET), images={7: Image.new("RGB", (160, 90))}, confidence=0.3)
    sheets = {f"val_mistakes/{name}" for name in ("background_errors", "suspect_labels", "worst_images")}
    assert set(found["images"]) == sheets | {"val_plots/confusion_matrix", "val_plots/error_costs"}
    assert Image.open(io.BytesIO(found["images"]["val_mistakes/worst_images"][0].encoded_image_string)).width == 1000


def test_a_missing_photo_does_not_end_the_run(logged, tmp_path):
    with pytest.warns(UserWarning, match="could not draw the gallery.*image id 7"):
        found = logged(filled(PREDS, TARGET), images=tmp_path)
    assert found["scalars"]["val_map"][0].value == 1


def test_no_photo_is_read_where_none_is_logged(tmp_path):
    read, fabric = mock.Mock(), Fabric(accelerator="cpu", devices=1, loggers=TensorBoardLogger(tmp_path))
    with mock.patch.object(Fabric, "is_global_zero", False):
        filled(PREDS, TARGET).log_to(fabric, images=read)
    filled(PREDS, TARGET).log_to(Fabric(accelerator="cpu", devices=1, loggers=CSVLogger(tmp_path)), images=read)
    read.assert_not_called()


@pytest.mark.parametrize(
    ("preds", "given", "used", "matrix"),
    [
        (PREDS, None, 0.9, [[1, 0], [0, 0]]),
        (PREDS, 0.3, 0.3, [[1, 1], [0, 0]]),
        ([image([], scores=[])], None, 0.25, [[0, 0], [1, 0]]),
    ],
)
def test_the_diagnosis_is_at_the_best_confidence_unless_one_is_given(logged, preds, given, used, matrix):
    with mock.patch.object(EpochLog, "diagnosis") as log:
        logged(filled(preds, TARGET), diagnose=True, confidence=given)
    diagnosis: Diagnosis = log.call_args.args[0]
    assert (diagnosis.confidence, diagnosis.confusion_matrix.tolist()) == (pytest.approx(used), matrix)


@pytest.mark.parametrize(("slices", "tags"), [(True, ["time", "camera"]), ("time", ["time"]), (["camera"], ["camera"])])
def test_each_slice_has_its_keys(logged, slices, tags):
    target = [image([HIT], tags={"time": "day", "camera": 3}), image([HIT], tags={"time": "night/dusk", "camera": 4})]
    scalars = logged(filled([*PREDS, image([], scores=[])], target), slices=slices)["scalars"]
    values = {"time": {"day": 1, "night_dusk": 0}, "camera": {"3": 1, "4": 0}}
    assert {key: series[0].value for key, series in scalars.items() if "_by_" in key} == {
        f"val_{name}_by_{tag}/{value}": ap
        for name in ("map", "map_50")
        for tag in tags
        for value, ap in values[tag].items()
    }


def test_a_figure_is_rendered_at_its_size():
    rendered = _rendered(lambda: Figure((2, 1), facecolor="red"))
    assert (rendered.size, rendered.getcolors()) == ((220, 110), [(220 * 110, (255, 0, 0))])

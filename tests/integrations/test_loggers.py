"""What reaches each logger: real MLflow, W&B and DVCLive on the local disk, and stand-ins for the rest."""

import csv
import importlib
import json
import os
import re
from types import SimpleNamespace
from unittest import mock

import pytest
from lightning.fabric import Fabric
from lightning.pytorch import loggers
from PIL import Image

from tests.support.detectors import PACKAGES, detector, events, loader, related, trainer
from tests.support.ranks import with_warnings
from tests.support.scenes import filled, image

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec)")
LIGHTNING = "lightning.pytorch"
EVERYTHING = {"per_class": True, "figures": True, "diagnose": True}
FIGURES = {"pr_curves", "confidence_curves", "ap_per_class", "ap_by_iou", "confusion_matrix", "error_costs"}
NAMES = [
    *("traffic light", "버스", "택시", "speed<50", "speed>50", "speed50", "🚌", "🚕", "किताब", "step", "a:b", "a\nb"),
    *("..", ".", "", " ", "../up", "a/b", "a_b", "a\\b", "crane", "crane", "crane 20", "Cat", "cat"),
    *("x" * 300 + "1", "x" * 300 + "2", "버" * 100),
]
AREAS = {"<32": (0, 200), ">32": (200, 1e9), "작은": (0, 50), "a": (0, 200), "a/../b": (0, 200)}
PREFIXES = ["검증/", "../val<1>/", "/", "x" * 300]


def ranked(label):
    """An image in which a class is found after `label` false positives, so that its AP is `1 / (label + 1)`."""
    boxes = [[50, 50, 60, 60]] * label + [[0, 0, 10, 10]]
    prediction = image(boxes, labels=[label] * len(boxes), scores=[0.9] * label + [0.5])
    return prediction, image(boxes[-1:], labels=[label])


DATA = [ranked(label) for label in range(len(NAMES))]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No telemetry, and the files in `tmp_path`. The libraries are imported only after this."""
    monkeypatch.chdir(tmp_path)
    settings = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "DVC_NO_ANALYTICS": "true",
        "DVC_STUDIO_OFFLINE": "true",
    }
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    with mock.patch.dict(os.environ, settings | folders):
        yield


@pytest.fixture(autouse=True)
def blank_figures():
    """Drawing is slow, and these tests ask only where a figure goes."""
    with mock.patch("lightning_map.integrations.lightning._rendered", return_value=Image.new("RGB", (4, 3))):
        yield


def fitted(logger, log=EVERYTHING, package=LIGHTNING, **arguments):
    """The trainer after an epoch that ends at step 1, and its warnings."""
    run = trainer(package, logger=logger, max_epochs=1)
    model = detector(package, log, class_names=NAMES, **arguments)
    return run, related(with_warnings(run.fit, model, loader(DATA[:4]), loader(DATA))[1])


def log_through_fabric(logger, data=DATA, **log):
    metric = filled(*map(list, zip(*data)), class_names=NAMES)
    metric.log_to(Fabric(accelerator="cpu", loggers=logger), **log)


def tags_by_label(values):
    """The tag of each class, which its AP identifies."""
    return {round(1 / ap) - 1: key.partition("per_class/")[2] for key, ap in values.items() if "map_per_class/" in key}


def without_digest(key):
    return re.sub(r"-[0-9a-f]{8}$", "", key)


def mlflow_logger(folder, package=LIGHTNING, **arguments):
    pytest.importorskip("mlflow")
    return importlib.import_module(package).loggers.MLFlowLogger(tracking_uri=(folder / "mlruns").as_uri(), **arguments)


def mlflow_metrics(logger):
    return logger.experiment.get_run(logger.run_id).data.metrics


def mlflow_images(logger):
    files = [file.path for file in logger.experiment.list_artifacts(logger.run_id, "images")]
    return {re.match(r"images/(.*?)[+%]step", path)[1] for path in files}


def dvclive_logger(kind):
    return pytest.importorskip(f"dvclive.{kind}").DVCLiveLogger(dir="live", save_dvc_exp=False, dvcyaml=None)


def dvclive_series(folder):
    """`{key: [(step, value)]}`"""
    root = folder / "live" / "plots" / "metrics"
    tables = {path: csv.reader(path.read_text("utf-8").splitlines(), delimiter="\t") for path in root.rglob("*.tsv")}
    return {
        path.relative_to(root).as_posix()[:-4]: [(int(step), float(value)) for step, value in list(rows)[1:]]
        for path, rows in tables.items()
    }


@pytest.mark.parametrize("package", PACKAGES)
def test_mlflow_keeps_every_class_apart(package, tmp_path):
    logger = mlflow_logger(tmp_path, package, prefix="run")
    assert fitted(logger, package=package)[1] == []
    metrics = mlflow_metrics(logger)
    tags = tags_by_label(metrics)
    assert len({tag.casefold() for tag in tags.values()}) == len(NAMES)
    assert [tags[label] for label in range(5)] == [
        "traffic light",
        "버스",
        "택시",
        "speed_lt_50-5d69fbd9",
        "speed_gt_50-f37cd1ca",
    ]
    assert without_digest(tags[6]) == "bus"
    for key in ("run-val_map", "run-val_map_per_class/버스", "run-val_error_cost/missed"):
        assert [point.step for point in logger.experiment.get_metric_history(logger.run_id, key)] == [1]
    assert mlflow_images(logger) == {f"val_plots~{name}" for name in FIGURES}


def test_a_class_keeps_its_key_whichever_others_are_seen(tmp_path):
    everyone, some = mlflow_logger(tmp_path), mlflow_logger(tmp_path)
    log_through_fabric(everyone, per_class=True)
    log_through_fabric(some, DATA[::2], per_class=True)
    tags = tags_by_label(mlflow_metrics(everyone))
    assert tags_by_label(mlflow_metrics(some)) == {label: tags[label] for label in range(0, len(NAMES), 2)}


def test_area_ranges_are_respelled_only_for_the_logger_that_needs_it(tmp_path):
    logger, board = mlflow_logger(tmp_path), loggers.TensorBoardLogger(tmp_path, default_hp_metric=False)
    run, warned = fitted([logger, board], {}, area_ranges=AREAS)
    assert warned == []
    metrics = {without_digest(key): value for key, value in mlflow_metrics(logger).items()}
    scalars = events(board.log_dir)["scalars"]
    assert len(metrics) == len(scalars)
    for name, respelled in zip(AREAS, ["_lt_32", "_gt_32", "작은", "a", "a_.._b"]):
        (event,) = scalars[f"val_map_{name}"]
        assert metrics[f"val_map_{respelled}"] == event.value == run.callback_metrics[f"val_map_{name}"]
        assert event.step == 1
    assert metrics["val_map__lt_32"] > metrics["val_map__gt_32"]


@pytest.mark.parametrize("prefix", PREFIXES, ids=lambda prefix: ascii(prefix[:12]))
def test_mlflow_and_dvclive_take_any_prefix(prefix, tmp_path):
    logger, plain = mlflow_logger(tmp_path), mlflow_logger(tmp_path)
    assert fitted([logger, dvclive_logger("lightning")], EVERYTHING | {"prefix": prefix})[1] == []
    fitted(plain)
    values = sorted(mlflow_metrics(plain).values())
    assert sorted(mlflow_metrics(logger).values()) == values
    assert sorted(series[-1][1] for series in dvclive_series(tmp_path).values()) == values
    assert len(mlflow_images(logger)) == len(list(tmp_path.glob("live/plots/images/**/*.png"))) == len(FIGURES)


@pytest.mark.parametrize("kind", ["lightning", "fabric"])
def test_dvclive_gets_every_class_and_the_images(kind, tmp_path):
    if kind == "lightning":
        assert fitted(dvclive_logger(kind))[1] == []
    else:
        log_through_fabric(dvclive_logger(kind), **EVERYTHING)
    series = dvclive_series(tmp_path)
    assert {step for points in series.values() for step, _ in points} == {1 if kind == "lightning" else 0}
    tags = tags_by_label({key: points[0][1] for key, points in series.items()})
    assert len({tag.casefold() for tag in tags.values()}) == len(NAMES)
    assert [without_digest(tags[label]) for label in (0, 1, 3, 6)] == ["traffic light", "버스", "speed_lt_50", "🚌"]
    images = {
        path.name: Image.open(path).size for path in (tmp_path / "live" / "plots" / "images" / "val_plots").iterdir()
    }
    assert images == {f"{name}.png": (4, 3) for name in FIGURES}


def wandb_rows(folder):
    """The history in an offline run's file."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    # A LevelDB log: blocks of 32 kB, with chunks that each have 7 bytes of checksum, length and kind.
    data, position, record, rows = path.read_bytes(), 7, b"", []
    while position < len(data):
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        record += data[position + 7 : position + 7 + length]
        position += 7 + length
        position += -position % 32768 if -position % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or the end of one
            items, record = Record.FromString(record).history.item, b""
            rows.append({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items})
    return rows


def test_wandb_keeps_the_names_and_gets_the_images(tmp_path):
    wandb = pytest.importorskip("wandb")
    logger = loggers.WandbLogger(save_dir=tmp_path, offline=True)
    try:
        fitted(logger)
        log_through_fabric(logger, DATA[:1], figures=True, prefix="x" * 300, step=1)
    finally:
        wandb.teardown()
    rows = wandb_rows(tmp_path)
    (per_class,) = [row for row in rows if "val_map_per_class/버스" in row]
    assert (per_class["epoch"], per_class["trainer/global_step"]) == (0, 1)
    tags = tags_by_label(per_class)
    assert len(tags) == len(NAMES)
    assert [tags[label] for label in range(9)] == NAMES[:9]
    assert {key.partition(".")[0] for row in rows for key in row} > {f"val_plots/{name}" for name in FIGURES}
    assert len(list(tmp_path.glob("wandb/offline-run-*/files/media/images/**/*.png"))) == len(FIGURES) + 4


def test_tensorboard_keeps_the_names(tmp_path):
    board = loggers.TensorBoardLogger(tmp_path, default_hp_metric=False)
    fitted(board, {"per_class": True})
    tags = tags_by_label({tag: series[0].value for tag, series in events(board.log_dir)["scalars"].items()})
    changed = {
        11: "a\\nb",
        16: ".._up",
        17: "a_b 17",
        18: "a_b 18",
        20: "crane 20 20",
        21: "crane 21",
        22: "crane 20 22",
    }
    assert tags == dict(enumerate(NAMES)) | changed


def stand_in(base=loggers.Logger, name="Custom", **members):
    basics = {"name": "custom", "version": 0, "save_dir": None, "__init__": lambda self: None}
    calls = {method: mock.Mock() for method in ("log_metrics", "log_hyperparams", "log_graph", "finalize")}
    return type(name, (base,), basics | calls | members)()


def test_comet_and_loggers_with_a_known_interface_get_the_images():
    received = {kind: set() for kind in ("wandb", "mlflow", "comet", "like comet")}

    def wandb_image(self, key, images, step=None):
        received["wandb"].add((key, images[0].size, step))

    def mlflow_image(run_id, image, key=None, step=None):
        received["mlflow"].add((key, image.size, step))

    def comet(kind):
        return SimpleNamespace(log_image=lambda data, name, step: received[kind].add((name, data.size, step)))

    lookalikes = [
        stand_in(log_image=wandb_image),
        stand_in(run_id="run", experiment=SimpleNamespace(log_image=mlflow_image)),
        stand_in(loggers.CometLogger, experiment=comet("comet")),
        stand_in(experiment=comet("like comet")),
    ]
    assert fitted(lookalikes)[1] == []
    assert list(received.values()) == [{(f"val_plots/{name}", (4, 3), 1) for name in FIGURES}] * 4


@pytest.mark.parametrize(
    "members",
    [
        {},
        {"name": "WandbLogger"},
        {"experiment": SimpleNamespace(log_image=lambda name, value: pytest.fail("not Comet's interface"))},
        {"log_image": lambda self, path: pytest.fail("not W&B's interface")},
    ],
    ids=["plain", "a known name", "its own experiment", "its own log_image"],
)
def test_an_unknown_logger_gets_the_numbers(members):
    logger = stand_in(**members)
    assert fitted(logger)[1] == []
    per_class = logger.log_metrics.call_args_list[0].args[0]
    assert (len(tags_by_label(per_class)), per_class["epoch"]) == (len(NAMES), 0)


def test_an_unknown_loggers_failure_is_a_warning():
    def log_metrics(self, metrics, step):
        "".join(metrics).encode("ascii")

    run, warned = fitted(stand_in(log_metrics=log_metrics, log_image=mock.Mock(side_effect=OSError("full"))))
    assert run.state.finished
    assert {message.partition(":")[0] for message in warned} == {
        f"`log_to` could not send {what} to Custom" for what in ("some metrics", "the plots")
    }

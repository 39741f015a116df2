"""`log_to` under a real `Trainer` and a real `Fabric` of each Lightning package."""

import csv
import importlib
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from PIL import Image

from lightning_map import MeanAveragePrecision
from tests.support.detectors import PACKAGES, detector, events, loader, related, samples, trainer
from tests.support.ranks import ranks, with_warnings  # noqa: F401
from tests.support.scenes import filled, image

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec)")
DATA, OTHER = samples(7), samples(5, seed=1)
FABRICS = dict(zip(PACKAGES, ["lightning_fabric", "lightning.fabric"]))
FIGURES = {"pr_curves", "confidence_curves", "ap_per_class", "ap_by_iou", "confusion_matrix", "error_costs"}


@pytest.fixture(params=PACKAGES)
def package(request):
    return request.param


@pytest.fixture
def lightning(package):
    return importlib.import_module(package)


@pytest.fixture
def board(lightning, tmp_path):
    return lightning.loggers.TensorBoardLogger(tmp_path, default_hp_metric=False)


@pytest.fixture
def blank_figures():
    """Drawing is slow, and most tests ask only where a figure goes."""
    with mock.patch("lightning_map.integrations.lightning._rendered", return_value=Image.new("RGB", (4, 3))):
        yield


def metric_of(data, **arguments):
    return filled(*map(list, zip(*data)), **arguments)


def expected(data, prefix="val_", suffix="", **arguments):
    values = metric_of(data, **arguments).report().scalars(prefix)
    return {key + suffix: torch.tensor(value).nan_to_num(-1).item() for key, value in values.items()}


def csv_rows(table):
    with open(f"{table.log_dir}/metrics.csv") as file:
        return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]


def steps(logged):
    return {tuple(event.step for event in series) for kind in logged.values() for series in kind.values()}


def test_a_normal_run_logs_each_epoch_without_the_sanity_check_or_a_warning(package, board, accelerator):
    model, run = detector(package), trainer(package, logger=board, accelerator=accelerator, devices=1)
    assert not related(with_warnings(run.fit, model, loader(OTHER), loader(DATA))[1])
    scalars = events(board.log_dir)["scalars"]
    del scalars["epoch"]
    logged = {tag: [(event.step, event.value) for event in series] for tag, series in scalars.items()}
    assert logged == {key: [(2, value), (5, value)] for key, value in expected(DATA).items()}
    assert [len(report.image_ids) for report in model.reports] == [4, 7, 7]
    assert set(run.progress_bar_metrics) == {"val_map", "val_map_50"}
    assert scalars["val_map"][0].value == metric_of(DATA).compute()["map"] > 0


def test_validate_and_test_without_a_logger(package):
    model, run = detector(package, {"per_class": True, "figures": True, "diagnose": True}), trainer(package)
    assert run.validate(model, loader(DATA), verbose=False) == [expected(DATA)]
    assert run.test(model, loader(OTHER), verbose=False) == [expected(OTHER, "test_")]
    assert run.validate(model, loader(OTHER), verbose=False) == [expected(OTHER)]


def test_prefix_prog_bar_and_reset(package):
    model, run = detector(package, {"prefix": "ema/", "prog_bar": False, "reset": False}), trainer(package)
    run.fit(model, loader(OTHER), loader(DATA))
    assert [len(report.image_ids) for report in model.reports] == [4, 7, 14]
    assert run.callback_metrics["ema/map"] == expected(DATA * 2)["val_map"]
    assert not run.progress_bar_metrics


def test_undefined_figures_are_logged_as_minus_one(package):
    nothing = [(image([], scores=[]), image([]))]
    (logged,) = trainer(package).validate(detector(package), loader(nothing), verbose=False)
    assert logged.keys() == expected(DATA).keys()
    assert logged["val_map"] == -1


def test_a_metric_for_each_loader(package, capsys):
    model = detector(package, {"dataloader_idx": 0}, {"dataloader_idx": 1})
    run, loaders = trainer(package), [loader(DATA), loader(OTHER)]
    run.fit(model, loader(OTHER), loaders)
    values = expected(DATA, suffix="_dataloader_idx_0") | expected(OTHER, suffix="_dataloader_idx_1")
    assert run.callback_metrics == values
    run.test(model, loaders)
    table = capsys.readouterr().out
    assert all(str(values[f"val_map_dataloader_idx_{index}"])[:8] in table for index in (0, 1))


def test_one_metric_for_all_loaders(package):
    results = trainer(package).validate(detector(package), [loader(DATA), loader(OTHER)], verbose=False)
    assert results == [expected(DATA + OTHER)] * 2


def test_two_metrics_need_their_own_keys(package):
    loaders = {"day": loader(DATA), "night": loader(OTHER)}
    with pytest.raises(ValueError, match="`prefix`"):
        trainer(package).validate(detector(package, {}, {}), loaders)
    model = detector(package, {"prefix": "day_", "dataloader_idx": 0}, {"prefix": "night_", "dataloader_idx": 1})
    logged = trainer(package).validate(model, loaders, verbose=False)[0]
    assert logged == expected(DATA, "day_") | expected(OTHER, "night_")


def test_a_loader_that_is_not_there(package):
    with pytest.raises(ValueError, match="`dataloader_idx` is 1"):
        trainer(package).validate(detector(package, {"dataloader_idx": 1}), loader(DATA))


def test_from_a_callback_several_times_an_epoch(package, lightning, board):
    class Evaluate(lightning.Callback):
        def on_validation_epoch_end(self, trainer, module):
            module.metrics[0].log_to(module, per_class=True)

    model = detector(package, overrides={"on_validation_epoch_end": lambda self: None})
    run = trainer(package, logger=board, callbacks=Evaluate(), val_check_interval=2)
    run.fit(model, loader(DATA), loader(DATA))
    logged = events(board.log_dir)
    assert steps(logged) == {(1, 3, 5, 7)}
    assert {event.value for event in logged["scalars"]["val_map"]} == {expected(DATA)["val_map"]}


def test_callbacks_and_schedulers_monitor_val_map(package, lightning, tmp_path):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_map"}}

    best = lightning.callbacks.ModelCheckpoint(tmp_path, "{val_map:.3f}", monitor="val_map", mode="max")
    stop = lightning.callbacks.EarlyStopping("val_map", mode="max", patience=2)
    run = trainer(package, max_epochs=9, callbacks=[best, stop], enable_checkpointing=True)
    run.fit(detector(package, overrides={"configure_optimizers": configure_optimizers}), loader(OTHER), loader(DATA))
    value = expected(DATA)["val_map"]
    assert [path.name for path in tmp_path.iterdir()] == [f"val_map={value:.3f}.ckpt"]
    assert best.best_model_score == stop.best_score == value
    assert run.current_epoch == 3
    assert run.optimizers[0].param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize("persistent", [False, True])
def test_resuming_from_a_checkpoint(package, board, tmp_path, persistent):
    first, second = (detector(package, {"per_class": True}) for _ in range(2))
    first.metrics[0].persistent(persistent)
    run = trainer(package, max_epochs=1)
    run.fit(first, loader(OTHER), loader(DATA))
    run.save_checkpoint(tmp_path / "last.ckpt")
    trainer(package, logger=board).fit(second, loader(OTHER), loader(DATA), ckpt_path=tmp_path / "last.ckpt")
    logged = events(board.log_dir)
    assert steps(logged) == {(5,)}
    assert logged["scalars"]["val_map"][0].value == expected(DATA)["val_map"]


@pytest.mark.parametrize(
    "arguments", [{"precision": "bf16-mixed"}, {"precision": "bf16-true"}, {"deterministic": True}], ids=str
)
def test_precision_and_determinism(package, board, accelerator, arguments, blank_figures):
    def validation_step(self, batch, batch_idx):
        # The trainer casts a batch to bfloat16, so look up the original.
        self.metrics[0].update(*map(list, zip(*[DATA[index] for index in batch])))

    log = {"per_class": True, "figures": True, "diagnose": True}
    model = detector(package, log, overrides={"validation_step": validation_step})
    try:
        run = trainer(package, logger=board, max_epochs=1, accelerator=accelerator, devices=1, **arguments)
        run.fit(model, loader(OTHER), loader(range(len(DATA))))
    finally:
        torch.use_deterministic_algorithms(False)
    scalars = events(board.log_dir)["scalars"]
    assert {key: scalars[key][0].value for key in expected(DATA)} == expected(DATA)


def test_per_class_tags_carry_distinct_names(package, board):
    only_predicted = (image([[0, 0, 9, 9]], labels=[5], scores=[0.5]), image([[0, 0, 9, 9]] * 2, labels=[3, 4]))
    data, names = [*DATA, only_predicted], ["hot dog/bun", "猫 $x_$", "crane", "crane"]
    trainer(package, logger=board).validate(detector(package, {"per_class": True}, class_names=names), loader(data))
    scalars = events(board.log_dir)["scalars"]
    logged = {tag: series[0].value for tag, series in scalars.items() if "per_class" in tag}
    tags = [f"val_map_per_class/{name}" for name in ("hot dog_bun", "猫 $x_$", "crane 2", "crane 3", "4")]
    assert logged == dict(zip(tags, metric_of(data, class_metrics=True).compute()["map_per_class"].tolist()))


@pytest.mark.parametrize("package", PACKAGES[:1])
def test_figures_curves_and_text_reach_tensorboard(board, package):
    names = ["cat", "a/b", "$x_$"]
    model = detector(package, {"figures": True, "diagnose": True}, class_names=names)
    run = trainer(package, logger=board, max_epochs=1)
    assert not related(with_warnings(run.fit, model, loader(OTHER), loader(DATA))[1])
    logged = events(board.log_dir)
    assert steps(logged) == {(2,)}
    assert set(logged["images"]) == {f"val_plots/{name}" for name in FIGURES}
    for (event,) in logged["images"].values():
        assert len(Image.open(io.BytesIO(event.encoded_image_string)).getcolors(1 << 24)) > 10

    tensors = {tag: event.tensor_proto for tag, (event,) in logged["tensors"].items()}
    report, diagnosis = (
        model.reports[-1],
        metric_of(DATA, class_names=names).diagnose(model.reports[-1].best_confidence - 1e-7),
    )
    for name, result in (("report", report), ("diagnosis", diagnosis)):
        text = tensors.pop(f"val_{name}/text_summary").string_val[0].decode()
        assert text.split() == str(result).split()
    assert set(tensors) == {"val_pr", "val_pr/cat", "val_pr/a_b", "val_pr/$x_$"}
    tp, fp, _, fn, _, recall = torch.tensor(tensors["val_pr/cat"].float_val).view(6, -1)[:, 63].tolist()
    point = report.operating_point(0.5)
    assert (tp, fp, fn) == (point.tp[0], point.fp[0], point.fn[0])
    assert recall == pytest.approx(tp / (tp + fn))
    costs = {kind: logged["scalars"][f"val_error_cost/{kind}"][0].value for kind in diagnosis.error_cost}
    assert costs == pytest.approx(diagnosis.error_cost)


def two_optimizers(self):
    return [torch.optim.SGD([parameter], lr=0.1) for parameter in self.parameters()]


def step_both(self, batch, batch_idx):
    for optimizer in self.optimizers():
        optimizer.step()


@pytest.mark.parametrize(
    ("overrides", "arguments", "prefix", "axis"),
    [
        ({"configure_optimizers": two_optimizers, "training_step": step_both}, {}, "val_", (3, 7)),
        ({}, {"accumulate_grad_batches": 2}, "val_", (1, 3)),
        ({"in_training": True}, {"limit_val_batches": 0}, "train_", (3, 7)),
    ],
    ids=["two optimisers", "accumulation", "on_train_epoch_end"],
)
def test_everything_shares_the_scalars_axis(package, board, blank_figures, overrides, arguments, prefix, axis):
    model = detector(package, {"per_class": True, "figures": True, "diagnose": True}, overrides=overrides)
    model.automatic_optimization = "training_step" not in overrides
    trainer(package, logger=board, **arguments).fit(model, loader(DATA), loader(DATA))
    logged = events(board.log_dir)
    assert steps(logged) == {axis}
    assert set(logged["images"]) == {f"{prefix}plots/{name}" for name in FIGURES}
    assert [event.value for event in logged["scalars"][f"{prefix}map"]] == [expected(DATA)["val_map"]] * 2


def test_several_iou_types(package, board, blank_figures):
    masks = {"masks": torch.ones(1, 8, 8, dtype=torch.bool)}
    data = [(image([[0, 0, 8, 8]], scores=[0.9], **masks), image([[20, 20, 28, 28]], **masks))]
    model = detector(package, {"per_class": True, "figures": True}, iou_type=("bbox", "segm"))
    run = trainer(package, logger=board)
    run.validate(model, loader(data), verbose=False)
    logged = events(board.log_dir)
    for name, value in (("bbox", 0), ("segm", 1)):
        assert run.progress_bar_metrics[f"val_{name}_map"] == value
        assert logged["scalars"][f"val_{name}_map_per_class/0"][0].value == value
        assert f"val_plots/{name}_pr_curves" in logged["images"]


def test_every_row_has_lightnings_epoch_and_step(package, lightning, board, tmp_path, blank_figures):
    table = lightning.loggers.CSVLogger(tmp_path / "csv")
    model = detector(package, {"per_class": True, "figures": True, "diagnose": True}, class_names=["a", "b", "c"])
    trainer(package, logger=[table, board]).fit(model, loader(OTHER), loader(DATA))
    rows = csv_rows(table)
    for key in ("val_map", "val_map_per_class/a", "val_error_cost/missed"):
        assert [(row["epoch"], row["step"]) for row in rows if key in row] == [(0, 2), (1, 5)]
    last = {key: value for row in rows for key, value in row.items() if key != "step"}
    assert last == pytest.approx({tag: series[-1].value for tag, series in events(board.log_dir)["scalars"].items()})


def test_step_moves_what_goes_straight_to_the_loggers(package, board):
    model = detector(package, {"per_class": True, "step": 40})
    trainer(package, logger=board, max_epochs=1).fit(model, loader(OTHER), loader(DATA))
    scalars = events(board.log_dir)["scalars"]
    assert (scalars["val_map"][0].step, scalars["val_map_per_class/0"][0].step) == (2, 40)


def test_fast_dev_run(package, blank_figures):
    run = trainer(package, fast_dev_run=True, logger=True)
    run.fit(detector(package, {"per_class": True, "figures": True}), loader(OTHER), loader(DATA))
    assert run.callback_metrics == expected(DATA[:2])


@pytest.mark.parametrize("module", [None, torch.nn.Linear(1, 1)], ids=["None", "a plain module"])
def test_neither_a_module_nor_a_fabric(module):
    with pytest.raises(TypeError, match=f"a LightningModule or a Fabric, got {type(module).__name__}"):
        metric_of(DATA).log_to(module)


def test_the_trainer_in_place_of_its_module(package):
    with pytest.raises(TypeError, match="a LightningModule or a Fabric, got Trainer"):
        metric_of(DATA).log_to(trainer(package))


def fabric_of(package, folder, **arguments):
    """A Fabric that logs to a table and to TensorBoard."""
    loggers = importlib.import_module(f"{FABRICS[package]}.loggers")
    both = [loggers.CSVLogger(folder, "csv", 0), loggers.TensorBoardLogger(folder, "board", 0)]
    return importlib.import_module(FABRICS[package]).Fabric(accelerator="cpu", loggers=both, **arguments)


def test_a_fabrics_loggers_get_everything(package, tmp_path, blank_figures):
    fabric, metric = fabric_of(package, tmp_path), metric_of(DATA, class_names=["a", "b", "c"])
    report = metric.log_to(fabric, per_class=True, figures=True, diagnose=True, step=70)
    table, board = fabric.loggers
    board.finalize("success")
    scalars, per_class, costs = csv_rows(table)
    assert scalars == expected(DATA) | {"step": 70}
    assert per_class["val_map_per_class/b"] == report.average_precision[1].mean()
    assert costs["val_error_cost/missed"] == metric_of(DATA).diagnose().error_cost["missed"]
    logged = events(board.log_dir)
    assert steps(logged) == {(70,)}
    assert set(logged["images"]) == {f"val_plots/{name}" for name in FIGURES}
    assert {"val_pr/a", "val_report/text_summary", "val_diagnosis/text_summary"} < logged["tensors"].keys()
    assert not len(metric.report().image_ids)


def test_a_fabric_counts_the_steps_of_each_series(package, tmp_path):
    fabric = fabric_of(package, tmp_path)
    for arguments in ({}, {"prefix": "ema/"}, {}, {"dataloader_idx": 1}, {"step": 9}, {}):
        metric_of(DATA).log_to(fabric, **arguments)
    rows = csv_rows(fabric.loggers[0])
    axes = {"val_map": [0, 1, 9, 10], "ema/map": [0], "val_map_dataloader_idx_1": [0]}
    assert {key: [row["step"] for row in rows if key in row] for key in axes} == axes


def test_a_module_that_a_fabric_has_set_up(package, tmp_path):
    fabric = fabric_of(package, tmp_path)
    model = fabric.setup(detector(package))
    model.validation_step(DATA, 0)
    model.on_validation_epoch_end()
    metric_of(OTHER).log_to(fabric)
    assert csv_rows(fabric.loggers[0]) == [expected(DATA) | {"step": 0}, expected(OTHER) | {"step": 1}]


def cpu_for_each_rank():
    return [torch.device("cpu")] * dist.get_world_size()


def fitted_with_xlas_reductions(package, sync_on_compute):
    lightning = importlib.import_module(package)

    class SumsAndMeans(lightning.strategies.DDPStrategy):
        def reduce(self, tensor, group=None, reduce_op="mean"):
            assert reduce_op in ("sum", "mean", "avg")
            return super().reduce(tensor, group, reduce_op)

    run = trainer(package, strategy=SumsAndMeans(parallel_devices=cpu_for_each_rank()))
    model = detector(package, sync_on_compute=sync_on_compute)
    warned = with_warnings(run.fit, model, loader(OTHER), loader(DATA[:6]))[1]
    return {key: value.item() for key, value in run.callback_metrics.items()}, related(warned)


def logged_by_fabric(package, folder, sync_on_compute):
    strategy = importlib.import_module(f"{FABRICS[package]}.strategies").DDPStrategy(
        parallel_devices=cpu_for_each_rank()
    )
    fabric = fabric_of(package, folder, strategy=strategy)
    fabric.launch()
    metric = MeanAveragePrecision(sync_on_compute=sync_on_compute)
    for batch in fabric.setup_dataloaders(loader(DATA[:6])):
        metric.update(*map(list, zip(*batch)))
    metric.log_to(fabric)


def mean_over_three_ranks():
    shares = [expected(DATA[rank:6:3]) for rank in range(3)]
    return pytest.approx({key: sum(share[key] for share in shares) / 3 for key in shares[0]}, abs=1e-6)


def test_ranks_need_only_the_reductions_that_xla_has(ranks, package):
    assert ranks.run(3, fitted_with_xlas_reductions, package, True) == [(expected(DATA[:6]), [])] * 3
    assert ranks.run(3, fitted_with_xlas_reductions, package, False) == [(mean_over_three_ranks(), [])] * 3


@pytest.mark.parametrize("sync_on_compute", [True, False])
def test_a_fabric_on_three_ranks_logs_one_row(ranks, package, tmp_path, sync_on_compute):
    ranks.run(3, logged_by_fabric, package, tmp_path, sync_on_compute)
    (row,) = csv_rows(fabric_of(package, tmp_path).loggers[0])
    assert row.pop("step") == 0
    assert row == (expected(DATA[:6]) if sync_on_compute else mean_over_three_ranks())

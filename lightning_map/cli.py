"""The `lightning-map` command. It imports torch only once the arguments are good, so that `--help` answers at once."""

import argparse
import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_map import __version__
from lightning_map.choices import (
    BOX_FORMATS,
    CONFIDENCE,
    CONFUSION_IOU,
    FORMATS,
    IOU_TYPES,
    JOINS,
    PREDICTION_FORMATS,
    YOLO_TASKS,
)

BELOW_MINIMUM, BAD_INPUT = 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal lacks must not cost the table
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            return _run(options)
        except (ValueError, OSError, ImportError) as error:
            print(f"lightning-map: error: {error}", file=sys.stderr)
            return BAD_INPUT
        finally:
            for message in dict.fromkeys(str(warning.message) for warning in caught):
                print(f"lightning-map: warning: {message}", file=sys.stderr)


def _run(options: dict[str, Any]) -> int:
    truth, predictions, baseline = (options.pop(name, None) for name in ("truth", "predictions", "compare"))
    to_json, to_csv, plots_folder, minimum = (
        options.pop(name, None) for name in ("json", "csv", "plots", "fail_under")
    )
    diagnose, bootstrap = options.pop("diagnose", False), options.pop("bootstrap", False)
    confusion = options.pop("confidence", CONFIDENCE), options.pop("confusion_iou", CONFUSION_IOU)
    if to_json == to_csv == "-":
        raise ValueError("--json and --csv cannot both go to standard output; give one of them a file")
    inputs = {Path(path).resolve() for path in (truth, predictions, baseline) if path}
    for output in filter(None, (to_json, to_csv)):
        if Path(output).resolve() in inputs:
            raise ValueError(f"{output} is an input, and would be overwritten")

    from lightning_map.results.findings import ON_THE_COMMAND_LINE
    from lightning_map.saved import SavedRun

    run = SavedRun(
        truth, [predictions, baseline] if baseline else [predictions], limit_advice=ON_THE_COMMAND_LINE, **options
    )
    report = run.report()
    extras: dict[str, Any] = {}
    if bootstrap:
        extras["interval"] = report.bootstrap()
    if diagnose:
        extras["diagnosis"] = run.diagnosis(*confusion)
    if baseline:
        extras["comparison"] = report.compare(run.report(1))

    if plots_folder:
        _save_plots(Path(plots_folder), report, extras.get("diagnosis"))
    if to_json:
        text = json.dumps(report.to_dict() | {name: extra.to_dict() for name, extra in extras.items()}, indent=2)
        _show(text + "\n") if to_json == "-" else Path(to_json).write_text(text + "\n")
    if to_csv:
        _show(report.to_csv()) if to_csv == "-" else report.to_csv(to_csv)
    if "-" not in (to_json, to_csv):
        sections = [f"mAP {extra}" if name == "interval" else str(extra) for name, extra in extras.items()]
        _show("\n\n".join([str(report), *sections]) + "\n")

    for part in report.parts():
        value = part.scalars()["map"]
        if minimum is not None and not value >= minimum:
            print(f"lightning-map: {part.key_prefix}map is {value:.6f}, under {minimum:g}", file=sys.stderr)
            return BELOW_MINIMUM
    return 0


def _show(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough; --fail-under must still be checked
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _save_plots(folder: Path, report: Any, diagnosis: Any) -> None:
    from lightning_map.results import plots

    folder.mkdir(parents=True, exist_ok=True)
    sources = [(part.key_prefix, part) for part in report.parts()] + [("", diagnosis)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph ")  # matplotlib gives one for each character
        for prefix, source in sources:
            for method in (name for name in dir(source) if name.startswith("plot_")):
                getattr(source, method)().savefig(folder / f"{prefix}{method.removeprefix('plot_')}.png", dpi=200)
    if not plots.can_draw("".join(report.class_names)):
        message = "Some class names need a font that the plots cannot find; install one such as Noto Sans CJK."
        warnings.warn(message, stacklevel=1)


def _fraction(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number from 0 to 1, got {text!r}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-map",
        usage="%(prog)s TRUTH PREDICTIONS [options]",
        description="Mean average precision of saved predictions. Formats are told from the paths.",
        epilog=f"Exit status: 0 on success, {BELOW_MINIMUM} for an mAP under --fail-under, {BAD_INPUT} on bad input.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add(
        "truth",
        metavar="TRUTH",
        help="COCO or LVIS JSON, a data.yaml, a CSV, CVAT XML, or a folder of YOLO, VOC, LabelMe, DOTA or text labels",
    )
    add(
        "predictions",
        metavar="PREDICTIONS",
        help="COCO results, a CSV, or a folder of YOLO, text, VOC devkit or DOTA results",
    )
    add("--version", action="version", version=f"%(prog)s {__version__}")

    add = parser.add_argument_group("evaluation").add_argument
    add(
        "--protocol",
        metavar="NAME",
        help="coco (default; lvis for an LVIS file), voc07, voc12, yolov5, ultralytics, lvis, dota",
    )
    add("--iou-type", nargs="+", choices=IOU_TYPES, metavar="TYPE", help="any of %(choices)s (default: bbox)")
    add("--iou-thresholds", nargs="+", type=_fraction, metavar="IOU", help="in place of the protocol's")
    add("--max-detections", dest="max_detection_thresholds", nargs="+", type=int, metavar="COUNT", help="likewise")
    add("--interpolation", metavar="NAME", help="101-point, 11-point, all-point, trapezoid, yolov5, ultralytics")
    add("--keypoint-sigmas", nargs="+", type=float, metavar="SIGMA", help="for a skeleton other than COCO's")
    add("--device", help="cpu (default), cuda, cuda:1, ...")

    add = parser.add_argument_group("reading").add_argument
    add("--truth-format", choices=FORMATS, help="where the path does not tell")
    add("--prediction-format", choices=PREDICTION_FORMATS, help="likewise; voc and dota have a file for each class")
    add("--box-format", choices=BOX_FORMATS, help="of plain text (default: xyxy, or cxcywh if normalised)")
    add("--prediction-box-format", choices=BOX_FORMATS, help="of the predictions alone, in plain text or COCO JSON")
    add("--join-by", choices=JOINS, help="whether the predictions' image ids are ids or file names, where both fit")
    add("--yolo-task", choices=YOLO_TASKS, help="what YOLO lines hold, where their numbers do not tell")
    add("--split", help="of a data.yaml: val (default), test or train")
    add("--names", metavar="FILE", help="the class list, as lines or YAML, for files that have only numbers")
    add("--prediction-names", metavar="FILE", help="the model's own class list; classes are then joined by name")
    add("--images", metavar="DIR", help="the images, whose sizes turn normalised boxes into pixels")
    add("--image-list", metavar="FILE", help="evaluate only these images: a name or an id on each line")

    add = parser.add_argument_group("output").add_argument
    add("--json", nargs="?", const="-", metavar="FILE", help="print the report as JSON, or write it to FILE")
    add("--csv", nargs="?", const="-", metavar="FILE", help="print a row for each class as CSV, or write it to FILE")
    add("--plots", metavar="DIR", help="save the plots there")
    add("--fail-under", type=_fraction, metavar="MAP", help="exit with status 1 if the mAP is lower")
    add("--bootstrap", action="store_true", help="add a 95%% interval for the mAP")
    add("--compare", metavar="BASELINE", help="add a paired comparison with these other predictions")
    add("--diagnose", action="store_true", help="add error types, confusions and the worst images")
    add("--confidence", type=float, metavar="SCORE", help=f"for --diagnose (default: {CONFIDENCE})")
    add("--confusion-iou", type=_fraction, metavar="IOU", help=f"for --diagnose (default: {CONFUSION_IOU})")
    return parser

"""The `lightning-map` command. It imports torch only once the arguments are good, so that `--help` answers at once."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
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
    from lightning_map.command import Command

    command = Command(options)
    command.put_out()
    if shortfall := command.shortfall():
        print(f"lightning-map: {shortfall}", file=sys.stderr)
        return BELOW_MINIMUM
    return 0


def _demand(text: str) -> dict[str, float]:
    name, _, value = text.partition("=")
    name = name.replace("-", "_")
    try:
        if name in ("precision", "recall"):
            return {name: _fraction(value)}
        if name == "false_positives_per_image" and float(value) >= 0:
            return {name: float(value)}
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be like precision=0.9, recall=0.8 or false-positives-per-image=1: {text!r}")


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
        epilog=f"Exit status: 0 on success, {BELOW_MINIMUM} for an unmet demand, {BAD_INPUT} on bad input.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add(
        "truth",
        metavar="TRUTH",
        help="COCO, LVIS or ActivityNet JSON, a data.yaml, a CSV such as Open Images', CVAT XML, or a folder of YOLO, "
        "VOC, LabelMe, DOTA or text labels",
    )
    add(
        "predictions",
        metavar="PREDICTIONS",
        help="COCO or ActivityNet results, a CSV, or a folder of YOLO, text, VOC devkit or DOTA results",
    )
    add("--version", action="version", version=f"%(prog)s {__version__}")

    add = parser.add_argument_group("evaluation").add_argument
    add(
        "--protocol",
        metavar="NAME",
        help="coco, voc07, voc12, yolov5, ultralytics, lvis, lvis-fixed, dota, openimages, activitynet "
        "(default: coco, but LVIS, Open Images and ActivityNet files choose their own)",
    )
    add("--iou-type", nargs="+", choices=IOU_TYPES, metavar="TYPE", help="any of %(choices)s (default: bbox)")
    add("--iou-thresholds", nargs="+", type=_fraction, metavar="IOU", help="in place of the protocol's")
    add("--max-detections", dest="max_detection_thresholds", nargs="+", type=int, metavar="COUNT", help="likewise")
    add(
        "--interpolation",
        metavar="NAME",
        help="101-point, 11-point, all-point, trapezoid, yolov5, ultralytics, nuscenes",
    )
    add("--keypoint-sigmas", nargs="+", type=float, metavar="SIGMA", help="for a skeleton other than COCO's")
    add("--device", help="cpu (default), cuda, cuda:1, ...")

    add = parser.add_argument_group("reading").add_argument
    add("--truth-format", choices=FORMATS, help="where the path does not tell")
    add("--prediction-format", choices=PREDICTION_FORMATS, help="likewise; voc and dota have a file for each class")
    add("--box-format", choices=BOX_FORMATS, help="of plain text (default: xyxy, or cxcywh if normalised)")
    add("--prediction-box-format", choices=BOX_FORMATS, help="of the predictions alone, in plain text or COCO JSON")
    add("--join-by", choices=JOINS, help="whether the predictions' image ids are ids or file names, where both fit")
    add("--yolo-task", choices=YOLO_TASKS, help="what YOLO lines hold, where their numbers do not tell")
    add("--split", help="of a data.yaml (default: val), or an ActivityNet subset (default: that of the predictions)")
    add("--names", metavar="FILE", help="the class list, as lines or YAML, or Open Images' class descriptions")
    add("--prediction-names", metavar="FILE", help="the model's own class list; classes are then joined by name")
    add("--class-hierarchy", metavar="FILE", help="Open Images' JSON: a box also counts for its class's ancestors")
    add("--image-labels", metavar="FILE", help="Open Images' CSV of the classes that were verified in each image")
    add("--images", metavar="DIR", help="the images, whose sizes turn normalised boxes into pixels")
    add("--image-list", metavar="FILE", help="evaluate only these images: a name or an id on each line")

    add = parser.add_argument_group("output").add_argument
    add("--json", nargs="?", const="-", metavar="FILE", help="print the report as JSON, or write it to FILE")
    add("--csv", nargs="?", const="-", metavar="FILE", help="print a row for each class as CSV, or write it to FILE")
    add("--html", metavar="FILE", help="write one page with everything, and a gallery if the images are found")
    add("--save", metavar="FILE", help="save the report, for --compare or Report.load")
    add("--plots", metavar="DIR", help="save the plots there")
    add("--fail-under", type=_fraction, metavar="MAP", help="exit with status 1 if the mAP is lower")

    add = parser.add_argument_group("decisions").add_argument
    add("--bootstrap", action="store_true", help="add a 95%% interval for the mAP")
    add("--compare", metavar="BASELINE", help="add a paired comparison with other predictions or a saved report")
    add("--on-common", action="store_true", help="compare on the images that both have, with the same labels")
    add("--slices", nargs="+", metavar="TAG", help="add the mAP by a field of the COCO images or a column of --tags")
    add("--tags", metavar="FILE", help="a CSV table with a row for each image: its name or id, then its tags")
    add("--confidence-for", type=_demand, metavar="DEMAND", help="add the threshold for one such as precision=0.9")
    add("--label", metavar="CLASS", help="the class for --confidence-for (default: all together)")
    add("--calibration", action="store_true", help="add how well the scores foretell precision")
    add("--lrp", action="store_true", help="add optimal LRP")

    add = parser.add_argument_group("mistakes").add_argument
    add("--diagnose", action="store_true", help="add error types, confusions and the worst images")
    add("--errors", nargs="?", type=int, const=10, metavar="COUNT", help="add the costliest single errors")
    add("--suspect-labels", nargs="?", type=int, const=10, metavar="COUNT", help="add the likeliest wrong labels")
    add("--gallery", metavar="PATH", help="save pictures of the errors, as one image file or in a folder")
    add("--confidence", type=float, metavar="SCORE", help=f"default: {CONFIDENCE} for --diagnose, and else the best")
    add("--confusion-iou", type=_fraction, metavar="IOU", help=f"of the confusion matrix (default: {CONFUSION_IOU})")
    return parser

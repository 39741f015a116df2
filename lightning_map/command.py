"""What the `lightning-map` command does, once its arguments are good."""

import json
import os
import sys
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from lightning_map.choices import CONFIDENCE
from lightning_map.results import plots
from lightning_map.results.case_tables import errors_table, suspects_table
from lightning_map.results.diagnosis import Diagnosis, confidence_to_diagnose
from lightning_map.results.findings import ON_THE_COMMAND_LINE
from lightning_map.results.froc import confidence_meeting
from lightning_map.results.photos import as_photo
from lightning_map.results.text import strict_json
from lightning_map.results.uncertainty import Comparison
from lightning_map.saved import SavedRun


@dataclass(frozen=True)
class Request:
    """The paths, and the options that say what to put out. docs/files.md explains each."""

    truth: str
    predictions: str
    json: str | None = None
    csv: str | None = None
    html: str | None = None
    save: str | None = None
    plots: str | None = None
    gallery: str | None = None
    fail_under: float | None = None
    bootstrap: bool = False
    compare: str | None = None
    on_common: bool = False
    slices: Sequence[str] | None = None
    confidence_for: dict[str, float] | None = None
    label: str | None = None
    calibration: bool = False
    lrp: bool = False
    diagnose: bool = False
    errors: int | None = None
    suspect_labels: int | None = None
    confidence: float | None = None
    confusion_iou: float | None = None


class _Answer(NamedTuple):
    key: str
    data: Any
    text: str


class Command:
    def __init__(self, options: dict[str, Any]) -> None:
        own = {field.name: options.pop(field.name) for field in fields(Request) if field.name in options}
        self.request = request = Request(**own)
        _check_outputs(request, options)
        self._has_saved_baseline = request.compare is not None and _is_saved_report(Path(request.compare))
        baselines = [request.compare] if request.compare and not self._has_saved_baseline else []
        self.run = SavedRun(
            request.truth, [request.predictions, *baselines], limit_advice=ON_THE_COMMAND_LINE, **options
        )
        if request.gallery and self.run.loaded.settings.first_geometry.drawn_as is None:
            raise ValueError(f"--gallery draws on images, and the shapes of {request.truth} cannot be drawn")
        if request.gallery and Path(request.gallery).resolve() in map(
            Path.resolve, self.run.loaded.image_paths.values()
        ):
            raise ValueError(f"{request.gallery} is an input, and would be overwritten")
        self._has_image_folder = "images" in options
        self._unmet_demand: str | None = None
        self.report = self.run.report()
        self._diagnoses: dict[float, Diagnosis] = {}

    def put_out(self) -> None:
        request, report, answers = self.request, self.report, list(self._answers())
        if request.plots:  # first, as the other files may go there too
            Path(request.plots).mkdir(parents=True, exist_ok=True)
        if request.save:
            report.save(request.save)
        if request.json:
            text = json.dumps(report.to_dict() | {answer.key: answer.data for answer in answers}, indent=2) + "\n"
            _show(text) if request.json == "-" else Path(request.json).write_text(text)
        if request.csv:
            _show(report.to_csv()) if request.csv == "-" else report.to_csv(request.csv)
        if "-" not in (request.json, request.csv):
            _show("\n\n".join([str(report), *(answer.text for answer in answers)]) + "\n")
        self._draw()

    def shortfall(self) -> str | None:
        """Why --fail-under or --confidence-for is not met, if so."""
        for part in self.report.parts():
            value, minimum = part.scalars()["map"], self.request.fail_under
            if minimum is not None and not value >= minimum:
                return f"{part.key_prefix}map is {value:.6f}, under {minimum:g}"
        return self._unmet_demand

    def _answers(self) -> Iterator[_Answer]:
        request, report = self.request, self.report
        if request.bootstrap:
            interval = report.bootstrap()
            yield _Answer("interval", interval.to_dict(), f"mAP {interval}")
        if request.diagnose:
            yield _tabulated("diagnosis", self._diagnosis(CONFIDENCE))
        if request.errors is not None:
            rows = self._diagnosis().errors(count=request.errors)
            yield _Answer("errors", strict_json(rows), errors_table(rows).text())
        if request.suspect_labels is not None:
            rows = self._diagnosis().suspect_labels(request.suspect_labels)
            yield _Answer("suspect_labels", strict_json(rows), suspects_table(rows).text())
        if request.slices:
            each = [_tabulated(tag, report.slices(tag)) for tag in request.slices]
            yield _Answer("slices", {one.key: one.data for one in each}, "\n\n".join(one.text for one in each))
        if request.confidence_for:
            yield self._threshold_for(request.confidence_for)
        if request.calibration:
            yield _tabulated("calibration", report.calibration(request.confidence))
        if request.lrp:
            yield _tabulated("lrp", report.lrp())
        if self._comparison is not None:
            yield _tabulated("comparison", self._comparison)

    def _threshold_for(self, demand: dict[str, float]) -> _Answer:
        ((name, value),), label = demand.items(), self._label()
        curve, confidence = self.report.froc_curve(label), None
        try:
            confidence = confidence_meeting(curve, **demand)
        except ValueError as error:
            self._unmet_demand = str(error)
        # In full: a rounded threshold could lose the detection that meets the demand.
        return _Answer("confidence_for", confidence, f"Confidence for {name}={value:g}: {confidence!r}")

    def _draw(self) -> None:
        request = self.request
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph ")  # matplotlib gives one for each character
            if request.plots:
                self._save_plots(Path(request.plots))
            if request.html:
                self._write_page(request.html)
        if request.gallery:
            self._diagnosis().gallery(self._photo).save(request.gallery)
        if (request.plots or request.html) and not plots.can_draw("".join(self.report.class_names)):
            message = "Some class names need a font that the plots cannot find; install one such as Noto Sans CJK."
            warnings.warn(message, stacklevel=1)

    def _write_page(self, path: str) -> None:
        title, slices = Path(self.request.predictions).resolve().name, self.request.slices
        write = partial(
            self.report.to_html,
            path,
            title=title,
            diagnosis=self._diagnosis(),
            baseline=self._comparison,
            slices=slices,
        )
        try:
            write(images=self._photo if self._has_image_folder or self.run.loaded.image_paths else None)
        except (OSError, ValueError) as error:
            write()
            warnings.warn(f"The page has no gallery: {error}", stacklevel=1)

    def _save_plots(self, folder: Path) -> None:
        sources: list[tuple[str, object]] = [(part.key_prefix, part) for part in self.report.parts()]
        if self.request.diagnose:
            sources.append(("", self._diagnosis(CONFIDENCE)))
        for prefix, source in sources:
            for method in (name for name in dir(source) if name.startswith("plot_")):
                getattr(source, method)().savefig(folder / f"{prefix}{method.removeprefix('plot_')}.png", dpi=200)
        if self.request.confidence_for:
            self.report.froc_curve(self._label()).plot().savefig(folder / "froc_curve.png", dpi=200)
        if self.request.calibration:
            self.report.calibration(self.request.confidence).plot().savefig(folder / "calibration.png", dpi=200)

    @cached_property
    def _comparison(self) -> Comparison | None:
        if self.request.compare is None:
            return None
        baseline = self.request.compare if self._has_saved_baseline else self.run.report(1)
        return self.report.compare(baseline, on_common=self.request.on_common)

    def _diagnosis(self, default: float | None = None) -> Diagnosis:
        """At --confidence, or else at the `default`, or else at the best confidence."""
        choices = self.request.confidence, default, confidence_to_diagnose(self.report)
        confidence = next(choice for choice in choices if choice is not None)
        if confidence not in self._diagnoses:
            self._diagnoses[confidence] = self.run.diagnosis(confidence, self.request.confusion_iou)
        return self._diagnoses[confidence]

    def _label(self) -> int | str | None:
        label = self.request.label
        return int(label) if label and label.isdecimal() and label not in self.report.class_names else label

    def _photo(self, image_id: int | str) -> Image.Image:
        loaded = self.run.loaded
        if image_id not in loaded.image_paths:
            raise ValueError(f"no file was found for image {image_id!r}; --images names the folder to search")
        path, size = loaded.image_paths[image_id], loaded.images[loaded.image_ids.tolist().index(image_id)].size
        photo = as_photo(path)
        # A stated size tells whether the labels were drawn on the photo as it is stored, before its EXIF rotation.
        return Image.open(path) if photo.size == size and photo.width != photo.height else photo


def _tabulated(key: str, result: Any) -> _Answer:
    return _Answer(key, result.to_dict(), str(result))


def _check_outputs(request: Request, options: dict[str, Any]) -> None:
    if request.json == request.csv == "-":
        raise ValueError("--json and --csv cannot both go to standard output; give one of them a file")
    if request.label is not None and not request.confidence_for:
        raise ValueError("--label names the class for --confidence-for, which is not given")
    lists = map(options.get, ("tags", "names", "prediction_names", "image_list", "class_hierarchy", "image_labels"))
    inputs = filter(None, (request.truth, request.predictions, request.compare, *lists))
    taken = dict.fromkeys((Path(path).resolve() for path in inputs), "an input")
    to_be_made = [Path(request.plots).resolve(), *Path(request.plots).resolve().parents] if request.plots else []
    for name in ("json", "csv", "html", "save", "gallery"):
        if (output := getattr(request, name)) == "-" and name not in ("json", "csv"):
            raise ValueError(f"--{name} needs a file, and cannot go to standard output")
        if output not in (None, "-"):
            if (place := Path(output).resolve()) in taken:
                raise ValueError(f"{output} is {taken[place]}, and would be overwritten")
            if name != "gallery" and (place.is_dir() or not (place.parent.is_dir() or place.parent in to_be_made)):
                raise ValueError(f"{output} cannot be written: it is a folder, or its folder does not exist")
            taken[place] = f"the output of --{name}"


def _is_saved_report(path: Path) -> bool:
    return path.suffix.lower() in (".pkl", ".pickle") or zipfile.is_zipfile(path)


def _show(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough; --fail-under must still be checked
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

"""The warnings that an evaluation can give, each at most once, from counts summed over the ranks."""

from collections.abc import Mapping

from lightning_map.settings import Settings

_SCALE_ADVICE = "so hardly any will match. Put both in the same units"
_MESSAGES = {
    "not_finite": (
        "{count:,} detection(s) have a NaN score or coordinates that are not finite. They count as false positives, "
        "and NaN scores rank last. The model may have diverged."
    ),
    "inverted": (
        "{count:,} predicted box(es) are inverted, with a negative area, and are left out as pycocotools leaves them "
        "out. An untrained model gives such boxes; so does a wrong `box_format` (now {box_format!r})."
    ),
    "cut": (
        "{count:,} detection(s) were beyond the cap of `max_detection_thresholds`, and are left out as the protocol "
        "says. Raise the cap to count them, or set `warn_on_many_detections = False`."
    ),
    "bfloat16": (
        "Boxes in bfloat16 keep 8 bits, so a coordinate near 500 is rounded to 2 pixels, which lowers mAP. "
        "Decode boxes in float32."
    ),
    "normalised_preds": f"The predicted boxes look normalised to [0, 1] and the targets like pixels, {_SCALE_ADVICE}.",
    "normalised_target": f"The target boxes look normalised to [0, 1] and the detections like pixels, {_SCALE_ADVICE}.",
    "unlisted": (
        "{count:,} image(s) have no 'neg_category_ids' in their target, so every class counts as checked in them. "
        "The official LVIS figures need that list and 'not_exhaustive_category_ids'."
    ),
    "ambiguous_ids": (
        "`image_id` does not identify the images: it is missing from some, or repeats. It is not used, so tied scores "
        "resolve by position, and ids cannot show which images a distributed sampler repeated."
    ),
    "unknown_padding": (
        "The distributed sampler repeats some images to even out the ranks, and they could not be told from the real "
        "ones, so they count twice. Add a unique integer `image_id` to each target."
    ),
}


def describe(findings: Mapping[str, int], settings: Settings) -> list[str]:
    return [
        message.format(count=findings[name], box_format=settings.box_format)
        for name, message in _MESSAGES.items()
        if findings.get(name) and (name != "cut" or settings.warn_on_many_detections)
    ]

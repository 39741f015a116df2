"""The warnings that an evaluation can give, each at most once, from counts summed over the ranks."""

from collections.abc import Mapping

from lightning_map.settings import Settings

_SCALE_ADVICE = "so hardly any will match. Put both in the same units"
_RESET_ADVICE = "Was `reset()` called after the last epoch, and after the sanity check?"
_MESSAGES = {
    "not_finite": (
        "{count:,} detection(s) have a NaN score or coordinates that are not finite. They count as false positives, "
        "and NaN scores sort last. The model may have diverged."
    ),
    "inverted": (
        "{count:,} predicted box(es) are inverted, with a negative area, and are left out as pycocotools leaves them "
        "out. An untrained model gives such boxes; so does a wrong `box_format` (now {box_format!r})."
    ),
    "negative_size": (
        "{count:,} predicted box(es) have a negative size, and count as false positives. An untrained model gives such "
        "boxes; so do numbers that are not in the order of `box_format` (now {box_format!r})."
    ),
    "beyond_limit": (
        "{count:,} detection(s) were beyond the maximum number, and are left out as the protocol says. {limit_advice}."
    ),
    "bfloat16": (
        "Boxes in bfloat16 keep 8 bits, so a coordinate near 500 is rounded to 2 pixels, which lowers mAP. "
        "Decode boxes in float32."
    ),
    "float16": (
        "Boxes in float16 keep 11 bits, so a coordinate near 2,000 is rounded to a whole metre or second, which lowers "
        "mAP. Decode boxes in float32."
    ),
    "normalised_preds": f"The predicted boxes look normalised to [0, 1] but the targets do not, {_SCALE_ADVICE}.",
    "normalised_target": f"The target boxes look normalised to [0, 1] but the detections do not, {_SCALE_ADVICE}.",
    "unlisted": (
        "{count:,} image(s) have no 'neg_category_ids' in their target, so every class counts as checked in them. "
        "The official LVIS values need that list and 'not_exhaustive_category_ids'."
    ),
    "unverified": (
        "{count:,} image(s) have neither 'pos_category_ids' nor 'neg_category_ids' in their target, so only classes "
        "with a box can have false positives in them. The official Open Images values need the image labels."
    ),
    "far_from_ego": (
        "{count:,} target box(es) lie hundreds of metres from the vehicle, so they are out of range and do not count. "
        "Give each target an 'ego_position' in the same frame as its boxes; the default is the origin."
    ),
    "ambiguous_ids": (
        "`image_id` does not identify the images: it is missing from some, or different images share one. It is not "
        "used, so tied scores resolve by position."
    ),
    "repeats_dropped": f"{{count:,}} image(s) came again with the same `image_id`, and count once. {_RESET_ADVICE}",
    "repeats_counted": (
        "`image_id` does not identify the images: some come again with the same ground truth but other predictions, "
        f"and count each time. {_RESET_ADVICE}"
    ),
    "unknown_padding": (
        "A distributed sampler seems to have repeated some images to even out the ranks, but they could not be told "
        "from real ones, so they count twice. Add a unique `image_id` to each target."
    ),
}
IN_PYTHON = "Raise `max_detection_thresholds` to count them, or set `warn_on_many_detections = False`"
ON_THE_COMMAND_LINE = "Raise --max-detections to count them"


def describe(findings: Mapping[str, int], settings: Settings, limit_advice: str = IN_PYTHON) -> list[str]:
    return [
        message.format(count=findings[name], box_format=settings.layout.box_format, limit_advice=limit_advice)
        for name, message in _MESSAGES.items()
        if findings.get(name) and (name != "beyond_limit" or settings.warn_on_many_detections)
    ]

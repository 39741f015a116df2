"""The evaluation of some of the images. Each image is matched by itself, so its records hold in any company."""

from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_map.distributed.shards import rebuilt
from lightning_map.engine.pipeline import Evaluation
from lightning_map.inputs.instances import ImageRows
from lightning_map.inputs.tags import tags_at
from lightning_map.ops import expand_ranges, moved, rows_at

_Rows = TypeVar("_Rows", bound=ImageRows)


def select_images(evaluation: Evaluation, images: np.ndarray) -> Evaluation:
    """With only the images at these positions, in this order. The cost is that of their rows, not of all."""
    device = next(iter(evaluation.tables.by_class.values())).device
    chosen = moved(torch.from_numpy(images.astype(np.int32)), device)
    tables = rebuilt(replace(evaluation.tables, overlaps={}), lambda table: rows_of_images(table, chosen))
    return replace(
        evaluation, image_ids=evaluation.image_ids[images], tables=tables, tags=tags_at(evaluation.tags, images)
    )


def rows_of_images(table: _Rows, images: Tensor) -> _Rows:
    """The rows of the int32 `images` `[n]`, which are numbered afresh from 0."""
    image, *columns = vars(table).values()
    starts, ends = (torch.searchsorted(image, images, right=right, out_int32=True) for right in (False, True))
    owner, rows = expand_ranges(starts, ends - starts)
    return type(table)(owner, *(rows_at(column, rows) for column in columns))

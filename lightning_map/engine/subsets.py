"""The AP of many subsets of the images at once, from one ordering.

A subset only switches detections off, so the order holds for all. Between two true positives, nothing matters but how
many detections a subset keeps: a sum of rows of a table, which is what `embedding_bag` works out.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from lightning_map.engine.average_precision import integrator
from lightning_map.engine.curves import Curves
from lightning_map.engine.ordering import Ordering
from lightning_map.ops import (
    chunk_size,
    in_each_row,
    in_threads,
    indices_of,
    moved,
    offsets,
    repeat_each,
    rows_at,
    sort_keys,
)

_FEWEST_AT_ONCE = 8  # one vector of floats


def ap_of_subsets(ordering: Ordering, subsets: Tensor) -> Tensor:
    """`[B, K]`: each class's AP over all sizes and thresholds, in each of the `subsets` `[B, images]` bool."""
    ordering, nowhere = ordering.headline(), subsets.shape[1]
    lanes, records, interpolation = ordering.lanes, ordering.records, ordering.lanes.protocol.interpolation
    image = rows_at(records.detections.image, ordering.order)
    is_ignored = (ordering.ignored & 1).bool().index_fill_(0, ordering.place, False)
    image.masked_fill_(is_ignored, nowhere)
    by_threshold = [_Stretches(ordering, threshold, image, nowhere) for threshold in range(lanes.thresholds)]

    gt_class, order = sort_keys(ordering.gt_class)
    gt_image = rows_at(
        records.ground_truth.image.masked_fill((records.ground_truth.ignored & 1).bool(), nowhere), order
    )
    gt_starts = torch.searchsorted(gt_class, torch.arange(len(ordering.classes), device=lanes.device), out_int32=True)

    def mean_ap(some: Tensor) -> Tensor:
        has_image = pad(moved(some, lanes.device), (0, 1))
        table = has_image.T.float().contiguous()
        ground_truth = _counts(gt_image, gt_starts, table).long()
        integrate = integrator(ground_truth, interpolation)
        curves = (stretches.curves(has_image, table, interpolation.reads_envelope) for stretches in by_threshold)
        return torch.cat(list(map(integrate, curves))).mean(0).where(ordering.has_ap(ground_truth), torch.nan)

    at_once = max(_FEWEST_AT_ONCE, 2 * chunk_size(lanes.device) // (len(gt_image) + len(gt_starts) + 1) // 8 * 8)
    return torch.cat(in_threads(mean_ap, subsets.split(at_once), lanes.device))


class _Stretches:
    """One threshold's places, cut after each true positive and after each class into `S` stretches.

    `image` `[N]` is that of the detection at each place, or `nowhere`, which no subset has.
    """

    def __init__(self, ordering: Ordering, threshold: int, image: Tensor, nowhere: int) -> None:
        is_tp, is_fp = (ordering.lanes.holds(words, threshold) for words in (ordering.matches.tp, ordering.matches.fp))
        self.image, self.nowhere = image, nowhere
        self.ignored = rows_at(ordering.place, indices_of(~(is_tp | is_fp)))
        hits, class_ends = rows_at(ordering.place, indices_of(is_tp)), ordering.class_starts[1:]
        ends, order = sort_keys(torch.cat([hits + 1, class_ends]))
        #: `[S]` each: where a stretch starts, and the image of the true positive that ends it.
        self.starts = pad(ends, (1, 0))[:-1].int()
        self.hit_image = rows_at(pad(rows_at(image, hits), (0, len(class_ends)), value=nowhere), order).long()
        #: `[K + 1]`: each class's first stretch.
        self.of_class = offsets(torch.searchsorted(hits, ordering.class_starts).diff() + 1)

    def curves(self, has_image: Tensor, table: Tensor, peaks_only: bool) -> Curves:
        """`[1, B, K]` curves. `table` is `has_image` `[B, images + 1]`, transposed and as floats."""
        subsets, stretches = has_image.shape[0], self.starts.shape[0]
        kept = offsets(_counts(self.image.index_fill(0, self.ignored, self.nowhere), self.starts, table).view(-1))
        point = indices_of(has_image.gather(1, self.hit_image.expand(subsets, -1)).view(-1))
        first = pad(in_each_row(self.of_class[:-1], subsets, stretches).view(-1), (0, 1), value=subsets * stretches)
        starts, kept_before = torch.searchsorted(point, first), rows_at(kept, first)
        shape = (1, subsets, len(self.of_class) - 1)
        totals = starts.diff().view(shape), kept_before.diff().view(shape)

        positives = rows_at(kept[1:], point)
        number = torch.arange(len(point), device=point.device)
        if peaks_only:
            is_peak = pad(positives.diff() > 1, (1, 1)).index_fill_(0, starts, True)[1 : len(point) + 1]
            number = indices_of(is_peak)
            positives = rows_at(positives, number)
        own_starts = torch.searchsorted(number, starts)
        tp = number.sub_(repeat_each(starts[:-1] - 1, own_starts.diff(), len(number)))
        positives -= repeat_each(kept_before[:-1], own_starts.diff(), len(number))
        return Curves(*totals, own_starts, tp.int(), positives)


def _counts(image: Tensor, starts: Tensor, table: Tensor) -> Tensor:
    """`[B, S]` int32: how many rows each subset has in each run of `image` `[n]`, from its `starts` `[S]` on."""
    counts = embedding_bag(image, table, starts, mode="sum")
    return torch.empty_like(counts.T, dtype=torch.int32, memory_format=torch.contiguous_format).copy_(counts.T)

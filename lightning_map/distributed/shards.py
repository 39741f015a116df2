"""Do some work on each rank's own images, its *shard*, and give every rank the rows of all, with each image once."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass, replace
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_map.distributed import fingerprints
from lightning_map.distributed.exchange import Exchange
from lightning_map.distributed.repeats import order_images
from lightning_map.distributed.seen import SeenImages, Spans
from lightning_map.geometry import Geometry
from lightning_map.inputs.blocks import blocks_of
from lightning_map.inputs.image_ids import as_array
from lightning_map.inputs.instances import ImageRows, Instances
from lightning_map.inputs.state import Share, State, check_complete
from lightning_map.inputs.tags import Tags, join_tags, listed_tags, tags_at
from lightning_map.ops import in_threads, moved, offsets, owners, ranges, rows_at, run_lengths
from lightning_map.protocols.relatives import add_ancestors
from lightning_map.settings import Settings

#: Dicts and dataclasses, with `ImageRows` for leaves.
_Tables = TypeVar("_Tables")


@dataclass(frozen=True)
class Job:
    """What to evaluate, where, and with whom."""

    state: State
    settings: Settings
    device: torch.device
    exchange: Exchange | None = None
    #: What this rank's sampler says, if that is known.
    padding: Spans | None = None


@dataclass(frozen=True)
class Merged(Generic[_Tables]):
    tables: _Tables
    #: `[images]`: the id of each image, or its position where ids do not identify the images.
    image_ids: np.ndarray
    findings: Counter[str]
    #: Empty unless they were asked for.
    tags: Tags


def on_all_ranks(
    job: Job,
    work: Callable[[dict[str, Geometry]], _Tables],
    iou_types: list[str],
    purpose: str,
    with_tags: bool = False,
) -> Merged[_Tables]:
    """`work` gets this rank's geometry of each of the `iou_types`. All ranks must have the same `purpose`."""
    settings, shard = job.settings, _Shard(job, work, iou_types, with_tags)
    with torch.no_grad(), torch.autocast(job.device.type, enabled=False):
        if job.exchange is not None:
            rules = settings.scoring.protocols, settings.shape_options.keypoint_sigmas, settings.average
            signature = zlib.crc32(repr((purpose, rules, settings.extended_summary)).encode())
            messages, tensors = job.exchange.share(lambda: (shard.evaluate(), shard.tensors()), signature, job.device)
            return _merged(shard.tables, messages, tensors)
        message, ids = shard.evaluate(), shard.ids
        if len(ids) in (0, message["images"]) and ids.dtype != object and (ids[1:] > ids[:-1]).all():
            check_complete(job.state.shares)
            positions = np.arange(message["images"])
            return Merged(
                shard.tables, ids if len(ids) else positions, shard.findings, tags_at(message["tags"], positions)
            )
        return _merged(shard.tables, [message], shard.tensors())


class _Shard(Generic[_Tables]):
    def __init__(
        self, job: Job, work: Callable[[dict[str, Geometry]], _Tables], iou_types: list[str], with_tags: bool
    ) -> None:
        self.job, self.work, self.iou_types, self.with_tags = job, work, iou_types, with_tags
        self.images = job.state.image_count

    def evaluate(self) -> dict[str, Any]:
        """Do the work, and return what the other ranks must know beside the `tensors`."""
        job = self.job
        self.ids = job.state.image_ids()
        self._may_repeat = job.exchange is not None or len(set(self.ids.tolist())) < len(self.ids)
        results = in_threads(self._evaluate_block, blocks_of(job.state, job.device), job.device)
        tables, self._fingerprints, findings = zip(*results, strict=True)
        by_kind = [list(parts) for parts in zip(*map(_tables_in, tables), strict=True)]
        joined = iter(
            in_threads(lambda parts: type(parts[0]).cat(parts), by_kind, job.device)
            if len(tables) > 1
            else _tables_in(tables[0])
        )
        self.tables: _Tables = rebuilt(tables[0], lambda _: next(joined))
        self.findings = sum(findings, Counter[str]())
        return {
            "images": self.images,
            "ids": self.ids.tolist() if self.ids.dtype == object else len(self.ids),
            "padding": job.padding,
            "shares": list(job.state.shares),
            "findings": self.findings,
            "tags": job.state.tags() if self.with_tags else {},
        }

    def tensors(self) -> list[Tensor]:
        """Integer ids, fingerprints, and each table's columns, with `image` as the number of rows of each image."""
        ids = moved(torch.from_numpy(np.empty(0, np.int64) if self.ids.dtype == object else self.ids), self.job.device)
        tensors = [ids, *(map(torch.cat, zip(*self._fingerprints, strict=True)) if self._may_repeat else [ids[:0]] * 2)]
        for table in _tables_in(self.tables):
            image, *columns = vars(table).values()
            tensors += [run_lengths(image, self.images), *columns]
        return tensors

    def _evaluate_block(self, block: tuple[int, State]) -> tuple[_Tables, list[Tensor], Counter[str]]:
        (first, state), settings = block, self.job.settings
        instances = Instances(state, self.job.device, lambda image: self._name_of(first + image))
        if ancestors := settings.scoring.protocols[self.iou_types[0]].ancestors:
            add_ancestors(instances, ancestors)
        geometries = {
            name: settings.geometries[name](instances, settings.shape_options, settings.scoring.protocols[name])
            for name in self.iou_types
        }
        tables = self.work(geometries)
        if first:
            tables = rebuilt(tables, lambda table: replace(table, image=table.image + first))
        kinds = (fingerprints.ground_truth_hashes, fingerprints.prediction_summaries) if self._may_repeat else ()
        return tables, [kind(geometries[self.iou_types[0]]) for kind in kinds], instances.counted_findings()

    def _name_of(self, image: int) -> str:
        return f"image {image}" + (f" (image_id {self.ids.tolist()[image]!r})" if len(self.ids) == self.images else "")


def _merged(own: _Tables, messages: list[dict[str, Any]], tensors: list[Tensor]) -> Merged[_Tables]:
    """From every rank's message and their joined tensors. `own` shows which tables those make."""
    check_complete(Share(*share) for message in messages for share in message["shares"])
    findings = sum((Counter(message["findings"]) for message in messages), Counter[str]())
    ids, hashes, summaries = (values.cpu().numpy() for values in tensors[:3])
    given = [message["ids"] for message in messages]
    if not all(isinstance(own_ids, int) for own_ids in given):
        integers = iter(ids.tolist())
        ids = as_array([x for part in given for x in (islice(integers, part) if isinstance(part, int) else part)])
    counts, padding = ([message[key] for message in messages] for key in ("images", "padding"))
    order = order_images(SeenImages(counts, padding, ids, hashes, summaries), findings)
    kept, columns = moved(torch.from_numpy(order.kept), tensors[0].device), iter(tensors[3:])

    def reordered(table: ImageRows) -> ImageRows:
        lengths, *others = islice(columns, len(vars(table)))
        kept_lengths = rows_at(lengths, kept)
        rows = ranges(rows_at(offsets(lengths), kept), kept_lengths.long())
        return type(table)(owners(kept_lengths, rows.shape[0]), *(rows_at(column, rows) for column in others))

    tags = listed_tags(join_tags([message["tags"] for message in messages], counts))
    return Merged(rebuilt(own, reordered), order.ids, findings, tags_at(tags, order.kept))


def _tables_in(tree: Any) -> Iterator[ImageRows]:
    if isinstance(tree, ImageRows):
        yield tree
    else:
        for child in (vars(tree) if is_dataclass(tree) else tree).values():
            yield from _tables_in(child)


def rebuilt(tree: Any, new_table: Callable[[ImageRows], ImageRows]) -> Any:
    """Dicts and dataclasses of tables, with each table replaced."""
    if isinstance(tree, ImageRows):
        return new_table(tree)
    if isinstance(tree, dict):
        return {name: rebuilt(child, new_table) for name, child in tree.items()}
    return replace(tree, **rebuilt(vars(tree), new_table))

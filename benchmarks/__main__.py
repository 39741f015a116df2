"""Measure lightning_map beside its peers, and print Markdown tables."""

import argparse
import os
import warnings
from importlib import import_module

SUITES = {
    "boxes": "boxes",
    "interfaces": "boxes",
    "scaling": "boxes",
    "hard_cases": "boxes",
    "launches": "boxes",
    "diagnosis": "boxes",
    "decisions": "decisions",
    "showing": "showing",
    "map_coordinates": "growth",
    "many_ranks": "growth",
    "options_cost": "growth",
    "masks": "shapes",
    "keypoints": "shapes",
    "rotated": "shapes",
    "boundaries": "shapes",
    "nuscenes": "driving",
    "volumes": "tasks",
    "open_images": "tasks",
    "without_peers": "tasks",
    "features": "features",
    "files": "files",
    "memory": "processes",
    "ranks": "processes",
    "coverage": "coverage",
}
ON_REQUEST = ["coverage"]
BOX_WORKLOADS = ["tiny", "sparse", "coco", "detr", "dense", "lvis", "large", "untrained"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all but coverage"
    )
    parser.add_argument("--device", default="cpu", help="where the inputs are; the peers copy them to the host")
    parser.add_argument("--workloads", nargs="+", choices=BOX_WORKLOADS, default=BOX_WORKLOADS, help="for `boxes`")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for torch and the peers alike")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--with-pycocotools", action="store_true", help="in `files`; it takes a minute")
    arguments = parser.parse_args()
    for unknown in set(arguments.suites).difference(SUITES):
        parser.error(f"there is no suite {unknown!r}")
    # The libraries read these when they load.
    os.environ["RAYON_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(arguments.threads)

    import torch

    from benchmarks.harness import Options

    warnings.simplefilter("ignore")
    device = torch.device(arguments.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"torch {torch.__version__}, {name}, {arguments.threads} thread(s), seed {arguments.seed}")
    options = Options(device, arguments.runs, arguments.seed, arguments.workloads, arguments.with_pycocotools)
    for suite in arguments.suites or [suite for suite in SUITES if suite not in ON_REQUEST]:
        getattr(import_module(f"benchmarks.{SUITES[suite]}"), suite)(options)


if __name__ == "__main__":
    main()

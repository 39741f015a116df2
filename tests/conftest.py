import os
from pathlib import Path

import pytest
import torch

from tests.support import simulated_device
from tests.support.paths import ROOT

REAL_DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.fixture(params=[*REAL_DEVICES, "sim"])
def device(request):
    if request.param == "sim":
        return request.getfixturevalue("sim")
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(params=REAL_DEVICES)
def accelerator(request):
    """For a Trainer, which knows no simulated device."""
    return request.param


@pytest.fixture
def sim():
    if not simulated_device.IS_AVAILABLE:
        pytest.skip("the simulated device needs a newer torch")
    return simulated_device.simulated_device()


@pytest.fixture(scope="session")
def data():
    """The folder of public reference data sets, which are not part of the repository."""
    folder = Path(os.environ.get("LIGHTNING_MAP_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no reference data: set LIGHTNING_MAP_DATA")
    return folder

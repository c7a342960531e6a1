import os

import pytest
import torch


@pytest.fixture
def device(twins):
    """The GPU. With STROP_TEST_DEVICE=cpu the same tests run on the CPU, through the code that a GPU would run."""
    name = os.environ.get("STROP_TEST_DEVICE")
    if not (name or torch.cuda.is_available() or torch.backends.mps.is_available()):
        pytest.skip("there is no GPU")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "mps"))

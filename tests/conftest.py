from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("strop", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("strop")


@pytest.fixture(scope="session", autouse=True)
def no_kernels_from_the_hub():
    """PEFT imports bitsandbytes, which would download one."""
    with pytest.MonkeyPatch.context() as patch:
        with suppress(ImportError):
            patch.setattr("kernels.get_kernel", None)
        yield


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets that are kept beside the checkout, not in it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(architecture)` is the folder of a tiny random model with its tokenizer."""
    from tests.tiny import save_tiny

    @cache
    def folder(architecture="llama", **changes):
        return save_tiny(tmp_path_factory.mktemp(architecture), architecture, **changes)

    return folder


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    """`tiny_vision(family)` is the folder of a tiny random vision model with its processor."""
    from tests.tiny_vision import save_tiny_vision

    return cache(lambda family="idefics3": save_tiny_vision(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def no_kernels(monkeypatch):
    """Run the PyTorch references in place of the compiled kernels."""
    monkeypatch.setattr("strop.model.kernels.cpu.native._is_aligned", lambda size: False)

from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("strop", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("strop")


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets that are kept beside the checkout, not in it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder

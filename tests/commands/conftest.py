import pytest

from tests.federations import select_custom_model


@pytest.fixture
def tracked_run(copy_trained_run):
    """A trained run whose model records the row numbers that it trains on."""
    return copy_trained_run(*select_custom_model("RowTrackingModel"), numbered=True)

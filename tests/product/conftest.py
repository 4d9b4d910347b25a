import pytest

from tensorkiln import pipeline


@pytest.fixture(autouse=True)
def no_custom_ops_are_left():
    yield
    pipeline.CUSTOM_OPS.clear()

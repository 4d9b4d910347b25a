import pytest
from native_support import TARGETS


@pytest.fixture(params=list(TARGETS))
def target(request):
    return request.param

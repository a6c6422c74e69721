import pytest

from tests.interop.models import CASES


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]

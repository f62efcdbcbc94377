import pytest

from gpus import RealGpu, StandIn


@pytest.fixture
def stand_in():
    with StandIn().installed() as made:
        yield made
    assert not made.faults


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    return RealGpu() if request.param == "real" else request.getfixturevalue("stand_in")

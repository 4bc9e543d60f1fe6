import pytest

from fixtures.hosts import only_loopback
from fixtures.images import flint_image


@pytest.fixture(scope="session")
def own_ports():
    """Docker publishes its ports in the machine's own network."""


@pytest.fixture
def offline():
    with only_loopback():
        yield


@pytest.fixture(scope="session")
def image():
    with flint_image() as name:
        yield name

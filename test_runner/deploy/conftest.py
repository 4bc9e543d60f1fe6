import pytest

from fixtures.hosts import only_loopback


@pytest.fixture(scope="session")
def own_ports():
    """Docker publishes its ports in the machine's own network."""


@pytest.fixture
def offline():
    with only_loopback():
        yield

"""The commands of docs/tutorial.md work, in order, and print what the page shows."""

import pytest

from fixtures.flint import Flint
from fixtures.manual import check_steps, read_steps
from fixtures.paths import DIST, ROOT


@pytest.fixture
def tutorial_flint(work_dir):
    """The Flint that the page starts, so that it is stopped and its logs are checked."""
    flint = Flint(work_dir / "flint-tutorial")
    yield flint
    flint.close()


def test_the_tutorial_prints_what_it_shows(work_dir, tutorial_flint):
    tutorial_flint.allow_log("has stayed away", "unexpected postmaster exit")
    tutorial_flint.allow_log("supervisor: pageserver-1 has died")
    # The folder stands for the repository too.
    (work_dir / "dist").symlink_to(DIST)
    check_steps(read_steps(ROOT / "docs/tutorial.md"), work_dir)
    assert tutorial_flint.service_log("controller").count("reports is the primary now") == 1
    assert tutorial_flint.service_log("pageserver-1").count("starts again in 1s") == 1
    assert tutorial_flint.processes() == []

"""The commands of docs/tutorial.md work, in order, and print what the page shows."""

import os
import re
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from fixtures.flint import Flint
from fixtures.paths import DIST, ROOT

PAGE = ROOT / "docs/tutorial.md"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
END_OF_STEP = "--- end of step ---"
TIMEOUT_SECONDS = 180


@dataclass
class Step:
    """An `sh` block, and the `text` block after it. Without one, the step must print nothing."""

    commands: str
    output: str = ""


def read_steps() -> list[Step]:
    steps: list[Step] = []
    for language, text in BLOCK.findall(PAGE.read_text()):
        if language == "sh":
            steps.append(Step(text))
        else:
            assert language == "text" and not steps[-1].output, f"no step prints this:\n{text}"
            steps[-1].output = text
    return steps


def comparable(output: str) -> list[str]:
    """The lines without what differs from run to run: ports, a replica's lag, and padding."""
    output = re.sub(r"(127\.0\.0\.1):\d+", r"\1:PORT", output)
    # A replica that has just started may not have reported its lag yet.
    output = re.sub(r"( replica +\S+:PORT +)(0|-|stale|[\d.]+s) ", r"\1LAG ", output)
    return [" ".join(line.split()) for line in output.splitlines() if line.strip()]


def run_in_one_shell(steps: list[Step], home: Path) -> subprocess.CompletedProcess[str]:
    """Stops at the first command that fails. `home` stands for the repository too."""
    (home / "dist").symlink_to(DIST)
    script = "".join(f"{step.commands}echo '{END_OF_STEP}'\n" for step in steps)
    # Variables such as FLINT_API and PGHOSTADDR would send the commands somewhere else.
    environment = {"HOME": str(home), "PATH": os.defpath}
    with subprocess.Popen(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=home,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            stdout, stderr = shell.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(shell.pid, signal.SIGKILL)
            stdout, stderr = shell.communicate()
    return subprocess.CompletedProcess(shell.args, shell.returncode, stdout, stderr)


@pytest.fixture
def tutorial_flint(work_dir):
    """The Flint that the page starts, so that it is stopped and its logs are checked."""
    flint = Flint(work_dir / "flint-tutorial")
    yield flint
    flint.close()


def test_the_tutorial_prints_what_it_shows(work_dir, tutorial_flint):
    tutorial_flint.allow_log("has stayed away", "unexpected postmaster exit")
    tutorial_flint.allow_log("supervisor: pageserver-1 has died")
    steps = read_steps()
    shell = run_in_one_shell(steps, work_dir)

    *outputs, rest = shell.stdout.split(f"{END_OF_STEP}\n")
    for step, output in zip(steps, outputs, strict=False):
        assert comparable(output) == comparable(step.output), step.commands
    if unfinished := steps[len(outputs) :]:
        pytest.fail(f"this step failed or hung:\n{unfinished[0].commands}\n{rest}{shell.stderr}")
    assert tutorial_flint.service_log("controller").count("reports is the primary now") == 1
    assert tutorial_flint.service_log("pageserver-1").count("starts again in 1s") == 1
    assert tutorial_flint.processes() == []

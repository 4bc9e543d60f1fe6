"""The API against its own document."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "ignored_auth",
]


@pytest.mark.timeout(1200)
def test_schemathesis_finds_no_server_error_and_no_mismatch(offline, cluster, work_dir):
    (work_dir / "schemathesis.toml").write_text('[headers]\nAuthorization = "Bearer ${TOKEN}"\n')
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(Path(__file__).parent),
        "SCHEMATHESIS_HOOKS": "schemathesis_hooks",
        "TOKEN": cluster.api_token,
        "AGENT_ADDRESS": cluster.address("agent-1", "http"),
    }
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{cluster.status()['api']}/openapi.json",
    ]
    command += [
        f"--checks={','.join(CHECKS)}",
        "--max-examples=30",
        "--seed=1",
        "--request-timeout=120",
    ]
    command += ["--suppress-health-check=all", "--generation-database=none"]
    done = subprocess.run(command, cwd=work_dir, env=environment, capture_output=True, text=True)
    print(done.stdout[-6000:])
    assert done.returncode == 0, done.stdout + done.stderr
    cluster.up()

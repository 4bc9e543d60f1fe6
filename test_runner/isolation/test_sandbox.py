"""What a tenant's superuser can reach. test_runner/deploy has the same attack in Compose."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from fixtures.flint import Endpoint
from fixtures.hostile import (
    ELSEWHERE,
    EXPECTED_IN_LOGS,
    LINK_LOCAL,
    USERS,
    Superuser,
    installation,
    listeners,
    shell,
)
from fixtures.paths import DIST
from fixtures.processes import arguments, children, is_alive, stat_fields
from fixtures.wait import wait_until


def second_tenant(flint):
    flint.run("tenant", "create", "other")
    url = flint.run("--tenant", "other", "endpoint", "start", "db", "--primary").stdout
    return Endpoint(flint, "db", url.strip())


@pytest.mark.parametrize("is_sandboxed", [True, False], ids=["default", "off"])
@pytest.mark.parametrize("user", USERS)
def test_a_hostile_superuser(network, work_dir, user, is_sandboxed):
    with contextlib.closing(installation(work_dir, user)) as flint, listeners() as port:
        if not is_sandboxed:
            flint.configure(sandbox="off", trusted_tenants="true")
        flint.allow_log(EXPECTED_IN_LOGS)
        victim, attacker = flint.up().primary, second_tenant(flint)
        agent = flint.dir / "agent-1-token", flint.ports("agent-1")["http"]
        with victim.connect() as theirs, attacker.connect() as own:
            outcomes = Superuser(own, work_dir).attack(theirs, victim.pid, agent, port)
        assert outcomes == dict.fromkeys(outcomes, not is_sandboxed)
        owners = {Path(f"/proc/{it.pid}").stat().st_uid for it in (victim, attacker)}
        assert len(owners) == (2 if is_sandboxed and user == "root" else 1)


def test_the_operator_opens_destinations_and_the_tenant_cannot(network, flint, work_dir):
    primary = flint.up().primary
    with listeners() as port, primary.connect() as session:
        superuser = Superuser(session, work_dir)

        def open_addresses(*rules):
            flint.run("tenant", "set", "default", *(f"--allow-outbound={it}" for it in rules))
            addresses = ELSEWHERE, LINK_LOCAL, "127.0.0.1"
            return [it for it in addresses if superuser.reaches("tcp", it, port)]

        assert superuser.reaches("tcp", "127.0.0.1", primary.port)
        assert open_addresses("0.0.0.0/0") == [ELSEWHERE]
        assert open_addresses(f"{ELSEWHERE}:{port - 1}", f"localhost:{port}") == ["127.0.0.1"]
        # This keeps the agent from replacing the credential, which comes with every change.
        flint.allow_log("cannot write its file flint_token")
        assert shell(session, "mkdir flint_token.draft")
        flint.run("tenant", "set", "default", "--allow-outbound=none", check=False)
        assert not superuser.reaches("tcp", "127.0.0.1", port)
        assert shell(session, "rmdir flint_token.draft")
        assert not superuser.reaches("allocate")
        assert f"refused a connection to {ELSEWHERE}:{port}" in primary.log()
        assert "link-local" in flint.error(
            "tenant", "set", "default", "--allow-outbound", LINK_LOCAL
        )

        rules = "flint_sandbox/network"
        assert shell(session, f"test -s {rules}")
        for change in f"echo >{rules}", f"rm {rules}", "mv flint_sandbox x", "fallocate -l 1G x":
            assert not shell(session, change), change
        # The data directory is below the sandbox's own /tmp, where its parents can be replaced.
        forged = json.dumps({"rules": ["0.0.0.0/0"], "name_servers": []})
        forge = f"mkdir -p {primary.dir}/flint_sandbox && echo '{forged}' >{primary.dir}/{rules}"
        assert shell(session, f"mv {work_dir} /tmp/moved && {forge}")
        assert not superuser.reaches("tcp", ELSEWHERE, port)
        assert shell(session, f"rm -r {work_dir} && mv /tmp/moved {work_dir}")
        assert shell(session, "kill -KILL 1") and superuser.reaches(
            "tcp", "127.0.0.1", primary.port
        )


def test_a_superuser_leaves_nothing_behind_and_cannot_mislead_the_agent(cluster):
    primary = cluster.primary
    folder, guard = primary.dir, int(stat_fields(primary.pid)[1])
    with primary.connect() as session:
        assert shell(session, "setsid sleep 1000 &")
        assert shell(session, "mkdir -p locked/in && chmod 0 locked")
        assert shell(session, "mv flint_settings old && ln -s /etc flint_settings")
        assert shell(session, f"setsid perl -e sleep x/postgres -D {folder.parent}/.. &")
    daemons = set(children(guard)) - {primary.pid}
    wait_until(lambda: any("x/postgres" in arguments(it) for it in daemons), "the impostor")
    with cluster.restarted("agent-1"):
        pass
    wait_until(lambda: primary.describe()["state"] == "running", "the next agent")
    assert primary.dir == folder and (folder / "PG_VERSION").exists()
    primary.stop()
    assert not any(map(is_alive, daemons))
    wait_until(lambda: not folder.exists(), "the data directory to go")


def test_a_host_without_a_sandbox_takes_one_tenant(flint, work_dir):
    # No sandbox can be made from an install that has no guard.
    skip = shutil.ignore_patterns("include", "flint-guard")
    flint.bin = shutil.copytree(DIST, work_dir / "dist", symlinks=True, ignore=skip) / "bin"
    flint.allow_log("computes run without a sandbox")
    flint.up().primary.stop()
    flint.run("tenant", "create", "other")
    start = "--tenant", "other", "endpoint", "start", "db", "--primary"
    refusal = flint.error(*start)
    assert "no second tenant" in refusal and "flint-guard" in refusal
    flint.down()
    assert "cannot make a sandbox" in flint.configure(sandbox="on").error("up")
    flint.allow_log("cannot make a sandbox")
    flint.configure(sandbox="auto", trusted_tenants="true").up().run(*start)


def test_a_host_that_has_had_sandboxes_never_falls_back(flint, work_dir):
    skip = shutil.ignore_patterns("include")
    flint.bin = shutil.copytree(DIST, work_dir / "dist", symlinks=True, ignore=skip) / "bin"
    flint.up().primary.stop()
    flint.down()
    (work_dir / "dist/pgsql/bin/flint-guard").unlink()
    assert "flint-guard" in flint.up().error("endpoint", "start", "primary")


def test_an_agent_refuses_a_folder_that_computes_would_see(flint):
    flint.allow_log("which every compute sees")
    assert "which every compute sees" in flint.configure(sandbox_share=flint.dir).error("up")

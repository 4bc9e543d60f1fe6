"""`flint up`, `down`, `status` and `logs`."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from fixtures.flint import Flint, occupied
from fixtures.processes import children, frozen, is_alive, kill_trees, processes_in
from fixtures.wait import wait_until

ROLES = ["controller", "safekeeper", "pageserver", "agent", "router", "compute"]


def test_up_starts_everything_detached_and_a_second_up_changes_nothing(cluster):
    status = cluster.steady_status()
    assert status["api"] == f"http://127.0.0.1:{cluster.ports('controller')['http']}"
    assert [process["role"] for process in status["processes"]] == ROLES
    for process in status["processes"]:
        assert os.getsid(process["pid"]) == process["pid"]
        assert Path(process["dir"]).is_dir()
    assert cluster.primary.sql(
        "select current_user::text, pg_is_in_recovery(), current_setting('data_checksums'),"
        " current_setting('server_encoding'), current_setting('timezone')"
    ) == [("postgres", False, "on", "UTF8", "UTC")]

    assert cluster.run("up").stdout == ""

    assert cluster.steady_status() == status


def test_services_inherit_no_pipe(flint):
    read, write = os.pipe()
    with os.fdopen(read, "rb") as pipe:
        subprocess.run(flint.command("up"), pass_fds=[write], capture_output=True, check=True)
        os.close(write)
        assert pipe.read() == b""


def test_down_keeps_the_data_and_what_should_be_running(cluster):
    primary = cluster.primary
    replica = cluster.start("replica")
    cluster.start("resting").stop()
    primary.sql("set synchronous_commit = off", "create table t as select 7 as n")
    pids = [process["pid"] for process in cluster.processes()]
    pids += [child for pid in pids for child in children(pid)]

    cluster.down()
    assert not any(map(is_alive, pids))
    assert list((cluster.dir / "agent-1/data").glob("*")) == []
    assert cluster.status()["processes"] == []
    assert "down" in cluster.run("status").stdout
    assert "database system is shut down" in primary.log()
    assert "stopped" in cluster.run("logs", "pageserver").stdout
    assert "`flint up` starts the controller" in cluster.error("endpoint", "list")
    cluster.down()

    cluster.up()
    assert [process["name"] for process in cluster.processes("compute")] == ["primary", "replica"]
    assert primary.value("table t") == replica.value("table t") == 7


def test_up_does_not_bring_back_a_deleted_primary(cluster):
    cluster.primary.delete()
    assert cluster.up().status()["endpoints"] == []


def test_concurrent_ups_start_one_of_everything(flint):
    ups = [subprocess.Popen(flint.command("up"), stderr=subprocess.PIPE) for _ in range(3)]
    errors = [up.communicate()[1] for up in ups]
    assert [up.returncode for up in ups] == [0, 0, 0], errors
    assert [process["role"] for process in flint.processes()] == ROLES
    assert flint.run("logs", "controller").stdout.count("created tenant") == 1
    assert flint.primary.log().count("ready to accept connections") == 1


@pytest.mark.parametrize("moment", ["controller/initdb/*/data", "agent-1/logs/*/primary.log"])
def test_first_up_is_finished_by_the_next_after_a_kill(flint, moment):
    flint.configure(restart="yes").allow_log("supervisor: .* has died")
    with subprocess.Popen(flint.command("up"), stderr=subprocess.DEVNULL) as up:
        wait_until(lambda: list(flint.dir.glob(moment)), moment)
        up.kill()
    flint.kill(("controller", "agent"))
    flint.up()
    assert [process["role"] for process in flint.processes()] == ROLES
    flint.primary.sql("create table t ()")
    assert len(list(flint.dir.glob("agent-1/data/*"))) == 1


def test_several_of_each_service(flint):
    flint.up("--safekeepers", 3, "--pageservers", 2, "--agents", 2)
    flint.primary.sql("create table t as select 7 as n")
    replica = flint.start("replica")
    assert {endpoint["agent"] for endpoint in flint.status()["endpoints"]} == {"agent-1", "agent-2"}

    # An endpoint starts with the first safekeeper and the first page server away.
    flint.kill(name="safekeeper-1")
    flint.kill(name="pageserver-1")
    assert replica.restart().value("table t") == 7
    assert len(flint.up().processes()) == 1 + 3 + 2 + 2 + 1 + 2


def pids_of_services(flint):
    return {it["name"]: it["pid"] for it in flint.processes() if it["role"] != "compute"}


def await_no_supervisor(flint, name):
    wait_until(lambda: name not in flint.supervisors(), f"the supervisor of {name} to leave", 20)
    assert name not in pids_of_services(flint)


def test_dead_services_come_back_and_a_stopped_one_does_not(flint):
    flint.configure(restart="yes", memory_mb=100).up().allow_log("supervisor: .* has died")
    writes, postmaster = flint.routed("--write"), flint.primary.pid
    writes.sql("create table t as select 7 as n")
    # Neither this `up` nor its environment changes anything.
    supervisors, before = flint.supervisors(), pids_of_services(flint)
    assert flint.configure(memory_mb=200).up().supervisors() == supervisors
    assert supervisors.keys() == before.keys()

    flint.kill(tuple(ROLES[:-1]))
    wait_until(lambda: all(it["ready"] for it in flint.status()["services"]), "the services", 30)
    after = pids_of_services(flint)
    assert after.keys() == before.keys() and not {*after.values()} & {*before.values()}
    assert "FLINT_MEMORY_MB=100\0" in Path(f"/proc/{after['pageserver-1']}/environ").read_text()
    assert writes.value("update t set n = n + 1 returning n") == 8
    assert flint.primary.pid == postmaster

    flint.run("restart")
    assert flint.supervisors().keys() == supervisors.keys()
    assert not any(map(is_alive, supervisors.values()))

    os.kill(flint.process("router")["pid"], signal.SIGTERM)
    await_no_supervisor(flint, "router-1")
    assert "router-1" in flint.up().supervisors()

    # `down` finds the router's supervisor in its pause.
    flint.kill("router")
    flint.down()
    assert processes_in(flint.dir) == {}


def test_the_pause_grows_and_a_drained_service_stays_down(flint):
    flint.configure(restart="yes").up("--agents", 2).allow_log("supervisor: .* has died")
    # The folder's plan does not know of a drain through the API.
    drain = flint.remote("node", "drain", "agent-2", FLINT_TOKEN=flint.api_token)
    assert drain.returncode == 0, drain.stderr
    flint.kill(name="agent-2")
    flint.kill("router")
    await_no_supervisor(flint, "agent-2")

    wait_until(lambda: flint.processes("router"), "the router")
    flint.kill("router")
    wait_until(lambda: "again in 2s" in flint.service_log("router-1"), "a longer pause")
    # An `up` in that pause leaves each service with one supervisor.
    assert flint.up().supervisors().keys() == pids_of_services(flint).keys()
    assert "agent-2" not in pids_of_services(flint)


def test_a_failed_start_is_reported_and_not_repeated(flint):
    flint.configure(restart="never")
    assert "it must be yes or no" in flint.error("up")
    flint.configure(restart="yes", memory_mb=1)
    error = flint.error("up")
    assert "pageserver-1 did not start (exit status: 2)" in error and "--memory-mb" in error
    assert "pageserver-1" not in flint.supervisors()
    # The others may still be starting.
    wait_until(lambda: len(flint.processes()) == 2, "the safekeeper and the agent")


def test_no_supervisor_outlives_its_folder(flint):
    flint.configure(restart="yes").up().primary.stop()
    services = list(pids_of_services(flint).values())
    assert len(flint.supervisors()) == len(services)
    try:
        with frozen(*services):
            annexes = [it.readlink() for it in flint.dir.glob("**/annex")]
            for folder in [flint.dir, *annexes]:
                shutil.rmtree(folder)
            wait_until(lambda: not flint.supervisors(), "the supervisors to leave", 10)
            kill_trees(services)
    finally:
        kill_trees(list(processes_in(flint.dir)))
    assert not flint.dir.exists()


def test_a_taken_service_port_is_named_and_harms_nothing(cluster):
    cluster.primary.sql("create table t as select 7 as n")
    cluster.down()
    for service, name in [("safekeeper-1", "push"), ("controller", "http")]:
        port = cluster.ports(service)[name]
        with occupied(port):
            error = cluster.error("up")
        assert service in error and f"127.0.0.1:{port}" in error and "in use" in error
    assert cluster.up().primary.value("table t") == 7


def test_commands_in_a_folder_without_flint(flint):
    for command in [["status"], ["logs", "primary"], ["endpoint", "list"]]:
        assert f"there is no Flint in {flint.dir}" in flint.error(*command)
    flint.down()
    assert not flint.dir.exists()


def test_the_folder_comes_from_the_flag_the_environment_or_the_current_directory(flint):
    def complaint(*args, **environment):
        command = [flint.bin / "flint", *args, "status"]
        options = {"cwd": flint.dir.parent, "env": environment, "text": True}
        return subprocess.run(command, capture_output=True, **options).stderr

    assert f"{flint.dir.parent}/.flint;" in complaint()
    assert f"{flint.dir.parent}/a;" in complaint(FLINT_DIR="a")
    assert f"{flint.dir.parent}/b;" in complaint("--dir", "b", FLINT_DIR="a")


def test_a_newer_folder_is_refused(work_dir):
    (work_dir / "cluster.json").write_text(json.dumps({"version": 3}))
    assert "has version 3, and this build reads version 2" in Flint(work_dir).error("up")

"""Killing processes, and what the agent, the controller and `flint up` do about it."""

import contextlib
import itertools
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from fixtures.postgres import value
from fixtures.processes import is_alive, kill_trees, send_signal
from fixtures.wait import wait_until

ROLES = ("controller", "safekeeper", "pageserver", "agent", "compute")


@pytest.fixture
def primary(cluster):
    """The cluster's first primary, with a table `t` whose one row is 7."""
    primary = cluster.primary
    primary.sql("create table t as select 7 as n")
    return primary


def wait_for_restart(endpoint, old_pid):
    def pids():
        return {process["pid"] for process in endpoint.flint.processes("compute", endpoint.name)}

    wait_until(lambda: pids() - {old_pid}, f"{endpoint.name} to be restarted")


def test_up_repairs_a_kill_of_every_subset_of_roles(cluster):
    primary, replica = cluster.primary, cluster.start("replica")
    primary.sql("create table t (n int)")
    subsets = [roles for size in range(1, 6) for roles in itertools.combinations(ROLES, size)]
    subsets += [("router",), ("router", "controller"), (*ROLES, "router")]
    for count, roles in enumerate(subsets, 1):
        primary.sql("insert into t values (1)")
        survivors = [process for process in cluster.processes() if process["role"] not in roles]
        cluster.kill(roles, wait=False)
        cluster.up()
        processes = cluster.processes()
        assert len(processes) == 7 and all(process in processes for process in survivors), roles
        replica.catch_up(primary)
        rows = "select count(*) from t"
        assert primary.value(rows) == replica.value(rows) == count, roles


@pytest.mark.parametrize("roles", [ROLES, ("compute",)])
def test_up_after_the_computes_directories_are_deleted(cluster, primary, roles):
    directory = primary.dir
    with cluster.frozen("agent"):
        cluster.kill(roles)
        shutil.rmtree(directory.parent)
    cluster.up()
    assert primary.value("table t") == 7


def test_no_query_notices_the_agent_and_the_controller_die(cluster):
    primary, replica = cluster.primary, cluster.start("replica")
    computes = cluster.processes("compute")
    with primary.connect() as writer, replica.connect() as reader:
        cluster.kill(("agent", "controller"))
        assert cluster.processes("compute") == computes
        writer.execute("create table t as select 7 as n")
        cluster.up()
        assert cluster.processes("compute") == computes
        replica.catch_up(primary)
        assert value(writer, "table t") == value(reader, "table t") == 7

    # The new agent watches what it adopted.
    [killed] = cluster.kill("compute", "replica")
    wait_for_restart(replica, killed["pid"])
    assert replica.value("table t") == 7


def test_a_crashed_backend_restarts_the_compute_without_the_controller(cluster, primary):
    cluster.allow_log("terminated by signal 9", "exited unexpectedly")
    postmaster = primary.pid
    cluster.kill("controller")
    with primary.connect() as connection:
        send_signal(primary.host_pid(connection.info.backend_pid), signal.SIGKILL)
    wait_for_restart(primary, postmaster)
    assert primary.value("table t") == 7


def test_a_killed_postmaster_leaves_no_backend_and_no_shared_memory(flint):
    # A sandbox takes both with it, which test_sandbox.py checks.
    cluster = flint.configure(sandbox="off").up()
    cluster.allow_log("exited unexpectedly", "unexpected postmaster exit")
    primary = cluster.primary
    postmaster, directory = primary.pid, primary.dir
    segment = (directory / "postmaster.pid").read_text().splitlines()[6].split()[1]
    with primary.connect() as busy, ThreadPoolExecutor() as pool:
        backend = busy.info.backend_pid
        maps = value(busy, "select pg_read_file('/proc/self/maps')").split()
        dynamic = [Path(word) for word in maps if word.startswith("/dev/shm/PostgreSQL.")]
        pool.submit(busy.execute, "do $$ begin loop end loop; end $$")
        try:
            state = f"select state from pg_stat_activity where pid = {backend}"
            wait_until(lambda: primary.value(state) == "active", "the loop to start")
            send_signal(postmaster, signal.SIGKILL)
            wait_for_restart(primary, postmaster)
            assert not is_alive(backend)
        finally:
            if is_alive(backend):
                send_signal(backend, signal.SIGKILL)
    segments = Path("/proc/sysvipc/shm").read_text().splitlines()
    assert segment not in [line.split()[1] for line in segments]
    assert dynamic and not any(path.exists() for path in dynamic)
    wait_until(lambda: not directory.exists(), "the old directory to go")


def test_shared_memory_of_another_server_with_the_same_pid_is_kept(cluster, plain):
    other = plain.primary()
    pid_file = (other.dir / "postmaster.pid").read_text()
    stray = cluster.primary.dir.with_name("stray")
    stray.mkdir()
    (stray / "postmaster.pid").write_text(pid_file)
    kill_trees([other.pid])
    other.stop()
    cluster.kill("agent")
    cluster.up()
    segments = [line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()]
    # The other server frees its memory as it starts.
    other.start()
    assert not stray.exists() and pid_file.splitlines()[6].split()[1] in segments


def test_a_replica_starts_while_the_primary_is_dead(cluster, primary):
    postmaster = primary.pid
    with primary.killed():
        assert cluster.start("replica").value("table t") == 7
        assert cluster.processes("compute", "primary") == []
    wait_for_restart(primary, postmaster)
    primary.sql("update t set n = 8")


@pytest.mark.parametrize("how", ["noticed", "agent away", "killed before it noticed"])
def test_a_fenced_primary_stays_stopped_until_it_is_started(cluster, primary, how):
    cluster.allow_log("fenced", "exited with exit code")
    postmaster = primary.pid
    branch = f"/v1/branches/{primary.value('show flint.branch')}"

    if how == "agent away":
        cluster.kill("agent")
    with contextlib.ExitStack() as stack:
        if how == "killed before it noticed":
            stack.enter_context(cluster.frozen("compute"))
            stack.callback(cluster.kill, "compute")
        # What a primary on another host would do.
        epoch = cluster.http("safekeeper-1", "POST", f"{branch}/epochs")[1]["epoch"]
    wait_until(lambda: not is_alive(postmaster), "the fenced primary to exit")
    if how == "agent away":
        cluster.up()

    wait_until(lambda: "stopped: another primary" in cluster.run("status").stdout, "the verdict")
    cluster.down()
    cluster.up()
    assert cluster.http("safekeeper-1", "GET", branch)[1]["epoch"] == epoch
    with pytest.raises(psycopg.OperationalError, match="refused"):
        primary.connect()
    assert primary.start().value("table t") == 7


def test_a_stop_that_the_agent_missed_is_carried_out_later(cluster):
    replica = cluster.start("replica")
    postmaster = replica.pid
    cluster.kill("agent")
    assert "will stop once its agent can" in cluster.error("endpoint", "stop", "replica")
    assert "agent-1" in cluster.error("endpoint", "start", "new")
    cluster.up()
    assert not is_alive(postmaster)
    assert [process["name"] for process in cluster.processes("compute")] == ["primary"]


def test_the_controller_restores_computes_by_itself(cluster):
    primary = cluster.primary
    postmaster = primary.pid
    assert cluster.http("agent-1", "DELETE", "/v1/computes/default/primary")[0] == 204
    wait_for_restart(primary, postmaster)
    assert primary.value("select 1") == 1


def test_down_with_the_agent_and_storage_dead(cluster, primary):
    postmaster = primary.pid
    cluster.kill(("agent", "safekeeper", "pageserver"))
    cluster.down()
    assert not is_alive(postmaster) and cluster.processes() == []
    cluster.up()
    assert primary.value("table t") == 7

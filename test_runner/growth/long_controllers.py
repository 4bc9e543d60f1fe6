"""Several controllers, of which one leads."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

import pytest

from fixtures import seaweedfs
from fixtures.controllers import DEPOSED, Controller, own_controllers
from fixtures.flint import Flint
from fixtures.hosts import unreachable
from fixtures.http import HttpError, request
from fixtures.paths import stock_pg
from fixtures.ports import free_port
from fixtures.processes import arguments, frozen
from fixtures.seeds import SEED
from fixtures.transfer import start_tenant
from fixtures.wait import wait_until

LOG = "objects/v1/controller/log"


@pytest.fixture
def controllers(cluster):
    with own_controllers(cluster) as controllers:
        yield controllers


def entries(cluster):
    return sorted(int(it.name, 16) for it in (cluster.dir / LOG).iterdir() if "#" not in it.name)


def test_no_acknowledged_change_is_lost(cluster, controllers):
    cluster.allow_log(DEPOSED, "and will keep trying")
    everyone, dice = controllers.start(3), random.Random(SEED)
    acknowledged, numbers, stop = set(), itertools.count(), threading.Event()

    def keep_changing(controller):
        while not stop.wait(0.05):
            name = f"t{next(numbers)}"
            with contextlib.suppress(HttpError, HTTPException, OSError):
                controller.call("PUT", f"/v1/tokens/{name}", {})
                acknowledged.add(name)

    def await_progress():
        before = len(acknowledged)
        wait_until(lambda: len(acknowledged) > before + 5, "changes to be acknowledged")

    faults = ["kill", "wipe", "freeze", "stop", "outage"] * 2
    dice.shuffle(faults)
    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(keep_changing, it) for it in everyone]
        try:
            for fault in faults:
                await_progress()
                leader = controllers.leader()
                if fault == "outage":
                    depositions = leader.log.read_text().count(DEPOSED)
                    with unreachable(cluster.dir / "objects"):
                        wait_until(
                            lambda it=leader, n=depositions: it.log.read_text().count(DEPOSED) > n,
                            "the leader to give up",
                        )
                elif fault == "freeze":
                    with frozen(leader.pid):
                        await_progress()
                else:
                    getattr(leader, fault)()
                    await_progress()
                    leader.launch()
                for controller in everyone:
                    controller.wait_until_ready()
        finally:
            stop.set()
    assert [it.result() for it in clients] == [None] * 3
    listed = {line.split()[0] for line in controllers.flint("token", "list").splitlines()}
    assert acknowledged <= listed


def test_those_that_wake_after_their_entries_are_gone_catch_up(cluster, controllers):
    cluster.allow_log(DEPOSED)
    first, second, third = controllers.start(3)
    names = set()
    with frozen(first.pid, third.pid):
        last = entries(cluster)[-1]
        while entries(cluster)[0] <= last + 2:
            names.add(name := f"t{len(names)}")
            second.call("PUT", f"/v1/tokens/{name}", {})
    wait_until(lambda: DEPOSED in first.log.read_text(), "the old leader to stand down")
    assert second.leads()
    for controller in second, first:
        controller.kill()
        assert controllers.leader().token_names() == names


def test_a_deposed_leader_that_cannot_find_that_out_orders_nothing(cluster, controllers):
    first, second = controllers.start(2)
    with frozen(first.pid):
        claim = cluster.dir / LOG / f"{entries(cluster)[-1] + 1:016X}"
        second.wait_until_leading()
        second.call("POST", "/v1/tenants/default/endpoints/replica/start")
        # The old leader will hang when it reads this, as on an object store that does not answer.
        claim.unlink()
        os.mkfifo(claim)

    def compute():
        status = second.call("GET", "/v1/tenants/default/endpoints/replica").json()
        return status["state"], status["pid"]

    before = compute()
    # It has no row for the replica, and its loops run for as long as this request waits.
    answer = request(first.http, "GET", "/v1/tenants/default/endpoints", token=first.token)
    assert compute() == before and answer.status == 503 and not first.is_ready()


def test_services_refuse_a_lower_term_also_after_a_restart(cluster, controllers):
    first, second = controllers.start(2)
    first.stop()
    second.wait_until_leading()
    second.call("POST", "/v1/reconcile")
    tokens = {
        "agent-1": (cluster.dir / "agent-1-token").read_text().strip(),
        "pageserver-1": cluster.storage_token,
        "safekeeper-1": cluster.storage_token,
    }

    def status(service, term):
        address, headers = cluster.address(service), {"flint-term": str(term)}
        return request(address, "GET", "/v1/none", None, tokens[service], headers).status

    for service in tokens:
        wait_until(lambda it=service: status(it, 1) == 409, f"{service} to know the term")
    second.stop()
    for service in tokens:
        with cluster.restarted(service):
            pass
        wait_until(lambda it=service: status(it, 1), service, despite=(ConnectionError,))
        assert [status(service, 1), status(service, 2)] == [409, 404]


def test_a_flint_goes_back_to_an_older_backup_whose_term_is_lower(cluster, controllers, work_dir):
    [first] = controllers.start(1)
    first.stop()
    backups = cluster.dir / "objects/v1/controller"
    shutil.copytree(backups, work_dir / "older", ignore=shutil.ignore_patterns("log"))
    for _ in range(3):
        first.wipe()
        first.start()
        first.call("POST", "/v1/reconcile")
    first.call("PUT", "/v1/tokens/later", {})
    term = first.metric("term")
    first.wipe()
    shutil.rmtree(backups)
    shutil.copytree(work_dir / "older", backups)
    first.start()
    assert cluster.start("replica").value("select 1") == 1
    assert first.metric("term") > term == 4 and first.token_names() == set()


def test_a_lone_controller_works_without_the_object_store(cluster, controllers):
    cluster.allow_log("and will keep trying")
    [first] = controllers.start(1)
    with unreachable(cluster.dir / "objects"):
        first.call("PUT", "/v1/tokens/before", {})
        first.kill()
        first.start()
        assert cluster.start("replica").value("select 1") == 1
    second = controllers.new()
    second.start()
    first.wipe()
    assert second.token_names() == {"before"}


def test_removed_controllers_stay_away_and_the_last_is_alone_again(cluster, controllers):
    cluster.allow_log("and will keep trying")
    first, second, third = controllers.start(3)
    second.kill()
    third.kill()
    assert "ready to take over" in cluster.error("node", "drain", first.name)
    controllers.flint("node", "drain", third.name)
    second.start()
    third.launch()
    assert third.process.wait(60) == 0 and "has been removed" in third.log.read_text()

    controllers.flint("node", "drain", first.name)
    assert first.process.wait(60) == 0
    second.wait_until_leading()
    second.call("PUT", "/v1/tokens/before", {})
    with unreachable(cluster.dir / "objects"):
        second.call("PUT", "/v1/tokens/during", {})
    third.wipe()
    third.start()
    second.kill()
    assert third.token_names() == {"before", "during"}


def test_a_controller_with_the_wrong_name_or_secret_stays_out(cluster, controllers, work_dir):
    cluster.allow_log("a --name of its own", "the same storage token")
    [first] = controllers.start(1)
    twin, stranger = controllers.new(), controllers.new()
    twin.set_flags(name="controller")
    twin.launch()
    assert twin.process.wait(60) == 1 and "a --name of its own" in twin.log.read_text()
    twin.set_flags(storage_token_file=work_dir / "other-token")
    twin.launch()
    wait_until(lambda: twin.process.poll() == 1 or not first.leads(), "its second attempt")
    stranger.set_flags(storage_token_file=work_dir / "other-token")
    stranger.launch()
    wait_until(lambda: "the same storage token" in stranger.log.read_text(), "the refusal")
    assert not stranger.is_ready()
    assert first.leads() and (first.metric("term"), first.metric("members")) == (1, 1)


def test_a_restore_under_a_new_name_needs_the_flag_and_no_running_controller(controllers):
    [first] = controllers.start(1)
    second = controllers.new()
    second.command.append("--restore")
    second.start()
    first.call("PUT", "/v1/tokens/kept", {})
    assert first.leads() and first.metric("members") == 2
    first.wipe()
    second.wipe()

    waiting, restoring = controllers.new(), controllers.new()
    waiting.launch()
    restoring.command.append("--restore")
    restoring.start()
    waiting.wait_until_ready()
    assert restoring.leads() and restoring.metric("members") == 2
    assert waiting.token_names() == {"kept"}


def test_a_takeover_with_tls_and_a_bucket(network, work_dir):
    with (
        seaweedfs.seaweedfs(work_dir / "s3") as environment,
        contextlib.closing(Flint(work_dir / "flint", env=environment)) as cluster,
    ):
        cluster.up("--tls", "--object-store", seaweedfs.URL)
        command = arguments(cluster.process("controller")["pid"]).split()
        second = Controller(cluster, command, "controller-2", f"127.0.0.1:{free_port()}")
        second.launch()
        try:
            wait_until((cluster.dir / "router-1/controllers.json").exists, "it to join")
            cluster.run("branch", "create", "before")
            origins = f"{cluster.status()['api']},https://{second.http}"
            cluster.kill("controller")
            flags = "--api", origins, "--ca-file", cluster.dir / "tls/api/ca.crt"
            flags += "--token-file", cluster.dir / "api-token"
            listing = [cluster.bin / "flint", *flags, "branch", "list"]
            assert "before" in subprocess.check_output(listing, text=True)
            # This one is a standby now, and forwards.
            assert cluster.up().start("replica").value("select 1") == 1
            assert "controller leads, in term 3" not in cluster.service_log("controller")
        finally:
            second.kill()


def test_transfers_pass_a_standby_and_a_takeover_leaves_nothing_of_an_import(
    cluster, controllers, plain, work_dir
):
    cluster.allow_log("cannot store the first state")
    first, second = controllers.start(2)
    first.stop()
    second.wait_until_leading()
    first.start()
    source = plain.initdb("source", stock_pg()).start()
    source.sql("create table t as select 7")
    source.stop()
    cluster.run("import", "shop", "--from", source.dir)
    assert start_tenant(cluster, "shop").value("table t") == 7
    cluster.run("--tenant", "shop", "export", work_dir / "copy")
    assert (work_dir / "copy/PG_VERSION").exists()

    wal = cluster.dir / "safekeeper-1/wal"
    before = set(wal.iterdir())
    importing = cluster.background("import", "half", "--from", source.dir)
    wait_until(lambda: set(wal.iterdir()) - before, "the safekeepers to have the new branch")
    second.end(signal.SIGKILL)
    is_imported = importing.wait(120) == 0
    first.wait_until_leading()
    if "half" not in cluster.run("tenant", "list").stdout:
        assert not is_imported
        wait_until(lambda: set(wal.iterdir()) == before, "the new leader to purge the branch")
        cluster.run("import", "half", "--from", source.dir)
    assert start_tenant(cluster, "half").value("table t") == 7

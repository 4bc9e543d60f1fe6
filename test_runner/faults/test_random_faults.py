"""Bank transfers, readers and consumers behind routers, while hosts are lost in many ways."""

import contextlib
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from subprocess import TimeoutExpired
from urllib.parse import urlsplit

import pytest

from faults.bank import SCHEMA, Bank
from faults.changes import Changes
from faults.consumers import Consumers
from faults.recorder import COUNTERS, Recorder
from fixtures.computes import running
from fixtures.fleet import Fleet
from fixtures.hosts import unreachable
from fixtures.http import request
from fixtures.postgres import Sql
from fixtures.processes import kill_trees
from fixtures.seeds import LONG, SEED
from fixtures.wait import wait_until

# These rows do not compress. In the long form they take ten times the page servers' disks.
BALLAST = f"""create table ballast as select string_agg(sha512(random()::text::bytea), '') as filler
    from generate_series(1, {45_000 if LONG else 5000}) k, generate_series(1, 28) part group by k"""
DIGEST = "select count(*), sum(hashtext(filler::text)) from ballast"
EXPECTED_IN_LOGS = [
    r"exited unexpectedly|fenced|has stayed away|is restarted to promote it",
    r"unexpected postmaster exit|immediate shutdown command|unexpected SIGQUIT",
    r"could not (receive data from|send data to) WAL stream|could not connect to the primary",
    r"could not (start WAL streaming|receive database system identifier|send end-of-streaming)",
    r"conflict with recovery|in a read-only transaction|connection to client lost",
    r"cannot (offload WAL|trim idle WAL|upload pages|back up the database), and will keep trying",
    # Applying WAL reads stored values, which may have left the disk.
    r"cannot ingest, and will keep trying: branch \w+: the object store failed",
    # A server that was away has an old manifest, and then loads the newest.
    r"cannot ingest, and will keep trying: branch \w+: \S+/extents/\S+ has been replaced",
    # With five seconds of history a snapshot can outlive its WAL, and the leader takes a newer one.
    r"cannot send a snapshot to member \d+: .* WAL from before a tenant's history is removed",
    r"cannot read v1/wal/.*Not a directory",
    r"cannot read the controllers' log, and will keep trying: the object store failed",
    r"before the object store has the newest WAL|branch \w+ does not exist",
    # As on stock, a consumer can be back before its old WAL sender has ended.
    r'replication slot "(bank|decoded)" is active for PID',
    r"has lost its lease",
    r"can join only when all the others answer",
]


class Faults(Changes):
    """Each method is a kind of fault, which it adds to the stack. Commits go on meanwhile,
    unless it returns False."""

    def __init__(self, fleet, dice, stack):
        self.fleet, self.dice, self.stack = fleet, dice, stack
        self.members, self.rest = fleet.members("default"), []

    def _member(self):
        return self.dice.choice([self.fleet.leader(), self.dice.choice(self.members)])

    def _page_server(self):
        return self.fleet.named(self.dice.choice(self.fleet.api("GET", "")["pageservers"]))

    def _replica_host(self):
        primary = self.fleet.primary_host()
        return self.dice.choice([node for node in self.fleet.agents if node is not primary])

    def _cut(self, node, others=None, both_ways=True):
        hosts = [other.host for other in others or self.fleet.nodes]
        self.stack.enter_context(self.fleet.network.cut(node.host, hosts, both_ways))

    def kill_safekeeper(self):
        self._member().kill()

    def freeze_safekeeper(self):
        self.stack.enter_context(self._member().frozen())

    def wipe_safekeeper(self):
        self._member().wipe()

    def isolate_safekeeper(self):
        self._cut(self._member())

    def cut_leader_from_followers(self):
        self._cut(self.fleet.leader(), self.members, self.dice.random() < 0.5)

    def cut_one_link_between_safekeepers(self):
        one, other = self.dice.sample(self.members, 2)
        self._cut(one, [other])

    def kill_most_safekeepers(self):
        for node in self.dice.sample(self.members, self.dice.choice([2, 3])):
            node.kill()
        return False

    def kill_page_server(self):
        self._page_server().kill()

    def freeze_page_server(self):
        self.stack.enter_context(self._page_server().frozen())

    def wipe_page_server(self):
        self._page_server().wipe()

    def isolate_page_server(self):
        self._cut(self._page_server())

    def kill_all_page_servers(self):
        for node in self.fleet.pageservers:
            node.kill()
        return False

    def kill_primary(self):
        kill_trees(self.fleet.primary_host().computes())

    def kill_primary_behind_a_cut_leader(self):
        """What only that leader has must not have been acknowledged."""
        host = self.fleet.primary_host()
        self._cut(self.fleet.leader(), self.members)
        time.sleep(self.dice.uniform(0, 0.5))
        kill_trees(host.computes())

    def freeze_primary_host(self):
        self.stack.enter_context(self.fleet.primary_host().frozen())

    def isolate_primary_host(self):
        self._cut(self.fleet.primary_host())

    def wipe_primary_host(self):
        self.fleet.primary_host().wipe()

    def kill_replica_host(self):
        self._replica_host().kill()

    def isolate_replica_host(self):
        self._cut(self._replica_host())

    def drop_packets_to_replica_host(self):
        """Each gap is too short for a timeout, so old answers arrive late, and before the WAL."""
        host = self._replica_host().host
        for _ in range(5):
            with contextlib.ExitStack() as gap:
                for node in self.members:
                    gap.enter_context(self.fleet.network.cut(node.host, [host], both_ways=False))
                time.sleep(0.3)
            time.sleep(self.dice.uniform(0.4, 0.6))

    def kill_agent(self):
        self.dice.choice(self.fleet.agents).kill(with_computes=False)

    def kill_controller(self):
        self.fleet.leading_controller().kill()

    def kill_router(self):
        self.dice.choice(self.fleet.routers).kill()

    def kill_router_and_controller(self):
        self.kill_controller()
        self.kill_router()

    def isolate_router(self):
        self._cut(self.dice.choice(self.fleet.routers))

    def isolate_primary_with_a_router(self):
        """That router hears of no failover, and its clients could go on reading."""
        pair = self.fleet.primary_host(), self.dice.choice(self.fleet.routers)
        for node in pair:
            self._cut(node, [other for other in self.fleet.nodes if other not in pair])

    def lose_object_store(self):
        self.stack.enter_context(unreachable(self.fleet.objects))

    def kill_everything(self):
        for node in self.dice.sample(self.fleet.nodes, len(self.fleet.nodes)):
            node.kill()
        return False

    def keep_only_the_object_store(self):
        fleet = self.fleet
        for node in reversed(fleet.nodes):
            node.terminate()
        for node in fleet.nodes:
            node.wipe()
        return False


# The changes need more nodes and more time than the short form has.
KINDS = [name for name in vars(Faults) | (vars(Changes) if LONG else {}) if name[0] != "_"]
COUNT = int(os.environ.get("FLINT_FAULTS", 2000)) if LONG else len(KINDS)
# Any one of the first can be combined with a fault of the computes.
OF_STORAGE = [kind for kind in KINDS if kind.endswith(("safekeeper", "page_server"))]
OF_COMPUTES = ["kill_primary", *(kind for kind in KINDS if kind.endswith("_host"))]


class Server(Sql):
    def __init__(self, endpoint):
        self.url, self.readiness_url = endpoint["url"], endpoint["readiness_url"]

    def is_honest(self):
        """Whether it can do its role's work, or else does not claim to. A new session has to
        read pages, since these servers have no caches to speak of."""
        url = urlsplit(self.readiness_url)
        try:
            if request(url.netloc, "GET", url.path, timeout=1).status >= 300:
                return True
        except OSError:
            return True
        work = """select case when pg_is_in_recovery() then null
                  else pg_logical_emit_message(true, 'ready', '') end, count(*) from accounts"""
        with running("psql", "-Xc", work, self.url) as psql, contextlib.suppress(TimeoutExpired):
            return psql.wait(2) == 0


def check_readiness(servers):
    """An outage may take some seconds to be noticed, and no longer."""
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda it: wait_until(it.is_honest, "honest readiness", 20), servers))


@pytest.fixture
def fleet(network, work_dir):
    fleet = Fleet(work_dir, network, register=True)
    if LONG:
        fleet.add("pageserver"), fleet.add("controller"), fleet.add("safekeeper", group="spare")
    # So that snapshots, uploads and trimming all happen.
    fleet.flags["safekeeper"] += ["--log-megabytes=1", "--keep-megabytes=0"]
    fleet.flags["pageserver"] += ["--upload-seconds=5", "--disk-megabytes=8"]
    fleet.flags["controller"] += ["--failover-seconds=1", "--lost-seconds=4"]
    try:
        fleet.start()
        yield fleet
    finally:
        fleet.close(EXPECTED_IN_LOGS)


@pytest.mark.has_long_form
@pytest.mark.timeout(COUNT * 20 + 1200 if LONG else 600)
def test_no_acknowledged_commit_is_lost(fleet, plain):
    fleet.api("PUT", "")
    settings = {"shared_buffers": "1MB", "flint.local_cache_size": "0", "wal_level": "logical"}
    servers = []
    for name, role in [("a", "primary"), ("b", "replica"), ("c", "replica")]:
        body = {"role": role, "settings": settings}
        servers.append(Server(fleet.api("POST", f"/endpoints/{name}/start", body)))
        if role == "primary":
            servers[0].sql(SCHEMA, COUNTERS, BALLAST)
    ballast = servers[0].sql(DIGEST)
    fleet.api("PUT", "/branches/old")
    fleet.api("PATCH", "", {"history_seconds": 5})

    def primary():
        [found] = [it for it in servers if not it.value("select pg_is_in_recovery()")]
        return found

    def has_settled():
        with contextlib.suppress(Exception):
            wanted = fleet.api("GET", "/endpoints")["items"]
            roles = [it.value("select pg_is_in_recovery()") for it in servers]
            all_run = all(it["state"] == "running" for it in wanted)
            return all_run and roles == [it["role"] == "replica" for it in wanted]

    # Each router has clients of both kinds.
    writes = [*fleet.routed(), *fleet.routed(query="pooled=true")]
    reads = fleet.routed("read")[0], fleet.routed("read", "pooled=true")[1]
    dice, bank, done = random.Random(SEED), Bank(servers, writes, reads, SEED), Counter()
    recorder = Recorder(period=0.1)
    recorder.add_writers(writes)
    for name, server in zip("abc", servers, strict=True):
        recorder.add_reader(name, server, snapshots=20)
        # With two, one can arrive while the other's question is out.
        for _ in range(2):
            recorder.add_fresh_reader(name, server)
    for number, query in enumerate(["fresh=true", "fresh=true&pooled=true"]):
        recorder.add_fresh_reader(query, fleet.routed("read", query)[number], has_fresh_url=True)

    def run_faults():
        while done.total() < COUNT:
            for kind in dice.sample(KINDS, len(KINDS)):
                bank.wait_for_commits()
                kinds = [kind]
                if kind in OF_COMPUTES and dice.random() < 0.3:
                    kinds.append(dice.choice(OF_STORAGE))
                print(time.strftime("%T"), *kinds, flush=True)
                with contextlib.ExitStack() as stack:
                    faults = Faults(fleet, dice, stack)
                    if False not in [getattr(faults, each)() for each in kinds]:
                        bank.wait_for_commits()
                    check_readiness(servers)
                    # The fault's length is part of the input.
                    time.sleep(dice.uniform(0, 0.5))
                fleet.start()
                for step in faults.rest:
                    step()
                bank.wait_for(has_settled, "one primary and two replicas")
                bank.wait_for_looks()
                recorder.wait_for_steps()
                done.update(kinds)
            bank.check(primary())

    consumers = Consumers(fleet.routed(), plain)
    with consumers.receiving():
        with bank.open(consumers.rewrite_a_catalog), recorder.open():
            run_faults()
        recorder.check(primary())
        consumers.check(primary())

    for server in servers:
        if server is not primary():
            server.catch_up(primary())
        bank.check(server)
    old = Server(fleet.api("POST", "/endpoints/old/start", {"role": "replica", "branch": "old"}))
    assert old.sql(DIGEST) == primary().sql(DIGEST) == ballast
    assert old.value("select count(*) from ledger") == 0
    assert set(done) == set(KINDS) and bank.primaries() > 5 and consumers.rewrites > 10
    print(
        f"{done.total()} faults, {len(bank.commits)} commits on {bank.primaries()} primaries,",
        f"{sum(bank.looks)} snapshots, {consumers.rewrites} catalog rewrites",
    )

"""The Debian package under a real systemd, set up by the commands of docs/systemd.md."""

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from fixtures.images import output
from fixtures.logs import assert_no_surprises
from fixtures.machines import Container, Network, VirtualMachine
from fixtures.paths import ROOT
from fixtures.wait import wait_until

pytestmark = pytest.mark.timeout(3600)

PAGE = (ROOT / "docs/systemd.md").read_text()
BLOCK = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)
SERVICES = ["safekeeper", "pageserver", "agent", "router", "controller"]
WRITES = '"$(flint branch url main --write)"'


def blocks(heading):
    """The commands of a section and its subsections, each with what the page says it prints."""
    level = heading.split()[0]
    section = re.split(rf"^#{{2,{len(level)}}} ", PAGE.split(f"\n{heading}\n")[1], flags=re.M)[0]
    return BLOCK.findall(section)


def follow(steps, *machines):
    """Runs each block on the machines that its first line names, or else on all."""
    assert steps
    for commands, expected in steps:
        named = re.findall(r"flint\d", commands.split("\n")[0]) if commands[0] == "#" else None
        for machine in machines:
            if named is None or machine.name in named:
                assert machine.sh(commands).split() == expected.split(), commands


@pytest.fixture(scope="module")
def deb():
    """The package that FLINT_DEB names, or else one that is built now."""
    if "FLINT_DEB" in os.environ:
        return Path(os.environ["FLINT_DEB"]).resolve()
    output("make", "build", cwd=ROOT)
    return Path(output(ROOT / "scripts/package", "deb"))


@pytest.fixture(scope="module")
def newer_deb(deb, tmp_path_factory):
    """The same package with a higher version, and with a change to a file of settings."""
    folder = tmp_path_factory.mktemp("newer")
    output("dpkg-deb", "--raw-extract", deb, folder / "files")
    output("sed", "-i", "s/^Version: .*/&.1/", folder / "files/DEBIAN/control")
    output("sed", "-i", "$a# A new comment", folder / "files/etc/flint/agent.toml")
    output("dpkg-deb", "-Znone", "--build", folder / "files", folder / "flint_newer.deb")
    return folder / "flint_newer.deb"


@pytest.fixture
def network(work_dir):
    with contextlib.closing(Network(work_dir)) as network:
        yield network


def flint(machine, arguments):
    return json.loads(machine.sh(f"flint --json {arguments}"))


def sql(machine, statement):
    return machine.sh(f"psql {WRITES} -XqAt -v ON_ERROR_STOP=1 <<'END'\n{statement}\nEND")


def unit(machine, service, name):
    return machine.sh(f"systemctl show --value --property {name} flint-{service}")


def postmasters(machine):
    return {it["name"]: it["pid"] for it in flint(machine, "endpoint list")}


def await_ready(machine, nodes=5):
    def is_ready():
        status = flint(machine, "status")
        states = [it["state"] for it in status["endpoints"]]
        return sum(it["ready"] for it in status["services"]) == nodes and states == ["running"] * 2

    wait_until(is_ready, "Flint to be ready", 600, despite=(AssertionError,))


class Writer:
    """One session that commits all the time. It goes to the primary and not through a router."""

    def __init__(self, machine):
        self.machine = machine
        sql(machine, "create table if not exists writes (n serial, pid int)")
        statement = r"insert into writes (pid) values (pg_backend_pid()) returning n \watch 0.1"
        script = f'psql "$(flint endpoint url primary)" -XqAt >acknowledged <<< "{statement}"'
        self.process = subprocess.Popen(machine.command(script), stdin=subprocess.DEVNULL)
        self.await_commit()

    def acknowledged(self):
        return int(self.machine.sh("cat acknowledged 2>/dev/null | wc -l || true"))

    def await_commit(self):
        before = self.acknowledged()
        wait_until(lambda: self.process.poll() or self.acknowledged() > before + 1, "commits", 180)
        assert self.process.poll() is None, "the session has ended"

    def close(self):
        self.process.kill()
        self.process.wait()


def check_sandbox_and_limits(machine, megabytes):
    """The primary is in its sandbox, and the kernel has a limit for it that is set now."""
    assert sql(machine, "select pg_stat_file('/etc/flint', true) is null") == "t"
    machine.sh(f"flint tenant set default --memory {megabytes}MB")
    limit = f"""
        group=$(grep -E '^(0:|[0-9]+:memory):' /proc/{postmasters(machine)["primary"]}/cgroup |
            sort -r | head -1 | cut -d: -f3)
        cd /sys/fs/cgroup && cat .$group/../memory.max || cat memory$group/../memory.limit_in_bytes
    """
    wait_until(
        lambda: machine.sh(limit) == str(megabytes << 20), "the limit", 60, (AssertionError,)
    )


def check_secrets_are_hidden(machine):
    """Reads each file as each service's user, with the view of the files that the service has."""
    environment = f"/proc/{unit(machine, 'safekeeper', 'MainPID')}/environ"
    files = ["/etc/flint/storage/storage-token", environment, "/etc/flint/storage.env"]
    for service, expected in [("safekeeper", files[:2]), ("agent", []), ("router", [])]:
        pid = unit(machine, service, "MainPID")
        status = machine.sh(f"cat /proc/{pid}/status")
        assert re.search(r"^CapBnd:\t0+$", status, re.M)
        uid, gid = (re.search(rf"^{it}:\t(\d+)", status, re.M)[1] for it in ("Uid", "Gid"))
        enter = f"nsenter --target {pid} --mount --setuid {uid} --setgid {gid}"
        tries = [f"if {enter} cat {it} >/dev/null; then echo {it}; fi" for it in files]
        assert machine.sh("\n".join(tries)).split() == expected


def check_logs(machine, work_dir):
    log = work_dir / f"{machine.name}.log"
    log.write_text(machine.sh("journalctl --output cat --unit 'flint*'"))
    assert_no_surprises([log])
    assert not re.search("timed out. Killing|Failed at step|Unknown (key|lvalue)", log.read_text())


def test_lintian_finds_nothing(deb):
    output(ROOT / "scripts/deps", "lintian")
    assert output("lintian", "--allow-root", "--fail-on=error,warning", deb) == ""


def test_one_machine(network, deb, newer_deb, work_dir):
    machine = network.add(Container, "flint1")
    machine.put(deb)
    follow(blocks("## One machine"), machine)
    assert machine.sh("systemd-analyze verify /lib/systemd/system/flint* 2>&1") == ""
    await_ready(machine)
    check_secrets_are_hidden(machine)
    check_sandbox_and_limits(machine, 1000)
    computes = postmasters(machine)

    with contextlib.closing(Writer(machine)) as writer:
        agent = unit(machine, "agent", "MainPID")
        machine.sh("systemctl daemon-reload && systemctl restart flint-agent")
        await_ready(machine)
        assert unit(machine, "agent", "MainPID") != agent
        assert postmasters(machine) == computes
        writer.await_commit()
        check_sandbox_and_limits(machine, 900)

        for service in SERVICES:
            machine.sh(f"kill -9 {unit(machine, service, 'MainPID')}")
            wait_until(lambda it=service: unit(machine, it, "NRestarts") == "1", service)
            await_ready(machine)
            writer.await_commit()

        services = [unit(machine, it, "MainPID") for it in SERVICES]
        machine.sh("echo 'tenant_processes = 500' >>/etc/flint/agent.toml; rm flint_*.deb")
        machine.put(newer_deb)
        follow(blocks("## Upgrade")[:1], machine)
        assert machine.sh("dpkg-query --show flint").endswith(".1")
        assert machine.sh("tail -1 /etc/flint/agent.toml") == "tenant_processes = 500"
        assert [unit(machine, it, "MainPID") for it in SERVICES] == services
        follow(blocks("### On one machine"), machine)
        assert not {unit(machine, it, "MainPID") for it in SERVICES} & {*services}
        await_ready(machine)
        writer.await_commit()
        assert postmasters(machine) == computes

        sql(machine, "create unlogged table kept as select generate_series(1, 1000) n")
        machine.reboot()
        acknowledged = writer.acknowledged()

    def check_data():
        await_ready(machine)
        assert sql(machine, "select count(*) from kept") == "1000"
        assert int(sql(machine, "select count(*) from writes")) >= acknowledged

    check_data()
    check_sandbox_and_limits(machine, 800)

    machine.sh("systemctl stop flint-computes")
    assert machine.sh("pgrep -lu flint-agent || true") == ""
    machine.sh("systemctl start flint-agent")
    check_data()

    machine.sh("systemctl stop flint.target")
    assert machine.sh("pgrep -lu flint,flint-agent,flint-router || true") == ""
    machine.sh("systemctl start flint.target")
    check_data()

    machine.sh("apt-get purge --yes flint")
    assert machine.sh("pgrep -lu flint,flint-agent,flint-router || true") == ""
    assert machine.sh("ls /etc/flint").split() == ["agent", "router", "storage"]
    assert machine.sh("find /etc/systemd -name 'flint*' -type l") == ""
    follow(blocks("## One machine"), machine)
    check_data()
    check_logs(machine, work_dir)


def check_restart_and_reboot(machine):
    await_ready(machine)
    computes = postmasters(machine)
    machine.sh("systemctl restart flint-agent")
    await_ready(machine)
    assert postmasters(machine) == computes
    check_sandbox_and_limits(machine, 900)
    sql(machine, "create unlogged table kept as select 7")
    machine.reboot()
    await_ready(machine)
    assert sql(machine, "table kept") == "7"


def test_an_agent_that_is_root_gives_each_tenant_a_user(network, deb, work_dir):
    machine = network.add(Container, "flint1")
    machine.put(deb)
    follow(blocks("### Computes") + blocks("## One machine"), machine)
    check_restart_and_reboot(machine)
    assert int(machine.sh(f"ps -o uid:12= {postmasters(machine)['primary']}")) >= 1_900_000_000
    check_logs(machine, work_dir)


def test_with_debians_kernel_and_cgroup_v2(network, deb):
    """A container has the cgroups of this machine, which may be of version 1."""
    machine = network.add(VirtualMachine, "flint1")
    assert machine.sh("stat -f -c%T /sys/fs/cgroup") == "cgroup2fs"
    machine.put(deb)
    *setup, first_query = blocks("## One machine")
    follow(setup, machine)
    # Under emulation, initdb alone can take longer than the page's `retry` waits.
    await_ready(machine)
    follow([first_query], machine)
    check_restart_and_reboot(machine)


def start_s3(network):
    """SeaweedFS, with the bucket and the credentials of the page's example."""
    weed = Path(os.environ["FLINT_WEED"]).resolve()
    server = network.add(Container, "s3")
    server.put(weed)
    credentials = [{"accessKey": "my-key", "secretKey": "my-secret"}]
    identities = [{"name": "flint", "credentials": credentials, "actions": ["Admin"]}]
    server.sh(f"""
        echo '{json.dumps({"identities": identities})}' >s3.json
        chmod +x weed
        systemd-run --same-dir ./weed server -dir=. -ip=s3 -master.telemetry=false -volume.max=100 \
            -master.volumeSizeLimitMB=200 -volume.minFreeSpace=100MiB -s3 -s3.config=s3.json
    """)
    make = "curl -fsS -X PUT -d x http://s3:8888/buckets/my-bucket/made && curl -s http://s3:8333"
    wait_until(lambda: server.sh(make), "the bucket", 180, despite=(AssertionError,))


def test_several_machines(network, deb, newer_deb, work_dir):
    start_s3(network)
    machines = [network.add(Container, f"flint{n}", "db.example.com" * (n < 3)) for n in (1, 2, 3)]
    first, second, _ = machines
    for machine in machines:
        machine.put(deb)
    steps = blocks("## Several machines")
    assert sum("region=eu-west-1" in commands for commands, _ in steps) == 1
    local = "region=eu-west-1&endpoint=http://s3:8333"
    follow([(it.replace("region=eu-west-1", local), text) for it, text in steps], *machines)
    await_ready(first, 12)
    assert sql(first, "select ssl from pg_stat_ssl where pid = pg_backend_pid()") == "t"
    assert first.sh("ls -A /var/lib/flint/objects") == ""
    check_secrets_are_hidden(first)

    with contextlib.closing(Writer(first)) as writer:
        computes = postmasters(first)
        for machine in machines:
            machine.sh("rm flint_*.deb")
            machine.put(newer_deb)
        follow(blocks("## Upgrade")[:1] + blocks("### On several machines"), *machines)
        for machine in machines:
            assert "(deleted)" not in machine.sh(
                "for pid in $(systemctl show --value -p MainPID 'flint-*.service'); do"
                " readlink /proc/$pid/exe; done"
            )
        await_ready(first, 12)
        writer.await_commit()
        assert postmasters(first) == computes

    first.sh("flint node drain controller-2")
    wait_until(lambda: unit(second, "controller", "ActiveState") == "inactive", "its exit")
    assert unit(second, "controller", "NRestarts") == "0"
    for machine in machines:
        check_logs(machine, work_dir)

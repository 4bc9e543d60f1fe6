"""The chart, installed on a cluster, and clients that write through its Service."""

import base64
import contextlib
import itertools
import json
import os
import re
import ssl
import threading
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo

from fixtures.flint import Routed
from fixtures.paths import ROOT
from fixtures.wait import wait_until
from kubernetes.cluster import S3, Cluster, running

CHART = ROOT / "deploy/helm/flint"
PARTS = ("safekeeper", "pageserver", "compute", "router", "controller")


class Release:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.allowed: list[str] = []
        small = {"requests": {"cpu": "10m", "memory": "64Mi"}}
        identity = {"roleArn": cluster.role_arn, "audience": "minio", "stsEndpoint": S3}
        url = f"s3://flint/data?endpoint={S3}"
        self.values: dict[str, Any] = {
            "image": {"repository": "localhost/flint", "tag": "1", "pullPolicy": "Never"},
            "objectStore": {"url": url, "identity": identity, "caSecret": "minio"},
            "dnsCacheSeconds": 5,
            "secrets": {"stepSeconds": 0},
            "spread": {"safekeepersOnSeparateNodes": False},
            **dict.fromkeys(PARTS, {"resources": small}),
            "compute": {"resources": {**small, "limits": {"memory": "1Gi"}}},
        }

    def helm(self, command: str, *flags: str) -> str:
        file = self.cluster.state / "values.json"
        file.write_text(json.dumps(self.values))
        return self.cluster.run(
            "helm", command, "flint", CHART, "-f", file, "--timeout=15m", *flags
        )

    def pods(self, part: str = "") -> dict[str, Any]:
        selector = f"app.kubernetes.io/component in ({part or ','.join(PARTS)})"
        return {it["metadata"]["name"]: it for it in self.cluster.items("pods", "-l", selector)}

    def uids(self) -> dict[str, str]:
        return {name: pod["metadata"]["uid"] for name, pod in self.pods().items()}

    def secret(self, name: str) -> dict[str, str]:
        found = json.loads(self.cluster.kubectl("get", "secret", f"flint-{name}", "-o", "json"))
        return {key: base64.b64decode(it).decode() for key, it in found["data"].items()}

    def inside(self, pod: str, *command: object) -> str:
        return self.cluster.kubectl("exec", pod, "-c", pod.split("-")[1], "--", *command)

    def flint(self, *arguments: object) -> Any:
        return json.loads(self.inside("flint-controller-0", "flint", "--json", *arguments))

    def nodes(self) -> dict[str, Any]:
        return {it["name"]: it for it in self.flint("node", "list")}

    def endpoint(self, role: str, tenant: str = "default") -> Any:
        all = self.flint("--tenant", tenant, "endpoint", "list")
        return next(it for it in all if it["role"] == role)

    def branch(self, *flags: str, tenant: str = "default") -> Routed:
        """The test has no access to the cluster's DNS, so it is told the Service's address."""
        url = self.flint("--tenant", tenant, "branch", "url", "main", *flags)["url"]
        address = self.cluster.kubectl("get", "service/flint-sql", "-o=jsonpath={.spec.clusterIP}")
        return Routed(make_conninfo(url, hostaddr=address))

    def restarts(self) -> dict[str, int]:
        statuses = {name: it["status"]["containerStatuses"] for name, it in self.pods().items()}
        return {name: sum(it["restartCount"] for it in all) for name, all in statuses.items()}

    def processes(self, pod: str) -> list[int]:
        """The process ids on this machine of a pod's main container."""
        statuses = self.pods()[pod]["status"]["containerStatuses"]
        [container] = [it["containerID"].split("/")[-1] for it in statuses if it["name"] != "token"]
        [group] = Path("/sys/fs/cgroup/pids").glob(f"**/{container}")
        return sorted(map(int, (group / "cgroup.procs").read_text().split()))

    def fetch(self, pod: str, path: str, token: str, authority: str, name: str = "") -> str:
        """`authority` is a key of the clients' Secret, and `name` one in the certificate."""
        found = self.pods()[pod]
        ports = {it["name"]: it["containerPort"] for it in found["spec"]["containers"][0]["ports"]}
        context = ssl.create_default_context(cadata=self.secret("client")[authority])
        context.check_hostname = bool(name)
        with contextlib.closing(HTTPConnection(found["status"]["podIP"], ports["http"])) as http:
            http.connect()
            http.sock = context.wrap_socket(http.sock, server_hostname=name or None)
            http.request("GET", path, headers={"Authorization": f"Bearer {token}"})
            answer = http.getresponse()
            if answer.status != 200:
                raise ConnectionError(f"{pod} answered {answer.status}")
            return answer.read().decode()

    def settle(self) -> None:
        """Waits until the pods, the nodes and the StatefulSets agree, and all of them serve."""

        def is_settled() -> bool:
            sets = [(it["metadata"]["name"], it["spec"]) for it in self.cluster.items("sts")]
            wanted = {f"{name}-{it}" for name, spec in sets for it in range(spec["replicas"])}
            pods = self.pods()
            if set(pods) != wanted or not all(map(is_ready, pods.values())):
                return False
            status = self.flint("status")
            # A router that has gone is listed for another minute.
            nodes = [it for it in status["services"] if it["ready"] or it["role"] != "router"]
            return (
                {it["name"] for it in nodes} == wanted
                and all(it["ready"] and not it.get("drain") for it in nodes)
                and {it["state"] for it in status["endpoints"]} == {"running"}
            )

        wait_until(is_settled, "the fleet to settle", 400, despite=(AssertionError,))


def is_ready(pod: Any) -> bool:
    conditions = {it["type"]: it["status"] for it in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


class History:
    """What would go with the pods: their logs, their addresses, and the order of their changes."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.file = cluster.state / "pods.log"
        self.logs = cluster.state / "pod-logs"

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        fields = ".metadata.name", ".metadata.uid", ".status.podIP", ".metadata.deletionTimestamp"
        fields_and_state = *fields, '.status.conditions[?(@.type=="Ready")].status'
        template = ",".join(f"{{{it}}}" for it in fields_and_state) + '{"\\n"}'
        command = ["kubectl", "get", "pods", "--watch", f"-o=jsonpath={template}"]
        self.logs.mkdir()
        done = threading.Event()

        def keep_logs() -> None:
            while not done.wait(0.5):
                with contextlib.suppress(OSError):
                    for log in (self.cluster.state / "pods").glob("*/*/*.log"):
                        kept = self.logs / "-".join(log.parts[-3:]).removeprefix("default_")
                        if not kept.exists():
                            os.link(log, kept)

        threading.Thread(target=keep_logs, daemon=True).start()
        with running(self.cluster, command, self.file.name):
            yield
        done.set()

    def changes(self) -> list[list[str]]:
        """Each has a pod's name, its uid, its address, when it was deleted, and its readiness."""
        return [line.split(",") for line in self.file.read_text().splitlines()]

    def parts_by_address(self) -> dict[str, str]:
        return {it[2]: it[0].split("-")[1] for it in self.changes() if it[2]}

    def log_files(self) -> list[Path]:
        return sorted(self.logs.iterdir())


class Writers:
    """Clients that insert rows one at a time, and connect again after any error."""

    _numbers = itertools.count()

    def __init__(self, release: Release) -> None:
        self.branches = {
            "plain": release.branch("--write"),
            "pooled": release.branch("--write", "--pooled"),
        }
        self.replicas = release.branch("--read", "--fresh")
        self.acknowledged: dict[str, list[int]] = {kind: [] for kind in self.branches}
        self.errors: dict[str, list[str]] = {kind: [] for kind in self.branches}
        self.done = threading.Event()

    def _write(self, kind: str) -> None:
        while not self.done.wait(0.05):
            try:
                with self.branches[kind].connect(connect_timeout=30) as session:
                    while not self.done.wait(0.02):
                        number = next(self._numbers)
                        session.execute("insert into written values (%s)", [number])
                        self.acknowledged[kind].append(number)
            except psycopg.Error as error:
                self.errors[kind].append(re.sub(r"\s+", " ", str(error)))

    def await_progress(self) -> None:
        for kind, rows in self.acknowledged.items():
            goal = len(rows) + 10
            wait_until(lambda: len(rows) > goal, f"{kind} writes", 120)  # noqa: B023

    @contextlib.contextmanager
    def writing(self) -> Iterator["Writers"]:
        """At the end, the primary and a replica must have every row that was acknowledged."""
        self.branches["plain"].sql("create table if not exists written (number int primary key)")
        threads = [
            threading.Thread(target=self._write, args=[kind], daemon=True) for kind in self.branches
        ]
        for thread in threads:
            thread.start()
        try:
            self.await_progress()
            yield self
            self.await_progress()
        finally:
            self.done.set()
        for thread in threads:
            thread.join()
        for server in self.branches["plain"], self.replicas:
            rows = {number for (number,) in server.sql("table written")}
            assert not set(itertools.chain(*self.acknowledged.values())) - rows

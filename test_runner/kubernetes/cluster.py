"""A real Kubernetes of one node, and MinIO, which takes the cluster's tokens as identities."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fixtures.hosts import Namespace
from fixtures.images import output
from fixtures.paths import DIST, ROOT
from fixtures.wait import wait_until

ADDRESS = "10.88.0.1"
S3 = f"https://{ADDRESS}:9000"
_CONTROLLERS = [
    "cpu",
    "cpuacct",
    "cpuset",
    "memory",
    "devices",
    "freezer",
    "blkio",
    "pids",
    "systemd",
]
_VOLUMES = 60


class Cluster:
    def __init__(self, state: Path, programs: Path) -> None:
        self.state = state
        self.environment = {
            "PATH": f"{programs}/bin:{DIST}/bin:{os.environ['PATH']}:/usr/sbin",
            "HOME": str(state),
            "KUBECONFIG": str(state / "kubeconfig"),
        }
        self.role_arn, self.minio = "", 0
        self.s3_root = {
            "AWS_ACCESS_KEY_ID": "root",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "SSL_CERT_FILE": str(state / "minio/tls/ca.crt"),
        }

    def run(self, *command: object, **options: Any) -> str:
        return output(*command, env=self.environment, **options)

    def kubectl(self, *arguments: object, **options: Any) -> str:
        return self.run("kubectl", *arguments, **options)

    def items(self, *arguments: object) -> list[Any]:
        return list(json.loads(self.kubectl("get", *arguments, "-o", "json"))["items"])

    def create(self, *objects: Any) -> None:
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("create", "-f", "-", input=text)

    def load_image(self, source: str, *names: str) -> None:
        ctr = f"ctr -a {self.state}/containerd.sock -n k8s.io images"
        before = set(self.run(*ctr.split(), "ls", "-q").split())
        self.run(
            "bash", "-o", "pipefail", "-c", f"docker save {source} | {ctr} import --no-unpack -"
        )
        loaded = set(self.run(*ctr.split(), "ls", "-q").split()) - before
        self.run(*ctr.split(), "tag", next(it for it in loaded if it.endswith(source)), *names)

    def add_volumes(self) -> None:
        """Each is used once."""
        volumes = []
        node = {"key": "kubernetes.io/hostname", "operator": "Exists"}
        for number in range(_VOLUMES):
            folder = self.state / f"volumes/{number}"
            folder.mkdir(parents=True)
            spec = {
                "capacity": {"storage": "1Ti"},
                "accessModes": ["ReadWriteOnce"],
                "local": {"path": str(folder)},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [node]}]}},
            }
            kind = {"apiVersion": "v1", "kind": "PersistentVolume"}
            volumes.append({**kind, "metadata": {"name": f"volume-{number}"}, "spec": spec})
        self.create(*volumes)

    def connections(self) -> set[tuple[str, str, int]]:
        """The source, the destination and the port of each connection that pods have made."""
        listing = self.run("nft", "-n", "list", "set", "ip", "seen", "connections")
        found = re.findall(r"([\d.]+) \. ([\d.]+) \. (\d+)", listing)
        return {(source, target, int(port)) for source, target, port in found}


@contextlib.contextmanager
def _own_cgroups() -> Iterator[list[Path]]:
    """The kubelet makes its groups below these, so all can be removed afterwards."""
    name, groups = f"flint-test-{secrets.token_hex(4)}", []
    own = Path("/proc/self/cgroup").read_text()
    for controller in _CONTROLLERS:
        found = re.search(rf"^\d+:(?:name=)?{controller}:(.*)$", own, re.M)
        assert found, f"this test needs cgroup v1, with a hierarchy for {controller} alone"
        groups.append(Path(f"/sys/fs/cgroup/{controller}{found[1]}") / name)
        groups[-1].mkdir()
        for file in ("cpuset.cpus", "cpuset.mems") if controller == "cpuset" else ():
            (groups[-1] / file).write_text((groups[-1].parent / file).read_text())

    def remove() -> bool:
        for group in groups:
            for folder, _, _ in os.walk(group, topdown=False):
                os.rmdir(folder)
        return True

    try:
        yield groups
    finally:
        wait_until(remove, "the cluster's processes to end", despite=(OSError,))


@contextlib.contextmanager
def running(cluster: Cluster, command: list[Any], log: str, **variables: str) -> Iterator[int]:
    with (
        (cluster.state / log).open("w") as file,
        subprocess.Popen(
            command, env=cluster.environment | variables, stdout=file, stderr=file
        ) as process,
    ):
        try:
            yield process.pid
        finally:
            process.kill()


@contextlib.contextmanager
def _minio(cluster: Cluster) -> Iterator[None]:
    certificates, data = cluster.state / "minio/tls", cluster.state / "minio/data"
    cluster.run("flint", "certificate", certificates, "--host", ADDRESS)
    shutil.copy(certificates / "tls.crt", certificates / "public.crt")
    shutil.copy(certificates / "tls.key", certificates / "private.key")
    (certificates / "CAs").mkdir()
    shutil.copy(cluster.state / "tls/ca.crt", certificates / "CAs")
    (data / "flint").mkdir(parents=True)
    cluster.kubectl(
        *("create", "clusterrolebinding", "discovery", "--group=system:unauthenticated"),
        "--clusterrole=system:service-account-issuer-discovery",
    )
    discovery = f"https://{ADDRESS}:6443/.well-known/openid-configuration"
    with running(
        cluster,
        ["minio", "server", f"--address={ADDRESS}:9000", f"--certs-dir={certificates}", data],
        "minio.log",
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
        MINIO_ROOT_USER=cluster.s3_root["AWS_ACCESS_KEY_ID"],
        MINIO_ROOT_PASSWORD=cluster.s3_root["AWS_SECRET_ACCESS_KEY"],
        MINIO_IDENTITY_OPENID_CONFIG_URL=discovery,
        MINIO_IDENTITY_OPENID_CLIENT_ID="minio",
        MINIO_IDENTITY_OPENID_ROLE_POLICY="readwrite",
    ) as cluster.minio:
        log = cluster.state / "minio.log"
        cluster.role_arn = wait_until(lambda: re.search(r"arn:\S+", log.read_text()), "MinIO")[0]
        cluster.kubectl(
            "create", "secret", "generic", "minio", f"--from-file={certificates}/ca.crt"
        )
        yield


@contextlib.contextmanager
def _pause_image(state: Path) -> Iterator[str]:
    name = f"flint-test-pause:{secrets.token_hex(4)}"
    output("tar", "cf", state / "pause.tar", "-C", "/usr/bin", "catatonit")
    output("docker", "import", "-c", 'ENTRYPOINT ["/catatonit", "-P"]', state / "pause.tar", name)
    yield name
    output("docker", "image", "rm", name)


@contextlib.contextmanager
def new_cluster(state: Path) -> Iterator[Cluster]:
    """Moves the test into the node's network, from which it reaches pods and Services."""
    programs = Path(output(ROOT / "scripts/kubernetes", "cluster"))
    cluster = Cluster(state, programs)
    with contextlib.ExitStack() as stack:
        groups = stack.enter_context(_own_cgroups())
        enter = "".join(f"echo $$ >{group}/cgroup.procs; " for group in groups)
        namespaces = "--pid --fork --kill-child --mount-proc --net --mount --uts --ipc --cgroup"
        script = f'{enter} exec unshare {namespaces} "$@"'
        command = ["sh", "-c", script, "-", Path(__file__).with_name("node.sh"), state, programs]
        pid = stack.enter_context(running(cluster, command, "node.log"))
        wait_until((state / "started").exists, f"the API server; see {state}/node.log", 300)
        network = stack.enter_context(contextlib.closing(Namespace(pid)))
        stack.enter_context(network.entered())
        with _pause_image(state) as pause:
            cluster.load_image(pause, "localhost/pause:test")
        stack.enter_context(_minio(cluster))
        wait_until(lambda: cluster.items("nodes"), "the kubelet", 300)
        cluster.kubectl("wait", "node/node", "--for=condition=Ready", "--timeout=300s")
        cluster.add_volumes()
        yield cluster

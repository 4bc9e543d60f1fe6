"""Passwords and keys: what opens one branch or one host opens nothing else."""

import base64
import itertools
import os
import re
import shutil
import signal
import socket
import ssl
import struct
import subprocess
from pathlib import Path

import psycopg
import pytest

from fixtures.paths import BIN, PATCHED_PG
from fixtures.processes import arguments, children, failure_of, processes_in, send_signal
from fixtures.wait import wait_until

KEY_KINDS = {
    "rsa": ["rsa:2048"],
    "p256": ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"],
    "p384": ["ec", "-pkeyopt", "ec_paramgen_curve:P-384"],
    "p521": ["ec", "-pkeyopt", "ec_paramgen_curve:P-521"],
    "ed25519": ["ed25519"],
}


def give_own_password(endpoint, verifier):
    """Changes a running compute's spec, as the controller does."""
    path = f"/v1/computes/default/{endpoint.name}"
    _, before = endpoint.flint.http("agent-1", "GET", path)
    spec = {**before["spec"], "own_password": verifier}
    status, after = endpoint.flint.http("agent-1", "PUT", path, spec)
    assert status == 200 and after["pid"] == before["pid"], after


def assert_refused(server, cause="password authentication failed", **login):
    with pytest.raises(psycopg.OperationalError, match=cause):
        server.connect(**login)


def test_own_password_takes_the_place_of_the_catalogs(cluster):
    cluster.allow_log("password authentication failed", "flint_own_password", "MD5")
    primary, replica = cluster.primary, cluster.start("replica")
    file = replica.dir / "flint_own_password"
    with primary.connect() as session:
        first, second = (
            session.pgconn.encrypt_password(it, b"postgres", b"scram-sha-256").decode()
            for it in (b"first", b"second")
        )
        session.execute("create role app login password 'app'")
        replica.catch_up(primary)
        cluster.kill("controller")

        give_own_password(replica, first)
        assert_refused(replica)
        assert_refused(primary, password="first")
        assert replica.value("select 1", password="first") == 1
        assert replica.value("select 1", user="app", password="app") == 1

        give_own_password(replica, second)
        assert_refused(replica, password="first")
        session.execute("set password_encryption = md5")
        for change in (
            "null",
            "'parent' valid until '2000-01-01'",
            "'parent' valid until 'infinity'",
        ):
            session.execute(f"alter role postgres password {change}")
            [(lsn,)] = session.execute("select pg_current_wal_lsn()::text")
            assert replica.value(f"select flint_wait_for_lsn('{lsn}')", password="second")
            assert_refused(replica, password="parent")

    file.unlink()
    for password in "parent", "second":
        assert_refused(replica, "could not open file", password=password)
    file.mkdir()
    assert_refused(replica, "could not read file", password="parent")
    file.rmdir()

    give_own_password(replica, None)
    assert_refused(replica, password="second")
    assert replica.value("select 1", password="parent") == 1


def openssl(*args):
    command = ["openssl", *map(str, args)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def issue(folder, kind, issuer=None, *extensions):
    """Writes tls.key, and a tls.crt that ends with the issuer's chain."""
    folder.mkdir(parents=True, exist_ok=True)
    flags = ["-CA", issuer / "tls.crt", "-CAkey", issuer / "tls.key"] if issuer else []
    flags += [word for extension in extensions for word in ("-addext", extension)]
    flags += ["-subj", f"/CN={folder.name}", "-keyout", folder / "tls.key"]
    text = openssl("req", "-x509", "-nodes", *flags, "-newkey", *KEY_KINDS[kind])
    (folder / "tls.crt").write_text(text + ((issuer / "tls.crt").read_text() if issuer else ""))
    return folder


class OperatorsCertificate:
    """The certificate for SQL, from an intermediate authority that clients do not know."""

    def __init__(self, flint, kind):
        self.folder = flint.dir / "tls/sql"
        root = issue(flint.dir.parent / "root", "p256")
        self.issuer = issue(flint.dir.parent / "intermediate", "p256", root)
        self.root = root / "tls.crt"
        self.login = dict(sslmode="verify-full", sslrootcert=self.root, channel_binding="require")
        self.renew(kind)

    def renew(self, kind):
        extensions = "subjectAltName=IP:127.0.0.1", "basicConstraints=CA:false"
        issue(self.folder, kind, self.issuer, *extensions)

    def assert_works(self, server):
        version = "select version from pg_stat_ssl where pid = pg_backend_pid()"
        assert server.value(version, **self.login) == "TLSv1.3"
        assert server.value(version, **self.login, sslnegotiation="direct") == "TLSv1.3"
        assert server.value(version, **self.login, ssl_max_protocol_version="TLSv1.2") == "TLSv1.2"

    def shake_hands(self, server, *flags):
        flags += ("-starttls", "postgres", "-verify_return_error", "-CAfile", self.root)
        return openssl("s_client", "-connect", f"127.0.0.1:{server.port}", "-tls1_2", *flags)


def signers(cluster):
    return [pid for pid, line in processes_in(cluster.dir).items() if " signer " in line]


def memory_of(pid):
    """Yields the parts of a process's memory that it can write and does not share."""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if found := re.match(r"(\w+)-(\w+) rw-p", line):
                start, end = (int(it, 16) for it in found.groups())
                yield os.pread(memory.fileno(), end - start, start)


def test_no_process_of_a_compute_has_the_key_for_sql(flint):
    certificate = OperatorsCertificate(flint, "rsa")
    key, chain = (certificate.folder / name for name in ("tls.key", "tls.crt"))
    # Some operators keep the key and the chain in one file.
    chain.write_text(key.read_text() + chain.read_text())
    primary = flint.up("--tls").primary
    certificate.assert_works(primary)

    parts = openssl("pkey", "-in", key, "-text", "-noout")
    prime = bytes.fromhex(re.sub(r"[\s:]", "", parts.split("prime1:")[1].split("prime2")[0]))[-32:]
    line = key.read_text().splitlines()[-3].encode()
    traces = [prime, prime[::-1], line, base64.b64decode(line)]

    def has_key(contents):
        return any(trace in part for part in contents for trace in traces)

    assert not has_key(it.read_bytes() for it in primary.dir.rglob("*") if it.is_file())
    with primary.connect():
        [backend] = [it for it in children(primary.pid) if "127.0.0.1(" in arguments(it)]
        assert not has_key(memory_of(backend)) and not has_key(memory_of(primary.pid))
    [signer] = signers(flint)
    assert has_key(memory_of(signer))

    assert "Peer signing digest: SHA384" in certificate.shake_hands(
        primary, "-sigalgs", "RSA+SHA384"
    )
    # This key exchange would have the key decrypt.
    with pytest.raises(AssertionError, match="alert"):
        certificate.shake_hands(primary, "-cipher", "AES128-GCM-SHA256")
    wait_until(lambda: "could not accept SSL connection" in primary.log(), "the server's refusal")

    def ask_signer(scheme, message):
        folder, [path] = os.open(primary.dir, os.O_PATH), primary.dir.glob("flint_signer_*")
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(f"/proc/self/fd/{folder}/{path.name}")
            os.close(folder)
            client.sendall(struct.pack("!H", scheme) + message)
            client.shutdown(socket.SHUT_WR)
            return client.recv(2048)

    handshake = b" " * 64 + b"TLS 1.3, server CertificateVerify\0" + bytes(32)
    reply = ask_signer(0x0804, handshake)
    assert (reply[0], len(reply)) == (0, 1 + 256)
    for message in b"", bytes(32), handshake.replace(b"server", b"client"):
        assert b"not a server's part" in ask_signer(0x0804, message)
    assert b"at most 256 bytes" in ask_signer(0x0804, bytes(300))
    assert b"cannot be used with signature scheme 0x0201" in ask_signer(0x0201, handshake)
    certificate.assert_works(primary)


def test_signer_outlives_the_agent_is_replaced_and_ends_with_its_compute(flint):
    certificate = OperatorsCertificate(flint, "p256")
    primary = flint.up("--tls").primary
    [signer], postmaster = signers(flint), primary.pid

    with flint.restarted("agent-1"):
        loaded = primary.value("select pg_conf_load_time() from pg_reload_conf()")
        wait_until(lambda: primary.value("select pg_conf_load_time()") > loaded, "the reload")
        certificate.assert_works(primary)
    flint.up()
    assert signers(flint) == [signer]

    # OpenSSL takes its time between the key and the certificate.
    flint.allow_log("default/primary lost the process for its TLS key", "keeping what it read")
    for kind in "p384", "p521", "ed25519":
        older = set(signers(flint))
        certificate.renew(kind)
        own = openssl("x509", "-in", certificate.folder / "tls.crt")
        wait_until(lambda it=own: it in certificate.shake_hands(primary), "the new certificate")
        certificate.assert_works(primary)
    [signer] = set(signers(flint)) - older
    send_signal(signer, signal.SIGKILL)
    wait_until(lambda: "lost the" in flint.service_log("agent-1"), "another")
    certificate.assert_works(primary)
    assert primary.pid == postmaster and "SSL configuration was not reloaded" not in primary.log()

    primary.stop()
    wait_until(lambda: not signers(flint), "the signers to end")
    (certificate.folder / "tls.key").write_text((certificate.issuer / "tls.key").read_text())
    wait_until(lambda: "cannot use" in flint.service_log("agent-1"), "the warning")
    certificate.assert_works(primary.start())


def test_agents_have_no_secret_of_the_other_services(flint, work_dir):
    services = flint.dir / "tls/services"
    agents = services / "agent"
    # An earlier release made the services' folder without anything for the agents.
    flint.up("--tls").down()
    shutil.rmtree(agents)
    (services / "agent-ca.crt").unlink()
    shutil.copytree(services, work_dir / "old")
    store = f"{flint.dir}/objects"
    secrets = dict(AWS_SECRET_ACCESS_KEY="a", PGPASSWORD="b", FLINT_OBJECT_STORE=store)
    flint.popen["env"] = {**os.environ, **secrets}
    flint.configure(log="info,openraft=off").up()
    assert flint.primary.value("select 1") == 1
    assert (services / "tls.key").read_text() == (work_dir / "old/tls.key").read_text()

    def variables(role):
        text = Path(f"/proc/{flint.process(role)['pid']}/environ").read_text()
        return {entry.split("=")[0] for entry in text.split("\0")}

    assert variables("agent") & {*secrets, "FLINT_LOG"} == {"FLINT_LOG"}
    assert variables("safekeeper") >= {*secrets, "FLINT_LOG"}

    def shake_hands(service, authority, name):
        context = ssl.create_default_context(cafile=services / authority)
        context.check_hostname = name is not None
        with socket.create_connection(("127.0.0.1", flint.ports(service)["http"])) as connection:
            context.wrap_socket(connection, server_hostname=name).close()

    shake_hands("agent-1", "agent-ca.crt", "flint-agent")
    # A replica checks no name, so the agents' certificate must fail that way too.
    shake_hands("safekeeper-1", "ca.crt", None)
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands("agent-1", "ca.crt", None)
    for service, folder in itertools.product(["agent-1", "safekeeper-1"], [services, agents]):
        flint.run("health", flint.address(service), "--tls", folder)

    def refusal(role, *flags):
        own = [
            f"--dir={work_dir}/{role}",
            f"--token-file={work_dir}/token",
            f"--pg-dir={PATCHED_PG}",
        ]
        return failure_of([str(BIN / f"flint-{role}"), *own, "--listen-http=127.0.0.1:0", *flags])

    old = work_dir / "old"
    assert "run `flint certificate` on the services' folder" in refusal("agent", f"--tls={old}")
    assert "`flint certificate" in flint.error("health", flint.address("agent-1"), "--tls", old)
    flint.run("certificate", old)
    assert "has a certificate already" in flint.error("certificate", old)
    assert "has a certificate already" in flint.error("certificate", flint.dir / "tls/api")
    assert "certificate" in flint.error("health", flint.address("agent-1"), "--tls", old)
    storage = f"--object-store={work_dir}/objects", "--listen-pages=127.0.0.1:0"
    assert "would refuse" in refusal("pageserver", f"--tls={old}/agent", *storage)
    for flag in "--tls", "--sql-tls":
        shared = refusal("agent", f"{flag}={old}/agent", f"--sandbox-share={old}")
        assert re.search("tls.key is in .*, which every compute sees", shared)

    # The operator's own authority must not sign for both.
    both = issue(work_dir / "authority", "p256")
    extensions = "subjectAltName=DNS:flint-agent", "basicConstraints=CA:false"
    own = issue(work_dir / "own", "p256", both, *extensions)
    for name in "ca.crt", "agent-ca.crt":
        shutil.copy(both / "tls.crt", own / name)
    assert "is from the services' authority" in refusal("agent", f"--tls={own}")

"""Logins that a real LDAP server or a real Kerberos decides, from inside a sandbox."""

import os
import signal
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest

from fixtures.images import output
from fixtures.paths import PATCHED_PG, ROOT
from fixtures.ports import free_port
from fixtures.processes import Child
from fixtures.wait import wait_until

SLAPD_CONF = """
database ldif
directory {folder}
suffix cn=people
rootdn cn=alice,cn=people
rootpw wonderland
"""
KRB5_CONF = """
[libdefaults]
    default_realm = EXAMPLE.COM
    dns_canonicalize_hostname = false
    qualify_shortname = ""
[realms]
    EXAMPLE.COM = {{
        kdc = 127.0.0.1:{port}
        kdc_listen = 127.0.0.1:{port}
        kdc_tcp_listen = 127.0.0.1:{port}
        database_name = {folder}/principals
        key_stash_file = {folder}/stash
    }}
[dbmodules]
    db_module_dir = {libraries}/krb5/plugins/kdb
"""


class Directory(Child):
    """Runs the programs of Debian's unpacked packages, one of them as a server on `port`."""

    def __init__(self, folder):
        self.folder, self.log, self.port = folder, folder / "server.log", free_port()
        root = Path(output(ROOT / "scripts/directory-servers"))
        [self.libraries] = root.glob("usr/lib/*-linux-gnu")
        self.environment = {
            "PATH": f"{root}/usr/sbin:{root}/usr/bin:{PATCHED_PG}/bin:{os.defpath}",
            "LD_LIBRARY_PATH": str(self.libraries),
            "KRB5_CONFIG": f"{folder}/krb5.conf",
            "KRB5_KDC_PROFILE": f"{folder}/krb5.conf",
            "KRB5CCNAME": f"{folder}/tickets",
        }

    def run(self, *command, **options):
        return output(*command, env=self.environment, **options)

    def serve(self, *command):
        self.spawn(command, env=self.environment)

        def connect():
            self.assert_running()
            return socket.create_connection(("127.0.0.1", self.port))

        wait_until(connect, "the server to listen", despite=(OSError,)).close()


@pytest.fixture
def directory(work_dir):
    (work_dir / "directory").mkdir()
    directory = Directory(work_dir / "directory")
    yield directory
    directory.end(signal.SIGTERM)


def servers(cluster, rule):
    """Gives alice the rule, and returns every way to the branch."""
    cluster.primary.sql("create role alice login password 'local'")
    cluster.run("tenant", "set", "default", f"--host-rule=user=alice,{rule}", "--host-rule=all")
    routed = [cluster.routed("--write"), cluster.routed("--write", "--pooled")]
    return [cluster.primary, cluster.start("replica"), *routed]


def test_ldap_decides_a_login(cluster, directory):
    (conf := directory.folder / "slapd.conf").write_text(SLAPD_CONF.format(folder=directory.folder))
    url = f"ldap://127.0.0.1:{directory.port}"
    directory.serve("slapd", "-d0", "-f", conf, "-h", url)
    cluster.allow_log("LDAP authentication failed")
    ways = servers(cluster, f"ldap={url}/cn=*,cn=people")
    with pytest.raises(psycopg.OperationalError, match="LDAP authentication failed"):
        ways[0].connect(user="alice", password="wonderland")
    cluster.allow_loopback()
    for server in ways:
        assert server.value("select user", user="alice", password="wonderland") == "alice"
        # The second is as long as a large Kerberos ticket, which uses the same kind of message.
        for wrong in "local", "x" * 60_000:
            with pytest.raises(psycopg.OperationalError, match="LDAP authentication failed"):
                server.connect(user="alice", password=wrong)


def test_kerberos_decides_a_login(cluster, directory, shared):
    (directory.folder / "krb5.conf").write_text(KRB5_CONF.format(**vars(directory)))
    directory.run("kdb5_util", "create", "-s", "-P", "master")
    for name in "alice", "bob", "postgres/127.0.0.1":
        directory.run("kadmin.local", "addprinc", "-pw", "secret", name)
    directory.run("kadmin.local", "ktadd", "-k", keytab := shared / "keytab", "postgres/127.0.0.1")
    keytab.chmod(0o644)
    directory.serve("krb5kdc", "-n")
    cluster.run("branch", "set", "main", "-c", f"krb_server_keyfile={keytab}")
    cluster.allow_log("GSSAPI authentication failed")

    for server in servers(cluster, "gss=EXAMPLE.COM"):
        url = server.url.replace(f"postgres:{urlsplit(server.url).password}@", "alice@")
        login = "psql", url, "-Atc", "select user"
        directory.run("kinit", "alice", input="secret")
        assert directory.run(*login) == "alice"
        directory.run("kinit", "bob", input="secret")
        done = subprocess.run(login, env=directory.environment, capture_output=True, text=True)
        assert "GSSAPI authentication failed" in done.stderr


def test_a_rule_that_postgres_would_refuse_is_not_taken(cluster):
    for rule, complaint in [
        ("ldap=ldap.example.com", "is not like"),
        ("ldap=ldap://host/dc=example", "is not like"),
        ("ldap=ldap://host:0/cn=*", "is not like"),
        ('ldap=ldap://host/cn=*" trust', "is not like"),
        ("gss=TWO WORDS", "is not a Kerberos realm"),
        ("reject,gss=EXAMPLE.COM", "only one of"),
    ]:
        assert complaint in cluster.error("tenant", "set", "default", f"--host-rule={rule}")
    rules = [
        "--host-rule=user=a,ldap=ldaps://host/*@example.com",
        r"--host-rule=user=b,ldap=ldap://h/D\*",
    ]
    cluster.run("tenant", "set", "default", *rules, "--host-rule=all")
    parsed = "select count(*) from pg_hba_file_rules where auth_method = 'ldap' and error is null"
    assert cluster.primary.restart().value(parsed) == 2

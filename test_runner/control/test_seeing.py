"""Metrics, logs and the command's output."""

import json
import subprocess
from functools import partial

from fixtures.wait import wait_until


def test_every_service_has_metrics_and_json_logs(flint):
    cluster = flint.configure(log_format="json").up()
    cluster.start("replica").sql("select count(*) from pg_proc")
    token = cluster.run("token", "metrics").stdout.strip()

    def has(service, name):
        return any(it.name == name and it.value for it in cluster.metrics(service, token))

    for service, name in [
        ("controller", "flint_controller_endpoint_up"),
        ("safekeeper-1", "flint_safekeeper_end_lsn"),
        ("pageserver-1", "flint_pageserver_request_seconds_count"),
        ("agent-1", "flint_compute_events_total"),
    ]:
        for wanted in name, "flint_ready", "flint_http_request_seconds_count":
            wait_until(partial(has, service, wanted), f"{wanted} on {service}")
        assert cluster.http(service, "GET", "/metrics", token="")[0] == 401
        lines = [json.loads(line) for line in cluster.service_log(service).splitlines()]
        assert lines and all({"timestamp", "level", "message"} <= line.keys() for line in lines)


def test_every_command_has_json(flint, work_dir):
    commands = ["up", "status", "restart", "logs primary"]
    commands += ["tenant create t", "tenant set t --history 2h", "tenant list", "tenant delete t"]
    commands += ["tenant list --deleted", "tenant undelete t", "tenant delete t", "tenant purge t"]
    commands += ["branch create b", "branch list", "branch url main --read", "branch replicas b 0"]
    commands += ["branch password main", "branch delete b"]
    commands += ["endpoint start r", "endpoint url r", "endpoint list", "endpoint promote r"]
    commands += ["endpoint stop r", "endpoint delete r", "node list"]
    commands += ["token create k --admin", "token list", "token delete k", "token metrics"]
    commands += [f"export {work_dir}/copy", f"certificate {work_dir}/tls", "down"]
    for command in commands:
        assert flint.json(*command.split()), command


def test_completion_offers_the_commands(flint):
    script = flint.run("completion", "bash").stdout
    ask = "COMP_WORDS=(flint branch rep); COMP_CWORD=2; _flint flint rep branch; "
    ask += 'echo "${COMPREPLY[@]}"'
    done = subprocess.run(["bash"], input=f"{script}\n{ask}", capture_output=True, text=True)
    assert done.stdout.split() == ["replicas"]

"""Reads the chart's NetworkPolicies, because the tests' cluster has nothing that enforces them."""

from typing import Any

_PART = "app.kubernetes.io/component"


def _matches(rules: list[Any], side: str, peer: str, port: int) -> bool:
    def has_port(rule: Any) -> bool:
        ports = [it for it in rule["ports"] if it["protocol"] == "TCP"]
        return any(it["port"] <= port <= it.get("endPort", it["port"]) for it in ports)

    def has_peer(rule: Any) -> bool:
        peers = rule.get(side)
        return not peers or peer in [it["podSelector"]["matchLabels"][_PART] for it in peers]

    return any(has_port(rule) and has_peer(rule) for rule in rules)


def allow(policies: list[Any], source: str, target: str, port: int) -> bool:
    """`source` and `target` are parts of the chart, or any other word for some other pod."""
    specs = {it["spec"]["podSelector"]["matchLabels"][_PART]: it["spec"] for it in policies}
    for own, kind, side, peer in (
        (source, "Egress", "to", target),
        (target, "Ingress", "from", source),
    ):
        spec = specs.get(own, {"policyTypes": []})
        if kind in spec["policyTypes"] and not _matches(spec[kind.lower()], side, peer, port):
            return False
    return True

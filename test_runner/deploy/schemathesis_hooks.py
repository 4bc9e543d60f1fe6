"""Steers schemathesis to things that exist, and keeps it from asking for too much."""

import os
from typing import Any

import schemathesis

KNOWN = {"tenant": ["default"], "branch": ["main", "b", "c"], "endpoint": ["primary", "e", "f"]}


@schemathesis.hook
def before_call(context: Any, case: Any, kwargs: Any) -> None:
    body = case.body if isinstance(case.body, dict) else {}
    # The controller calls the address that it is given.
    if case.path.startswith("/v1/nodes") and "address" in body:
        body["address"] = os.environ["AGENT_ADDRESS"]
    if type(body.get("count")) is int and 2 < body["count"] <= 64:
        body["count"] = 2

    ends_tenant = (case.method.upper(), case.path) == ("DELETE", "/v1/tenants/{tenant}")
    for name, given in (case.path_parameters or {}).items():
        number = sum(str(given).encode(errors="replace"))
        if name in KNOWN and str(given).isascii() and str(given).isalnum() and not ends_tenant:
            case.path_parameters[name] = KNOWN[name][number % len(KNOWN[name])]

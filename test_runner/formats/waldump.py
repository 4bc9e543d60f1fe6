"""Runs both WAL dumpers, and puts what they print in one shape."""

import json
import re
import subprocess
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from fixtures.paths import BIN, stock_pg
from fixtures.wait import parse_lsn

Record = dict[str, Any]

_STOCK_RECORD = re.compile(
    r"rmgr: (\S+) +len \(rec/tot\): +\d+/ *(\d+), tx: +(\d+), lsn: (\S+), prev (\S+), "
    r"desc: (UNKNOWN \(\w+\)|\S+) (.*)",
    re.DOTALL,
)
_STOCK_BLOCK = re.compile(
    r", blkref #(\d+): rel (\S+)(?: fork (\w+))? blk (\d+)( FPW(?: for WAL verification)?)?"
)
_IMAGES = {"": None, " FPW": "apply", " FPW for WAL verification": "verify"}


def flint_waldump(
    wal: Path, start: str, last: str, *args: object
) -> subprocess.CompletedProcess[str]:
    command = [BIN / "flint-waldump", wal, "--start", start, "--last", last, *args]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def parse_ours(output: str) -> list[Record]:
    records = [json.loads(line) for line in output.splitlines()]
    for record in records:
        for key in ["start", "end", "previous"]:
            record[key] = parse_lsn(record[key])
    return records


def stock_records(wal: Path, start: str, count: int) -> list[Record]:
    command = [str(stock_pg() / "bin/pg_waldump"), "-p", str(wal), "-s", start, "-n", str(count)]
    done = subprocess.run(command, capture_output=True, env={"TZ": "UTC"})
    assert done.returncode == 0, done.stderr
    records = []
    for text in re.split(r"\n(?=rmgr: |$)", done.stdout.decode("latin-1"))[:-1]:
        match = _STOCK_RECORD.match(text)
        assert match, text
        rmgr, length, xid, at, previous, name, rest = match.groups()
        blocks = [
            (int(number), rel, fork or "main", int(block), _IMAGES[image])
            for number, rel, fork, block, image in _STOCK_BLOCK.findall(rest)
        ]
        records.append(
            {"rmgr": rmgr, "name": name, "length": int(length), "xid": int(xid)}
            | {"start": parse_lsn(at), "previous": parse_lsn(previous), "blocks": blocks}
            | {"description": _STOCK_BLOCK.sub("", rest).strip()}
        )
    return records


def comparable_description(stock: Record) -> str:
    """pg_waldump's description without the parts that have no lasting effect."""
    text = stock["description"]
    if stock["rmgr"] == "Transaction":
        unkept = r"(commit |abort )?dropped stats|rels\(|inval msgs|relcache init|sync"
        text = re.sub(rf"; ({unkept})[^;]*|^gid \w+: ", "", text)
    return str(re.sub(r"(; )?(\b\d+ )?(sub)?xacts:", ";", text))


def describe(effect: Any) -> str:
    """What `comparable_description` must give for a record with this effect."""
    [(kind, it)] = effect.items()
    match kind:
        case "Checkpoint":
            return _checkpoint(it["checkpoint"]) + ("shutdown" if it["shutdown"] else "online")
        case "NextOid" | "FullPageWrites":
            return json.dumps(it)
        case "ParameterChange":
            return (
                "max_connections={max_connections} max_worker_processes={max_worker_processes} "
                "max_wal_senders={max_wal_senders} max_prepared_xacts={max_prepared_transactions} "
                "max_locks_per_xact={max_locks_per_transaction} ".format(**it)
                + f"wal_level={_WAL_LEVELS[it['wal_level']]} "
                + f"wal_log_hints={_on(it['wal_log_hints'])} "
                + f"track_commit_timestamp={_on(it['track_commit_timestamp'])}"
            )
        case "Commit" | "Abort" | "Prepare":
            text = f"{it['xid']}: " if it.get("prepared") else ""
            text += _time(it["time"]) + _list("; rels:", map(_path, it.get("dropped", [])))
            text += _list(";", it["subxids"])
            if origin := it["origin"]:
                text += f"; origin: node {origin['id']}, lsn {origin['lsn']}"
                text += f", at {_time(origin['time'])}"
            return text
        case "Assignment":
            return f"xtop {it['top']}: " + _list(";", it["subxids"])
        case "CreateFork":
            return _path(it["rel"]) + ("" if it["fork"] == "Main" else f"_{it['fork'].lower()}")
        case "Truncate":
            flags = it["main"] + 2 * it["vm"] + 4 * it["fsm"]
            return f"{_path(it['rel'])} to {it['blocks']} blocks flags {flags}"
        case "ZeroSlruPage":
            return f"{'page ' if it['slru'] == 'Xact' else ''}{it['page']}"
        case "CreateMultiXact":
            members = [f"{one['xid']} ({_STATUSES[one['status']]})" for one in it["members"]]
            return f"{it['id']} offset {it['offset']} nmembers {len(members)}:" + _list("", members)
        case "DropDatabase":
            return _list("dir", [f"{space}/{it['database']}" for space in it["tablespaces"]])
        case "CreateTablespace":
            return f'{it["tablespace"]} "{bytes(it["path"]).decode()}"'
        case "RelationMap":
            return f"database {it['database']} tablespace {it['tablespace']} size {len(it['file'])}"
        case "Locks":
            return " ".join("xid {xid} db {database} rel {relation}".format(**one) for one in it)
        case "RunningXacts":
            return (
                "nextXid {next_xid} latestCompletedXid {latest_completed_xid} "
                "oldestRunningXid {oldest_running_xid}".format(**it)
                + _list(";", it["xids"])
                + ("; subxid overflowed" if it["subxids_overflowed"] else "")
                + _list(";", it["subxids"])
            )
    return _TEMPLATES[kind].format(**it)


_WAL_LEVELS = ["minimal", "replica", "logical"]
_STATUSES = ["keysh", "sh", "fornokeyupd", "forupd", "nokeyupd", "upd"]
_TEMPLATES = {
    "TruncateXact": "page {page}; oldestXact {oldest_xid}",
    "TruncateCommitTs": "pageno {page}, oldestXid {oldest_xid}",
    "TruncateMultiXact": "offsets [{start}, {end}), members [{start_offset}, {end_offset})",
    "CreateDatabase": "create dir {tablespace}/{database}",
    "CopyDatabase": "copy dir {source_tablespace}/{source_database} to {tablespace}/{database}",
    "DropTablespace": "{tablespace}",
    "SetOrigin": "set {origin}; lsn {lsn}; force: {force:d}",
    "DropOrigin": "drop {origin}",
}


def _checkpoint(it: Record) -> str:
    return (
        "redo {redo}; tli {timeline}; prev tli {previous_timeline}; ".format(**it)
        + f"fpw {json.dumps(it['full_page_writes'])}; wal_level {_WAL_LEVELS[it['wal_level']]}; "
        + "xid {}:{}; ".format(*divmod(it["next_xid"], 1 << 32))
        + "oid {next_oid}; multi {next_multi}; offset {next_multi_offset}; "
        "oldest xid {oldest_xid} in DB {oldest_xid_database}; "
        "oldest multi {oldest_multi} in DB {oldest_multi_database}; "
        "oldest/newest commit timestamp xid: {oldest_commit_ts_xid}/{newest_commit_ts_xid}; "
        "oldest running xid {oldest_active_xid}; ".format(**it)
    )


def _on(setting: bool) -> str:
    return "on" if setting else "off"


def _list(label: str, items: Any) -> str:
    text = "".join(f" {item}" for item in items)
    return label + text if text else ""


def _time(microseconds: int) -> str:
    return f"{datetime(2000, 1, 1) + timedelta(microseconds=microseconds):%F %T.%f} UTC"


def _path(rel: Record) -> str:
    match rel["tablespace"]:
        case 1663:
            return "base/{database}/{relation}".format(**rel)
        case 1664:
            return "global/{relation}".format(**rel)
    return "pg_tblspc/{tablespace}/PG_18_202506291/{database}/{relation}".format(**rel)

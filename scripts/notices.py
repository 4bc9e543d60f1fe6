"""Prints the notices of the works that an install redistributes: notices.py DIST CACHE

Every text comes from the inputs of the build. A work for which none is found is an error.
"""

import hashlib
import html
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INTRODUCTION = """\
Flint redistributes the works below. Where a work offers a choice of licences, the text of each
is given. A text that several works share is printed once."""
NOTICE_FILE = re.compile(r"((un)?licen[cs]e|copying|copyright|notice)(?!.*(gpl|\.rs$|\.py$))", re.I)
# Some crates bundle a C project's whole tree. These folders of it are not compiled.
UNUSED_FOLDERS = {"contrib", "examples", "programs", "sqlcipher", "tests"}
GRANT = re.compile(r"Redistribution and use|Permission (to use|is)|Boost Software|Licensed under")
C_COMMENT = re.compile(r"/\*.*?\*/", re.S)


@dataclass
class Work:
    title: str
    facts: dict[str, str]
    # Each text, by the name of its file
    texts: dict[str, str]


def run(*command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(words, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def read(path: Path) -> str:
    return path.read_text(errors="replace")


def texts_in(folder: Path) -> dict[str, str]:
    files = (it.relative_to(folder) for it in sorted(folder.rglob("*")) if it.is_file())
    wanted = (it for it in files if NOTICE_FILE.match(it.name) and not UNUSED_FOLDERS & {*it.parts})
    return {str(it): read(folder / it) for it in wanted}


def rust_documents() -> Path:
    return Path(run("rustc", "--print", "sysroot").strip()) / "share/doc/rust"


def standard_texts(licences: str) -> dict[str, str]:
    """The standard texts of the licences in an SPDX expression, from the Rust toolchain."""
    names = re.findall(r"[\w.-]+", licences.replace("GPL-3.0-only", "GPL-3.0-or-later"))
    files = (rust_documents() / f"licenses/{name}.txt" for name in names)
    return {it.stem.removesuffix("-or-later"): read(it) for it in files if it.exists()}


def postgres() -> Work:
    source = Path(run("scripts/postgres", "pristine").strip())
    files = [source / "COPYRIGHT", *source.glob("src/**/COPYRIGHT")]
    texts = {str(it.relative_to(source)): read(it) for it in files}
    # Some files come from other projects, and have those projects' terms in a comment.
    for file in sorted(source.rglob("*.[ch]")):
        name = file.relative_to(source)
        if name.parts[1] not in ("test", "tools") and GRANT.search(text := read(file)):
            texts[str(name)] = "\n".join(it for it in C_COMMENT.findall(text) if GRANT.search(it))
    snowball = "src/backend/snowball/README"
    texts[snowball] = next(it for it in read(source / snowball).split("\n\n") if "BSD" in it)
    facts = {"Files": "pgsql/, with Flint's patches and modules"}
    return Work(f"PostgreSQL {source.name.removeprefix('source-')}", facts, texts)


def conda_records(libraries: list[Path], cache: Path) -> Iterator[tuple[Path, Path]]:
    """Installs RocksDB as scripts/rocksdb did. Gives the place with each package's record."""
    digest = hashlib.sha256(b"".join(it.read_bytes() for it in libraries)).hexdigest()[:16]
    built_with = Path(run("scripts/rocksdb").strip())
    place = cache / f"rocksdb-notices-{digest}"
    create = 'test -f "$1/complete" || { rm -rf "$1"; micromamba create -qy -p "$@" >&2; }'
    spec = f"rocksdb={built_with.name.split('-')[1]}=*default"
    run("flock", "-w3600", f"{place}.lock", "sh", "-c", create, "-", place, "-cconda-forge", spec)
    for library in libraries:
        if (place / "lib" / library.name).read_bytes() != library.read_bytes():
            sys.exit(
                f"error: conda-forge now has another {library.name} than the build; "
                f"delete {built_with}, and build again"
            )
    return ((place, it) for it in sorted(place.glob("conda-meta/*.json")))


def shipped_libraries(dist: Path, cache: Path) -> Iterator[Work]:
    """There are none if RocksDB was compiled from its crate, which then has its notices."""
    libraries = sorted(dist.glob("lib/*"))
    unclaimed = {f"lib/{it.name}" for it in libraries}
    for place, file in conda_records(libraries, cache) if libraries else ():
        record = json.loads(read(file))
        if not (own := unclaimed.intersection(record["files"])):
            continue
        unclaimed -= own
        # micromamba's cache, which has the licences, can be emptied at any time.
        info = place / "info" / record["name"]
        if not (place / "complete").exists():
            info.parent.mkdir(exist_ok=True)
            run("cp", "-rT", Path(record["extracted_package_dir"]) / "info", info)
        files = [*info.glob("licenses/**/*")]
        files += [place / it for it in record["files"] if it.startswith("share/licenses/")]
        texts = {it.name: read(it) for it in sorted(files) if it.is_file()}
        if "GPL-3.0" in record["license"]:
            texts |= standard_texts(record["license"].split()[0])
        about = json.loads(read(info / "about.json"))
        facts = {
            "Files": ", ".join(sorted(own)),
            "Licence": record["license"],
            "Source": about.get("dev_url") or about.get("home") or "",
            "Build": f"conda-forge's package {file.stem}",
        }
        yield Work(f"{record['name']} {record['version']}", facts, texts)
    if unclaimed:
        sys.exit(f"error: the origin of {', '.join(sorted(unclaimed))} is not known")
    if libraries:
        (place / "complete").touch()


def standard_library() -> Work:
    page = read(rust_documents() / "COPYRIGHT-library.html")
    text = html.unescape(re.sub(r"<head>.*?</head>|<[^>]*>", "", page, flags=re.S))
    text = re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m)^[ \t]+|[ \t]+$", "", text))
    texts = {"COPYRIGHT-library": text, **standard_texts("MIT OR Apache-2.0 AND Unicode-3.0")}
    return Work(f"The Rust standard library {run('rustc', '--version').split()[1]}", {}, texts)


def crates() -> Iterator[Work]:
    """Macros and build scripts run only during the build, so their crates are left out."""
    host = run("rustc", "--print", "host-tuple").strip()
    flags = ["--locked", "--workspace", "--edges=normal,no-proc-macro", "--prefix=none"]
    linked = {tuple(it.split()[:2]) for it in run("cargo", "tree", *flags).splitlines()}
    flags = ["--locked", "--format-version=1", f"--filter-platform={host}"]
    for crate in json.loads(run("cargo", "metadata", *flags))["packages"]:
        if crate["source"] and (crate["name"], f"v{crate['version']}") in linked:
            texts = texts_in(Path(crate["manifest_path"]).parent)
            # A crate from a workspace may have left its licence in the workspace's root.
            if all("/" in name for name in texts):
                texts |= standard_texts(crate["license"] or "")
            facts = {
                "Licence": crate["license"] or "",
                "Authors": ", ".join(crate["authors"]),
                "Source": crate["repository"] or "",
            }
            yield Work(f"The crate {crate['name']} {crate['version']}", facts, texts)


def console_libraries() -> Iterator[Work]:
    for file in sorted(Path(run("scripts/console-libraries").strip()).glob("*.copyright")):
        yield Work(f"The console's library {file.stem}", {}, {file.name: read(file)})


def main(dist: Path, cache: Path) -> None:
    works = [postgres(), *shipped_libraries(dist, cache), *console_libraries()]
    print(INTRODUCTION)
    printed: dict[str, str] = {}
    for work in [*works, standard_library(), *crates()]:
        if not any(text.strip() for text in work.texts.values()):
            sys.exit(f"error: no licence text was found for {work.title}")
        print(f"\n{'=' * 100}\n{work.title}")
        print("".join(f"{name}: {value}\n" for name, value in work.facts.items() if value), end="")
        for name, text in work.texts.items():
            own = f"{name} of {work.title}"
            first = printed.setdefault(" ".join(text.split()), own)
            body = text.strip("\n") if first == own else f"The same as {first}."
            print(f"\n--- {name} ---\n{body}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

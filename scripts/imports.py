"""Fails if a crate's modules import each other in a circle, or a controller layer looks down.

A module imports another when it names one of its items. A re-export is followed to the module
that defines the item. Folders are checked like files: two of them must not import each other.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]

ROOT = Path(__file__).resolve().parent.parent
CRATES = ("libs/*/src", "*/src", "compute/*/src", "control/src/*", "*/src/bin/*")
# Each of the controller's layers may import only those before it.
LAYERS = ("model", "store", "clients", "plan", "actuate", "ops", "loops", "api", "lead", "election")
# `plan` is pure, so it may not import the two layers of I/O before it either.
FORBIDDEN = {("plan", "store"), ("plan", "clients")}
IO_CRATES = re.compile(r"\b(flint_client|flint_host|flint_objects|rusqlite|tokio|std::fs)\b")
STRING = r"""\br(#*)".*?"\1|'\\?"'|"(?:\\.|[^"\\])*\""""
NOT_CODE = re.compile(rf"//[^\n]*|{STRING}|^#\[cfg\(test\)\]\nmod \w+ \{{.*?^\}}", re.M | re.S)
PATH = re.compile(r"(\bpub(?:\(\w+\))? use |\buse )([^;]+);|(?<![\w:])(\w+(?:::\w+)+)")


def expand(tree: str) -> Iterator[Module]:
    """The paths in a `use` tree such as `a::{b, c::{self, d}}`."""
    prefixes: list[Module] = [()]
    for words, mark in re.findall(r"([^{},]*)([{},]|$)", tree):
        path = tuple(re.findall(r"\w+|\*", words.split(" as ")[0]))
        if mark == "{":
            prefixes.append(prefixes[-1] + path)
        elif path:
            yield prefixes[-1] + path
        if mark == "}":
            prefixes.pop()


def sources(file: Path, module: Module = ()) -> Iterator[tuple[Module, str]]:
    code = NOT_CODE.sub("", file.read_text())
    yield module, code
    for name in re.findall(r"\bmod (?!tests;)(\w+);", code):
        folder = file.parent if file.stem in ("lib", "main", "mod") else file.with_suffix("")
        child = min(folder.glob(f"{name}.rs"), default=folder / name / "mod.rs")
        yield from sources(child, (*module, name))


def imports(root: Path) -> set[tuple[Module, Module]]:
    modules = dict(sources(root))
    uses: list[tuple[Module, Module]] = []
    exports: dict[Module, Module] = {}
    for module, code in modules.items():
        for keyword, tree, inline in PATH.findall(code):
            for path in expand(tree or inline):
                if keyword.startswith("pub"):
                    exports[(*module, path[-1])] = path
                # Only a parent's re-export of what its child defines is no import.
                if not keyword.startswith("pub") or path[0] in ("crate", "super"):
                    uses.append((module, path))

    def resolve(module: Module, path: Module) -> Module | None:
        if path[0] not in ("crate", "super", "self") and (*module, path[0]) not in modules:
            return None
        for word in path:
            if word in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[word]
            elif (*module, word) in modules:
                module = (*module, word)
            else:
                export = exports.get((*module, word))
                return resolve(module, export) if export else module
        return module

    found = ((module, resolve(module, path)) for module, path in uses)
    return {(module, it) for module, it in found if it is not None and it != module}


def faults(root: Path) -> Iterator[str]:
    edges = imports(root)
    for depth in (1, 2, 3):
        graph: graphlib.TopologicalSorter[Module] = graphlib.TopologicalSorter()
        for module, target in sorted(edges):
            if module[:depth] != target[:depth]:
                graph.add(target[:depth], module[:depth])
        try:
            graph.prepare()
        except graphlib.CycleError as error:
            yield "circle: " + " -> ".join("::".join(it) or "crate" for it in error.args[1])
    if root.parent.name == "controller":
        for module, code in sources(root):
            if module[:1] in (("model",), ("plan",)) and (found := IO_CRATES.search(code)):
                yield f"{'::'.join(module)} must do no I/O, and uses {found[0]}"
        for module, target in sorted(edge for edge in edges if edge[0]):
            pair = (module[0], target[0] if target else "crate")
            is_ordered = set(pair) <= set(LAYERS) and LAYERS.index(pair[0]) >= LAYERS.index(pair[1])
            if not is_ordered or pair in FORBIDDEN:
                yield f"{'::'.join(module)} may not import {pair[1]}"


if __name__ == "__main__":
    roots = [
        file for at in CRATES for name in ("lib", "main") for file in ROOT.glob(f"{at}/{name}.rs")
    ]
    all_faults = {f"{root.relative_to(ROOT)}: {fault}" for root in roots for fault in faults(root)}
    sys.exit("\n".join(sorted(all_faults)) or None)

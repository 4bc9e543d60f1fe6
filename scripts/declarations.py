"""Fails unless our headers have each of stock's declarations: declarations.py STOCK OURS

Macros, inline functions and constants are compiled into an extension, so abidiff cannot see them
in the server.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

TOKEN = re.compile(
    r"""(?P<comment> /\*.*?\*/ | //[^\n]* )
      | (?P<directive> ^[ \t]*\# (?: /\*.*?\*/ | \\\n | [^\n] )* )
      | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*' | \w+ | \S""",
    re.S | re.M | re.X,
)
# Fields that are in a struct's padding. A static assertion in the patch makes sure of that.
IN_PADDING = re.compile(r"bool standby_hints ; ")


def declarations(header: Path) -> Iterator[str]:
    """Gives each directive, declaration and function, without comments and layout."""
    words: list[str] = []
    depth = 0
    is_function = False
    for token in TOKEN.finditer(header.read_text()):
        word = token.group()
        if token["directive"]:
            yield " ".join(re.sub(r"/\*.*?\*/|\\\n", " ", word, flags=re.S).split())
        elif not token["comment"]:
            if word == "{" and depth == 0:
                is_function = words[-1:] == [")"]
            depth += (word == "{") - (word == "}")
            words.append(word)
            if depth == 0 and (word == ";" or (word == "}" and is_function)):
                yield " ".join(words)
                words = []
    yield " ".join(words)


def changes(stock: Path, ours: Path) -> Iterator[str]:
    for header in sorted(stock.rglob("*.h")):
        name = header.relative_to(stock)
        found = declarations(ours / name) if (ours / name).exists() else ()
        kept = {IN_PADDING.sub("", it) for it in found}
        yield from (f"{name}: {it[:100]}" for it in declarations(header) if it not in kept)


if __name__ == "__main__":
    if found := list(changes(*map(Path, sys.argv[1:]))):
        sys.exit("\n".join(["These declarations are changed or gone:", *found]))

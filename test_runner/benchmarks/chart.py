"""Draws `docs/performance.svg` and `docs/scaling.svg` from the tables in `docs/performance.md`."""

import re
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs/performance.md"
ROW = re.compile(
    r"^\| (?P<name>[^|]+) \|[^|]+\|[^|]+\| (?P<ratio>[\d.]+)[^|]*"
    r"\| (?P<sign>[≤≥]) (?P<target>[\d.]+) \|",
    re.M,
)
LABELS, UNIT, STEP, TOP = 400, 220, 22, 50


def costs() -> list[tuple[str, float]]:
    """Each ratio as a multiple of its target, turned so that less is better."""
    return [
        (name.replace("`", ""), (float(ratio) / float(target)) ** (1 if sign == "≤" else -1))
        for name, ratio, sign, target in ROW.findall(PAGE.read_text())
    ]


def draw(rows: list[tuple[str, float]]) -> str:
    width = LABELS + round(UNIT * max(cost for _, cost in rows)) + 60
    height, target = TOP + STEP * len(rows) + 10, LABELS + UNIT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="22" font-weight="bold">Cost as a multiple of the target'
        " (less is better)</text>",
        f'<text x="{target}" y="{TOP - 8}" text-anchor="middle">target</text>',
        f'<path d="M{target} {TOP - 4}V{height - 8}" stroke="black"/>',
    ]
    for number, (name, cost) in enumerate(rows):
        top, length = TOP + STEP * number, round(UNIT * cost)
        colour = "#3b7ea1" if cost <= 1 else "#d9822b"
        parts += [
            f'<text x="{LABELS - 8}" y="{top + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length}" height="16" fill="{colour}"/>',
            f'<text x="{LABELS + 4}" y="{top + 13}" fill="white">{cost:.2f}</text>',
        ]
    return "\n".join([*parts, "</svg>", ""])


def series(name: str) -> list[int]:
    (row,) = re.findall(rf"^\| {name} \|([\d |]+)$", PAGE.read_text(), re.M)
    return [int(it) for it in re.findall(r"\d+", row)]


def draw_scaling() -> str:
    seconds, left, width, height = series("Second"), 40, 700, 90
    across = [left + round(width * it / seconds[-1]) for it in seconds]
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="770" height="290"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for name, colour, floor in ("Clients", "#d9822b", 120), ("Replicas", "#3b7ea1", 255):
        values = series(name)
        steps = "".join(
            f"H{x}V{floor - round(height * it / max(values))}"
            for x, it in zip(across, values, strict=True)
        )
        parts += [
            f'<text x="{left}" y="{floor - height - 10}" font-weight="bold">{name}</text>',
            f'<path d="M{left} {floor}{steps}V{floor}Z" fill="{colour}"/>',
            f'<text x="{left - 6}" y="{floor}" text-anchor="end">0</text>',
            f'<text x="{left - 6}" y="{floor - height + 9}" text-anchor="end">{max(values)}</text>',
        ]
    for second in range(0, seconds[-1] + 1, 20):
        x = left + round(width * second / seconds[-1])
        parts.append(f'<text x="{x}" y="275" text-anchor="middle">{second} s</text>')
    return "\n".join([*parts, "</svg>", ""])


if __name__ == "__main__":
    PAGE.with_name("scaling.svg").write_text(draw_scaling())
    PAGE.with_suffix(".svg").write_text(draw(costs()))

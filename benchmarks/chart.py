"""A bar chart as SVG, for the manual."""

from pathlib import Path
from xml.sax.saxutils import escape

LABELS, BARS, ROW = 240, 380, 26  # in pixels


def write_bar_chart(file: Path, title: str, values: dict[str, float]) -> None:
    width, height = LABELS + BARS + 70, ROW * len(values) + 50
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="10" y="22" font-weight="bold">{escape(title)}</text>',
    ]
    for row, (name, value) in enumerate(values.items()):
        top, length = 38 + row * ROW, round(BARS * value / max(values.values()))
        colour = "#0969da" if name.startswith("zerotrain") else "#8c959f"
        parts += [
            f'<text x="{LABELS - 8}" y="{top + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length}" height="19" fill="{colour}"/>',
            f'<text x="{LABELS + length + 6}" y="{top + 14}">{value:.0f}</text>',
        ]
    file.write_text("\n".join([*parts, "</svg>\n"]))

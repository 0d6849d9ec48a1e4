"""A bar chart of the comparison, as SVG."""

TITLES = {
    "chat": "Chat: CPU ms per run (less is better)",
    "tools": "Tools: CPU ms per run (less is better)",
    "history": "Turn 200: ms to the first delta (less is better)",
    "streams": "Streams held on one core (more is better)",
}
PANEL, LABEL, BAR, ROW = 430, 110, 250, 24


def chart(results):
    """`results` holds a figure for each target and workload."""
    works = list(next(iter(results.values())))
    height = 50 + ROW * len(results)
    parts = []
    for number, work in enumerate(works):
        left, top = 20 + PANEL * (number % 2), 30 + height * (number // 2)
        longest = max(row[work] for row in results.values()) or 1
        parts.append(f'<text x="{left}" y="{top}" font-weight="bold">{TITLES[work]}</text>')
        for line, (name, row) in enumerate(results.items()):
            y, width = top + 12 + ROW * line, round(BAR * row[work] / longest, 1)
            colour = "#4f46e5" if name.startswith("delphi") else "#d1d5db" if name == "relay" else "#6b7280"
            parts += [
                f'<text x="{left}" y="{y + 13}">{name}</text>',
                f'<rect x="{left + LABEL}" y="{y}" width="{width}" height="17" rx="2" fill="{colour}"/>',
                f'<text x="{left + LABEL + width + 6}" y="{y + 13}">{row[work]:g}</text>',
            ]
    size = f'width="{2 * PANEL + 20}" height="{height * ((len(works) + 1) // 2) + 10}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])

"""The table as an SVG: a bar per workload and peer, on a scale of doublings around equal speed."""

import math
from html import escape

_COLOURS = "#d97706", "#2563eb", "#64748b", "#059669", "#be185d"
_EQUAL_X, _WIDTH_PX, _BAR_PX = 470, 380, 13


def svg(rows):
    peers = list(next(iter(rows.values()))[1])
    pitch = _BAR_PX * len(peers) + 12
    doublings = max(2, math.ceil(math.log2(max(max(ratios.values()) for _, ratios in rows.values()))))

    def x(ratio):
        return _EQUAL_X + _WIDTH_PX * math.log2(ratio) / doublings

    height = 60 + pitch * len(rows)
    parts = [f'<rect width="900" height="{height}" fill="white"/>']
    for index, peer in enumerate(peers):
        parts.append(_text(_EQUAL_X + 130 * (index - 1), 16, f"■ {peer}", f'fill="{_COLOURS[index]}"'))
    for ratio in (2**power for power in range(doublings + 1)):
        parts.append(f'<path d="M{x(ratio):.0f} 26V{height - 24}" stroke="#ddd"/>')
        parts.append(_text(x(ratio), height - 8, f"{ratio}×", 'text-anchor="middle"'))
    parts.append(_text(_EQUAL_X - 40, height - 8, "the peer's time over Pannier's", 'text-anchor="end" fill="#666"'))
    for line, (title, (_, ratios)) in enumerate(rows.items()):
        top = 32 + pitch * line
        parts.append(_text(_EQUAL_X - 40, top + pitch / 2, title, 'text-anchor="end"'))
        for index, peer in enumerate(peers):
            left, right = sorted([x(1), x(ratios[peer])])
            y = top + _BAR_PX * index
            box = f'x="{left:.0f}" y="{y}" width="{max(1, right - left):.0f}" height="{_BAR_PX - 2}"'
            parts += [f'<rect {box} fill="{_COLOURS[index]}"/>', _text(right + 4, y + 10, f"{ratios[peer]:.2f}")]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {height}" font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, *parts, "</svg>\n"])


def _text(x, y, content, attributes=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(content)}</text>'

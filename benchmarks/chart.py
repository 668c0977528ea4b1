"""A bar chart of speed-ups over eager, as SVG."""

COLOURS = {"sferic": "#1f6feb", "torch.compile": "#a0a7b0"}
LEFT, TOP, WIDTH, BAR = 180, 44, 480, 11


def draw(speedups: dict[str, dict[str, float]]) -> str:
    scale = WIDTH / max(value for bars in speedups.values() for value in bars.values())
    parts = [_text(10, 20, "Speed relative to eager (the dashed line)")]
    for place, (contender, colour) in enumerate(COLOURS.items()):
        parts += [_bar(420 + 90 * place, 10, BAR, colour), _text(436 + 90 * place, 20, contender)]
    y = TOP
    for name, bars in speedups.items():
        parts.append(_text(LEFT - 8, y + BAR + 4, name, "end"))
        for contender, value in bars.items():
            parts += [_bar(LEFT, y, value * scale, COLOURS[contender])]
            parts += [_text(LEFT + max(value, 1) * scale + 4, y + BAR - 1, f"{value:.2f}×")]
            y += BAR + 2
        y += 8
    parts.append(f'<path d="M{LEFT + scale:.0f} {TOP - 6}V{y}" stroke="#333" stroke-dasharray="3 3"/>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {y + 8}" font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{text}</text>'

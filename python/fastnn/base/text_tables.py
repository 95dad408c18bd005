"""Tables for a terminal and for a notebook. The first row is the header, and "<" or ">" aligns a column."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True)
        ).rstrip()
        for row in ruled
    )


def format_html_table(rows: Sequence[Sequence[str]], alignments: str, caption: str = "") -> str:
    from html import escape  # noqa: PLC0415  (slow to import)

    def line(row: Sequence[str], tag: str) -> str:
        sides = ("left" if side == "<" else "right" for side in alignments)
        cells = (
            f'<{tag} style="text-align: {side}">{escape(cell)}</{tag}>'
            for cell, side in zip(row, sides, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    title = f"<caption>{escape(caption)}</caption>" if caption else ""
    body = "".join(line(row, "td") for row in rows[1:])
    # The classes keep a notebook from typesetting what lies between dollar signs.
    opening = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{opening}{title}<thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"

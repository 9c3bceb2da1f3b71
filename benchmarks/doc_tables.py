"""Writes measured figures into the documentation, between `<!-- name -->` and `<!-- end -->`."""

import re
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent.parent / "docs"
Row = dict[str, Any]


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_table(rows: list[Row], columns: dict[str, Any]) -> str:
    """Returns a Markdown table. `columns` maps each heading to a function from a row to its cell."""
    lines = [
        list(columns),
        ["---"] * len(columns),
        *([cell(row) for cell in columns.values()] for row in rows),
    ]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def write_sections(texts: dict[str, str], page: str = "performance.md") -> None:
    """Replaces each named section of `docs/<page>` with its entry in `texts`."""
    content = (DOCS / page).read_text("utf-8")
    for name, text in texts.items():
        print(f"\n{name}\n{text}")
        content = re.sub(
            rf"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{text}\n\2", content, flags=re.DOTALL
        )
    (DOCS / page).write_text(content, "utf-8")

"""CSV and self-contained HTML. Text from a user's files never becomes markup or a spreadsheet formula."""

import base64
import csv
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

REPORT_FILE_NAME = "report.html"
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
STYLESHEET = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h1 { font-size: 1.4rem; overflow-wrap: anywhere }
h2 { font-size: 1.1rem; margin: 2rem 0 0 }
img { width: 100%; max-width: 900px; display: block; margin: 1rem 0 }
div { overflow: auto; max-height: 90vh }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: right; border-bottom: 1px solid #ddd }
th { position: sticky; top: 0; background: #fff }
td { white-space: nowrap }
.named :is(th, td):first-child { text-align: left }
.marked { background: #fde3d3 }
small { display: block; color: #666 }
"""


class Cell(NamedTuple):
    """A table cell with a smaller second line, or with a background color."""

    text: str
    note: str = ""
    is_marked: bool = False


Row = Sequence[str | Cell]


def format_csv(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a CSV table. A string that a spreadsheet would evaluate gets a leading apostrophe."""

    def escape_formula(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_PREFIXES) else value

    text = io.StringIO()
    csv.writer(text).writerows(map(escape_formula, row) for row in (headings, *rows))
    return text.getvalue()


def format_page(title: str, sections: Iterable[str]) -> str:
    """Return a page of the HTML `sections` that loads no other file."""
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(title)}</title><style>{STYLESHEET}</style>
{format_element("h1", title)}{"".join(sections)}</html>
"""


def format_element(tag: str, text: str) -> str:
    """Return an element that holds the plain `text`."""
    return f"<{tag}>{escape(text)}</{tag}>\n"


def format_image(description: str, png: bytes) -> str:
    """Return an image element that embeds `png`."""
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">\n'


def format_table(headings: Sequence[str], rows: Iterable[Row], has_row_names: bool = True) -> str:
    """Return a table that scrolls if it is large. With `has_row_names`, the first column is aligned to the left."""
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(map(_format_cell, row))}</tr>\n" for row in rows)
    attribute = ' class="named"' if has_row_names else ""
    return f"<div{attribute}><table><tr>{head}</tr>\n{body}</table></div>\n"


def _format_cell(value: str | Cell) -> str:
    cell = Cell(value) if isinstance(value, str) else value
    note = f"<small>{escape(cell.note)}</small>" if cell.note else ""
    attribute = ' class="marked"' if cell.is_marked else ""
    return f"<td{attribute}>{escape(cell.text)}{note}</td>"

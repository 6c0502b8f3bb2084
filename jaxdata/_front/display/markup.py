"""HTML in which text is escaped unless it is `Markup`, and which takes the page's own colours.

Styles are inline, since notebooks and their viewers may drop a style sheet.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from markupsafe import Markup, escape

from jaxdata._front.terminal import visible

MONO = "font-family:ui-monospace,Menlo,Consolas,monospace;font-size:12px;overflow-wrap:anywhere;"
FAINT = "opacity:.7;"
RULE = "1px solid rgba(128,128,128,.35)"


def tag(name: str, *contents: Any, **attributes: Any) -> Markup:
    listed = "".join(f' {k.replace("_", "-")}="{escape(v)}"' for k, v in attributes.items())
    parts = (each if isinstance(each, Markup) else escape(visible(str(each))) for each in contents)
    return Markup(f"<{name}{listed}>{''.join(parts)}</{name}>")


def colour(number: int, opacity: float) -> str:
    """Neighbours differ widely, and each shows on white and on black."""
    return f"hsla({(210 + 137 * number) % 360},70%,52%,{opacity})"


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def card(title: str, recipe: Any, *parts: Markup) -> str:
    head = tag("div", tag("b", title))
    built = tag("div", clipped(str(recipe), 600), style=MONO + FAINT) if recipe else ""
    spaced = (tag("div", each, style="margin-top:10px") for each in parts if each)
    style = f"font:13px/1.45 system-ui,sans-serif;border:{RULE};border-radius:6px;padding:10px 14px"
    # Or a notebook would typeset whatever lies between two dollar signs.
    classes = {"class": "tex2jax_ignore mathjax_ignore"}
    return str(tag("div", head, built, *spaced, style=f"{style};max-width:920px", **classes))


def note(text: str) -> Markup:
    return tag("div", text, style=FAINT)


def table(head: Sequence[Any], rows: Iterable[Sequence[Any]], numbers: bool = False) -> Markup:
    """With `numbers`, all columns but the first are set to the right."""

    def line(name: str, cells: Sequence[Any]) -> Markup:
        style = f"padding:2px 12px 2px 0;border-bottom:{RULE};vertical-align:top;text-align:"
        sides = ("right" if numbers and k else "left" for k in range(len(cells)))
        row = (tag(name, c, style=style + side) for c, side in zip(cells, sides, strict=True))
        return tag("tr", *row, style="background:none")

    lines = [line("th", head)] * bool(head) + [line("td", cells) for cells in rows]
    style = "border-collapse:collapse;color:inherit;font-size:inherit;margin:0;table-layout:auto"
    return tag("div", tag("table", *lines, style=style), style="overflow-x:auto")

"""HTML construction. Every string that is not `Markup` is escaped."""

import re
from collections.abc import Iterable
from html import escape

from opt_tool.dialects.core.diagnostics import escape_control_characters

TIMES_SIGN = "\N{MULTIPLICATION SIGN}"


class Markup(str):
    pass


type Content = str | Iterable[Content]


def make_tag(tag_name: str, *content: Content, **attributes: object) -> Markup:
    """Build the element `tag_name`. A suffix sets the CSS class, as in "td.number".

    `attributes` whose value is None are omitted.
    """
    tag_name, *css_classes = tag_name.split(".")
    attributes["class"] = " ".join(filter(None, css_classes)) or None
    attribute_text = "".join(
        f' {attribute_name.replace("_", "-")}="{_render_content(str(value))}"'
        for attribute_name, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{tag_name}{attribute_text}>{_render_content(content)}</{tag_name}>")


def _render_content(content: Content) -> str:
    if isinstance(content, str):
        return (
            content if isinstance(content, Markup) else escape(escape_control_characters(content))
        )
    return "".join(map(_render_content, content))


def make_table(headings: Iterable[str], rows: Iterable[Markup]) -> Markup:
    return make_tag(
        "table", make_tag("tr", (make_tag("th", heading) for heading in headings)), rows
    )


def format_times_signs(text: str) -> str:
    """Replace the `x` in the shapes of `text`, such as ?x3x4, with a multiplication sign."""
    return re.sub(r"(?<=[\d?])x(?=[\d?])", TIMES_SIGN, text)


def render_wrappable_name(name: str) -> Markup:
    """Render `name` with a line break opportunity after each slash."""
    return make_tag(
        "code", ((segment, Markup("<wbr>")) for segment in re.split(r"(?<=/)(?=.)", name))
    )

"""Pages are trees of elements, never joined strings, so that any text in them is escaped."""

from collections.abc import Iterable, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

Content = Element | str


def tag(name: str, *contents: Content, **attributes: str | float) -> Element:
    """An attribute such as `class_` or `text_anchor` becomes `class` or `text-anchor`."""
    element = Element(name)
    for key, value in attributes.items():
        text = value if isinstance(value, str) else f"{value:.4g}"
        element.set(key.rstrip("_").replace("_", "-"), text)
    for content in contents:
        if isinstance(content, Element):
            element.append(content)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + content
        else:
            element.text = (element.text or "") + content
    return element


def section(title: str, *contents: Content) -> Element:
    return tag("section", tag("h2", title), *contents)


def note(*contents: Content) -> Element:
    return tag("p", *contents, class_="note")


def table(titles: Sequence[str], rows: Iterable[Sequence[Content]]) -> Element:
    """The first column names the rows. A later cell may be a `td` of its own."""

    def line(kind: str, name: Content, *cells: Content) -> Element:
        rest = (cell if getattr(cell, "tag", "") == kind else tag(kind, cell) for cell in cells)
        return tag("tr", tag(kind, name, class_="name"), *rest)

    body = tag("tbody", *(line("td", *row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", *titles)), body), class_="scroll")


def document(title: str, *contents: Content) -> bytes:
    """A whole page, which may run no script and fetch nothing."""
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    viewport = Element("meta", name="viewport", content="width=device-width, initial-scale=1")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        viewport,
        tag("title", title),
        tag("style", files("tenset.report").joinpath("style.css").read_text("utf-8")),
    )
    page = tag("html", head, tag("body", tag("main", *contents)), lang="en")
    return b"<!DOCTYPE html>\n" + tostring(page, encoding="utf-8", method="html") + b"\n"

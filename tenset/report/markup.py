"""Pages are trees of elements, never joined strings, so that any text in them is escaped."""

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


def number(value: float) -> str:
    """Three significant digits, or all of the whole ones."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if value else "0"


def duration(seconds: float) -> str:
    units = ((7200, 3600, "h"), (120, 60, "min"), (1, 1, "s"), (1e-3, 1e-3, "ms"))
    size, unit = next((each[1:] for each in units if seconds >= each[0]), (1e-6, "µs"))
    return f"{number(seconds / size)} {unit}" if seconds else "0 s"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"

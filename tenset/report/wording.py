"""Figures as people read them."""


def number(value: float) -> str:
    """Three significant digits, or all of the whole ones."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if value else "0"


def duration(seconds: float) -> str:
    units = ((7200, 3600, "h"), (120, 60, "min"), (1, 1, "s"), (1e-3, 1e-3, "ms"))
    size, unit = next((each[1:] for each in units if seconds >= each[0]), (1e-6, "µs"))
    return f"{number(seconds / size)} {unit}" if seconds else "0 s"


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"

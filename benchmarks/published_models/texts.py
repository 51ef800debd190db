"""Real English that needs no data set."""

import re
from functools import cache
from pydoc_data.topics import topics

SPOKEN = (
    "The morning train was late again.",
    "She opened the window, and the smell of rain came in from the garden.",
    "When the old bridge was closed for repairs, the people of the town had to cross the river by"
    " boat, and many of them found that they liked the slow journey better than the fast one.",
)


@cache
def documentation_sentences() -> list[str]:
    """The plain prose of Python's language reference, which comes with the interpreter."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    sentences = re.split(r"(?<=\.) ", text)
    plain = (each for each in sentences if re.fullmatch(r"[A-Z][a-z ,-]{30,200}\.", each))
    return list(dict.fromkeys(plain))


def passage(first_sentence: int) -> str:
    """Over 512 tokens."""
    return " ".join(documentation_sentences()[first_sentence : first_sentence + 60])

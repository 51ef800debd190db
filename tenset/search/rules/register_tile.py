"""Where the templates find the limit on unrolling."""

from tenset.search.links.product import MAX_UNROLLED

__all__ = ["MAX_UNROLLED"]

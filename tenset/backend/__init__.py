"""Loop nests to machine code, and networks to libraries."""

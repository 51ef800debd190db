"""The base of all errors. tenset/errors.py has the rest of the family."""


class TensetError(Exception):
    """Something that the user can put right."""

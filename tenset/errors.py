"""The one family of errors. A message is one line: the file, the cause and the fix."""

from tenset.runtime.errors import TensetError


class ProgramError(TensetError):
    """Steps that do not fit their compute graph, or a loop nest that cannot be lowered."""


class InstantiationError(TensetError):
    """A config from which its template can make no program."""


class NoRoomError(TensetError):
    """A full disk, a quota or a limit on the size of files. It is never the fault of a trial."""

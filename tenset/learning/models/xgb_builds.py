"""XGBoost's two builds: tenset depends on xgboost-cpu, and only xgboost can use a GPU.

Both own the same files. The one installed last is in effect, and uninstalling either removes them.
pip knows nothing of that, so the commands here force it. scripts/xgboost_installs.py runs them.
"""

from importlib import metadata
from types import ModuleType

from tenset.errors import TensetError

_CPU, _FULL = "xgboost-cpu", "xgboost"


def import_xgboost() -> ModuleType:
    try:
        import xgboost

        # A folder that pip left behind would import, as an empty package.
        from xgboost import Booster  # noqa: F401
    except (ImportError, OSError, ValueError) as error:  # the last if its library is gone
        build = _FULL if _version_of(_FULL) else _CPU
        cause = str(error).strip().partition("\n")[0]
        raise TensetError(
            f"XGBoost cannot be imported ({cause}), as happens when {_FULL} or {_CPU} is "
            f"uninstalled; run: {_command(build, _version_of(build))}"
        ) from error
    return xgboost


def command_for_gpu() -> str | None:
    """That installs the full build, unless it is in effect."""
    xgboost = import_xgboost()
    return None if xgboost.build_info()["USE_CUDA"] else _command(_FULL, xgboost.__version__)


def _command(build: str, version: str | None) -> str:
    """With the version, so that both builds list the same files."""
    force = "--force-reinstall --no-deps " if _version_of(build) else ""
    return f"pip install {force}{build}" + (f"=={version}" if version else "")


def _version_of(build: str) -> str | None:
    try:
        return metadata.version(build)
    except metadata.PackageNotFoundError:
        return None

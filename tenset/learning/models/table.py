"""Make and load cost models by name. A model's library is imported only when it is asked for."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from tenset.errors import TensetError
from tenset.learning.dataset import plain_pickle
from tenset.learning.features.names import FEATURE_VERSION
from tenset.learning.models.cost_model import FILE_VERSION, CostModel, Settings
from tenset.learning.models.kinds import MODELS, import_with_extra
from tenset.learning.models.own import OwnModel, name_of

Kind = str | type  # a name in `MODELS`, module:Class, or that class itself


def check_name(name: str) -> str:
    if name not in MODELS and ":" not in name:
        hint = "; train joins several with @" * ("," in name)
        hint += "; -no-update is for tune alone" * name.endswith("-no-update")
        raise TensetError(
            f"there is no model {name!r}; choose from {', '.join(MODELS)}, "
            f"or write module:Class{hint}"
        )
    return name


def file_of(name: str) -> Path:
    """Where `train` saves it."""
    return Path(f"{check_name(name).rpartition(':')[2]}.pkl")


def new_model(kind: Kind, seed: int = 0, settings: Settings | None = None) -> CostModel:
    if isinstance(kind, type) or check_name(kind) not in MODELS:
        return OwnModel(kind, seed)
    class_name, _, library = MODELS[kind]
    module = import_with_extra(kind, library, kind, kind)
    return getattr(module, class_name)(seed, settings or Settings())


def load_model(path: Path, kinds: Collection[Kind] = ()) -> CostModel:
    """A researcher's class must be among `kinds`, because a file never chooses what code runs."""
    named = {name_of(kind): kind for kind in kinds}
    with plain_pickle.reading(path, "model", range(1, FILE_VERSION + 1), "train") as (content, _):
        name = content["name"]
        if ":" in name and name not in named:
            raise TensetError(
                f"{path}: is a model of the class {name!r}, which is imported only if you name it; "
                "do so with --cost-model, with train's --models, or in Python with kind="
            )
        if content["feature_version"] > FEATURE_VERSION or (name not in MODELS and ":" not in name):
            raise TensetError(
                f"{path}: comes from a newer tenset; upgrade tenset, or make it with 'tenset train'"
            )
        settings = Settings(**content.get("settings", {}))
        model = new_model(named.get(name, name), content["seed"], settings)
        model.restore(content)
    model.file = path
    return model


def load_model_of(path: Path, kind: Kind | None) -> CostModel:
    """It must be of that kind, if one is given."""
    model = load_model(path, [kind] if kind else [])
    if kind and model.name != (name := name_of(kind)):
        raise TensetError(f"{path}: holds {model.name}, not {name}; name that, or another file")
    return model


class Portable(NamedTuple):
    """What another process needs to score as a model does."""

    name: str
    module: str
    seed: int
    settings: Settings
    feature_list: str
    parts: tuple[bytes, ...]


def portable(model: CostModel) -> Portable | None:
    """None for a user's class, which may hold anything, and for random scores, which are drawn."""
    if model.name not in MODELS or not model.feature_list or model.name == "random":
        return None
    learnt = model.feature_list.name, tuple(model.parts())
    return Portable(model.name, type(model).__module__, model.seed, model.settings, *learnt)


def from_portable(portable: Portable) -> CostModel:
    model = new_model(portable.name, portable.seed, portable.settings)
    model.restore_parts(portable.parts, portable.feature_list)
    return model


def shipped_model_path() -> Path:
    return Path(__file__).parents[2] / "shipped" / "xgb.pkl"

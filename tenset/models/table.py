"""The cost models by name. A model's library is imported only when the model is asked for."""

import pkgutil
import zlib
from pathlib import Path

from tenset.dataset import plain_pickle
from tenset.errors import TensetError
from tenset.features.names import FEATURE_VERSION
from tenset.models.cost_model import FILE_VERSION, CostModel

__all__ = ["MODELS", "CostModel", "load_model", "new_model", "shipped_model_path"]

MODELS = {
    "xgb": "tenset.models.xgb:XgbModel",
    "random": "tenset.models.random:RandomModel",
}


def new_model(name: str, seed: int = 0, use_gpu: bool = False) -> CostModel:
    if name not in MODELS:
        raise TensetError(f"there is no model {name!r}; choose from {', '.join(MODELS)}")
    return pkgutil.resolve_name(MODELS[name])(seed, use_gpu)


def load_model(path: Path) -> CostModel:
    with plain_pickle.reading(path, "model", FILE_VERSION, "train") as (content, _):
        if content["feature_version"] > FEATURE_VERSION or content["name"] not in MODELS:
            raise TensetError(
                f"{path}: comes from a newer tenset; upgrade tenset, or make it with 'tenset train'"
            )
        model = new_model(content["name"], content["seed"])
        model.restore([zlib.decompress(part) for part in content["parts"]])
    return model


def shipped_model_path() -> Path:
    return Path(__file__).parents[1] / "shipped" / "xgb.pkl"

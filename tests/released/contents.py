"""All that is in each sample, as this tenset reads it. samples/contents.txt has the release's."""

import hashlib
from pathlib import Path

import numpy as np

import tenset
from tenset.records.tuning_log import read_tuning_log
from tenset.runtime.library import manifest_of
from tenset.templates.config_log import read_configs
from tests.released.own_model import Linear

SAMPLES = Path(__file__).parent / "samples"
MODELS = ("xgb", "lgbm", "mlp", "random", "Linear")


def _digest(value):
    data = value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def _trial(each):
    variant, steps = each.program
    times = each.costs, each.seconds, each.timestamp
    return each.task, variant, steps, times, each.error, each.predicted


def contents():
    for path in sorted(SAMPLES.glob("*.json")):
        log, name = read_tuning_log(path), path.name
        file = log.task_file
        yield f"{name}: {file.network}, {file.target}, {file.cores}, {file.peak_gflops}"
        yield f"{name}: {len(log.trials)} trials {_digest([*map(_trial, log.trials)])}"
        yield f"{name}: {len(log.best)} winners {_digest([*map(_trial, log.best.values())])}"
        for task in file.tasks:
            graphs = [(variant, graph.digest) for variant, graph in task.variants.items()]
            yield f"{name}: {task.calls} of {task.name} {task.graph.digest} {_digest(graphs)}"
        nests = [str(record.program()) for record in tenset.load_records(path)]
        yield f"{name}: {len(nests)} loop nests {_digest(nests)}"
    for path in sorted(SAMPLES.glob("*.log")):
        configs = [tuple(config) for config in read_configs(path)]
        yield f"{path.name}: {len(configs)} configs {_digest(configs)}"
    dataset = tenset.load_dataset(SAMPLES / "dataset.pkl")
    for part in ("latency_seconds", "labels", "groups", "tasks"):
        yield f"dataset.pkl: {len(getattr(dataset, part))} {part} {_digest(getattr(dataset, part))}"
    for first in range(0, 234, 39):  # later releases may append columns
        columns = slice(first, first + 39)
        names, values = list(dataset.feature_names[columns]), dataset.features[:, columns]
        yield f"dataset.pkl: features from {first} {_digest(names)} {_digest(values)}"
    manifest = manifest_of(SAMPLES / "cnn.so")
    for part in ("inputs", "outputs"):
        yield f"cnn.so: {part} {[tuple(port) for port in getattr(manifest, part)]}"
    for part in ("index_limits", "target", "cpu_features", "calls", "tvm_ffi_version"):
        yield f"cnn.so: {part} {getattr(manifest, part)}"


def scores(name):
    kind = Linear if name == "Linear" else None
    return tenset.CostModel.load(SAMPLES / f"{name}.pkl", kind=kind).predict(SAMPLES / "mixed.json")

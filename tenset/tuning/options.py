"""What a run is asked for. The names are those of `tenset tune`'s flags, and docs/tuning.md's."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tenset.errors import TensetError
from tenset.frontend import zoo
from tenset.learning.models.kinds import UNTAUGHT

if TYPE_CHECKING:
    import numpy as np
    import onnx

DEFAULT_TRIALS = 200
_FROZEN = "-no-update"

Shapes = Mapping[str, tuple[int | range, ...]]  # by input; "" stands for the only one


@dataclass(frozen=True)
class Options:
    network: str  # a built-in network, an ONNX file, or what to call `model`
    model: "onnx.ModelProto | None"
    output: Path | None
    batch_size: int | range | None
    input_shape: Shapes
    input_value: Mapping[str, float]
    example_input: "Sequence[Path | Mapping[str, np.ndarray]]"
    quantize: str | None
    keep_float: Sequence[str]
    target: str | None
    target_host: str | None
    threads: int | None
    n_trials: int | None
    trials_per_task: int | None
    time_budget: float | None
    cost_model: str | None
    load_model: Path | None
    transfer_tune: bool
    num_measure_per_iter: int
    early_stopping: int
    search_type: str
    build_timeout: float
    run_timeout: float
    seed: int
    tuner: str | None
    graph_tuner: str | None
    rpc_tracker: str | None
    rpc_key: str | None
    log_file: Path | None
    load_log: Sequence[Path]
    continue_tuning: bool
    eval_only: bool
    n_lines: int | None
    result_file: Path | None
    targets: Sequence[str] = ()
    started: float = field(default_factory=time.monotonic)

    @property
    def is_file(self) -> bool:
        return self.model is None and zoo.is_file_name(self.network)

    @property
    def is_for_gpu(self) -> bool:
        return (self.target or "").split()[:1] == ["cuda"]

    @property
    def name(self) -> str:
        """For logs and results: that of the file which is tuned, less its suffix."""
        return Path(self.network).stem + f".{self.quantize}" * bool(self.quantize)

    @property
    def quantized_file(self) -> Path:
        return (self.output.parent if self.output else Path()) / f"{self.name}.onnx"

    @property
    def stated_batch_size(self) -> int:
        """For the names of logs and results. Of a range, it is the lower end."""
        firsts = [self.batch_size, *(each[0] for each in self.input_shape.values() if each)]
        size = next((each for each in firsts if each is not None), 1)
        return max(size[0], 1) if isinstance(size, range) else size

    @property
    def log(self) -> Path:
        """The first of the numbered names."""
        usual = (
            f"{self.name}-B{self.stated_batch_size}-{'cuda' if self.is_for_gpu else 'llvm'}.json"
        )
        return self.log_file or Path(usual)

    @property
    def trials(self) -> float:
        """That the log should have in the end; 0 if nothing is to be measured."""
        if self.eval_only:
            return 0
        if self.n_trials is not None:
            return self.n_trials
        return math.inf if self.time_budget or self.trials_per_task else DEFAULT_TRIALS

    @property
    def deadline(self) -> float:
        """For the whole run, by time.monotonic."""
        return self.started + (self.time_budget or math.inf)

    @property
    def model_kind(self) -> str | None:
        """None leaves it to `load_model`."""
        if self.cost_model is None:
            usual = "analytical" if self.is_for_gpu and not self.transfer_tune else "xgb"
            return None if self.load_model else usual
        return self.cost_model.removesuffix(_FROZEN)

    @property
    def updates_model(self) -> bool:
        return self.cost_model == self.model_kind not in (None, *UNTAUGHT)

    def __post_init__(self) -> None:
        """Refuses what does not go together."""
        network = Path(self.network) if self.is_file else None
        if network and not network.exists():
            raise TensetError(
                f"{self.network}: no such file; name an ONNX file or a built-in network"
            )
        if self.eval_only and self.continue_tuning:
            raise TensetError(
                "--eval-only does not search, and --continue-tuning does; give only one"
            )
        if self.targets and (self.target or self.target_host or self.rpc_tracker or self.rpc_key):
            raise TensetError(
                "--targets builds for several CPUs on this machine; "
                "leave out --target, --target-host and --rpc-tracker"
            )
        for_cpus = {
            "--quantize": self.quantize,
            "--graph-tuner": self.graph_tuner,
            "--search-type random": self.search_type == "random",
        }
        for flag in filter(for_cpus.get, for_cpus if self.is_for_gpu else ()):
            raise TensetError(f"{flag} is for CPUs, and --target is a GPU; leave one of them out")
        if self.keep_float and not self.quantize:
            raise TensetError(
                "--keep-float names nodes that --quantize should pass over; add --quantize int8"
            )
        if self.n_lines and not (self.eval_only or self.continue_tuning):
            raise TensetError(
                "--n-lines limits a log that is read; add --eval-only or --continue-tuning"
            )
        if self.load_log and (self.eval_only or self.n_trials == 0):
            raise TensetError(
                "--load-log measures its programs again; leave out --eval-only and --n-trials 0"
            )
        if self.graph_tuner and not (self.tuner or self.eval_only):
            raise TensetError("--graph-tuner chooses among templates' configs; add --tuner xgb")
        if self.tuner and self.search_type == "random":
            raise TensetError(
                "--search-type random mixes sketches; with --tuner, use --graph-tuner"
            )
        if self.rpc_tracker and self.search_type == "random":
            raise TensetError(
                "--search-type random times its mixes here; leave it out with --rpc-tracker"
            )
        if self.model_kind in UNTAUGHT and (self.load_model or self.transfer_tune):
            raise TensetError(
                f"--cost-model {self.model_kind} learns nothing; "
                "leave out --load-model and --transfer-tune"
            )
        files = network, self.load_model, self.output, self.result_file
        logs = {self.log_file, *self.load_log}
        examples = {each for each in self.example_input if isinstance(each, Path)}
        named = [path.resolve() for path in (*files, *logs, *examples) if isinstance(path, Path)]
        if self.quantize and self.quantized_file.resolve() in named:
            raise TensetError(
                f"{self.quantized_file}: is where the quantized model goes, and a flag names it "
                "too; give that flag another file"
            )
        if twice := [path for path, count in Counter(named).items() if count > 1]:
            raise TensetError(f"{twice[0]}: is named by two flags; give each a file of its own")

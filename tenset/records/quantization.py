"""What a run knows of a quantized network: as data, for --json and task files, and in words."""

from dataclasses import dataclass
from typing import Any

from tenset.records.graph_json import typed

# Kinds of inputs: a user's; those of them that did not calibrate, or that did; and made-up ones.
EXAMPLES, HELD_OUT, CALIBRATION, RANDOM = "examples", "held-out", "calibration", "random"


@dataclass(frozen=True)
class OutputCost:
    name: str
    examples: int  # in which it had the same shape in both models
    error: float | None  # the length of the difference, over that of the float model's values
    cosine: float | None
    top_class_agreement: float | None


@dataclass(frozen=True)
class LayerCost:
    name: str
    operator: str
    error: float  # its own, on the float model's inputs


@dataclass(frozen=True)
class Quantization:
    """What --quantize did. docs/quantizing.md describes the fields, which are keys of --json."""

    type: str
    file: str
    layers: int
    keep_float: list[str]
    calibrated_on: str | None
    calibration_examples: int
    measured_on: str
    measured_examples: int
    outputs: list[OutputCost]
    worst_layers: list[LayerCost]

    @property
    def warning(self) -> str:
        if self.calibrated_on == RANDOM:
            return (
                f"{self.file} is calibrated on RANDOM numbers: it shows the speed, but real inputs "
                "may get poor answers; give real ones with --example-input"
            )
        if self.measured_on == CALIBRATION:
            return (
                "The only example served both to calibrate and to measure, so other inputs will "
                "lose more; give --example-input a folder of them"
            )
        return ""

    @property
    def basis(self) -> str:
        """What the figures were measured on."""
        count, plural = self.measured_examples, "s" * (self.measured_examples != 1)
        return {
            HELD_OUT: f"{count} example{plural} that did not calibrate",
            CALIBRATION: "the example that calibrated",
            RANDOM: f"{count} random input{plural} (for real figures, give --example-input)",
        }.get(self.measured_on, f"{count} example{plural}")


@dataclass(frozen=True)
class Arithmetic:
    integer_share: float | None  # of the multiply-adds; None if there are none, or no inputs
    float_nodes: list[str]  # whose multiply-adds are of floats, the most first


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def quantization_from_json(value: Any) -> Quantization:
    outputs = [
        OutputCost(
            typed(each["name"], str),
            typed(each["examples"], int),
            *(_number(each[key]) for key in ("error", "cosine", "top_class_agreement")),
        )
        for each in value["outputs"]
    ]
    layers = [
        LayerCost(typed(each["name"], str), typed(each["operator"], str), float(each["error"]))
        for each in value["worst_layers"]
    ]
    return Quantization(
        typed(value["type"], str),
        typed(value["file"], str),
        typed(value["layers"], int),
        [typed(each, str) for each in value["keep_float"]],
        value["calibrated_on"] and typed(value["calibrated_on"], str),
        typed(value["calibration_examples"], int),
        typed(value["measured_on"], str),
        typed(value["measured_examples"], int),
        outputs,
        layers,
    )


def arithmetic_from_json(value: Any) -> Arithmetic:
    nodes = [typed(each, str) for each in value["float_nodes"]]
    return Arithmetic(_number(value["integer_share"]), nodes)

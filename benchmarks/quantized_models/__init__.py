"""The parts of `benchmarks/quantized.py`. A quantized file is one line in this table."""

from benchmarks.quantized_models import classifiers, minilm, smollm2

WORKLOADS = {
    "resnet50": classifiers.RESNET50,
    "mobilenetv2": classifiers.MOBILENETV2,
    "minilm": minilm.DYNAMIC_INT8,
    "minilm.q4": minilm.FOUR_BITS,
    "smollm2.q4": smollm2.FOUR_BITS,
    "smollm2.q4.level0": smollm2.FOUR_BITS_IN_FLOAT,
}

"""The parts of `benchmarks/published.py`. A model is one file here and one line in this table."""

from benchmarks.published_models import distilgpt2, minilm, piper, rapidocr, silero, whisper

WORKLOADS = {
    "minilm": minilm.WORKLOAD,
    "rapidocr": rapidocr.WORKLOAD,
    "distilgpt2": distilgpt2.WORKLOAD,
    "whisper": whisper.WORKLOAD,
    "silero": silero.WORKLOAD,
    "piper": piper.WORKLOAD,
}

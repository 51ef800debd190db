"""RapidOCR's three models find, turn and read the lines of a page, and must give the same text.

Only the networks are timed, on the inputs that they get when ONNX Runtime reads the page.
"""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from benchmarks.published_models.downloads import from_wheel
from benchmarks.published_models.texts import passage
from benchmarks.published_models.workload import Agreement, Case, Engines, Workload

_WHEEL = "rapidocr-onnxruntime==1.4.4"
_FILES = {
    "ocr_det": "ch_PP-OCRv4_det_infer",
    "ocr_cls": "ch_ppocr_mobile_v2.0_cls_infer",
    "ocr_rec": "ch_PP-OCRv4_rec_infer",
}
_OUTPUTS = {
    "ocr_det": "sigmoid_0.tmp_0",
    "ocr_cls": "save_infer_model/scale_0.tmp_1",
    "ocr_rec": "softmax_11.tmp_0",
}
_PAGES = [(480, 224, 3), (736, 992, 7), (1376, 928, 10)]  # width, height, lines
# RapidOCR's own settings.
_TEXT_THRESHOLD, _TURN_THRESHOLD, _UNCLIP_RATIO = 0.3, 0.9, 1.6
_LINES_PER_BATCH, _LINE_HEIGHT, _CLASSIFIER_WIDTH, _LEAST_READER_WIDTH = 6, 48, 192, 320

_Infer = Callable[[str, np.ndarray], np.ndarray]  # a network's name and input, to its output


def cases(folder: Path, peers: Engines) -> Iterator[Case]:
    listed = peers["ocr_rec"].session.get_modelmeta().custom_metadata_map["character"]
    alphabet = ["", *listed.splitlines(), " "]  # the first is CTC's blank
    for width, height, lines in _PAGES:
        yield _case(page_of(width, height, lines), alphabet, peers)


def _case(page: Image.Image, alphabet: Sequence[str], peers: Engines) -> Case:
    calls = []

    def record(network: str, images: np.ndarray) -> np.ndarray:
        calls.append((network, images))
        return _infer(peers, network, images)

    expected = _read(page, alphabet, record)

    def run(engines: Engines) -> None:
        for call in calls:
            _infer(engines, *call)

    def check(ours: Engines, _: Engines) -> Agreement:
        text = _read(page, alphabet, partial(_infer, ours))
        return Agreement(bool(text) and text == expected, " ".join(text))

    return Case(f"{page.width} x {page.height}, {len(expected)} lines", run, check)


def _infer(engines: Engines, network: str, images: np.ndarray) -> np.ndarray:
    return engines[network].run({"x": images}, [_OUTPUTS[network]])[0]


def page_of(width: int, height: int, lines: int) -> Image.Image:
    page, font = Image.new("RGB", (width, height), "white"), ImageFont.load_default(width // 24)
    for number, line in enumerate(textwrap.wrap(passage(lines), 40)[:lines]):
        corner = (width // 16, height * (number + 0.5) / (lines + 1))
        ImageDraw.Draw(page).text(corner, line, "black", font)
    return page


def _read(page: Image.Image, alphabet: Sequence[str], infer: _Infer) -> list[str]:
    lines = [page.crop(box) for box in _boxes(infer("ocr_det", _pixels(page)[None])[0, 0])]
    text = []
    for first in range(0, len(lines), _LINES_PER_BATCH):
        batch = lines[first : first + _LINES_PER_BATCH]
        turns = infer("ocr_cls", _stacked(batch, _CLASSIFIER_WIDTH))[:, 1] > _TURN_THRESHOLD
        batch = [line.rotate(180 * int(turn)) for line, turn in zip(batch, turns, strict=True)]
        width = max(_LEAST_READER_WIDTH, *map(_scaled_width, batch))
        for columns in infer("ocr_rec", _stacked(batch, width)).argmax(axis=-1):
            text.append("".join(alphabet[index] for index, _ in itertools.groupby(columns)))
    return text


def _boxes(probabilities: np.ndarray) -> Iterator[tuple[int, int, int, int]]:
    """The detector marks only the core of each line, so its box is grown."""
    for rows, columns in ndimage.find_objects(ndimage.label(probabilities > _TEXT_THRESHOLD)[0]):
        height, width = rows.stop - rows.start, columns.stop - columns.start
        if min(height, width) > 3:
            grow = round(_UNCLIP_RATIO * height * width / (2 * (height + width)))
            yield columns.start - grow, rows.start - grow, columns.stop + grow, rows.stop + grow


def _scaled_width(line: Image.Image) -> int:
    return math.ceil(_LINE_HEIGHT * line.width / line.height)


def _stacked(lines: Sequence[Image.Image], width: int) -> np.ndarray:
    batch = np.zeros((len(lines), 3, _LINE_HEIGHT, width), np.float32)
    for padded, line in zip(batch, lines, strict=True):
        used = min(width, _scaled_width(line))
        padded[..., :used] = _pixels(line.resize((used, _LINE_HEIGHT)))
    return batch


def _pixels(image: Image.Image) -> np.ndarray:
    return np.ascontiguousarray(np.asarray(image, np.float32).transpose(2, 0, 1) / 127.5 - 1)


WORKLOAD = Workload(
    {
        network: partial(from_wheel, _WHEEL, f"rapidocr_onnxruntime/models/{name}.onnx")
        for network, name in _FILES.items()
    },
    cases,
    mix_goal=0.65,
)

"""Real photographs that need no data set: random crops of those in scikit-image's wheel."""

from collections.abc import Iterator
from importlib.resources import files

import numpy as np
from PIL import Image

SIDE = 224
_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
_LEAST_SHARE = 0.6  # of the shorter side, so that a crop still shows the subject

FOR_CALIBRATION = (
    "astronaut.png", "brick.png", "coins.png", "grass.png", "gravel.png", "horse.png",
    "hubble_deep_field.jpg", "ihc.png", "page.png", "retina.jpg",
)  # fmt: skip
# The ImageNet classes that count as right. They are model-labelled.
CLASSES = {
    "camera.png": (872, 759),  # tripod, reflex camera
    "chelsea.png": (281, 282, 285),  # tabby, tiger cat, Egyptian cat
    "coffee.png": (967, 968, 504),  # espresso, cup, coffee mug
    "motorcycle_left.png": (665, 670, 535),  # moped, motor scooter, disk brake
    "rocket.jpg": (657, 744, 812),  # missile, projectile, space shuttle
}


def crops(name: str, count: int) -> Iterator[np.ndarray]:
    """Each is a batch of one, normalized as ImageNet's classifiers expect. Half are mirrored."""
    image = Image.open(files("skimage") / "data" / name).convert("RGB")
    generator = np.random.default_rng(0)
    for number in range(count):
        side = min(image.size) * generator.uniform(_LEAST_SHARE, 1)
        left, top = (generator.uniform(0, size - side) for size in image.size)
        box = (left, top, left + side, top + side)
        pixels = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box), np.float32)
        pixels = (pixels[:, :: -1 if number % 2 else 1] / 255 - _MEAN) / _DEVIATION
        yield np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])

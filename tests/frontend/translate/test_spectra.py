import numpy as np
import pytest


@pytest.mark.parametrize(("dtype", "parts", "onesided", "inverse"), [
    ("float", 1, 0, 0), ("float", 1, 1, 0), ("double", 2, 0, 0),
    ("float", 2, 0, 1), ("float", 2, 1, 1),
])  # fmt: skip
def test_dft_takes_any_length(agrees, random, dtype, parts, onesided, inverse):
    agrees(
        f"""({dtype}[b, n, 2, {parts}] x, int64 length) => (y, z) {{
            y = DFT<onesided = {onesided}, inverse = {inverse}>(x, length, axis)
            z = DFT<onesided = {onesided}, inverse = {inverse}>(x, "", axis)
        }}""",
        [
            (random.normal(size=(2, n, 2, parts)), length)
            for n, length in [(6, 10), (4, 7), (17, 32), (49, 97)]
            + [(9, 4), (2, 1)] * (not onesided)
        ],
        opset=20,
        axis=1,
    )


@pytest.mark.parametrize("window", ["hann", '""'])
@pytest.mark.parametrize("length", [20, 600])
def test_stft_takes_any_number_of_frames(agrees, random, window, length):
    agrees(
        f"""(float[b, n, 1] x, int64 step) => (y) {{
            hann = HannWindow(length)  y = STFT(x, step, {window}, length)
        }}""",
        [(random.normal(size=(b, length + more, 1)), 5) for b, more in [(2, 23), (1, 0), (1, 4)]],
        length=length,
    )


def test_windows_and_mel_filters_take_their_sizes_from_the_data(agrees):
    agrees(
        """(int64 n, int64 bands, int64 rate, float low, float high) => (a, b, c, mel) {
            a = HannWindow(n)  b = HammingWindow<periodic = 0>(n)
            c = BlackmanWindow<output_datatype = 11>(n)
            mel = MelWeightMatrix(bands, n, rate, low, high)
        }""",
        [(400, 80, 16000, 20, 7600), (17, 8, 8192, 0, 4000), (2, 1, 100, 0, 50)],
    )


@pytest.mark.parametrize("length", [1, 5, 8])
@pytest.mark.parametrize(("inverse", "onesided"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_short_transform_is_a_product_that_equals_the_fft(
    run_onnx, random, length, inverse, onesided
):
    body = f"=> (y) {{ y = DFT<inverse = {inverse}, onesided = {onesided}>(x, length) }}"
    x = random.normal(size=(2, 6, 2))
    product, fft = (run_onnx(f"(double[2, {n}, 2] x) {body}", length=length)(x) for n in (6, "n"))
    np.testing.assert_allclose(product, fft, atol=1e-13, strict=True)

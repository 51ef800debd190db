"""Tuning a network whose sizes stay open."""

import numpy as np
import onnx
import pytest

import tenset
from tenset.frontend.onnx_runtime import open_session
from tenset.measure.reference import relative_error
from tenset.records.tuning_log import read_tuning_log

WIDTH, WORDS = 256, 1000


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, quicken):
    """A language model whose embedding is its last weight, with a layer that both paths share."""
    folder = tmp_path_factory.mktemp("open")
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (int64[batch, length] ids, bool rectifies) => (float[batch, length, ?] y) {
            x = Gather(table, ids)
            h = If(rectifies) <
                then_branch = a () => (float[] r) { p = MatMul(x, w) r = Relu(p) },
                else_branch = b () => (float[] t) { q = MatMul(x, w) t = Tanh(q) }>
            columns = Transpose(table)
            y = MatMul(h, columns)
        }""")
    generator = np.random.default_rng(0)
    for name, shape in {"table": (WORDS, WIDTH), "w": (WIDTH, WIDTH)}.items():
        values = generator.standard_normal(shape, np.float32) / 16
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "model.onnx")
    flags = {"log_file": folder / "log.json", "input_shape": {"ids": (range(1, 9), range(1, 200))}}
    with pytest.MonkeyPatch.context() as patch:
        quicken(patch)
        result = tenset.compile(folder / "model.onnx", folder / "model.so", n_trials=12, **flags)
    return folder, flags, result


def assert_right(folder, library):
    model, peer = tenset.load(folder / library), open_session(folder / "model.onnx", 1)
    for shape, rectifies in [((1, 1), True), ((3, 7), False), ((2, 199), True), ((1, 2), False)]:
        ids = np.random.default_rng(1).integers(-WORDS, WORDS, shape)
        ids.flat[0] = WORDS - 1  # in the last panel, which overlaps the one before
        feed = {"ids": ids, "rectifies": np.array(rectifies)}
        assert relative_error([model(feed)], peer.run(None, feed)) < 1e-5


def test_one_library_is_right_at_sizes_that_were_not_tuned(tuned):
    assert_right(tuned[0], "model.so")


def test_each_weight_is_stored_once_whatever_reads_it(tuned):
    folder = tuned[0]
    stored = tenset.runtime.elf.read_elf((folder / "model.so").open("rb")).section(
        ".tenset_weights"
    )
    assert stored["size"] < 1.18 * 4 * WIDTH * (WORDS + WIDTH)  # a second `w` would make it 1.2


def test_the_log_has_ordinary_tasks_at_several_sizes_and_builds_again(tuned, quick_runs):
    folder, flags, result = tuned
    tasks = read_tuning_log(folder / "log.json").task_file.tasks
    assert len([task for task in tasks if f"x{WIDTH}x{WORDS}" in task.name]) > 1
    again = tenset.compile(folder / "model.onnx", folder / "again.so", eval_only=True, **flags)
    assert (again.trials, again.tuned_tasks) == (12, result.tuned_tasks)
    assert_right(folder, "again.so")


def test_a_log_of_other_sizes_gives_a_start(tuned, tmp_path, quick_runs):
    folder = tuned[0]
    result = tenset.compile(
        folder / "model.onnx",
        input_shape={"ids": (8, 5)},
        input_value={"rectifies": 1},
        n_trials=2,
        load_log=folder / "log.json",
        log_file=tmp_path / "log.json",
    )
    assert result.loaded_tasks >= 2

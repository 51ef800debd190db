import pickle

import numpy as np
import pytest
from tvm import te

import tenset
from tenset.templates.config_log import read_configs

pytestmark = pytest.mark.usefixtures("quick_runs")


def scaled(size, factor=2):
    x = te.placeholder((size,), name="x")
    y = te.compute((size,), lambda i: x[i] * factor, name="y")
    return tenset.Program(tenset.register([x, y]))


@tenset.template
def doubling(config, size):
    program = scaled(size)
    loops = config.define_split("tile", size, max_factor=16).apply(program, "y", "i")
    config.define_annotate("marks", loops[1:], "try_unroll_vec").apply(program, "y", loops[1:])
    return program


@tenset.template("faulty")
def with_faults(config):
    fault = config.define_knob("fault", ["none", "refused", "bad step", "wrong", "slow build"]).val
    if fault == "refused":
        raise tenset.InstantiationError("not this one")
    program = scaled(1 << 16, 3 if fault == "wrong" else 2)
    if fault == "bad step":
        program.compute_inline("y")
    if fault == "slow build":
        program.unroll("y", program.split("y", "i", 4096)[1])
    return program


def test_a_space_of_a_billion_configs_is_indexed():
    @tenset.template
    def vast(config):
        for name in "abc":
            config.define_knob(name, range(1000))
        return scaled(8)

    space = vast.task().space
    assert len(space) == 10**9
    assert [space[987_654_321][name].val for name in "abc"] == [321, 654, 987]
    assert space[-1].index == 10**9 - 1
    with pytest.raises(IndexError):
        space[10**9]


def test_each_kind_of_failure_has_its_own_name(tmp_path):
    tuner, log = tenset.Tuner(with_faults.task(), "gridsearch"), tmp_path / "log"
    best = tuner.tune(4, callbacks=[tenset.log_to_file(log)])
    tuner.tune(9, build_timeout=0.001, callbacks=[tenset.log_to_file(log)])
    assert best.config["fault"].val == "none" and tuner.trials[1].message == "not this one"
    assert [trial.error for trial in tuner.trials] == [
        "",
        "instantiation_error",
        "instantiation_error",
        "wrong_answer_error",
        "build_timeout_error",
    ]
    assert [(each.template, each.error) for each in read_configs(log)] == [
        ("faulty", error) for error in (0, 1, 1, 5, 6)
    ]


def test_a_search_goes_on_from_a_pickle_or_a_log_and_measures_nothing_twice(tmp_path, capsys):
    task, log, saved = doubling.task(64), tmp_path / "log", []
    callbacks = [tenset.log_to_file(log), lambda tuner, _: saved.append(pickle.dumps(tuner))]
    tenset.Tuner(task, model=tenset.CostModel("random")).tune(4, callbacks=callbacks)
    pickle.loads(saved[-1]).tune(4, callbacks=[*callbacks, tenset.progress_bar("it: ")])
    assert "it: trial 8 of 8, 0 failed, best" in capsys.readouterr().err
    tuner = tenset.Tuner(task, "ga", history=log)
    best = tuner.tune(100, callbacks=callbacks)
    assert sorted(each.number for each in read_configs(log)) == list(range(len(task.space)))
    assert task.apply_best(log).steps == task.instantiate(best.config).steps


def test_early_stopping_counts_from_the_last_gain():
    tuner = tenset.Tuner(with_faults.task(), "gridsearch")
    tuner.tune(5, early_stopping=2)
    assert len(tuner.trials) == 3


def test_without_a_config_there_is_a_warning_and_a_program_that_works(tmp_path):
    (tmp_path / "empty.log").touch()
    for name, cause in (("empty.log", "no working config"), ("missing.log", "does not exist")):
        with pytest.warns(
            UserWarning, match=rf"{name}: .*{cause}.* doubling\(32\); using a fallback"
        ):
            program = doubling.task(32).apply_best(tmp_path / name)
    assert program.compile()(np.ones(32, np.float32)).tolist() == [2] * 32


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda config: config.define_knob("k", []), "has no options"),
        (lambda config: config.define_knob("k", [object()]), "cannot go in a log"),
        (lambda config: [config.define_knob("k", [1]) for _ in "ab"], "defined twice"),
        (lambda config: config.define_split("k", "i"), "an extent or a te axis"),
        (lambda config: config.define_split("k", 8, candidate=[[-1, 4]]), "add policy="),
        (lambda config: config.define_split("k", 8, 2, "candidate", candidate=[2, 4]), "of lists"),
        (lambda config: config.define_split("k", 9, 2, "candidate", candidate=[[2, 4]]), "of 9"),
        (lambda config: config["k"], "there is no knob"),
        (lambda config: config.define_split("k", 8, policy="odd"), "there is no policy"),
        (lambda config: config.define_split("k", 8, filter=lambda _: False), "loosen its filter"),
        (lambda config: config.define_reorder("k", "ab"), "needs a list"),
        (lambda config: [config.define_knob(n, range(10**9)) for n in "abc"], "use fewer options"),
    ],
)
def test_a_mistake_in_a_template_is_named(define, message):
    with pytest.raises(tenset.TensetError, match=message):
        tenset.template(lambda config: [define(config), scaled(8)][1]).task()


@tenset.template
def transposing(config, rows, columns=6):
    x = te.placeholder((columns, rows), name="x")
    y = te.compute((rows, columns), lambda i, j: x[j, i], name="y")
    program, (i, j) = tenset.Program(tenset.register([x, y])), y.op.axis
    config.define_reorder("order", [i, j], "candidate", candidate=[[j, i]]).apply(
        program, y, [i, j]
    )
    config.define_split("tile", i, 2, "candidate", candidate=[[2, 2]]).apply(program, y, i)
    return program


def test_te_axes_name_loops():
    assert transposing.task(4).instantiate(0).loops("y") == ["j", "i.0", "i.1"]


def test_a_task_is_the_same_however_its_arguments_are_spelt():
    tasks = transposing.task(4), transposing.task(4, 6), transposing.task(columns=6, rows=4)
    assert {repr(task) for task in tasks} == {"<TemplateTask transposing(4, 6)>"}
    for call, message in ((transposing.task, "missing .* 'rows'"), (transposing, "needs a config")):
        with pytest.raises(tenset.TensetError, match=message):
            call()


def test_a_file_that_is_no_log_is_not_appended_to_and_teaches_nothing(tmp_path):
    (path := tmp_path / "train.py").write_text("# Trains it.\nimport torch\n")
    with pytest.raises(tenset.TensetError, match="is not a log"):
        tenset.log_to_file(path)
    assert path.read_text() == "# Trains it.\nimport torch\n"
    with pytest.warns(UserWarning, match="no config that fits <template doubling>"):
        tenset.Tuner(doubling.task(8), history=path)

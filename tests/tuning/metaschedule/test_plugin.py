import json
import sys
import tarfile

import numpy as np
import pytest
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

import tenset
from tenset.tuning.metaschedule.context import LightContext
from tenset.tuning.metaschedule.per_store import programs_of

TARGET = tvm.target.Target({"kind": "llvm", "num-cores": 1})
TRIALS = 12


@derived_object
class Builder(ms.builder.PyBuilder):
    """The stock one starts workers that each take 20 s to import the tensor intrinsics."""

    def build(self, inputs):
        export = ms.builder.local_builder.default_export
        built = (tvm.driver.build(each.mod, target=each.target) for each in inputs)
        return [ms.builder.BuilderResult(export(module), None) for module in built]


def tile(schedule):
    i, j, k = schedule.get_loops(schedule.get_sblock("C"))
    (i0, i1), (j0, j1) = (
        schedule.split(loop, schedule.sample_perfect_tile(loop, 2, 32)) for loop in (i, j)
    )
    schedule.reorder(i0, j0, k, i1, j1)
    schedule.vectorize(j1)


def tune(model, folder, trials):
    a, b, k = te.placeholder((64, 64)), te.placeholder((64, 64)), te.reduce_axis((0, 64))
    c = te.compute((64, 64), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="C")
    return ms.tune_tir(
        te.create_prim_func([a, b, c]),
        TARGET,
        str(folder),
        trials,
        num_trials_per_iter=trials // 2,
        builder=Builder(),
        runner=ms.runner.LocalRunner(
            evaluator_config=ms.runner.EvaluatorConfig(number=3, repeat=1, min_repeat_ms=2)
        ),
        cost_model=model.for_metaschedule(),
        space=ms.space_generator.ScheduleFn(tile, [], [], {ms.mutator.MutateTileSize(): 1.0}),
        strategy=ms.search_strategy.EvolutionarySearch(
            population_size=16, init_min_unmeasured=8, genetic_num_iters=1
        ),
        num_tuning_cores=1,
        seed=0,
    ).get_all_tuning_records()


def test_a_model_learns_in_tune_tir_and_its_database_pretrains_another(
    tmp_path, call_tenset, monkeypatch, without_torch
):
    monkeypatch.setitem(sys.modules, "tvm.s_tir.tensor_intrin", tvm.s_tir)  # 20 s, and unused here
    monkeypatch.setattr(tvm.s_tir, "tensor_intrin", tvm.s_tir, raising=False)
    model = tenset.CostModel("xgb")
    records = tune(model, tmp_path / "work", TRIALS)
    speeds = np.array([1 / float(record.run_secs[0]) for record in records])
    context = LightContext(records[0].workload.mod, TARGET)
    candidates = [record.as_measure_candidate() for record in records]
    scores = model.for_metaschedule().predict(context, candidates)
    assert scores.min() > 0 and np.corrcoef(scores, speeds)[0, 1] > 0.7

    with (tmp_path / "work" / "database_tuning_record.json").open("a") as file:
        file.write("[0,[[[")
    made = call_tenset(
        "make-dataset", "--logs", "work", "--min-sample-size", "1", "--json", cwd=tmp_path
    )
    assert made.returncode == 0, made.stderr
    result = json.loads(made.stdout)
    assert (result["records"], result["tasks"]) == (len(records), 1)
    assert result["skipped"] == {"not a MetaSchedule record": 1}
    stored, live = tenset.load_dataset(tmp_path / "dataset.pkl"), programs_of(context, candidates)
    assert sorted(stored.features.tolist()) == sorted(live.features.tolist())
    assert [step[0] for step in live.steps[0]].count("SamplePerfectTile") == 2

    assert call_tenset("train", "--models", "lgbm", cwd=tmp_path).returncode == 0
    pretrained = tenset.CostModel.load(tmp_path / "lgbm.pkl", frozen=True)
    before = pretrained.for_metaschedule().predict(context, candidates)
    assert len(tune(pretrained, tmp_path / "again", 4)) == 4
    np.testing.assert_array_equal(
        pretrained.for_metaschedule().predict(context, candidates), before
    )
    refused = call_tenset("tune", "--network", "dcgan", "--load-model", "lgbm.pkl", cwd=tmp_path)
    assert "has learnt from MetaSchedule's programs" in refused.stderr


def test_a_model_of_our_own_programs_is_refused():
    with pytest.raises(tenset.TensetError, match="train a model on such records"):
        tenset.CostModel.load().for_metaschedule()


def test_an_older_tvms_database_is_refused_with_its_cause(shared, call_tenset, tmp_path):
    with tarfile.open(shared / "public" / "logs.tar.xz") as archive:
        members = [each for each in archive if "metaschedule" in each.name]
        archive.extractall(tmp_path, members)
    done = call_tenset("make-dataset", "--logs", "logs/metaschedule", cwd=tmp_path)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "MetaSchedule log whose workload this TVM cannot read" in done.stderr

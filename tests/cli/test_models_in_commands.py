"""Other models than xgb, transfer, the report, and docs/models.md."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import tenset as api
from tenset.cli import main

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tests" / "records" / "samples" / "made-up-v1.json"
EXAMPLES = re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs" / "models.md").read_text(), re.DOTALL)
STEP_MODEL = next(text for _, text in EXAMPLES if "class StepModel" in text)


@pytest.fixture
def tenset(tmp_path, monkeypatch, capsys):
    """Runs beside log.json and its dataset. Gives the JSON object or None, and the text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(SAMPLE, "log.json")
    shutil.copy(f"{SAMPLE}.tasks", "log.json.tasks")

    def run(line):
        main([*shlex.split(line), "--json"])
        out, err = capsys.readouterr()
        return json.loads(out) if out else None, err

    run("make-dataset --logs log.json --min-sample-size 1")
    return run


def test_the_manuals_examples_run(tenset):
    Path("sequence.py").write_text(STEP_MODEL)
    for language, text in EXAMPLES:
        if language == "python":
            exec(text, {})
        elif language == "sh":
            *_, result = (tenset(line.removeprefix("tenset"))[0] for line in text.splitlines())
    assert result["networks"]["resnet_50"]["top10"] == 1
    model = api.CostModel.load("StepModel.pkl", kind="sequence:StepModel")
    labels = api.load_dataset("dataset.pkl").labels
    assert np.corrcoef(np.sort(model.predict("log.json")), np.sort(labels))[0, 1] > 0.7


def test_a_file_never_gets_a_module_imported(tenset):
    Path("loud.py").write_text(STEP_MODEL + "open('imported', 'w').close()")
    assert tenset("train --models loud:StepModel")[0]
    Path("imported").unlink()
    del sys.modules["loud"]
    for line in (
        "eval-model --log-file log.json --model-file StepModel.pkl",
        "tune --network dcgan --load-model StepModel.pkl",
        "train --load-model StepModel.pkl",
    ):
        assert "imported only if you name it" in tenset(line)[1]
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("typo", ("import zlib", "import zlip"), r"cannot be imported.*typo\.py:1"),
        ("partial", ("def state", "def other"), "has no method state"),
        ("raising", ("rows.T @ labels", "1 / 0"), r"fit failed \(ZeroDivision.*raising\.py:\d+"),
        ("pickling", ('"weights": self.weights', '"weights": print'), "arrays of numbers"),
        ("short", ("return [encode", "return [0] + [encode"), "one finite score for each"),
    ],
)
def test_a_fault_in_a_class_is_one_line(tenset, name, change, cause):
    Path(f"{name}.py").write_text(STEP_MODEL.replace(*change))
    result, text = tenset(f"train --models {name}:StepModel")
    assert not result and re.search(cause, text.splitlines()[-1])
    assert not Path("StepModel.pkl").exists()


def test_a_class_is_handed_the_same_programs_from_a_dataset_and_from_records(tenset):
    Path("spy.py").write_text(
        STEP_MODEL.replace(
            "        rows = np.array(",
            "        SEEN.append(programs)\n        rows = np.array(",
        )
        + "SEEN = []"
    )
    tenset("train --models spy:StepModel --train-ratio 1")
    api.CostModel("spy:StepModel").fit("log.json")
    stored, read = (
        sorted(
            (str(steps), graph.digest, machine.lanes, row.tobytes())
            for steps, graph, machine, row in zip(
                each.steps, each.graphs, each.machines, each.features, strict=True
            )
        )
        for each in sys.modules["spy"].SEEN
    )
    assert stored == read and len(stored) == 19


def test_adapting_keeps_the_base(tenset):
    tenset("train --models lgbm")
    base = Path("lgbm.pkl").read_bytes()
    assert "--out-file" in tenset("train --load-model lgbm.pkl")[1]
    assert "holds lgbm, not mlp" in tenset("train --load-model lgbm.pkl --models mlp")[1]
    assert "its own settings" in tenset("train --load-model lgbm.pkl --objective rank")[1]
    assert "--sigmoid is for mlp" in tenset("train --sigmoid")[1]
    assert set(tenset("train --load-model lgbm.pkl --out-file new.pkl")[0]["models"]) == {"lgbm"}
    assert Path("lgbm.pkl").read_bytes() == base
    scores = [api.CostModel.load(name).predict("log.json") for name in ("lgbm.pkl", "new.pkl")]
    assert not np.array_equal(*scores)


def test_the_report_compares_models_and_keeps_names_as_text(tenset):
    tenset("train --models lgbm@random --train-ratio 1")
    Path("random.pkl").rename("<b>.pkl")
    command = "eval-model --log-file log.json --model-file lgbm.pkl <b>.pkl --report"
    result, _ = tenset(command)
    assert list(result["models"]) == ["lgbm.pkl", "<b>.pkl"]
    assert result["networks"] == result["models"]["lgbm.pkl"]["networks"]
    page = Path(result["report"]).read_text()
    assert "&lt;b&gt;.pkl" in page and "<b>.pkl" not in page
    assert "<code>statement0." in page and "do not depend on the features" in page
    assert "no mlp among" in tenset(f"{command} --cost-model mlp")[1]


def test_no_output_replaces_a_file_of_another_kind(tenset):
    tenset("train --models random")
    Path("notes.txt").write_text("precious")
    for command, other in (
        ("train --models random --out-file", "log.json"),
        ("make-dataset --logs log.json --min-sample-size 1 --out-file", "random.pkl"),
        ("eval-model --cost-model random --log-file log.json --report", "log.json.tasks"),
        ("report log.json --output", "dataset.pkl"),
    ):
        for name in (other, "notes.txt"):
            before = Path(name).read_bytes()
            assert "remove it, or name another" in tenset(f"{command} {name}")[1]
            assert Path(name).read_bytes() == before
        assert tenset(f"{command} new")[0] and tenset(f"{command} new")[0]
        Path("new").unlink()


def test_tune_names_a_model_that_is_missing_or_of_another_kind(tenset):
    tune = "tune --network dcgan --cost-model"
    with pytest.raises(api.TensetError, match="holds xgb, not mlp"):
        api.CostModel.load(kind="mlp")
    assert "tenset train --models mlp" in tenset(f"{tune} mlp-no-update")[1]
    assert "choose from xgb, mlp" in tenset(f"{tune} forest")[1]
    assert "learns nothing" in tenset(f"{tune} random --transfer-tune")[1]
    tenset("train")
    assert "holds xgb, not mlp" in tenset(f"{tune} mlp --load-model xgb.pkl")[1]


def test_the_sample_of_each_kind_still_ranks_its_records():
    records = api.load_records(SAMPLE)[:6]
    for kind in ("mlp", "lgbm"):
        model = api.CostModel.load(
            ROOT / "tests" / "learning" / "models" / "samples" / f"{kind}-v1.pkl"
        )
        speeds = [1 / record.latency_seconds for record in records]
        assert np.corrcoef(model.predict(records), speeds)[0, 1] > 0.5

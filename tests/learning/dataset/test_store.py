import pickle
from pathlib import Path

import numpy as np
import pytest

from tenset.errors import TensetError
from tenset.learning.dataset.split import training_rows
from tenset.learning.dataset.store import (
    DatasetWriter,
    Measurements,
    Part,
    TaskOnMachine,
    load_datasets,
    pack,
    read_chunks,
)
from tenset.learning.dataset.stored_features import StoredFeatures
from tenset.learning.features.names import FEATURE_NAMES
from tenset.system.files import state_of

SAMPLE = Path(__file__).parent / "samples" / "dataset-v2.pkl"


def write(path, chunks):
    with path.open("wb") as file:
        writer = DatasetWriter(file)
        writer.start(Part())
        for chunk in chunks:
            writer.add(chunk)
        writer.finish()
    return path


def test_version_2_loads_and_variants_share_a_best_latency():
    dataset = load_datasets([SAMPLE])
    assert dataset.features.shape == (19, len(FEATURE_NAMES))
    speeds = 2.0 ** np.arange(-5, 1)
    np.testing.assert_allclose(dataset.labels, [*speeds, *speeds / 2, *speeds, 0])


def test_files_share_a_best_latency_and_machines_do_not(tmp_path):
    chunk = next(read_chunks(SAMPLE))
    faster = chunk._replace(latencies=(chunk.latency_seconds / 4).tobytes())
    for machine, best in ((chunk.machine, 0.25), ("another", 1)):
        other = write(tmp_path / "other.pkl", [faster._replace(machine=machine)])
        assert load_datasets([SAMPLE, other]).labels[:6].max() == best


def test_a_shorter_feature_list_is_featurized_again(tmp_path):
    old = [
        chunk._replace(features=pack(chunk.rows[:, :5].tobytes())) for chunk in read_chunks(SAMPLE)
    ]
    features = load_datasets([write(tmp_path / "old.pkl", old)]).features
    assert features.shape == (19, len(FEATURE_NAMES))
    assert len(np.unique(features[:6], axis=0)) == 6


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SAMPLE.read_bytes()[:-20], "damaged"),
        (SAMPLE.read_bytes().replace(b"latencies", b"latencier"), "damaged"),
        (b"", "damaged"),
        (b"text", "damaged"),
        (pickle.dumps(print), "never loaded"),
        (b"ctvm.auto_scheduler.dataset\nDataset\n.", "original TenSet"),
        (b"\x80\x03cxgboost.core\nBooster\n.", "original TenSet"),
        (pickle.dumps({"format": "tenset dataset", "version": 3}), "upgrade"),
    ],
    ids=range(8),
)
def test_other_files_are_refused_with_the_fix(tmp_path, content, cause):
    (tmp_path / "x.pkl").write_bytes(content)
    with pytest.raises(TensetError, match=rf"x\.pkl.*{cause}.*make-dataset"):
        load_datasets([tmp_path / "x.pkl"])


def test_stored_features_come_in_even_batches_until_their_file_changes(tmp_path):
    paths = [write(tmp_path / name, read_chunks(SAMPLE)) for name in ("a.pkl", "b.pkl")]
    taken = (np.arange(38) % 3 > 0) & (np.arange(38) > 6)
    stored = StoredFeatures({path: state_of(path) for path in paths}, taken)
    batches = list(stored.batches(8))
    assert [len(batch) for batch in batches] == [8, 8, 5]
    np.testing.assert_array_equal(np.concatenate(batches), load_datasets(paths).features[taken])
    write(paths[1], list(read_chunks(SAMPLE))[:2])
    with pytest.raises(TensetError, match=r"b\.pkl: changed"):
        stored.whole()


@pytest.mark.parametrize("count", [1, 2, 3, 100])
def test_every_row_is_dealt_to_one_share_and_none_is_empty(tmp_path, count):
    paths = [write(tmp_path / name, read_chunks(SAMPLE)) for name in ("a.pkl", "b.pkl")]
    taken = (np.arange(38) % 3 > 0) & (np.arange(38) > 6)
    stored = StoredFeatures({path: state_of(path) for path in paths}, taken)
    shares, features = stored.dealt(count), load_datasets(paths).features[taken]
    assert len(shares) == min(count, len(list(stored.pieces())))
    assert sorted(np.concatenate(shares)) == list(range(len(stored)))
    for share in shares:
        np.testing.assert_array_equal(stored.take(share).whole().features, features[share])


def test_splits_keep_their_units_whole_and_follow_the_seed():
    tasks = [TaskOnMachine(f"t{task}", machine) for task in range(10) for machine in "ab"]
    dataset = Measurements(tasks, np.ones(400), np.repeat(np.arange(20), 20))

    def split(scheme, seed=0):
        return training_rows(dataset, scheme, 0.8, seed).reshape(10, 2, 20)

    assert (split("within_task").sum(2) == 16).all()
    assert (split("within_task") == split("within_task")).all()
    assert (split("within_task") != split("within_task", 1)).any()
    assert sorted(split("by_task").sum((1, 2))) == [0] * 2 + [40] * 8
    assert sorted(split("by_target").sum((0, 2))) == [0, 200]
    with pytest.raises(TensetError, match="two machines"):
        training_rows(load_datasets([SAMPLE]), "by_target", 0.9, 0)

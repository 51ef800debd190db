import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tenset
from tenset.backend.export import export
from tests.runtime import toy
from tests.runtime.open_networks import DECODER, assert_same, exported, network_of, reference_of

KEY, ENCODER = "past_key_values.0.key", "past_key_values.0.encoder"
TIES = {"present.0.key": KEY, "next_total": "total", "present.0.encoder": ENCODER}
FIRST, LATER = np.array([False]), np.array([True])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tenset.load(exported(network_of(DECODER), tmp_path_factory.mktemp("decoder")), threads=1)


@pytest.fixture(scope="module")
def reference():
    return reference_of(DECODER)


def tokens(seed, batch=3, steps=40):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 4, (batch, 1 if step else 5)) for step in range(steps)]


def by_hand(run, steps):
    """Each step's `y`, and the tied inputs after the last."""
    batch = len(steps[0])
    key, total = np.zeros((batch, 2, 0, 1), "float32"), np.zeros((batch, 2), "float32")
    encoder, results = total[:, :0], []
    for at, ids in enumerate(steps):
        y, key, total, made = run(ids, key, total, encoder, LATER if at else FIRST)
        encoder = encoder if at else made
        results.append(y)
    return results, [key, total, encoder]


def by_state(state, steps):
    results = [state(ids, LATER if at else FIRST) for at, ids in enumerate(steps)]
    return results, [state[name] for name in TIES.values()]


def assert_runs_agree(ours, theirs):
    assert_same(ours[0] + ours[1], theirs[0] + theirs[1])


def test_a_cache_works_as_plain_inputs_and_outputs_from_length_0(model, reference):
    assert_runs_agree(by_hand(model, tokens(0)), by_hand(reference, tokens(0)))


def test_a_state_gives_what_passing_its_values_by_hand_does_and_resets(model, reference):
    state = model.state(TIES)
    assert [port.name for port in state.inputs + state.outputs] == ["ids", "is_cached", "y"]
    for seed, batch in enumerate((3, 1, 7)):
        steps = tokens(seed, batch)
        assert_runs_agree(by_state(state, steps), by_hand(reference, steps))
        state.reset()
    assert state[KEY].shape[2] == 0


def test_a_cache_grows_in_place(model):
    state, places = model.state(TIES), []
    for ids in tokens(0, steps=300):
        state(ids, LATER)
        places.append(state._held._ties[1].data)
    assert np.count_nonzero(np.diff(places)) <= 4


def test_ties_are_found_by_name_or_given_either_way_and_untied_outputs_are_dense(model, reference):
    assert model.state().ties == {"present.0.key": KEY, "present.0.encoder": ENCODER}
    state, key = model.state({"total": "next_total"}), np.ones((2, 2, 3, 1), "float32")
    ids, total = np.array([[1], [2]]), np.zeros((2, 2), "float32")
    for _ in range(3):
        y, key_after, total_after, made = reference(ids, key, total, total, FIRST)
        feed = {"ids": ids, KEY: key, ENCODER: total, "is_cached": FIRST}
        assert_same([*state(feed), state["total"]], [y, key_after, made, total_after])
        key, total = key_after, total_after


def test_a_state_starts_from_initial_values_which_it_copies(model, reference):
    key, ids = np.arange(12, dtype="float32").reshape(2, 2, 3, 1), np.array([[1], [2]])
    zeros = np.zeros((2, 2), "float32")
    expected = reference(ids, key, zeros, zeros, FIRST)
    state = model.state(TIES, initial={KEY: key})
    key += 1
    for _ in range(2):
        out = np.empty((2, 2), "float32")
        assert state(ids=ids, is_cached=FIRST, out=out) is out
        assert_same([out, state[KEY]], expected[:2])
        state.reset()
    state.reset({KEY: key[:, :, :1]})
    assert_same([state[KEY]], [key[:, :, :1]])


def test_a_failed_step_leaves_the_state_as_it_was(model, reference):
    state, steps = model.state(TIES), tokens(0, steps=25)
    for at, ids in enumerate(steps):
        with pytest.raises(tenset.TensetError, match="'ids'"):
            state(np.full((3 if at else 5, 2), 9), LATER)
        with pytest.raises(tenset.TensetError, match=r"output 'y' has shape \[3, 2\]"):
            state(ids, FIRST, out=np.empty((4, 2), "float32"))
        state(ids, LATER if at else FIRST)
    with pytest.raises(tenset.TensetError, match=r"input 'ids' has shape \[2, 1\]"):
        state(steps[1][:2], LATER)
    assert_same(dict(state).values(), by_hand(reference, steps)[1])


def test_states_are_separate_in_threads_and_one_may_be_shared(model, reference):
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(lambda seed: by_state(model.state(TIES), tokens(seed)), range(8))
        for seed, run in enumerate(runs):
            assert_runs_agree(run, by_hand(reference, tokens(seed)))
        shared = model.state(TIES)
        list(pool.map(lambda _: shared(np.array([[1]]), LATER), range(400)))
    assert shared[KEY].tolist() == [[[[3]] * 400, [[4]] * 400]]


@pytest.mark.parametrize("twin_of", [copy.copy, lambda state: pickle.loads(pickle.dumps(state))])
def test_a_copy_of_a_state_goes_its_own_way(model, twin_of):
    state, ids = model.state(TIES), np.array([[1]])
    state(ids, FIRST)
    twin = twin_of(state)
    assert state(ids + 1, LATER).tolist() == [[8, 10]]
    del state
    gc.collect()
    assert twin(ids - 1, LATER).tolist() == [[4, 6]]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: model.state({"z": "total"}), "no output 'z' to tie"),
        (lambda model: model.state({"y": "z"}), "no input 'z' to tie"),
        (lambda model: model.state({"y": "ids"}), "'y' float32.* cannot become input 'ids'"),
        (lambda model: model.state({"y": "total", "next_total": "total"}), "'total' is tied twice"),
        (lambda model: model.state(["y"]), "not a dict"),
        (lambda model: model.state(initial={"total": 0}), "'total' is not a tied input"),
        (lambda model: model.state(initial={KEY: np.zeros(3)}), r"has shape \(3,\)"),
        (lambda model: model.state(TIES)(ids=0, total=0), "'total' is tied"),
        (lambda model: model.state(TIES)(ids=0), "'is_cached' is missing"),
    ],
)
def test_a_wrong_use_is_named(model, use, message):
    with pytest.raises(tenset.TensetError, match=message):
        use(model)


def test_a_fixed_library_has_states_and_writes_to_given_arrays(tmp_path):
    export(toy.executable(counts_tasks=True), tmp_path / "model.so")
    model = tenset.load(tmp_path / "model.so", threads=1)
    with pytest.raises(tenset.TensetError, match=r"no output 'present\.\.\.'"):
        model.state()
    assert model.output_shapes(toy.IDS, toy.X) == [(4, 8), ()]
    assert model.ranges["x"] == ((4, 4), (8, 8))
    out = [np.empty((4, 8), "float32"), np.empty((), "int32")]
    assert model(toy.IDS, toy.X, out=out)[0] is out[0]
    assert_same(out[:1], [toy.expected()])
    state = model.state({"y": "x"})
    assert state(toy.IDS) == state(toy.IDS, out=out[1]) == 1
    with pytest.raises(tenset.TensetError, match="outside"):
        state(toy.IDS + 99)
    assert_same([state["x"]], [toy.expected(x=toy.expected(x=np.float32(0)))])

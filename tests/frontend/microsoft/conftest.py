import numpy as np
import pytest

from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.onnx_runtime import open_session
from tests.one_node import feed_of


def _feed(model, given):
    """Bytes take their whole range."""
    feed, generator = feed_of(model, given), np.random.default_rng(2)
    for name, x in feed.items():
        if x.dtype in (np.int8, np.uint8) and name not in given:
            feed[name] = generator.integers(0, 256, x.shape, np.uint8).view(x.dtype)
    return feed


def _assert_same_steps(model, *runs, flips=0.005, limit=2e-5, twin=None):
    network, reference = (
        import_network(model, "test"),
        open_session(twin or model, 1, is_optimized=False),
    )
    feeds = [_feed(model, given) for given in runs]
    fixed = import_network(model, "test", {name: x.shape for name, x in feeds[-1].items()})
    for imported, feed in [*((network, feed) for feed in feeds), (fixed, feeds[-1])]:
        for ours, theirs in zip(
            interpret(imported, [*feed.values()]), reference.run(None, feed), strict=True
        ):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            gaps = np.abs(ours.astype(float) - theirs)
            if ours.dtype.kind == "f":
                assert gaps.max(initial=0) <= limit * np.abs(theirs).max(initial=0)
            else:
                assert gaps.max(initial=0) <= 1 and gaps.sum() <= flips * gaps.size
    assert len(np.unique(theirs)) > 1, "the case saturates"
    return network


@pytest.fixture(scope="session")
def assert_same_steps():
    """As `assert_agrees`, where the share `flips` of the integers may be off by one. ONNX Runtime
    runs the model, or its `twin`."""
    return _assert_same_steps

import os

import pytest

from tenset.errors import TensetError
from tenset.learning.dataset.workers import ordered_map


def test_results_come_in_order_from_other_processes():
    results = list(ordered_map(lambda item: (item * item, os.getpid()), range(30), 2))
    assert [(item, square) for item, (square, _) in results] == [(i, i * i) for i in range(30)]
    assert os.getpid() not in {pid for _, (_, pid) in results[1:]}


def test_a_worker_that_dies_ends_the_run():
    with pytest.raises(TensetError, match="worker"):
        list(ordered_map(lambda item: item == 3 and os._exit(1), range(9), 2))

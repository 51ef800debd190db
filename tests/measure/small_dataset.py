"""A small dataset folder in the current one, and the programs that its logs hold."""

from tenset.cli import main
from tenset.program.target import parse_target
from tenset.records.folders import MEASURE_RECORDS, NETWORK_INFO, TO_MEASURE_PROGRAMS
from tenset.records.record import read_records
from tenset.records.task_file import TaskFile, write_task_file
from tests.models_for_tests import main_task


def _write_task(name, task):
    NETWORK_INFO.mkdir(parents=True, exist_ok=True)
    write_task_file(NETWORK_INFO / name, TaskFile(name, parse_target("llvm"), 1, (task,)))


def write_task_of_few_programs():
    """`collect` runs out of them, and so ends whatever the host's speed."""
    _write_task("relu", main_task("float[4,8] x", "y = Relu(x)"))


def dump_small_tasks(size):
    _write_task("small", main_task("float[24,32] x", "y = MatMul(x, w)", w=(32, 48)))
    assert main(["dump-programs", "--size", str(size)]) == 0


def _steps_in(folder):
    records = (record for log in folder.rglob("*.json") for record in read_records(log))
    return sorted(str((record.key, record.steps)) for record in records)


def measured():
    return _steps_in(MEASURE_RECORDS)


def unmeasured():
    return _steps_in(TO_MEASURE_PROGRAMS)

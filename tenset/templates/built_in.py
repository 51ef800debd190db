"""The built-in templates, and which lines of an AutoTVM log are of their tasks."""

from collections.abc import Hashable, Sequence
from typing import Any

from tenset.program.dtype import FLOAT32
from tenset.program.machine import Machine
from tenset.program.task import Task
from tenset.templates.conv2d import conv2d_template
from tenset.templates.cuda import cuda_template
from tenset.templates.matmul import matmul_template
from tenset.templates.space import Template

_TEMPLATES = (conv2d_template, matmul_template)
# AutoTVM's names changed between releases, as from "topi_x86_conv2d_NCHWc" to "conv2d_NCHWc.x86".
_FAMILIES = ("depthwise_conv2d_NCHWc", "conv2d_NCHWc", "dense_pack", "batch_matmul")


def template_for(task: Task, machine: Machine) -> Template | None:
    """AutoTVM's are for float32."""
    if machine.gpu:
        return cuda_template(task, machine)
    if task.graph.main_stage.dtype != FLOAT32 or any(s.dtype.is_half for s in task.graph.stages):
        return None
    return next(filter(None, (make(task, machine) for make in _TEMPLATES)), None)


def workload_of(name: str, args: Sequence[Any]) -> Hashable:
    """Equal for tasks whose configs may carry over: the operator, and its two operands."""
    return next((family for family in _FAMILIES if family in name), name), str(list(args[:2]))

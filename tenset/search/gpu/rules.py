"""Each looks at a compute graph, and returns a sketch if it fits. `direct` fits all."""

from collections.abc import Callable

from tenset.program.graph import ComputeGraph
from tenset.program.machine import Machine
from tenset.search.gpu.direct import direct_rule
from tenset.search.gpu.rows import rows_rule
from tenset.search.gpu.sketch import GpuSketch
from tenset.search.gpu.tiles import tiles_rule
from tenset.search.gpu.winograd import winograd_rule

GPU_RULES: dict[str, Callable[[ComputeGraph, Machine], GpuSketch | None]] = {
    "tiles": tiles_rule,
    "winograd": winograd_rule,
    "rows": rows_rule,
    "direct": direct_rule,
}

"""`tenset bench --profile`: each kernel's time, what bounds it, and how near the peak it is."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tenset.report.wording import counted

if TYPE_CHECKING:
    import numpy as np

    from tenset.runtime.manifest import Manifest


def report(
    library: "Manifest",
    inputs: "Sequence[np.ndarray]",
    profiles: Sequence[Sequence[float]],
    cores: int,
) -> list[dict[str, Any]]:
    """Each kernel's calls added up, the slowest first. A call's time is its median."""
    times_ms = defaultdict(list)
    for name, *seconds in zip(library.calls, *profiles, strict=True):
        if any(seconds):  # or else it is on another path
            times_ms[name].append(statistics.median(seconds) * 1e3)
    rows = sorted(((sum(ms), len(ms), name) for name, ms in times_ms.items()), reverse=True)
    whole_ms, bounds, kernels = sum(total_ms for total_ms, _, _ in rows) or 1, library.bounds, []
    is_tuned_size = bounds and bounds.input_shapes == tuple(array.shape for array in inputs)
    print(f"\n{'total ms':>10}{'share':>8}{'calls':>7}{'of peak':>9}  {'bound by':<21}kernel")
    for total_ms, calls, name in rows:
        bound, peak_seconds = bounds.kernels.get(name, (None, 0)) if bounds else (None, 0)
        is_known = is_tuned_size and peak_seconds and total_ms
        of_peak = 1e3 * peak_seconds / cores / total_ms if is_known else None
        print(
            f"{total_ms:>10.3f}{total_ms / whole_ms:>8.1%}{calls:>7}"
            f"{f'{of_peak:.0%}' if of_peak else '-':>9}  {bound or '-':<21}{name}"
        )
        kernel = {"name": name, "calls": calls, "total_ms": total_ms}
        kernels.append(kernel | {"bound": bound, "of_peak": of_peak})
    if not bounds:
        print("The library does not say what bounds its kernels; export it again to see that")
    elif library.is_for_gpu:
        print(
            "Each call was repeated alone, so its weights were in the cache. Bounds are estimated, "
            f"and the peak is each task's roofline on the {bounds.cpu}; docs/gpu.md explains them"
        )
    elif is_tuned_size:
        print(
            f"Bounds are estimated. The peak is each task's roofline "
            f"on {counted(cores, 'core')} of {bounds.cpu}; Winograd or a faster machine "
            "can pass it. docs/estimates.md explains each bound"
        )
    else:
        print(
            "Bounds are estimated at the sizes that it was tuned for; only there is the peak known"
        )
    return kernels

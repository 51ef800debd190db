"""A TuneContext that starts at once. TVM's own constructor imports every tensor intrinsic."""

from typing import Any

from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api


def mute(*_: object) -> None:
    pass


class LightContext(ms.TuneContext):
    def __init__(self, module: Any, target: Any, strategy: Any = None, name: str = "main") -> None:
        space = ms.space_generator.ScheduleFn(lambda _: None, [], [], {})
        self.__init_handle_by_constructor__(
            _ffi_api.TuneContext, module, target, space, strategy, name, 1, 1, mute
        )
        _ffi_api.TuneContextInitialize(self)

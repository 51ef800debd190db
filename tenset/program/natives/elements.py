"""How an algorithm is told the type of its elements."""

# In the order of the enum in runtime/driver/natives/elements.h. A bool goes as a uint8.
_TYPES = "float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()


def type_number(dtype: str) -> int:
    return _TYPES.index("uint8" if dtype == "bool" else dtype)

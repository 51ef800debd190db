"""Compiles the featurizer, a plain subset of Python, in about a second and with no C compiler.

Numba gives the same numbers, but takes half a minute over these few functions.

| a function may use | which is |
|---|---|
| `int`, `float`, `bool` | 64 bits each. Two float32 fields give a float32, as in NumPy. |
| arrays, and named tuples of arrays and numbers | from the entry's arguments. No index is tested. |
| one element of an array of records | a reference, whose fields are attributes |
| variables | of the type that they first get; a float takes an int too |
| `if`, `while`, `for` over a range or an array, `break`, `continue`, `return` | as in Python |
| arithmetic, comparisons, `x if y else z` | as in NumPy: dividing by zero raises nothing |
| `and`, `or`, `not` | always a bool |
| a module's numbers, and its annotated functions | read when they are compiled |
| `min`, `max`, `len`, `int`, `float`, `math.ceil`, `math.gcd`, `math.sqrt` | as in Python |

`values.py` has the types and the arithmetic, `expressions.py` and `translate.py` turn syntax into
LLVM's IR, and `machine_code.py` compiles, keeps and calls that.
"""

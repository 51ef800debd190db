"""The analytical estimate: a program's time, from its loop nest and its processor's table.

It counts what a core must do, and divides by what the core can do. Reading order:

| file | finds |
|---|---|
| `formulas.py` | a formula's instructions, and the axes along which each changes |
| `sheet.py` | the working memory, and the processor as plain numbers |
| `body.py` | the straight code inside a statement's last loop: what is vectorized and unrolled |
| `core.py` | that code's turns on each pipe, its spills, and its chains of dependent additions |
| `threads.py` | the busiest core's share of each loop, and what a launch costs |
| `memory.py` | the lines that each cache misses, and how much of their wait no work covers |
| `attention.py` | all that for a running softmax, whose steps do not show its loops |
| `program.py` | the sum, and its parts |

All but the first two are compiled. `reading.py` and `kernel.py` turn rows of features back into
speeds, and into seconds and words. docs/estimates.md says where the constants come from.
"""

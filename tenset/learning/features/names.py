"""The feature list. Released models depend on it: add at the end, and never redefine an entry.

Each value is stored as log2(1 + x). Sizes are relative to the machine's lanes, registers, caches
and cores, so that a model carries over to another machine. "Relative" times are divided by the
time that the task's arithmetic takes at the machine's peak.
"""

FEATURE_VERSION = 4

PROGRAM_FEATURES = (
    "task_cycles",  # the task's arithmetic at the peak, in thousands of cycles
    "task_intensity",  # flops for each byte of inputs and outputs
    "weights_in_l2",  # bytes of weights over the size of L2
    "weight_share",  # bytes of weights for each cycle at the peak
    "lanes",
    "cores",
    "statements",
    "root_statements",  # each is one launch of the thread pool
    "work",  # arithmetic done over the task's own: under 1 for Winograd, over 1 for recomputation
    "time",  # relative; the sum of the statements' estimates
    "compute_time",  # relative; without the caches
    "side_time",  # relative; of all statements but the first
    "serial_time",  # relative; of statements outside any parallel loop
    "l2_traffic",  # bytes for each cycle at the peak, of all statements
    "l3_traffic",
    "shared_scratch",  # bytes of intermediate tensors at the root, over L2
    "private_scratch",  # bytes of those inside loops, over L1
    "code_size",  # vector statements after unrolling
)

# The first statement is the one with the most arithmetic; the others follow by estimated time.
STATEMENT_SLOTS = 3
STATEMENT_FEATURES = (
    "time",  # relative; a rough estimate from instructions, latency, traffic and balance
    "compute_time",
    "instructions",  # cycles for each iteration, times lanes
    "iterations",  # for each flop of the task
    "redundancy",  # iterations over those of the unscheduled stage
    "flops",  # of one iteration
    "math_calls",
    "conditions",  # of one iteration
    "divisions",  # index terms with // or %
    "reduction",  # elements summed for one output
    "depth",  # loops of extent over 1 around it
    "outer_depth",  # those that belong to other stages
    "region",  # bytes computed in one execution, over L1
    "tail_tests",  # splits that do not divide and need a test
    "tail_shifts",  # those that shift their last tile instead
    "prefetches",
    "parallel_jobs",  # for each core
    "parallel_balance",  # the busy share of the cores' time
    "parallel_launches",
    "core_traffic",  # bytes that all cores touch between them, over the distinct bytes
    "vector_length",  # of the vectorized loop, in registers
    "vector_use",  # the filled share of those registers
    "vector_gathers",  # operands that it cannot load in one piece
    "inner_extent",  # of the innermost loop, in registers
    "inner_reduces",
    "inner_stride_output",  # elements between its iterations
    "inner_stride_a",  # operands a and b are the first two
    "inner_stride_b",
    "second_extent",  # of the loop around that one
    "second_reduces",
    "second_stride_output",
    "second_stride_a",
    "second_stride_b",
    "third_extent",
    "unroll_limit",
    "unrolled",  # vector statements in the unrolled body
    "unrolled_outputs",  # distinct elements in that body, over the elements of all registers
    "unrolled_a",
    "unrolled_b",
    "unrolled_reuse",  # its iterations for each distinct element
    "unrolled_run",  # contiguous outputs in it, in registers: what LLVM can vectorize by itself
    "rolled_extent",  # of the innermost loop that stays a loop
    "rolled_reduces",
    "tile",  # accumulators inside the innermost reduction loop, over the registers
    "tile_run",  # their contiguous run, in registers
    "tile_pressure",  # those and the smaller operand, over the registers
    "tile_loads",  # operand loads for each accumulator
    "tile_is_unrolled",
    "tile_lifetime",  # reduction steps before the accumulators change
    "reduction_inner",  # extent of the innermost reduction loop
    "reduction_stride_a",
    "reduction_stride_b",
    "reduction_outputs",  # bytes written inside the outermost reduction loop, over L1
    "reuse_distance_a",  # bytes touched between uses of an element by a rolled loop, over L1
    "reuse_distance_b",
    "reuse_a",  # extent of that loop
    "reuse_b",
    "l1_traffic",  # bytes into L1 for each iteration, times lanes
    "l1_traffic_a",
    "l1_traffic_b",
    "l2_traffic",
    "l2_traffic_a",
    "l2_traffic_b",
    "l2_fill",  # the share of L2 that the largest fitting loops use
)

# All 0 for a program that binds no loop. "The kernel" is the one that holds the first statement.
GPU_FEATURES = (
    "blocks",  # of the kernel, for each multiprocessor
    "threads",  # of one block
    "vthreads",
    "reduction_threads",  # the most threads that share one reduction
    "shared_memory",  # bytes of one block, over those of a multiprocessor
    "local_memory",  # elements that one thread holds, with all its vthreads
    "occupancy",  # threads that a multiprocessor runs at once, over 2,048
    "barriers",  # how often one block fills a shared stage
    "global_traffic",  # bytes to and from global memory for each flop, of all kernels
    "scatter",  # those bytes, which move in whole sectors, over the bytes that are used
)

# Of the first statement. Its tile is the loops inside its innermost reduction loop, and a job is
# one iteration of its parallel loops.
LAYOUT_FEATURES = (
    "set_lines_a",  # the tile's cache lines that compete for one set of L1
    "set_lines_b",
    "set_lines_output",
    "pages_a",  # that the tile touches
    "pages_b",
    "tile_stride_a",  # the longest in the tile, in cache lines
    "job_cycles",  # at the peak, in thousands
    "job_bytes_a",  # over L1
    "job_bytes_b",
    "job_run_a",  # contiguous cache lines
    "core_bytes_a",  # that one core's jobs touch, over L2
    "core_bytes_b",
    "core_bytes_output",
    "core_spread",  # how many cores read each byte of a
)

# The parts of the analytical estimate, each over the whole. Work on different pipes and caches
# overlaps, so they add up to more than 1.
ESTIMATE_PARTS = (
    "multiplying",  # on the pipes that multiply
    "computing",  # on all vector pipes
    "loading",
    "storing",
    "issuing",  # instructions of any kind
    "waiting",  # for a sum's last term, a division or a call
    "spilling",  # the time of values that have no register
    "side_work",  # the cycles of all statements but the first
    "code",  # fetching it once
    "l2",  # moving lines from there
    "l3",
    "memory",
    "foreign",  # from other cores' caches
    "stalls",  # what no work covers of those four
    "idling",  # of the average core, while the busiest finishes
    "launching",
)
# All 0 for a program that binds loops on a GPU.
ESTIMATE_FEATURES = (
    *ESTIMATE_PARTS,
    "estimate",  # over the next
    "ideal_microseconds",  # at the peak of all cores; the same for all programs of a task
    "input_bytes",  # but for weights
    "output_bytes",
    "weight_bytes",  # as the task's own graph has them
    "task_flops",
    "ideal_arithmetic",  # the share of the ideal time that those take at the peak
    "stock_tvm",  # whether TVM's own backend compiled it, as in Ansor's records
    "running_keys",  # the pragmas of a running softmax
    "query_tile",
    "attention_jobs",  # for each core
)

FEATURE_NAMES = (
    *PROGRAM_FEATURES,
    *(f"statement{slot}.{name}" for slot in range(STATEMENT_SLOTS) for name in STATEMENT_FEATURES),
    *(f"gpu.{name}" for name in GPU_FEATURES),
    *(f"layout.{name}" for name in LAYOUT_FEATURES),
    *(f"physics.{name}" for name in ESTIMATE_FEATURES),
)

# Those that all programs of a task have in common, whatever their variants.
TASK_FEATURES = (
    "lanes",
    "cores",
    *(f"physics.{name}" for name in ("input_bytes", "output_bytes", "weight_bytes", "task_flops")),
    *(f"physics.{name}" for name in ("ideal_microseconds", "ideal_arithmetic", "stock_tvm")),
)

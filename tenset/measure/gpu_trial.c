/* Check or time one kernel on a GPU, through the code with which a library runs its own. This
 * machine calls it through ctypes, and an RPC server through its agent. gpu_requests.py asks. */
#include "cuda/gpu.h"

#include <stdarg.h>
#include <stdio.h>

enum { DESCRIBE, CHECK, TIME, END };
enum { MOST_RUNS = 30, MOST_REPEATS = 16, UNWRITTEN_BYTE = 0xFF, WEIGHT_BYTE = 0x3C };
static const double GRAPH_SECONDS = 2e-4; /* so that its launch hardly counts */

typedef struct {
  int64_t purpose, cuda_version, capability, launch_count, memory_bytes, weights_bytes;
  int64_t flushed_bytes, microseconds, array_count;
  struct {
    int64_t is_weight, offset, bytes;
  } arrays[]; /* the inputs and then the output; the launches follow */
} Trial;

typedef struct {
  char problem[512];
  GpuFacts gpu;
  int64_t runs;
  double seconds[MOST_RUNS];
} Answer;

typedef struct {
  const Trial *trial;
  GpuCode code;
  Handle module, stream;
  Address memory, weights, flushed;
  Graph graph;
} State;

/* Weights that are timed have no values of their own, as on a CPU. */
static int upload(State *state, void *const *arrays, int copies) {
  const Trial *trial = state->trial;
  size_t bytes = copies * trial->weights_bytes;
  int status = tenset_gpu_alloc(&state->memory, trial->memory_bytes);
  TRY(tenset_gpu_alloc(&state->weights, bytes));
  TRY(cuda.cuMemsetD8Async(state->memory, UNWRITTEN_BYTE, trial->memory_bytes, state->stream));
  if (bytes) TRY(cuda.cuMemsetD8Async(state->weights, WEIGHT_BYTE, bytes, state->stream));
  for (int i = 0; i < trial->array_count - 1; i++) {
    int is_weight = trial->arrays[i].is_weight;
    Address to = (is_weight ? state->weights : state->memory) + trial->arrays[i].offset;
    if (trial->arrays[i].bytes && (!is_weight || trial->purpose == CHECK))
      TRY(cuda.cuMemcpyAsync(to, (Address)arrays[i], trial->arrays[i].bytes, state->stream));
  }
  return status;
}

static int repeat(State *state, int repeats, int copies) {
  int status = 0;
  tenset_free_graph(&state->graph);
  for (int i = 0; i < repeats; i++) {
    Address weights = state->weights + i % copies * state->trial->weights_bytes;
    TRY(tenset_add_launches(&state->graph, &state->code, &state->module, weights, state->memory,
                            ALL_CALLS));
  }
  return TRY(tenset_launch_graph(&state->graph, state->stream));
}

static int check(State *state, void *const *arrays) {
  int last = state->trial->array_count - 1, status = upload(state, arrays, 1);
  TRY(repeat(state, 1, 1));
  return TRY(cuda.cuMemcpyAsync((Address)arrays[last],
                                state->memory + state->trial->arrays[last].offset,
                                state->trial->arrays[last].bytes, state->stream));
}

/* In a network a kernel follows another in a graph, and its weights were last read a run ago. So
 * here it is repeated in a graph, each time with other weights, after the rest of the network's have
 * gone through the cache. */
static int time_runs(State *state, void *const *arrays, Answer *answer) {
  const Trial *trial = state->trial;
  int64_t fitting = trial->flushed_bytes / (trial->weights_bytes + 1) + 1;
  int copies = fitting < MOST_REPEATS ? fitting : MOST_REPEATS,
      status = upload(state, arrays, copies);
  double once = 0, spent = 0;
  TRY(tenset_gpu_alloc(&state->flushed, trial->flushed_bytes + 1));
  TRY(repeat(state, 1, 1));
  TRY(tenset_time_graph(&state->graph, state->stream, &once));
  int repeats = once * MOST_REPEATS < GRAPH_SECONDS ? MOST_REPEATS : GRAPH_SECONDS / once + 1;
  TRY(repeat(state, repeats, copies));
  for (; !status && answer->runs < MOST_RUNS && spent < trial->microseconds * 1e-6; answer->runs++) {
    TRY(cuda.cuMemsetD8Async(state->flushed, 0, trial->flushed_bytes + 1, state->stream));
    TRY(tenset_time_graph(&state->graph, state->stream, &once));
    answer->seconds[answer->runs] = once / repeats;
    spent += once;
  }
  return status;
}

static int run(State *state, void *const *arrays, Answer *answer) {
  int status = tenset_enter_gpu();
  if (status) return status;
  TRY(cuda.cuStreamCreate(&state->stream, 0));
  TRY(tenset_load_modules(&state->code, &state->module));
  TRY(state->trial->purpose == CHECK ? check(state, arrays) : time_runs(state, arrays, answer));
  int waited = cuda.cuCtxSynchronize();
  tenset_free_graph(&state->graph);
  tenset_unload_modules(&state->code, &state->module);
  if (state->stream) cuda.cuStreamDestroy_v2(state->stream);
  if (state->memory) cuda.cuMemFree_v2(state->memory);
  if (state->weights) cuda.cuMemFree_v2(state->weights);
  if (state->flushed) cuda.cuMemFree_v2(state->flushed);
  tenset_leave_gpu();
  return status ? status : waited;
}

/* The arrays follow. It fails only when it is told to end, which makes an agent exit. */
int tenset_gpu_trial(const Trial *trial, Answer *answer, const void *image, const char *symbol, ...) {
  if (trial->purpose == END) return 1;
  void *arrays[trial->array_count + 1];
  va_list values;
  va_start(values, symbol);
  for (int i = 0; i < trial->array_count; i++) arrays[i] = va_arg(values, void *);
  va_end(values);
  const int64_t *launches = (const int64_t *)&trial->arrays[trial->array_count];
  State state = {trial, {1, trial->launch_count, &image, &symbol, launches}};
  const char *problem = tenset_open_gpu(trial->cuda_version, trial->capability);
  *answer = (Answer){.gpu = tenset_gpu};
  if (!problem && trial->purpose != DESCRIBE)
    problem = tenset_gpu_problem(run(&state, arrays, answer));
  snprintf(answer->problem, sizeof answer->problem, "%s", problem ? problem : "");
  return 0;
}

/* A library's runs. All callers share the weights on the GPU. Each session has its own arena there,
 * with room for the ports, so its graph never changes: a run copies in, launches it and copies out.
 * A port may be in the host's memory or in the GPU's, which CUDA tells from its address.
 *
 * A session's stream waits for CUDA's default one, on which DLPack's arrays are handed over. */
#include "gpu.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#define NETWORK tenset_gpu_network

enum { PROFILED_REPEATS = 8 };

typedef struct GpuSession {
  Address memory;
  Handle stream;
  Graph graph;
} GpuSession;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Handle *modules;
static _Atomic Address weights;

static const char *open_gpu(void) {
  return tenset_open_gpu(NETWORK.cuda_version, NETWORK.capability);
}

static int copy_and_wait(Address to, Address from, size_t bytes) {
  int status = bytes ? cuda.cuMemcpyAsync(to, from, bytes, NULL) : 0;
  return TRY(cuda.cuStreamSynchronize(NULL));
}

static int upload(const char *stored) {
  if (!modules && !(modules = calloc(NETWORK.code.kernel_count + 1, sizeof(Handle))))
    return OUT_OF_MEMORY;
  size_t bytes = tenset_network.weights_bytes;
  Address made = 0;
  int status = tenset_load_modules(&NETWORK.code, modules);
  TRY(tenset_gpu_alloc(&made, bytes));
  TRY(copy_and_wait(made, (Address)stored, bytes));
  if (status && made) cuda.cuMemFree_v2(made);
  if (status) return status;
  if (stored == tenset_network.weights) madvise((void *)stored, bytes, MADV_DONTNEED);
  weights = made;
  return 0;
}

static void release(GpuSession *session) {
  tenset_free_graph(&session->graph);
  if (session->stream) cuda.cuStreamDestroy_v2(session->stream);
  if (session->memory) cuda.cuMemFree_v2(session->memory);
}

static int prepare(Run *run) {
  int status = 0;
  if (!weights) {
    pthread_mutex_lock(&lock);
    if (!weights) status = upload(run->weights);
    pthread_mutex_unlock(&lock);
  }
  if (status || run->session->gpu) return status;
  GpuSession made = {0};
  TRY(tenset_gpu_alloc(&made.memory, tenset_network.arena_bytes));
  TRY(cuda.cuStreamCreate(&made.stream, 0));
  TRY(tenset_add_launches(&made.graph, &NETWORK.code, modules, weights, made.memory, ALL_CALLS));
  TRY((run->session->gpu = malloc(sizeof made)) ? 0 : OUT_OF_MEMORY);
  if (status) return release(&made), status;
  *run->session->gpu = made;
  run->session->arena_bytes = tenset_network.arena_bytes;
  return 0;
}

static int copy_ports(const GpuSession *session, void *const *data, int are_inputs) {
  int status = 0, inputs = tenset_network.input_count;
  for (int i = are_inputs ? 0 : inputs; i < (are_inputs ? inputs : tenset_network.port_count); i++) {
    const Port *port = &tenset_network.ports[i];
    Address ours = session->memory + NETWORK.port_offsets[i], theirs = (Address)data[i];
    size_t bytes = tenset_bytes_of(port, port->shape);
    if (bytes)
      TRY(cuda.cuMemcpyAsync(are_inputs ? ours : theirs, are_inputs ? theirs : ours, bytes,
                             session->stream));
  }
  return status;
}

/* A call is too brief for two events, so each is repeated. None overwrites what it reads. */
static int profile(const GpuSession *session, double *seconds) {
  int status = 0;
  for (int call = 0; call < tenset_network.call_count && !status; call++) {
    Graph graph = {0};
    for (int i = 0; i < PROFILED_REPEATS; i++)
      TRY(tenset_add_launches(&graph, &NETWORK.code, modules, weights, session->memory, call));
    TRY(tenset_launch_graph(&graph, session->stream));
    TRY(tenset_time_graph(&graph, session->stream, &seconds[call]));
    seconds[call] /= PROFILED_REPEATS;
    tenset_free_graph(&graph);
  }
  return status;
}

static int run_in(GpuSession *session, const Request *request, int32_t *checks) {
  double *seconds = request->options.seconds;
  int status = copy_ports(session, request->data, 1);
  TRY(seconds ? profile(session, seconds) : tenset_launch_graph(&session->graph, session->stream));
  if (NETWORK.check_count)
    TRY(cuda.cuMemcpyAsync((Address)checks, session->memory + NETWORK.checks_offset,
                           NETWORK.check_count * sizeof *checks, session->stream));
  TRY(copy_ports(session, request->data, 0));
  int waited = cuda.cuStreamSynchronize(session->stream); /* the caller's memory may go after this */
  return status ? status : waited;
}

static const char *run(Run *run) {
  if (tenset_is_cancelled(run)) return tenset_cancelled;
  if (!run->session->gpu && !tenset_charge(run, tenset_network.arena_bytes)) return tenset_no_arena;
  int32_t checks[NETWORK.check_count + 1];
  int status = tenset_enter_gpu();
  if (status) return tenset_gpu_problem(status);
  TRY(prepare(run));
  TRY(run_in(run->session->gpu, run->request, checks));
  tenset_leave_gpu();
  for (int i = 0; i < NETWORK.check_count && !status; i++)
    if (checks[i]) return NETWORK.check_errors[i];
  return tenset_gpu_problem(status);
}

static void free_session(GpuSession *session) {
  if (!tenset_enter_gpu()) {
    release(session);
    tenset_leave_gpu();
  }
  free(session);
}

static void close_gpu(void) {
  if (modules && !tenset_enter_gpu()) {
    if (weights) cuda.cuMemFree_v2(weights);
    tenset_unload_modules(&NETWORK.code, modules);
    tenset_leave_gpu();
  }
  free(modules);
  tenset_close_gpu();
}

const Accelerator tenset_cuda = {open_gpu, run, tenset_gpu_status, free_session, close_gpu};

/* For runtime/device_arrays.py */

#define ON_GPU(call)                          \
  int status = tenset_enter_gpu();            \
  if (status) return tenset_gpu_problem(status); \
  status = (call);                            \
  tenset_leave_gpu();                         \
  return tenset_gpu_problem(status)

const char *tenset_device_allocate(Address *address, size_t bytes) {
  ON_GPU(tenset_gpu_alloc(address, bytes));
}

const char *tenset_device_free(Address address) { ON_GPU(cuda.cuMemFree_v2(address)); }

const char *tenset_device_wait(void) { ON_GPU(cuda.cuCtxSynchronize()); }

const char *tenset_device_copy(Address to, Address from, size_t bytes) {
  ON_GPU(copy_and_wait(to, from, bytes));
}

/* One run of the network: get a part of the cores, borrow a session, make each call.
 * measure/jit.py is its twin, for a run without a C compiler. */
#include "driver.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

enum { GUARD_BYTES = 2 << 20 };

const char tenset_no_memory[] =
    "there is no memory for the network's tensors at these sizes; use smaller inputs, or free some";
const char tenset_no_arena[] = "there is no memory for the network's activations; free some";
const char tenset_over_limit[] = "the run needs more memory than it is allowed";
const char tenset_cancelled[] = "the run was cancelled";
const char tenset_unloading[] = "the library is being unloaded";

/* The CPUs that the calling thread has named, if any */

static _Thread_local cpu_set_t named_cpus;
static _Thread_local int named_count;

int tenset_named_cpus(void) { return named_count; }

void tenset_set_cpus(const cpu_set_t *cpus) {
  named_cpus = cpus ? *cpus : (cpu_set_t){0};
  named_count = CPU_COUNT(&named_cpus);
}

const char *tenset_use_cpus(const int *cpus, int count) {
  static _Thread_local char problem[128];
  cpu_set_t allowed = {0}, named = {0};
  sched_getaffinity(0, sizeof allowed, &allowed);
  for (int i = 0; i < count; i++) {
    if (cpus[i] < 0 || !CPU_ISSET(cpus[i], &allowed)) {
      int exists = cpus[i] >= 0 && cpus[i] < sysconf(_SC_NPROCESSORS_CONF);
      snprintf(problem, sizeof problem, "%s CPU %d; choose among those of this thread's affinity",
               exists ? "this thread is not allowed to run on" : "this machine has no", cpus[i]);
      return problem;
    }
    CPU_SET(cpus[i], &named);
  }
  tenset_set_cpus(&named);
  return NULL;
}

/* Sessions. The list of those that are lent only grows, so it needs no lock. Each serves one set of
 * CPUs, so that its arena stays there. Asking for shapes waits for no core, so it has sessions of its
 * own: then there are no more arenas than cores. */

typedef struct Loan {
  Session session;
  atomic_flag is_taken;
  int is_for_shapes;
  cpu_set_t cpus;
  struct Loan *next;
} Loan;

static _Atomic(Loan *) loans;
static atomic_int is_unloading, runs_in_progress;
static _Thread_local Run *this_run;

static Loan *borrow_session(int is_for_shapes) {
  for (Loan *loan = loans; loan; loan = loan->next)
    if (loan->is_for_shapes == is_for_shapes && CPU_EQUAL(&loan->cpus, &named_cpus) &&
        !atomic_flag_test_and_set(&loan->is_taken))
      return loan;
  Loan *loan = malloc(sizeof(Loan));
  if (!loan) return NULL;
  *loan = (Loan){.is_for_shapes = is_for_shapes, .cpus = named_cpus, .next = loans};
  atomic_flag_test_and_set(&loan->is_taken);
  while (!atomic_compare_exchange_weak(&loans, &loan->next, loan)) continue;
  return loan;
}

static int map_memory(Run *run) {
  Session *session = run->session;
  size_t bytes = tenset_network.arena_bytes;
  if (!session->arena && !tenset_network.script && !tenset_network.gpu) {
    if (!tenset_charge(run, bytes) || !(session->arena = tenset_map_huge(bytes))) return 0;
    session->arena_bytes = bytes;
  }
  if (session->stack) return 1;
  char *stack = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (stack == MAP_FAILED) return 0;
  mprotect(session->stack = stack, GUARD_BYTES, PROT_NONE);
  return 1;
}

void tenset_empty_session(Session *session) {
  if (session->machine) tenset_network.free_machine(session->machine);
  if (session->gpu) tenset_network.gpu->free_session(session->gpu);
  tenset_unmap_huge(session->arena, tenset_network.arena_bytes);
  if (session->stack) munmap(session->stack, GUARD_BYTES + STACK_BYTES);
  *session = (Session){0};
}

/* A child has none of its parent's other threads: neither workers nor callers. */
static void reset_after_fork(void) {
  for (Loan *loan = loans; loan; loan = loan->next) atomic_flag_clear(&loan->is_taken);
  runs_in_progress = this_run != NULL;
  tenset_forget_pools();
  tenset_reset_weights_after_fork();
}

__attribute__((constructor)) static void on_load(void) {
  pthread_atfork(NULL, NULL, reset_after_fork);
}

/* This also runs at exit, when other threads may be in a run: what they use must stay. */
__attribute__((destructor)) static void on_unload(void) {
  is_unloading = 1;
  if (runs_in_progress) return;
  tenset_free_pools();
  tenset_free_weights();
  for (Loan *loan = atomic_exchange(&loans, NULL), *next; loan; loan = next) {
    next = loan->next;
    tenset_empty_session(&loan->session);
    free(loan);
  }
  if (tenset_network.gpu) tenset_network.gpu->close();
}

/* Running */

static _Thread_local Simulation *this_simulation;

void tenset_simulate(Simulation *simulation) { this_simulation = simulation; }

static int launch_on_threads(LoopBody body, void *closure, int task_count) {
  Seat *seat = this_run->seat;
  int threads = seat ? seat->threads : 1;
  Cut cut = tenset_cut(threads);
  if (!seat) return this_run->request->pool(body, closure, task_count);
  tenset_team_shrink(&seat->team, threads);
  return tenset_team_launch(&seat->team, cut, body, closure);
}

static int launch(LoopBody body, void *closure, int task_count) {
  Run *run = this_run;
  if (!run->is_serial && !this_simulation) return launch_on_threads(body, closure, task_count);
  Cut cut = tenset_cut(run->request->options.threads);
  if (run->is_serial) return body(0, &(LoopGroup){NULL, 1}, closure);
  return tenset_time_shares(this_simulation, run->call, cut.threads, body, closure);
}

/* These replace the kernels' weak pointers, which would stay NULL without TVM's loader. */
Launcher __TVMBackendParallelLaunch = launch;
void *__TVMBackendAllocWorkspace = tenset_allocate;
void *__TVMBackendFreeWorkspace = tenset_free;

static const char *make_fixed_calls(Run *run) {
  double *seconds = run->request->options.seconds;
  const char *problem = NULL;
  for (int number = 0; number < tenset_network.call_count && !problem; number++) {
    if (tenset_is_cancelled(run)) return tenset_cancelled;
    double start = seconds ? tenset_clock_seconds() : 0;
    run->call = number;
    problem = tenset_network.call(number, run->request->data, run->weights, run->session->arena);
    if (seconds) seconds[number] = tenset_clock_seconds() - start;
  }
  return problem;
}

static void make_calls(void) {
  Run *run = this_run;
  double start = this_simulation ? tenset_clock_seconds() : 0;
  run->problem = tenset_network.script ? tenset_network.run_open(run) : make_fixed_calls(run);
  if (this_simulation) this_simulation->seconds = tenset_clock_seconds() - start;
}

/* On the session's stack, because the caller's may be too small for a kernel. */
static void make_calls_on_own_stack(Run *run) {
  ucontext_t caller, callee;
  getcontext(&callee);
  callee.uc_stack = (stack_t){.ss_sp = run->session->stack + GUARD_BYTES, .ss_size = STACK_BYTES};
  callee.uc_link = &caller;
  makecontext(&callee, make_calls, 0);
  swapcontext(&caller, &callee);
}

static void run_in_session(Run *run) {
  const Request *request = run->request;
  int is_for_shapes = request->options.purpose == KNOWN_SHAPES;
  Loan *loan = request->session ? NULL : borrow_session(is_for_shapes);
  run->session = loan ? &loan->session : request->session;
  if (!run->session || !(is_for_shapes || map_memory(run))) run->problem = tenset_no_arena;
  else if (is_for_shapes) make_calls();
  else if (!(run->weights = tenset_weights(launch_on_threads))) run->problem = tenset_damaged_weights;
  else if (tenset_network.gpu) run->problem = tenset_network.gpu->run(run);
  else if (request->options.observe) make_calls(); /* Python must stay on its own stack */
  else make_calls_on_own_stack(run);
  if (loan) atomic_flag_clear(&loan->is_taken);
}

/* The caller does a share too, so it moves there for the run, and before it touches any memory.
 * One that joins others may use any of the CPUs, since the workers that it displaces will sleep. */
static void run_on_named_cpus(Run *run, const Placement *placement) {
  cpu_set_t before, own = run->seat->was_first ? tenset_place(placement, 0) : placement->cpus;
  if (sched_getaffinity(0, sizeof before, &before) || sched_setaffinity(0, sizeof own, &own)) {
    run->problem = "the system no longer lets this process run on the named CPUs; name others";
    return;
  }
  run_in_session(run);
  sched_setaffinity(0, sizeof before, &before);
}

static void run_in_turn(Run *run, int may_wait) {
  int64_t wanted = run->request->options.threads;
  int threads = wanted < 1 ? 1 : wanted < MOST_THREADS ? wanted : MOST_THREADS;
  Placement placement = {named_cpus, threads < named_count ? threads : named_count};
  if (!(run->seat = tenset_enter(&placement, threads, may_wait ? run->signal : NULL))) {
    run->problem = tenset_is_cancelled(run) ? tenset_cancelled : tenset_no_arena;
    return;
  }
  if (named_count) run_on_named_cpus(run, &placement);
  else run_in_session(run);
  tenset_leave(run->seat);
}

const char *tenset_serve(const Request *request) {
  if (tenset_check_cpu()) return tenset_check_cpu();
  atomic_int signal = 0;
  Run run = {request, .signal = request->signal ? request->signal : &signal,
             .allowance = request->allowance ? *request->allowance : SIZE_MAX};
  Run *outer = this_run; /* an observer may call the library again, and must not wait for itself */
  this_run = &run;
  runs_in_progress++;
  if (is_unloading) run.problem = tenset_unloading;
  else if (request->options.purpose == KNOWN_SHAPES || request->pool) run_in_session(&run);
  else run_in_turn(&run, !outer);
  runs_in_progress--;
  this_run = outer;
  return run.problem && run.is_over_limit && request->allowance ? tenset_over_limit : run.problem;
}

const char *tenset_run(void **ports, int threads, double *seconds) {
  int64_t *sizes = tenset_network.script ? ports[tenset_network.port_count] : NULL;
  return tenset_serve(&(Request){{RUN_INTO, threads, seconds, &(Random){0}}, ports, sizes});
}

const char *tenset_call(Options *options) {
  void **data = (void **)(options + 1);
  return tenset_serve(&(Request){*options, data, (int64_t *)(data + tenset_network.port_count)});
}

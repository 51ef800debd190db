/* One run of the network: check the CPU, borrow a session, make each call.
 * measure/jit.py is its twin, for a run without a C compiler. */
#include "driver.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

enum { GUARD_BYTES = 2 << 20 };

/* The CPU */

static char cpu_problem[1024];

static void find_cpu_problem(void) {
  char names[768] = ""; /* all that there are fit twice */
  for (int i = 0; i < tenset_network.feature_count; i++)
    if (!tenset_cpu_has(&tenset_network.features[i]))
      strcat(strcat(names, *names ? ", " : ""), tenset_network.features[i].name);
  if (*names)
    snprintf(cpu_problem, sizeof cpu_problem,
             "this CPU lacks %s, which the library uses; export it again with this CPU's --target",
             names);
}

const char *tenset_check_cpu(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_cpu_problem);
  return *cpu_problem ? cpu_problem : NULL;
}

/* The weights */

typedef struct { /* see backend/checksum.py */
  uint64_t sum, sum_of_sums;
} Checksum;

/* Four sums run side by side, each over every fourth word, and are joined at the end. */
static void add_to_checksum(Checksum *checksum, const char *data, size_t bytes) {
  typedef uint64_t Pair __attribute__((vector_size(16), may_alias));
  Pair even = {0}, odd = {0}, even_sums = {0}, odd_sums = {0}; /* words 0 and 2; 1 and 3 */
  for (const Pair *words = (const Pair *)data; words < (const Pair *)(data + bytes); words++) {
    even_sums += even += *words & UINT32_MAX;
    odd_sums += odd += *words >> 32;
  }
  Pair sums = even + odd, sums_of_sums = even_sums + odd_sums;
  checksum->sum_of_sums += bytes / 4 * checksum->sum + 4 * (sums_of_sums[0] + sums_of_sums[1]) -
                           (odd[0] + 2 * even[1] + 3 * odd[1]);
  checksum->sum += sums[0] + sums[1];
}

const char tenset_damaged_weights[] = "has damaged weights; copy or export it again";
static int are_weights_damaged;
static char *weights_copy; /* NULL if there was no room, and then the file's own pages serve */

/* Streaming cold weights from the file's small pages is TLB-bound, so they are copied. Each piece
 * is summed while it is in the cache. */
static void copy_and_check_weights(void) {
  const char *stored = tenset_network.weights;
  size_t total = tenset_network.weights_bytes;
  char *copy = tenset_map_huge(total);
  Checksum checksum = {1, 0};
  for (size_t done = 0; done < total; done += HUGE_PAGE_BYTES) {
    size_t bytes = total - done < HUGE_PAGE_BYTES ? total - done : HUGE_PAGE_BYTES;
    if (copy) {
      memcpy(copy + done, stored + done, bytes);
      madvise((void *)(stored + done), bytes, MADV_DONTNEED);
    }
    add_to_checksum(&checksum, (copy ? copy : stored) + done, bytes);
  }
  are_weights_damaged = memcmp(&checksum, stored + total, sizeof checksum) != 0;
  weights_copy = copy;
}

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

/* Sessions: all that one run needs to itself. The list only grows, so it needs no lock. Each serves
 * one set of CPUs, so that its threads and its arena stay there. */

typedef struct Session {
  atomic_flag is_taken;
  char *arena, *stack;
  struct Machine *machine;
  Team team;
  struct Session *next;
} Session;

static _Atomic(Session *) sessions;
static atomic_int is_unloading;

static Session *take_session(void) {
  for (Session *session = sessions; session; session = session->next)
    if (CPU_EQUAL(&session->team.cpus, &named_cpus) && !atomic_flag_test_and_set(&session->is_taken))
      return session;
  Session *session = calloc(1, sizeof(Session));
  char *arena = tenset_map_huge(tenset_network.arena_bytes);
  char *stack = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (!session || !arena || stack == MAP_FAILED) {
    free(session);
    tenset_unmap_huge(arena, tenset_network.arena_bytes);
    if (stack != MAP_FAILED) munmap(stack, GUARD_BYTES + STACK_BYTES);
    return NULL;
  }
  mprotect(stack, GUARD_BYTES, PROT_NONE);
  *session = (Session){.arena = arena, .stack = stack, .team.cpus = named_cpus, .next = sessions};
  atomic_flag_test_and_set(&session->is_taken);
  while (!atomic_compare_exchange_weak(&sessions, &session->next, session)) continue;
  return session;
}

/* A child has none of its parent's other threads: neither workers nor callers. */
static void reset_after_fork(void) {
  for (Session *session = sessions; session; session = session->next) {
    session->team.crew = NULL;
    atomic_flag_clear(&session->is_taken);
  }
}

__attribute__((constructor)) static void on_load(void) {
  pthread_atfork(NULL, NULL, reset_after_fork);
}

/* This also runs at exit, when other threads may be in a run: what they use must stay. */
__attribute__((destructor)) static void on_unload(void) {
  int is_in_use = 0;
  is_unloading = 1;
  for (Session *session = sessions; session; session = session->next) {
    if (atomic_flag_test_and_set(&session->is_taken)) {
      is_in_use = 1;
      continue;
    }
    tenset_team_dismiss(&session->team);
    if (session->machine) tenset_network.free_machine(session->machine);
    tenset_unmap_huge(session->arena, tenset_network.arena_bytes);
    munmap(session->stack, GUARD_BYTES + STACK_BYTES);
  }
  if (!is_in_use) tenset_unmap_huge(weights_copy, tenset_network.weights_bytes);
}

/* Running */

static _Thread_local Run *this_run;
static _Thread_local Simulation *this_simulation;

void tenset_simulate(Simulation *simulation) { this_simulation = simulation; }

static int launch(LoopBody body, void *closure, int task_count) {
  Run *run = this_run;
  Cut cut = tenset_cut(run->request->options.threads);
  if (run->is_serial) return body(0, &(LoopGroup){NULL, 1}, closure);
  if (this_simulation)
    return tenset_time_shares(this_simulation, run->call, cut.threads, body, closure);
  if (run->request->pool) return run->request->pool(body, closure, task_count);
  return tenset_team_launch(&run->session->team, cut, body, closure);
}

/* These replace the kernels' weak pointers, which would stay NULL without TVM's loader. */
Launcher __TVMBackendParallelLaunch = launch;
void *__TVMBackendAllocWorkspace = tenset_allocate;
void *__TVMBackendFreeWorkspace = tenset_free;

static void make_fixed_calls(Run *run) {
  double *seconds = run->request->options.seconds;
  for (int number = 0; number < tenset_network.call_count && !run->problem; number++) {
    double start = seconds ? tenset_clock_seconds() : 0;
    run->call = number;
    run->problem =
        tenset_network.call(number, run->request->data, run->weights, run->session->arena);
    if (seconds) seconds[number] = tenset_clock_seconds() - start;
  }
}

static void make_calls(void) {
  Run *run = this_run;
  double start = this_simulation ? tenset_clock_seconds() : 0;
  if (tenset_network.run_open) run->problem = tenset_network.run_open(run);
  else make_fixed_calls(run);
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

static void run_with_weights(Run *run) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, copy_and_check_weights);
  run->weights = weights_copy ? weights_copy : tenset_network.weights;
  if (are_weights_damaged) run->problem = tenset_damaged_weights;
  else if (run->request->options.observe) make_calls(); /* Python must stay on its own stack */
  else make_calls_on_own_stack(run);
}

/* The caller does a share too, so it moves there for the run, and before it touches any memory. */
static void run_on_named_cpus(Run *run) {
  Team *team = &run->session->team;
  int64_t threads = run->request->options.threads;
  int places = threads < 1 ? 1 : threads < named_count ? threads : named_count;
  if (team->places != places) tenset_team_dismiss(team);
  team->places = places;
  cpu_set_t before, own = tenset_place(team, 0);
  if (sched_getaffinity(0, sizeof before, &before) || sched_setaffinity(0, sizeof own, &own)) {
    run->problem = "the system no longer lets this process run on the named CPUs; name others";
    return;
  }
  run_with_weights(run);
  sched_setaffinity(0, sizeof before, &before);
}

const char *tenset_serve(const Request *request) {
  if (tenset_check_cpu()) return cpu_problem;
  Session *session = take_session();
  if (!session) return "there is no memory for the network's activations; free some";
  Run run = {request, .machine = &session->machine, .session = session};
  Run *outer = this_run; /* an observer may call the library again */
  this_run = &run;
  if (is_unloading) {
    run.problem = "the library is being unloaded";
  } else if (request->options.purpose == KNOWN_SHAPES) {
    make_calls();
  } else if (named_count) {
    run_on_named_cpus(&run);
  } else {
    run_with_weights(&run);
  }
  this_run = outer;
  atomic_flag_clear(&session->is_taken);
  return run.problem;
}

const char *tenset_run(void **ports, int threads, double *seconds) {
  int64_t *sizes = tenset_network.run_open ? ports[tenset_network.port_count] : NULL;
  return tenset_serve(&(Request){{RUN_INTO, threads, seconds, &(Random){0}}, ports, sizes});
}

const char *tenset_call(Options *options) {
  void **data = (void **)(options + 1);
  return tenset_serve(&(Request){*options, data, (int64_t *)(data + tenset_network.port_count)});
}

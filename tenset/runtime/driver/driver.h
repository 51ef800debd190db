/* The fixed part of every exported library. Read run.c first, then launch.c, team.c and pool.c.
 * Callers come through context.c or tvm_abi.c. A network with open sizes or control flow has open/
 * too, and one for a GPU has cuda/. backend/export_source.py generates the other part: the definition of `tenset_builds`. */
#ifndef TENSET_DRIVER_H
#define TENSET_DRIVER_H

#define _GNU_SOURCE
#include <sched.h>
#include <stdatomic.h>

#include "model.h"

enum { STACK_BYTES = 8 << 20 }; /* of each thread that runs kernels; one may take 2 MB */

typedef struct {
  const char *name;  /* for messages, such as "input 'x'" */
  const char *label; /* such as "input 'x' float32[1, 3]" */
  uint8_t type_code, type_bits; /* DLPack's */
  int rank;
  const int64_t *shape; /* -1 where it is open */
  int first_size;       /* its place among all ports' dimensions */
  int room_axis;        /* along which it can grow in place, or -1 */
  int past;             /* the input that an output is tied to by default, or -1 */
  uint64_t empty_axes;  /* a bit for each that starts at 0 in a state */
  tenset_port shown;
} Port;

typedef struct { /* see runtime/instructions.py */
  const char *name;
  uint32_t leaf, subleaf, register_number, bit, saved_state;
} Feature;

/* A parallel loop, as TVM's c_backend_api.h has it. Task i does the i-th share of the loop. */
typedef struct {
  void *barrier;
  int32_t task_count;
} LoopGroup;
typedef int (*LoopBody)(int task, LoopGroup *group, void *closure);
typedef int (*Launcher)(LoopBody body, void *closure, int task_count);

/* What a caller wants of an open network. runtime/open_calls.py has the same numbers and fields. */
typedef enum {
  RUN_INTO,     /* each output must have the shape that the caller says */
  RUN,          /* an output that outgrows the caller's guess is replaced by one from malloc */
  KNOWN_SHAPES, /* only those of the outputs' shapes that follow from the inputs' */
  ALL_SHAPES,   /* all of them, by a run if need be, which does not count for the random numbers */
} Purpose;

typedef struct {
  uint64_t seed;
  _Atomic uint64_t runs;
} Random;

/* An output that becomes an input of the next run. runtime/held.py has the same fields. */
typedef struct Tie {
  int64_t input;
  char *data, *spare; /* from malloc, or NULL; the output is written to the spare if it fits */
  size_t bytes, spare_bytes;
  int64_t room, *shape;
} Tie;

typedef struct {
  int64_t purpose, threads;
  double *seconds; /* NULL, or gets each call's time */
  Random *random;
  Tie *const *state;                          /* NULL, or by port; NULL for one that is not tied */
  int (*observe)(void *result, size_t bytes); /* NULL, or follows each kernel; 0 goes on */
} Options;

typedef struct { /* the memory that one run needs to itself; all zeros is an empty one */
  char *arena, *stack;
  struct Machine *machine; /* an open network's, which has its own arena */
  struct GpuSession *gpu;  /* likewise */
  size_t arena_bytes;      /* that any of them has used */
} Session;

enum { IN_USE = 1, RUNNING = 2, CANCELLED = 4, SEATED = 8 }; /* the bits of a caller's signal */

typedef struct {
  Options options;
  void **data;    /* by port */
  int64_t *sizes; /* all ports' dimensions, in order; a fixed network needs none */
  Launcher pool;  /* a foreign pool of threads, or NULL */
  /* Only a context has these. */
  Session *session;
  atomic_int *signal;
  const size_t *allowance;  /* the bytes that the run may add, or NULL */
  const size_t *room_bytes; /* by port, at each output's address */
} Request;

typedef struct {
  const Request *request;
  const char *weights;
  int call;      /* the number of the one in hand */
  int is_serial; /* whether its kernel keeps to the calling thread */
  Session *session;
  struct Seat *seat; /* NULL on a foreign pool */
  atomic_int *signal;
  size_t allowance;
  int is_over_limit;
  const char *problem;
} Run;

typedef struct { /* of the weights: whole blocks of 64 bytes, which their checksum follows */
  size_t offset, bytes;
} Span;

typedef struct { /* what runs a network in the CPU's place */
  const char *(*open)(void); /* NULL, or why it cannot */
  const char *(*run)(Run *run);
  tenset_status (*status_of)(const char *problem); /* TENSET_OK unless the device is to blame */
  void (*free_session)(struct GpuSession *session);
  void (*close)(void);
} Accelerator;

typedef struct {
  const char *manifest;
  int input_count, port_count, size_count, call_count, feature_count, span_count;
  const Port *ports; /* the inputs, then the outputs */
  const Feature *features;
  const char *weights; /* of all builds */
  const Span *spans;   /* that this one reads */
  size_t weights_bytes, arena_bytes;
  /* A fixed network makes one call at a time. Each returns NULL, or why the run must end. */
  const char *(*call)(int number, void *const *ports, const char *weights, char *arena);
  const struct Script *script; /* an open one has these */
  const char *(*run_open)(Run *run);
  void (*free_machine)(struct Machine *machine);
  const Accelerator *gpu;
} Network;

extern const Network *const tenset_builds[]; /* the best first, and then NULL */

static inline int64_t product(int64_t a, int64_t b) {
  int64_t result;
  if (!__builtin_mul_overflow(a, b, &result)) return result;
  return (a < 0) != (b < 0) ? -INT64_MAX : INT64_MAX;
}

static inline size_t tenset_bytes_of(const Port *port, const int64_t *shape) {
  int64_t bytes = port->type_bits / 8;
  for (int axis = 0; axis < port->rank; axis++) bytes = product(bytes, shape[axis]);
  return bytes;
}

static inline int tenset_is_cancelled(const Run *run) { return *run->signal & CANCELLED; }

/* Whether the run may take that much more memory. */
static inline int tenset_charge(Run *run, size_t bytes) {
  run->is_over_limit = bytes > run->allowance;
  if (!run->is_over_limit) run->allowance -= bytes;
  return !run->is_over_limit;
}

/* builds.c */
extern Network tenset_network; /* the best that this CPU can run */
int tenset_chosen_build(void);
const char *tenset_check_cpu(void); /* NULL, or why it, or the GPU, can run none */

/* weights.c */
const char *tenset_weights(Launcher launch); /* NULL if they are damaged */
extern const char tenset_damaged_weights[];  /* the message that should follow the file's name */
void tenset_reset_weights_after_fork(void);
void tenset_free_weights(void);

/* launch.c: how a launch is cut. A kernel announces each one, with about how many stores it makes.
 * One that was not announced gets one piece for each thread. */
enum { MOST_THREADS = 1024, MOST_PIECES = 16 };
typedef struct {
  int threads, pieces; /* for each of them */
} Cut;
int tenset_announce(int64_t jobs, double stores);
Cut tenset_cut(int threads); /* of the launch that the calling thread announced last */

/* A simulation does each thread's share alone, on the calling thread, and times it.
 * measure/shares.py has the same fields. */
typedef struct {
  int32_t call, thread;
  double seconds;
} Share;
typedef struct {
  int64_t room, count; /* it counts on when the room is full */
  double seconds;      /* of a network's whole run */
  Share shares[];
} Simulation;
void tenset_fetch_code(LoopBody body); /* each thread does, before its own share */
int tenset_time_shares(Simulation *simulation, int call, int threads, LoopBody body, void *closure);

/* team.c: threads that help one caller at a time. Teams may share a staff, whose workers move between
 * them. All zeros is an empty team, which gets a staff of its own. */
typedef struct {
  cpu_set_t cpus;
  int places; /* or 0, for wherever the caller may run; see `tenset_place` */
} Placement;
typedef struct {
  struct Staff *staff;
  struct Crew *crew;
  int workers;
  int most_threads; /* for which it lets the staff grow, itself included; or 0 */
} Team;
struct Staff *tenset_new_staff(const Placement *placement); /* NULL if there is no room */
int tenset_team_launch(Team *team, Cut cut, LoopBody body, void *closure);
void tenset_team_shrink(Team *team, int threads); /* frees the other workers for other teams */
void tenset_team_dismiss(Team *team);             /* ends its staff, and so all teams of that */
cpu_set_t tenset_place(const Placement *placement, int thread);

/* pool.c */
typedef struct Seat {
  Team team;
  atomic_int threads; /* its part of the cores now */
  int wanted, was_first;
  double start;
  struct Pool *pool;
  struct Seat *next;
} Seat;
/* Without a signal it waits for no core. NULL if it is cancelled, or there is no memory. */
Seat *tenset_enter(const Placement *placement, int wanted, atomic_int *signal);
void tenset_leave(Seat *seat);
void tenset_wake_caller(atomic_int *signal);
void tenset_forget_pools(void); /* after a fork */
void tenset_free_pools(void);   /* none may have a caller */

/* cores.c */
double tenset_quota_cpus(void);
int tenset_threads_for(int wanted); /* as many as can run at once; for 0, the physical cores */

/* run.c. Each that returns text returns NULL, or a message that lasts until the thread's next run. */
extern const char tenset_no_memory[], tenset_no_arena[], tenset_over_limit[], tenset_cancelled[],
    tenset_unloading[];
void tenset_empty_session(Session *session);
const char *tenset_serve(const Request *request); /* trusts the ports' memory */
/* After the ports of an open network comes a pointer to their sizes. Its seed is 0 in each run. */
const char *tenset_run(void **ports, int threads, double *seconds);
/* The ports' addresses and then their sizes follow the options: ctypes pays for each argument. */
const char *tenset_call(Options *options);
/* These hold for the calling thread's later runs, until it passes NULL, or no CPUs. */
void tenset_simulate(Simulation *simulation);
const char *tenset_use_cpus(const int *cpus, int count); /* refuses those that it may not use */
void tenset_set_cpus(const cpu_set_t *cpus);             /* trusts them */
int tenset_named_cpus(void);                             /* how many there are */

/* machine.c */
double tenset_clock_seconds(void);
uint64_t tenset_new_seed(void);
int tenset_cpu_has(const Feature *feature);
void *tenset_allocate(int device, int id, uint64_t bytes, int type_code, int type_bits);
int tenset_free(int device, int id, void *workspace);
enum { HUGE_PAGE_BYTES = 2 << 20 };
size_t tenset_whole_pages(size_t bytes);
char *tenset_map_huge(size_t bytes); /* NULL if there is no room */
void tenset_unmap_huge(char *region, size_t bytes);
void tenset_copy_rows(char *to, size_t to_stride, const char *from, size_t from_stride,
                      int64_t rows, size_t row_bytes);

#endif

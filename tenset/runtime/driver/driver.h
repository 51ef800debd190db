/* The fixed part of every exported library. Read run.c first, then launch.c, team.c and tvm_abi.c.
 * A network with open sizes or control flow has open/ too. backend/export_source.py generates the
 * other part: the definition of `tenset_network`. */
#ifndef TENSET_DRIVER_H
#define TENSET_DRIVER_H

#define _GNU_SOURCE
#include <sched.h>
#include <stddef.h>
#include <stdint.h>

enum { STACK_BYTES = 8 << 20 }; /* of each thread that runs kernels; one may take 2 MB */

typedef struct {
  const char *name;  /* for messages, such as "input 'x'" */
  const char *label; /* such as "input 'x' float32[1, 3]" */
  uint8_t type_code, type_bits; /* DLPack's */
  int rank;
  const int64_t *shape; /* -1 where it is open */
  int first_size;       /* its place among all ports' dimensions */
  int room_axis;        /* along which it can grow in place, or -1 */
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

typedef struct {
  int64_t purpose, threads;
  double *seconds; /* NULL, or gets each call's time */
  Random *random;
  struct Tie *const *state;                   /* NULL, or by port; NULL for one that is not tied */
  int (*observe)(void *result, size_t bytes); /* NULL, or follows each kernel; 0 goes on */
} Options;

typedef struct {
  Options options;
  void **data;    /* by port */
  int64_t *sizes; /* all ports' dimensions, in order; a fixed network needs none */
  Launcher pool;  /* a foreign pool of threads, or NULL */
} Request;

typedef struct {
  const Request *request;
  const char *weights;
  struct Machine **machine; /* the session's, which its first run of an open network makes */
  int call;                 /* the number of the one in hand */
  int is_serial;            /* whether its kernel keeps to the calling thread */
  struct Session *session;
  const char *problem;
} Run;

typedef struct {
  const char *manifest;
  int input_count, port_count, size_count, call_count, feature_count;
  const Port *ports; /* the inputs, then the outputs */
  const Feature *features;
  const char *weights; /* whole blocks of 64 bytes, and then their checksum */
  size_t weights_bytes, arena_bytes;
  /* A fixed network makes one call at a time. Each returns NULL, or why the run must end. */
  const char *(*call)(int number, void *const *ports, const char *weights, char *arena);
  const char *(*run_open)(Run *run);
  void (*free_machine)(struct Machine *machine);
} Network;

extern const Network tenset_network;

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

/* team.c: threads that help one caller at a time. All zeros is an empty team. */
typedef struct {
  struct Crew *crew;
  cpu_set_t cpus; /* with `places`, where new workers run; see `tenset_place` */
  int places;     /* or 0, for wherever the caller may */
} Team;
int tenset_team_launch(Team *team, Cut cut, LoopBody body, void *closure);
void tenset_team_dismiss(Team *team);
cpu_set_t tenset_place(const Team *team, int thread);

/* run.c. Each returns NULL, or a message that lasts until the thread's next run. */
const char *tenset_check_cpu(void);
extern const char tenset_damaged_weights[]; /* the message that should follow the file's name */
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
int tenset_cpu_has(const Feature *feature);
void *tenset_allocate(int device, int id, uint64_t bytes, int type_code, int type_bits);
int tenset_free(int device, int id, void *workspace);
enum { HUGE_PAGE_BYTES = 2 << 20 };
size_t tenset_whole_pages(size_t bytes);
char *tenset_map_huge(size_t bytes); /* NULL if there is no room */
void tenset_unmap_huge(char *region, size_t bytes);

#endif

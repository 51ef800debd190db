/* The fixed part of every exported library. Read run.c first, then team.c and tvm_abi.c.
 * backend/export_source.py generates the other part: the definition of `tenset_network`. */
#ifndef TENSET_DRIVER_H
#define TENSET_DRIVER_H

#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>

enum { STACK_BYTES = 8 << 20 }; /* of each thread that runs kernels; one may take 2 MB */

typedef struct {
  const char *label; /* for messages, such as "input 'x' float32[1, 3]" */
  uint8_t type_code, type_bits; /* DLPack's */
  int rank;
  const int64_t *shape;
  size_t bytes;
} Port;

typedef struct { /* see runtime/instructions.py */
  const char *name;
  uint32_t leaf, subleaf, register_number, bit, saved_state;
} Feature;

typedef struct {
  const char *manifest;
  int input_count, port_count, call_count, feature_count;
  const Port *ports; /* the inputs, then the outputs */
  const Feature *features;
  const char *weights; /* whole blocks of 64 bytes, and then their checksum */
  size_t weights_bytes, arena_bytes;
  /* Makes one call. Returns NULL, or why the run must end. */
  const char *(*call)(int number, void *const *ports, const char *weights, char *arena);
} Network;

extern const Network tenset_network;

/* A parallel loop, as TVM's c_backend_api.h has it. Task i does the i-th share of the loop. */
typedef struct {
  void *barrier;
  int32_t task_count;
} LoopGroup;
typedef int (*LoopBody)(int task, LoopGroup *group, void *closure);
typedef int (*Launcher)(LoopBody body, void *closure, int task_count);

/* team.c: threads that help one caller at a time. All zeros is an empty team. */
typedef struct {
  struct Worker *first;
} Team;
int tenset_team_launch(Team *team, int threads, LoopBody body, void *closure);
void tenset_team_dismiss(Team *team);

/* run.c. Each returns NULL, or a message that lasts as long as the library. */
const char *tenset_check_cpu(void);
extern const char tenset_damaged_weights[]; /* the message that should follow the file's name */
/* Trusts `ports`. `seconds` is NULL, or gets each call's time. */
const char *tenset_run(void *const *ports, int threads, double *seconds);
/* The same, on a foreign pool of threads if `pool` is not NULL. */
const char *tenset_run_on(void *const *ports, Launcher pool, int threads, double *seconds);

/* machine.c */
double tenset_clock_seconds(void);
int tenset_cpu_has(const Feature *feature);
void *tenset_allocate(int device, int id, uint64_t bytes, int type_code, int type_bits);
int tenset_free(int device, int id, void *workspace);

#endif

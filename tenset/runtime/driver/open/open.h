/* The driver of a network with open sizes or control flow. backend/link_open.py turns its actions
 * into a script, steps.c follows that, memory.c holds the buffers, and ports.c meets the caller.
 * frontend/interpret.py is the twin of it all. */
#ifndef TENSET_OPEN_H
#define TENSET_OPEN_H

#include "driver.h"

/* A step is its kind, its length in words, and these operands. A size is the number of its slot,
 * and so is a buffer, but weight n is ~n. `output` is the port to which a buffer flows, or -1. */
typedef enum {
  /* result, a, b. Sums and products saturate. program/size.py says what the others mean. */
  ADD, MULTIPLY, DIVIDE, LEAST, GREATEST, BROADCAST,
  COUNT,                   /* a product in which a negative size counts as 0 */
  IS_NEGATIVE, IS_ZERO, COPY, /* result, a */
  NEAREST, /* result, n, n extents; for each version: condition, is tuned, n extents then */
  GUARD,   /* condition, message, the inputs to name */
  LIMIT,   /* a count of elements */
  READ,    /* buffer, bytes of an element, is signed; for each symbol: result, low, high */
  DRAW,    /* result, has a seed, the seed */
  TAKE,    /* buffer, output, bytes */
  SHARE,   /* buffer, source */
  DROP,    /* buffers */
  CALL,    /* a `Call`, its parameters; for each version: kernel, scratch bytes, buffers */
  NATIVE,  /* a `Native`, its buffers, the outputs' bytes, its numbers */
  APPEND,  /* an `Append` */
  SKIP_UNLESS, /* condition, words; a jump counts from the end of its own step */
  SKIP,        /* words */
  TURN,        /* counter, count, condition, words to skip at the loop's end */
  REPEAT,      /* counter, words to go back */
  INPUT,       /* port, buffer, room; for each axis: result, low, high */
  SHAPE,       /* port, its dimensions */
  SHAPES_KNOWN, /* whether those of all outputs are */
  RESULT,       /* port, buffer, room */
  END,
} StepKind;

typedef struct {
  int32_t number, message, version, is_parallel, output_bytes, parameter_count, buffer_count;
} Call;

typedef struct {
  int32_t number, message, function, first_real, input_count, output_count, number_count;
} Native;

typedef struct { /* see frontend/network.py */
  int32_t result, output, source, addition, new_room;
  int32_t rows, length, room, added, item_bytes, reserve;
} Append;

typedef int NativeFunction(void *const *buffers, const int64_t *numbers, const double *reals);

typedef struct Script {
  const int32_t *steps;
  int slot_count, buffer_count;
  const int64_t *first_slots; /* constants have slots too */
  const size_t *weight_offsets;
  const char *const *messages;
  const double *reals;
  NativeFunction *const *natives;
  int32_t (*invoke)(int kernel, int argument_count, void *const *arguments);
} Script;

enum { MOST_ELEMENTS = INT32_MAX, MOST_BLOCKS = 64 };

/* What one or more buffers lie in. */
typedef struct Memory {
  enum {
    ARENA,
    HEAP,    /* from malloc, so that it can outlast the run */
    OFFERED, /* an output's own memory */
    HELD,    /* a state's */
    KEPT,    /* was HEAP, and is now an output's */
  } home;
  int place; /* the block of the arena, or the port */
  int users;
  char *data;
  size_t bytes;
  int64_t filled; /* the items in each row, if an Append may add more; else -1 */
  struct Memory *next_unused;
} Memory;

typedef struct {
  char *data;
  Memory *memory; /* NULL for a weight or a caller's input */
} Buffer;

typedef struct {
  char *offered; /* by the caller, or a tie's spare */
  size_t offered_bytes;
  Memory *tenant;   /* that lies there now */
  int may_use_heap; /* unless what is offered must serve, or is known to */
  Buffer result;
  int64_t room;
  Memory *delivered; /* what has the output in the end; NULL if nothing has to */
} Output;

typedef struct {
  int block;
  char *start, *end;
} Gap;

/* All that a run changes. Only the blocks and the constants' slots outlast it. */
typedef struct Machine {
  Run *run;
  const Options *options;
  uint64_t run_number, draws;
  int64_t *slots, *sizes; /* the second has the outputs' dimensions, placed as a Request's */
  Buffer *buffers;
  Output *outputs; /* by port */
  Memory *memories, *first_unused;
  int memory_count, gap_count, block_count;
  Gap *gaps; /* by block, then by address */
  Gap blocks[MOST_BLOCKS];
  char *reached[MOST_BLOCKS]; /* how far each has ever been used */
} Machine;

static inline Tie *tie_of(const Machine *machine, int port) {
  return machine->options->state ? machine->options->state[port] : NULL;
}

/* steps.c */
const char *tenset_run_open(Run *run);

/* memory.c. Each function that returns memory returns NULL if there is no room. */
Machine *tenset_new_machine(void);
void tenset_free_machine(Machine *machine);
void tenset_clear_memory(Machine *machine); /* at the start of a run */
void tenset_free_heap(Machine *machine);    /* at its end */
Memory *tenset_memory_at(Machine *machine, int home, int place, char *data, size_t bytes);
Memory *tenset_take_heap(Machine *machine, size_t bytes);
Memory *tenset_take(Machine *machine, int output, int64_t bytes);
void tenset_release(Machine *machine, Memory *memory);

/* ports.c. Each function that returns text returns NULL, or why the run must end. */
void tenset_open_outputs(Machine *machine);
const char *tenset_take_input(Machine *machine, const int32_t *operands);
const char *tenset_set_shape(Machine *machine, const int32_t *operands);
const char *tenset_refusal(const Machine *machine, const char *why, const int32_t *inputs,
                           int count);
void tenset_report_shapes(const Machine *machine);

/* deliver.c */
const char *tenset_deliver(Machine *machine);

#endif

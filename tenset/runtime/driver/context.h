/* What context.c and state.c share. Together they are the functions of model.h. */
#ifndef TENSET_CONTEXT_H
#define TENSET_CONTEXT_H

#include "driver.h"

#define INPUTS tenset_network.input_count
#define PORTS tenset_network.port_count

typedef struct {
  char *data; /* from malloc, or NULL */
  size_t bytes;
} Block;

typedef struct {
  Block shown;   /* an output, or the copy of a state that the caller asked for */
  Block retired; /* what was shown, while it is an input of the run in progress */
  Tie tie;       /* a tied input's */
  int is_set;    /* whether that has a value */
} Slot;

typedef struct tenset_model_context {
  atomic_int signal;
  int threads;
  size_t limit_bytes;
  _Atomic size_t held_bytes; /* as of the last call's end, for any thread to read */
  Random random;
  Session session;
  Slot *slots; /* these four are by port */
  Tie **ties;
  void **data;
  size_t *room_bytes;
  int64_t *sizes, *shown_sizes, *tied_sizes; /* each placed as a Request's */
  char error[4096];
} Context;

/* context.c. A call that begins must end. */
tenset_status tenset_begin(Context *context);
tenset_status tenset_end(Context *context, tenset_status status);
__attribute__((format(printf, 3, 4))) tenset_status tenset_fail(Context *context,
                                                                tenset_status status,
                                                                const char *format, ...);
tenset_status tenset_check_tensor(Context *context, const Port *port, const tenset_tensor *tensor);
tenset_status tenset_reserve(Context *context, Block *block, size_t bytes); /* loses what it held */
void tenset_free_block(Block *block);

/* state.c */
tenset_status tenset_start_state(Context *context); /* zeros, where a tied input has no value */
void tenset_settle_state(Context *context, int has_run);
void tenset_clear_state(Slot *slot);

#endif

/* Written by tenset, which replaces this file at each export unless you remove this line.
 *
 * Runs the network in the library beside this file. C99 or C++:
 *
 *     cc app.c -L. -l:tenset_model.so -Wl,-rpath,'$ORIGIN'
 *
 * No function prints or ends the process. A context serves one call at a time, from any thread.
 * Make one for each caller: all share the weights and the threads. */
#ifndef tenset_model_H_INCLUDED
#define tenset_model_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef TENSET_TYPES_INCLUDED /* every model's header has the same */
#define TENSET_TYPES_INCLUDED

typedef enum {
  TENSET_OK = 0,
  TENSET_BAD_INPUT = 1, /* an argument, a size or an index that the network does not take */
  TENSET_NO_MEMORY = 2, /* in the system, or within the context's limit */
  TENSET_CANCELLED = 3,
  TENSET_BUSY = 4,     /* another thread is using the context, whose last error stays as it was */
  TENSET_UNUSABLE = 5  /* the CPU or the GPU cannot run it, or the weights are damaged */
} tenset_status;

typedef enum { /* numbered as in ONNX */
  TENSET_FLOAT32 = 1,
  TENSET_UINT8 = 2,
  TENSET_INT8 = 3,
  TENSET_UINT16 = 4,
  TENSET_INT16 = 5,
  TENSET_INT32 = 6,
  TENSET_INT64 = 7,
  TENSET_BOOL = 9, /* one byte, 0 or 1 */
  TENSET_FLOAT16 = 10,
  TENSET_FLOAT64 = 11,
  TENSET_UINT32 = 12,
  TENSET_UINT64 = 13,
  TENSET_BFLOAT16 = 16
} tenset_type;

typedef struct { /* an input or an output of the network */
  const char *name;
  const char *type_name; /* such as "float32" */
  int32_t type;          /* a tenset_type */
  int32_t element_bytes;
  int32_t rank;
  const int64_t *shape;          /* -1 where it is open */
  const char *const *axis_names; /* "" where it is fixed */
  const int64_t *least, *most;   /* the sizes that an input's axes take; NULL for an output */
} tenset_port;

typedef struct { /* dense, with the last axis contiguous */
  int32_t type; /* a tenset_type */
  int32_t rank;
  const int64_t *shape;
  const void *data; /* aligned to its elements; an input for a GPU may be in its memory */
} tenset_tensor;

#endif

typedef struct tenset_model_context tenset_model_context;

/* The network. What these return lasts as long as the library. */

int tenset_model_input_count(void);
int tenset_model_output_count(void);
const tenset_port *tenset_model_input(int number); /* NULL if there is none */
const tenset_port *tenset_model_output(int number);
const char *tenset_model_manifest(void); /* JSON, of the code that was chosen for this CPU */

/* Contexts */

/* `threads` is the most for one call, or 0 for the cores that this process may use. */
tenset_status tenset_model_new_context(int threads, tenset_model_context **context);
void tenset_model_free_context(tenset_model_context *context); /* takes NULL too */

/* Why the context's last call failed, or "". Pass NULL after `new_context` has failed. */
const char *tenset_model_last_error(const tenset_model_context *context);

/* Takes one tensor for each input, in order, and fills in one for each output. Their shapes and
 * data are the context's. They last until its next run, of which they may be inputs. */
tenset_status tenset_model_run(tenset_model_context *context, const tenset_tensor *inputs,
                               int input_count, tenset_tensor *outputs, int output_count);

/* From any thread: ends the run in progress before its next kernel. Returns 0 if there is none. */
int tenset_model_cancel_run(tenset_model_context *context);

/* For random operators that have no seed of their own. By default it comes from the system. */
tenset_status tenset_model_set_seed(tenset_model_context *context, uint64_t seed);

/* Memory: that of the context's activations, outputs and state */

size_t tenset_model_memory_bytes(const tenset_model_context *context);
/* A run that needs more fails. 0 is no limit. If the context has more now, it is released. */
tenset_status tenset_model_limit_memory(tenset_model_context *context, size_t bytes);
/* Gives back all but the state. The last run's outputs go too. */
tenset_status tenset_model_release_memory(tenset_model_context *context);
/* The next run copies the weights to huge pages, for all contexts of this process alone. */
void tenset_model_use_huge_pages(void);

/* State: outputs that stay in the context, to be inputs of its next run. A run ignores the tensor
 * for a tied input, and gives zeros and NULL for a tied output. A run that fails changes no state. */

tenset_status tenset_model_tie(tenset_model_context *context, const char *output, const char *input);
/* Ties each output "present..." to its input "past...". */
tenset_status tenset_model_tie_cache(tenset_model_context *context);
/* A cache is empty again, and other state is zeros, in the batch size of the next run. */
tenset_status tenset_model_reset_state(tenset_model_context *context);
/* Copies the value. */
tenset_status tenset_model_set_state(tenset_model_context *context, const char *input,
                                     const tenset_tensor *value);
/* The value is the context's. It lasts until the next run, or until it is asked for again. */
tenset_status tenset_model_get_state(tenset_model_context *context, const char *input,
                                     tenset_tensor *value);

#ifdef __cplusplus
}
#endif

#endif

/* model.h's contexts, runs and memory. They trust no argument. */
#include "context.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local const char *error_without_context = "";

/* The network */

int tenset_model_input_count(void) { return INPUTS; }

int tenset_model_output_count(void) { return PORTS - INPUTS; }

const tenset_port *tenset_model_input(int number) {
  return number >= 0 && number < INPUTS ? &tenset_network.ports[number].shown : NULL;
}

const tenset_port *tenset_model_output(int number) {
  return number >= 0 && number < PORTS - INPUTS ? &tenset_network.ports[INPUTS + number].shown : NULL;
}

const char *tenset_model_manifest(void) { return tenset_network.manifest; }

/* Errors */

tenset_status tenset_fail(Context *context, tenset_status status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(context->error, sizeof context->error, format, values);
  va_end(values);
  return status;
}

static tenset_status fail_without_context(tenset_status status, const char *why) {
  error_without_context = why;
  return status;
}

const char *tenset_model_last_error(const Context *context) {
  return context ? context->error : error_without_context;
}

static tenset_status fail_on_limit(Context *context) {
  return tenset_fail(context, TENSET_NO_MEMORY,
                     "this needs more than the context's limit of %zu bytes; "
                     "use smaller inputs, or raise the limit",
                     context->limit_bytes);
}

static tenset_status fail_in_run(Context *context, const char *problem) {
  Dl_info library;
  if (problem == tenset_over_limit) return fail_on_limit(context);
  if (problem == tenset_damaged_weights && dladdr(problem, &library))
    return tenset_fail(context, TENSET_UNUSABLE, "%s: %s", library.dli_fname, problem);
  tenset_status status = TENSET_BAD_INPUT;
  if (problem == tenset_cancelled) status = TENSET_CANCELLED;
  if (problem == tenset_no_memory || problem == tenset_no_arena) status = TENSET_NO_MEMORY;
  if (problem == tenset_damaged_weights || problem == tenset_unloading) status = TENSET_UNUSABLE;
  if (tenset_network.gpu && tenset_network.gpu->status_of(problem))
    status = tenset_network.gpu->status_of(problem);
  return tenset_fail(context, status, "%s", problem);
}

/* Memory */

static size_t count_bytes(const Context *context) {
  size_t bytes = context->session.arena_bytes;
  for (const Slot *slot = context->slots; slot < context->slots + PORTS; slot++)
    bytes += slot->shown.bytes + slot->retired.bytes + slot->tie.bytes + slot->tie.spare_bytes;
  return bytes;
}

static size_t allowance_of(const Context *context) {
  size_t held = count_bytes(context);
  return context->limit_bytes > held ? context->limit_bytes - held : 0;
}

void tenset_free_block(Block *block) {
  free(block->data);
  *block = (Block){0};
}

tenset_status tenset_reserve(Context *context, Block *block, size_t bytes) {
  if (block->data && block->bytes >= bytes) return TENSET_OK;
  tenset_free_block(block);
  if (context->limit_bytes && bytes > allowance_of(context)) return fail_on_limit(context);
  if (bytes > INT64_MAX / 4 || !(block->data = aligned_alloc(64, bytes / 64 * 64 + 64)))
    return fail_in_run(context, tenset_no_memory);
  block->bytes = bytes;
  return TENSET_OK;
}

static void release(Context *context) {
  tenset_empty_session(&context->session);
  for (Slot *slot = context->slots; slot < context->slots + PORTS; slot++) {
    tenset_free_block(&slot->shown);
    free(slot->tie.spare);
    slot->tie.spare = NULL;
    slot->tie.spare_bytes = 0;
  }
}

size_t tenset_model_memory_bytes(const Context *context) {
  return context ? context->held_bytes : 0;
}

tenset_status tenset_model_limit_memory(Context *context, size_t bytes) {
  tenset_status status = tenset_begin(context);
  if (status) return status;
  context->limit_bytes = bytes;
  if (bytes && count_bytes(context) > bytes) release(context);
  return tenset_end(context, TENSET_OK);
}

tenset_status tenset_model_release_memory(Context *context) {
  tenset_status status = tenset_begin(context);
  if (status) return status;
  release(context);
  return tenset_end(context, TENSET_OK);
}

/* Contexts */

tenset_status tenset_begin(Context *context) {
  if (!context)
    return fail_without_context(TENSET_BAD_INPUT, "the context is NULL; make one with new_context");
  return atomic_compare_exchange_strong(&context->signal, &(int){0}, IN_USE) ? TENSET_OK
                                                                             : TENSET_BUSY;
}

tenset_status tenset_end(Context *context, tenset_status status) {
  if (!status) *context->error = 0;
  context->held_bytes = count_bytes(context);
  context->signal = 0;
  return status;
}

tenset_status tenset_model_new_context(int threads, Context **made) {
  if (!made) return fail_without_context(TENSET_BAD_INPUT, "pass the address of a context's pointer");
  *made = NULL;
  if (threads < 0 || threads > MOST_THREADS)
    return fail_without_context(TENSET_BAD_INPUT, "ask for 1 to 1024 threads, or 0 for all cores");
  if (tenset_check_cpu()) return fail_without_context(TENSET_UNUSABLE, tenset_check_cpu());
  size_t port_bytes = sizeof(Slot) + sizeof(Tie *) + sizeof(void *) + sizeof(size_t);
  int size_count = tenset_network.size_count;
  Context *context = calloc(1, sizeof(Context) + PORTS * port_bytes + 3 * size_count * sizeof(int64_t));
  if (!context) return fail_without_context(TENSET_NO_MEMORY, "there is no memory; free some");
  context->slots = (Slot *)(context + 1);
  context->ties = (Tie **)(context->slots + PORTS);
  context->data = (void **)(context->ties + PORTS);
  context->room_bytes = (size_t *)(context->data + PORTS);
  context->sizes = (int64_t *)(context->room_bytes + PORTS);
  context->shown_sizes = context->sizes + size_count;
  context->tied_sizes = context->shown_sizes + size_count;
  context->threads = tenset_threads_for(threads);
  context->random.seed = tenset_new_seed();
  *made = context;
  return fail_without_context(TENSET_OK, "");
}

void tenset_model_free_context(Context *context) {
  if (!context) return;
  release(context);
  for (int i = 0; i < INPUTS; i++) tenset_clear_state(&context->slots[i]);
  free(context);
}

tenset_status tenset_model_set_seed(Context *context, uint64_t seed) {
  tenset_status status = tenset_begin(context);
  if (status) return status;
  context->random.seed = seed;
  context->random.runs = 0;
  return tenset_end(context, TENSET_OK);
}

int tenset_model_cancel_run(Context *context) {
  int seen = context ? context->signal : 0;
  do {
    if (!(seen & RUNNING)) return 0;
  } while (!atomic_compare_exchange_weak(&context->signal, &seen, seen | CANCELLED));
  tenset_wake_caller(&context->signal);
  return 1;
}

/* Runs */

tenset_status tenset_check_tensor(Context *context, const Port *port, const tenset_tensor *tensor) {
#define REFUSE(why, ...)                                                                       \
  tenset_fail(context, TENSET_BAD_INPUT, "%s " why "; expected %s", port->name, ##__VA_ARGS__, \
              port->label)
  if (tensor->type != port->shown.type) return REFUSE("has type %d", tensor->type);
  if (tensor->rank != port->rank) return REFUSE("has rank %d", tensor->rank);
  if (port->rank && !tensor->shape) return REFUSE("has no shape");
  for (int axis = 0; axis < port->rank; axis++) {
    int64_t size = tensor->shape[axis];
    if (size < 0 || (port->shape[axis] >= 0 && size != port->shape[axis]))
      return REFUSE("has %" PRId64 " on axis %d", size, axis);
  }
  if (!tenset_bytes_of(port, tensor->shape)) return TENSET_OK;
  if (!tensor->data) return REFUSE("has no data");
  if ((uintptr_t)tensor->data % (port->type_bits / 8)) return REFUSE("is not aligned to its elements");
  return TENSET_OK;
}

static tenset_status take_inputs(Context *context, const tenset_tensor *inputs) {
  for (int i = 0; i < INPUTS; i++) {
    const Port *port = &tenset_network.ports[i];
    if (context->ties[i]) continue;
    tenset_status status = tenset_check_tensor(context, port, &inputs[i]);
    if (status) return status;
    uintptr_t address = (uintptr_t)(context->data[i] = (void *)inputs[i].data);
    for (int axis = 0; axis < port->rank; axis++)
      context->sizes[port->first_size + axis] = inputs[i].shape[axis];
    for (Slot *slot = context->slots; slot < context->slots + PORTS; slot++)
      if (address - (uintptr_t)slot->shown.data < slot->shown.bytes) {
        slot->retired = slot->shown;
        slot->shown = (Block){0};
      }
  }
  return TENSET_OK;
}

/* An open network's driver finds the memory for an output that outgrows what it had. */
static tenset_status offer_outputs(Context *context) {
  for (int i = INPUTS; i < PORTS; i++) {
    const Port *port = &tenset_network.ports[i];
    Block *block = &context->slots[i].shown;
    if (!tenset_network.script) {
      tenset_status status = tenset_reserve(context, block, tenset_bytes_of(port, port->shape));
      if (status) return status;
      for (int axis = 0; axis < port->rank; axis++)
        context->sizes[port->first_size + axis] = port->shape[axis];
    }
    context->data[i] = block->data;
    context->room_bytes[i] = block->bytes;
  }
  return TENSET_OK;
}

static tenset_status try_run(Context *context) {
  tenset_status status = tenset_start_state(context);
  if (status || (status = offer_outputs(context))) return status;
  size_t allowance = context->limit_bytes ? allowance_of(context) : 0;
  const char *problem = tenset_serve(&(Request){
      {RUN, context->threads, NULL, &context->random, context->ties},
      context->data,
      context->sizes,
      .session = &context->session,
      .signal = &context->signal,
      .allowance = context->limit_bytes ? &allowance : NULL,
      .room_bytes = context->room_bytes,
  });
  return problem ? fail_in_run(context, problem) : TENSET_OK;
}

static tenset_tensor show_output(Context *context, int number) {
  static _Alignas(64) const char nothing[64];
  const Port *port = &tenset_network.ports[number];
  Block *block = &context->slots[number].shown;
  int64_t *shape = context->shown_sizes + port->first_size;
  memcpy(shape, context->sizes + port->first_size, port->rank * sizeof *shape);
  if (context->data[number] != block->data) {
    free(block->data);
    *block = (Block){context->data[number], tenset_bytes_of(port, shape)};
  }
  return (tenset_tensor){port->shown.type, port->rank, shape, block->data ? block->data : nothing};
}

static tenset_status run(Context *context, const tenset_tensor *inputs, tenset_tensor *outputs) {
  tenset_status status = take_inputs(context, inputs);
  if (status) return status;
  int has_run_before = context->session.stack != NULL;
  status = try_run(context);
  if (status == TENSET_NO_MEMORY && has_run_before) { /* at other sizes, which may not suit these */
    release(context);
    status = try_run(context);
  }
  tenset_settle_state(context, !status);
  for (int i = INPUTS; !status && i < PORTS; i++)
    outputs[i - INPUTS] = context->ties[i] ? (tenset_tensor){0} : show_output(context, i);
  return status;
}

tenset_status tenset_model_run(Context *context, const tenset_tensor *inputs, int input_count,
                               tenset_tensor *outputs, int output_count) {
  tenset_status status = tenset_begin(context);
  if (status) return status;
  context->signal |= RUNNING;
  if (!inputs) input_count = 0;
  if (!outputs) output_count = 0;
  if (input_count == INPUTS && output_count == PORTS - INPUTS) status = run(context, inputs, outputs);
  else
    status = tenset_fail(context, TENSET_BAD_INPUT,
                         "got %d inputs and room for %d outputs; pass %d and %d", input_count,
                         output_count, INPUTS, PORTS - INPUTS);
  /* After a failure they are shown again, so that the caller may try the same inputs once more. */
  for (Slot *slot = context->slots; slot < context->slots + PORTS; slot++) {
    if (!slot->retired.data) continue;
    tenset_free_block(status ? &slot->shown : &slot->retired);
    if (status) slot->shown = slot->retired;
    slot->retired = (Block){0};
  }
  return tenset_end(context, status);
}

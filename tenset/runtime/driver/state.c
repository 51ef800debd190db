/* model.h's state. runtime/state.py is its twin, and runtime/ties.py has the rules. */
#include "context.h"

#include <stdlib.h>
#include <string.h>

static int port_named(const char *name, int first, int end) {
  for (int i = first; name && i < end; i++)
    if (!strcmp(tenset_network.ports[i].shown.name, name)) return i;
  return -1;
}

/* Ties */

static int are_alike(const Port *output, const Port *input) {
  if (output->shown.type != input->shown.type || output->rank != input->rank) return 0;
  int clashes = 0;
  for (int axis = 0; axis < input->rank; axis++) {
    int64_t a = output->shape[axis], b = input->shape[axis];
    if (!a && tenset_network.script) return 1; /* a merged decoder's dummy */
    clashes |= a >= 0 && b >= 0 && a != b;
  }
  return !clashes;
}

static tenset_status check_tie(Context *context, int output, int input) {
  const Port *from = &tenset_network.ports[output], *to = &tenset_network.ports[input];
  if (context->ties[output] != context->ties[input])
    return tenset_fail(context, TENSET_BAD_INPUT, "%s is tied twice; tie it once",
                       context->ties[output] ? from->name : to->name);
  if (are_alike(from, to)) return TENSET_OK;
  return tenset_fail(context, TENSET_BAD_INPUT,
                     "%s cannot become %s; tie only those of one type and shape", from->label,
                     to->label);
}

static void tie(Context *context, int output, int input) {
  Tie *tie = context->ties[output] = context->ties[input] = &context->slots[input].tie;
  tie->input = input;
  tie->shape = context->tied_sizes + tenset_network.ports[input].first_size;
}

tenset_status tenset_model_tie(Context *context, const char *output, const char *input) {
  tenset_status status = tenset_begin(context);
  if (status) return status;
  int from = port_named(output, INPUTS, PORTS), to = port_named(input, 0, INPUTS);
  const char *unknown = from < 0 ? output : input;
  if (from < 0 || to < 0)
    status = tenset_fail(context, TENSET_BAD_INPUT,
                         "there is no %s '%s' to tie; name an output, and then an input",
                         from < 0 ? "output" : "input", unknown ? unknown : "");
  else if (!(status = check_tie(context, from, to))) tie(context, from, to);
  return tenset_end(context, status);
}

tenset_status tenset_model_tie_cache(Context *context) {
  tenset_status status = tenset_begin(context);
  if (status) return status;
  int count = 0;
  for (int i = INPUTS; !status && i < PORTS; i++)
    if (tenset_network.ports[i].past >= 0 && ++count)
      status = check_tie(context, i, tenset_network.ports[i].past);
  if (!count)
    status = tenset_fail(context, TENSET_BAD_INPUT,
                         "no output 'present...' has an input 'past...'; name each pair to tie");
  for (int i = INPUTS; !status && i < PORTS; i++)
    if (tenset_network.ports[i].past >= 0) tie(context, i, tenset_network.ports[i].past);
  return tenset_end(context, status);
}

/* Values */

void tenset_clear_state(Slot *slot) {
  free(slot->tie.data);
  free(slot->tie.spare);
  slot->tie = (Tie){slot->tie.input, .shape = slot->tie.shape};
  slot->is_set = 0;
}

/* `data` is NULL for zeros. */
static tenset_status put(Context *context, int input, const int64_t *shape, const void *data) {
  const Port *port = &tenset_network.ports[input];
  Tie *tie = &context->slots[input].tie;
  Block block = {0};
  size_t bytes = tenset_bytes_of(port, shape);
  tenset_status status = tenset_reserve(context, &block, bytes);
  if (status) return status;
  if (data) memcpy(block.data, data, bytes);
  else memset(block.data, 0, bytes);
  tenset_clear_state(&context->slots[input]);
  tie->data = block.data;
  tie->bytes = bytes;
  for (int axis = 0; axis < port->rank; axis++) tie->shape[axis] = shape[axis];
  if (port->room_axis >= 0) tie->room = shape[port->room_axis];
  return TENSET_OK;
}

/* That of the run's first dimension of this name, or else its batch. */
static int64_t size_named(const Context *context, const char *name) {
  int64_t batch = -1;
  for (int i = 0; i < INPUTS; i++) {
    const Port *given = &tenset_network.ports[i];
    const int64_t *shape = context->sizes + given->first_size;
    for (int axis = 0; !context->ties[i] && axis < given->rank; axis++) {
      if (!strcmp(given->shown.axis_names[axis], name)) return shape[axis];
      if (batch < 0) batch = *shape;
    }
  }
  return batch < 0 ? 1 : batch;
}

static int64_t starting_size(const Context *context, const Port *port, int axis) {
  if (port->shape[axis] >= 0) return port->shape[axis];
  if (port->empty_axes >> axis & 1) return 0;
  int64_t size = size_named(context, port->shown.axis_names[axis]);
  int64_t least = port->shown.least[axis], most = port->shown.most[axis];
  return size < least ? least : size > most ? most : size;
}

tenset_status tenset_start_state(Context *context) {
  for (int i = 0; i < INPUTS; i++) {
    const Port *port = &tenset_network.ports[i];
    if (!context->ties[i]) continue;
    if (!context->slots[i].is_set) {
      int64_t shape[port->rank + 1];
      for (int axis = 0; axis < port->rank; axis++) shape[axis] = starting_size(context, port, axis);
      tenset_status status = put(context, i, shape, NULL);
      if (status) return status;
    }
    context->data[i] = context->ties[i]->data;
  }
  return TENSET_OK;
}

/* An open network's driver has moved the values itself. */
void tenset_settle_state(Context *context, int has_run) {
  for (int i = INPUTS; i < PORTS; i++) {
    Tie *tie = context->ties[i];
    if (!tie) continue;
    Slot *slot = &context->slots[tie->input];
    if (has_run) slot->is_set = 1;
    else if (!slot->is_set) tenset_clear_state(slot);
    if (!has_run || tenset_network.script) continue;
    char *result = context->slots[i].shown.data;
    context->slots[i].shown.data = tie->data;
    tie->data = result;
  }
}

tenset_status tenset_model_reset_state(Context *context) {
  tenset_status status = tenset_begin(context);
  if (status) return status;
  for (int i = 0; i < INPUTS; i++) tenset_clear_state(&context->slots[i]);
  return tenset_end(context, TENSET_OK);
}

/* Its number, or -1 after an error. */
static int tied_input(Context *context, const char *name, const tenset_tensor *value) {
  int input = port_named(name, 0, INPUTS);
  if (input < 0 || !context->ties[input])
    tenset_fail(context, TENSET_BAD_INPUT, "'%s' is not a tied input; tie it first", name ? name : "");
  else if (!value) tenset_fail(context, TENSET_BAD_INPUT, "the value is NULL; pass a tensor");
  else return input;
  return -1;
}

tenset_status tenset_model_set_state(Context *context, const char *name, const tenset_tensor *value) {
  tenset_status status = tenset_begin(context);
  if (status) return status;
  int input = tied_input(context, name, value);
  if (input < 0) return tenset_end(context, TENSET_BAD_INPUT);
  status = tenset_check_tensor(context, &tenset_network.ports[input], value);
  if (!status && !(status = put(context, input, value->shape, value->data)))
    context->slots[input].is_set = 1;
  return tenset_end(context, status);
}

static tenset_status show_state(Context *context, int input, tenset_tensor *value) {
  const Port *port = &tenset_network.ports[input];
  Slot *slot = &context->slots[input];
  if (!slot->is_set)
    return tenset_fail(context, TENSET_BAD_INPUT, "%s has no value yet; run a step, or set it",
                       port->name);
  size_t bytes = tenset_bytes_of(port, slot->tie.shape), rows = 1;
  tenset_status status = tenset_reserve(context, &slot->shown, bytes);
  if (status) return status;
  if (bytes) { /* a cache has room to grow after each of its rows */
    for (int axis = 0; axis < port->room_axis; axis++) rows *= slot->tie.shape[axis];
    size_t row_bytes = bytes / rows, stride = row_bytes;
    if (port->room_axis >= 0) stride = row_bytes / slot->tie.shape[port->room_axis] * slot->tie.room;
    tenset_copy_rows(slot->shown.data, row_bytes, slot->tie.data, stride, rows, row_bytes);
  }
  int64_t *shape = context->shown_sizes + port->first_size;
  memcpy(shape, slot->tie.shape, port->rank * sizeof *shape);
  *value = (tenset_tensor){port->shown.type, port->rank, shape, slot->shown.data};
  return TENSET_OK;
}

tenset_status tenset_model_get_state(Context *context, const char *name, tenset_tensor *value) {
  tenset_status status = tenset_begin(context);
  if (status) return status;
  int input = tied_input(context, name, value);
  return tenset_end(context, input < 0 ? TENSET_BAD_INPUT : show_state(context, input, value));
}

/* The end of a run: each result goes to the caller or to a state, without a copy where it can.
 * All that may fail comes first, so that a run that fails changes no state. */
#include "open.h"

#include <stdlib.h>
#include <string.h>

typedef struct { /* how a result lies in its buffer */
  int64_t rows, length; /* the second is that of the axis with room */
  size_t row_bytes, stride;
  int keeps_room, is_usable; /* as it is, by whoever gets it */
} Layout;

static Layout layout_of(const Machine *machine, int number) {
  const Port *port = &tenset_network.ports[number];
  const int64_t *shape = machine->sizes + port->first_size;
  const Tie *tie = tie_of(machine, number);
  Layout layout = {1, 1};
  size_t item_bytes = port->type_bits / 8;
  for (int axis = 0; axis < port->rank; axis++)
    if (axis < port->room_axis) layout.rows = product(layout.rows, shape[axis]);
    else if (axis == port->room_axis) layout.length = shape[axis];
    else item_bytes *= shape[axis];
  layout.row_bytes = layout.length * item_bytes;
  layout.stride = (port->room_axis < 0 ? 1 : machine->outputs[number].room) * item_bytes;
  layout.keeps_room =
      tie && port->room_axis >= 0 && port->room_axis == tenset_network.ports[tie->input].room_axis;
  layout.is_usable = layout.keeps_room || layout.rows <= 1 || layout.stride == layout.row_bytes;
  return layout;
}

/* What was written to an output's memory may turn out to be another output's result, after a
 * branch. It must move before that memory is written again. */
static int vacate(Machine *machine, int number) {
  Output *output = &machine->outputs[number];
  Memory *tenant = output->tenant;
  if (!tenant || (tenant == output->result.memory && layout_of(machine, number).is_usable))
    return 1;
  Memory *moved = tenset_take(machine, -1, tenant->bytes);
  if (!moved) return 0;
  memcpy(moved->data, tenant->data, tenant->bytes);
  for (int i = tenset_network.input_count; i < tenset_network.port_count; i++)
    if (machine->outputs[i].result.memory == tenant)
      machine->outputs[i].result = (Buffer){moved->data, moved};
  output->tenant = NULL;
  return 1;
}

static int is_delivered(const Machine *machine, const Memory *memory, int before) {
  for (int i = tenset_network.input_count; i < before; i++)
    if (machine->outputs[i].delivered == memory) return 1;
  return 0;
}

static int can_stay(const Machine *machine, int number, Layout layout) {
  const Output *output = &machine->outputs[number];
  const Memory *memory = output->result.memory;
  const Tie *tie = tie_of(machine, number);
  if (!memory || !layout.is_usable) return 0;
  if (memory->home == HELD) return tie && memory->place == tie->input;
  if (memory->home != HEAP) return memory == output->tenant;
  int is_wasteful = !layout.keeps_room && memory->bytes > 2 * layout.rows * layout.row_bytes;
  return output->may_use_heap && !is_wasteful &&
         (memory->users == 1 || !is_delivered(machine, memory, number));
}

static int place(Machine *machine, int number) {
  Output *output = &machine->outputs[number];
  Layout layout = layout_of(machine, number);
  size_t bytes = layout.rows * layout.row_bytes;
  if (bytes && can_stay(machine, number, layout)) {
    output->delivered = output->result.memory;
    if (layout.keeps_room) return 1;
  } else if (bytes) {
    output->delivered = output->offered_bytes >= bytes ? tenset_take(machine, number, bytes)
                                                       : tenset_take_heap(machine, bytes);
    if (!output->delivered) return 0;
    tenset_copy_rows(output->delivered->data, layout.row_bytes, output->result.data, layout.stride,
                     layout.rows, layout.row_bytes);
  }
  output->room = -1; /* it is dense */
  return 1;
}

static int has_elements(const Port *port, const int64_t *shape) {
  for (int axis = 0; axis < port->rank; axis++)
    if (!shape[axis]) return 0;
  return 1;
}

static void keep(const Machine *machine, int number, Tie *tie) {
  const Output *output = &machine->outputs[number];
  const Port *input = &tenset_network.ports[tie->input];
  const Memory *memory = output->delivered;
  /* A merged decoder gives an empty dummy for a cache that has not changed. */
  if (!memory && input->room_axis < 0 && has_elements(input, tie->shape)) return;
  memcpy(tie->shape, machine->sizes + tenset_network.ports[number].first_size,
         input->rank * sizeof(int64_t));
  if (input->room_axis >= 0)
    tie->room = output->room < 0 ? tie->shape[input->room_axis] : output->room;
  if (!memory || memory->home == HELD) return;
  size_t bytes = memory->home == OFFERED ? tie->spare_bytes : memory->bytes;
  if (memory->home != OFFERED) free(tie->spare);
  tie->spare = tie->data;
  tie->spare_bytes = tie->bytes;
  if (tie->spare_bytes < memory->bytes) { /* it has been outgrown */
    free(tie->spare);
    tie->spare = NULL;
    tie->spare_bytes = 0;
  }
  tie->data = memory->data;
  tie->bytes = bytes;
}

const char *tenset_deliver(Machine *machine) {
  int first = tenset_network.input_count, end = tenset_network.port_count;
  for (int i = first; i < end; i++)
    if (!vacate(machine, i)) return tenset_no_memory;
  for (int i = first; i < end; i++)
    if (!place(machine, i)) return tenset_no_memory;
  for (int i = first; i < end; i++) {
    Memory *memory = machine->outputs[i].delivered;
    Tie *tie = tie_of(machine, i);
    if (memory && memory->home == HEAP) memory->home = KEPT;
    if (tie) keep(machine, i, tie);
    else if (memory && memory->home == KEPT) machine->run->request->data[i] = memory->data;
  }
  return NULL;
}

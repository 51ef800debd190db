/* The shapes of the caller's inputs and outputs, and what to say where they do not fit. */
#include "open.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[4096];

__attribute__((format(printf, 1, 2))) static const char *say(const char *format, ...) {
  size_t length = strlen(message);
  va_list values;
  va_start(values, format);
  vsnprintf(message + length, sizeof message - length, format, values);
  va_end(values);
  return message;
}

static void say_shape(const Port *port, const int64_t *shape) {
  say("[");
  for (int axis = 0; axis < port->rank; axis++) say("%s%" PRId64, axis ? ", " : "", shape[axis]);
  say("]");
}

static const int64_t *input_shape(const Machine *machine, int port) {
  const Tie *tie = tie_of(machine, port);
  return tie ? tie->shape : machine->run->request->sizes + tenset_network.ports[port].first_size;
}

void tenset_open_outputs(Machine *machine) {
  const Request *request = machine->run->request;
  Purpose purpose = request->options.purpose;
  for (int i = tenset_network.input_count; i < tenset_network.port_count; i++) {
    const Port *port = &tenset_network.ports[i];
    const Tie *tie = tie_of(machine, i);
    Output *output = &machine->outputs[i];
    memset(machine->sizes + port->first_size, 0, port->rank * sizeof(int64_t));
    if (purpose != RUN && purpose != RUN_INTO) *output = (Output){0};
    else if (tie) *output = (Output){tie->spare, tie->spare_bytes, .may_use_heap = 1};
    else if (request->room_bytes)
      *output = (Output){request->data[i], request->room_bytes[i], .may_use_heap = 1};
    else
      *output = (Output){request->data[i], tenset_bytes_of(port, request->sizes + port->first_size),
                         .may_use_heap = purpose == RUN};
  }
}

static const char *out_of_range(const Port *port, int axis, int64_t size, int low, int high) {
  *message = 0;
  say("%s has %" PRId64 " on axis %d, and the library was built for %d", port->name, size, axis,
      low);
  if (low == high) return say("; expected %s", port->label);
  say("..%d; pass a size in that range", high);
  return size > MOST_ELEMENTS ? message : say(", or tune again with a wider --input-shape");
}

const char *tenset_take_input(Machine *machine, const int32_t *operands) {
  static _Alignas(64) char nothing[64]; /* for a kernel to read in place of an empty tensor */
  int number = operands[0];
  const Port *port = &tenset_network.ports[number];
  const int64_t *shape = input_shape(machine, number);
  const int32_t *wanted = operands + 3;
  for (int axis = 0; axis < port->rank; axis++, wanted += 3) {
    if (shape[axis] < wanted[1] || shape[axis] > wanted[2])
      return out_of_range(port, axis, shape[axis], wanted[1], wanted[2]);
    machine->slots[wanted[0]] = shape[axis];
  }
  const Tie *tie = tie_of(machine, number);
  Buffer buffer = {nothing};
  if (tie && tie->bytes)
    buffer = (Buffer){tie->data, tenset_memory_at(machine, HELD, number, tie->data, tie->bytes)};
  else if (!tie && tenset_bytes_of(port, shape))
    buffer.data = machine->run->request->data[number];
  if (port->room_axis >= 0) {
    machine->slots[operands[2]] = tie ? tie->room : shape[port->room_axis];
    if (buffer.memory) buffer.memory->filled = shape[port->room_axis];
  }
  machine->buffers[operands[1]] = buffer;
  return NULL;
}

const char *tenset_set_shape(Machine *machine, const int32_t *operands) {
  int number = *operands++;
  const Port *port = &tenset_network.ports[number];
  int64_t *shape = machine->sizes + port->first_size;
  for (int axis = 0; axis < port->rank; axis++)
    shape[axis] = machine->slots[operands[axis]] < 0 ? 0 : machine->slots[operands[axis]];
  if (tie_of(machine, number)) return NULL;
  Output *output = &machine->outputs[number];
  if (output->offered_bytes >= tenset_bytes_of(port, shape)) output->may_use_heap = 0;
  const int64_t *given = machine->run->request->sizes + port->first_size;
  if (machine->options->purpose != RUN_INTO || !memcmp(shape, given, port->rank * sizeof *shape))
    return NULL;
  *message = 0;
  say("%s has shape ", port->name);
  say_shape(port, shape);
  say(" for these inputs, and the array for it has ");
  say_shape(port, given);
  return say("; make it in the shape that output_shapes gives");
}

const char *tenset_refusal(const Machine *machine, const char *why, const int32_t *inputs,
                           int count) {
  *message = 0;
  for (int i = 0; i < count; i++) {
    const Port *port = &tenset_network.ports[inputs[i]];
    say("%s has shape ", port->name);
    say_shape(port, input_shape(machine, inputs[i]));
    say(", ");
  }
  return say(count ? "which does not fit %s" : "the inputs do not fit %s", why);
}

void tenset_report_shapes(const Machine *machine) {
  for (int i = tenset_network.input_count; i < tenset_network.port_count; i++) {
    const Port *port = &tenset_network.ports[i];
    if (machine->options->purpose != RUN_INTO && !tie_of(machine, i))
      memcpy(machine->run->request->sizes + port->first_size, machine->sizes + port->first_size,
             port->rank * sizeof(int64_t));
  }
}

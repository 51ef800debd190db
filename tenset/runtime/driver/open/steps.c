/* Follows the script of an open network. open.h lists each step's operands. */
#include "open.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

enum { LEAST_SPARE_ROOM = 16 };

static const char too_large[] =
    "a tensor would have over 2,147,483,647 elements; use smaller inputs";

/* Sizes */

static int64_t sum(int64_t a, int64_t b) {
  int64_t result;
  return !__builtin_add_overflow(a, b, &result) ? result : a < 0 ? -INT64_MAX : INT64_MAX;
}

static int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }

static int64_t floor_quotient(int64_t a, int64_t b) { return b <= 1 ? a : a / b - (a % b < 0); }

/* See backend/family.py. */
static int64_t nearest(const int64_t *slots, const int32_t *operands, const int32_t *end) {
  int count = *operands, best = -1;
  const int32_t *extents = operands + 1, *version = extents + count;
  double least = INFINITY;
  for (int number = 0; version < end; number++, version += 2 + count) {
    if (!slots[version[0]]) continue;
    double distance = version[1] ? 1 : INFINITY;
    for (int i = 0; version[1] && i < count; i++) {
      double a = greatest(slots[extents[i]], 1), b = greatest(slots[version[2 + i]], 1);
      distance *= a > b ? a / b : b / a;
    }
    if (best < 0 || distance < least) best = number, least = distance;
  }
  return best;
}

/* runtime/keys.py is the twin of these two. */
static uint64_t mixed(uint64_t value) {
  value += 0x9E3779B97F4A7C15;
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
  value = (value ^ value >> 27) * 0x94D049BB133111EB;
  return value ^ value >> 31;
}

static int64_t draw_key(Machine *machine, uint64_t seed) {
  return mixed(mixed(mixed(seed) + machine->run_number) + machine->draws++) >> 33;
}

static int64_t element(const void *data, int at, int bytes, int is_signed) {
  switch (is_signed ? -bytes : bytes) {
  case -1: return ((const int8_t *)data)[at];
  case -2: return ((const int16_t *)data)[at];
  case -4: return ((const int32_t *)data)[at];
  case -8: return ((const int64_t *)data)[at];
  case 1: return ((const uint8_t *)data)[at];
  case 2: return ((const uint16_t *)data)[at];
  case 4: return ((const uint32_t *)data)[at];
  }
  uint64_t value = ((const uint64_t *)data)[at];
  return value > INT64_MAX ? INT64_MAX : value;
}

/* Buffers */

static Buffer buffer_at(const Machine *machine, int number) {
  if (number >= 0) return machine->buffers[number];
  return (Buffer){(char *)machine->run->weights + tenset_network.script->weight_offsets[~number]};
}

static const char *take(Machine *machine, int number, int output, int64_t bytes) {
  Memory *memory = tenset_take(machine, output, bytes);
  if (!memory) return tenset_no_memory;
  machine->buffers[number] = (Buffer){memory->data, memory};
  return NULL;
}

static void share(Machine *machine, int number, Buffer source) {
  if (source.memory) source.memory->users++;
  machine->buffers[number] = source;
}

static void read_symbols(Machine *machine, const int32_t *operands, const int32_t *end) {
  const char *data = buffer_at(machine, operands[0]).data;
  int64_t *slots = machine->slots;
  int at = 0;
  for (const int32_t *symbol = operands + 3; symbol < end; symbol += 3) {
    int64_t value = greatest(element(data, at++, operands[1], operands[2]), slots[symbol[1]]);
    slots[symbol[0]] = value < slots[symbol[2]] ? value : slots[symbol[2]];
  }
}

static const char *append(Machine *machine, const Append *step) {
  int64_t *slots = machine->slots, rows = slots[step->rows], length = slots[step->length];
  int64_t room = slots[step->room], added = slots[step->added];
  int64_t item_bytes = slots[step->item_bytes];
  int64_t needed = sum(length, added), column_bytes = product(rows, item_bytes), new_room = room;
  Buffer source = buffer_at(machine, step->source);
  if (needed > MOST_ELEMENTS || product(column_bytes, needed) / 8 > MOST_ELEMENTS) return too_large;
  /* An empty source may have had other rows, so its bytes are counted. */
  if (source.memory && source.memory->filled == length && needed <= room &&
      (size_t)product(column_bytes, room) <= source.memory->bytes) {
    share(machine, step->result, source);
  } else {
    const Tie *tie = step->output < 0 ? NULL : tie_of(machine, step->output);
    int64_t ample = 2 * needed + LEAST_SPARE_ROOM;
    new_room = greatest(needed, slots[step->reserve]);
    if (tie && tenset_network.ports[tie->input].room_axis >= 0 &&
        product(greatest(column_bytes, 1), ample) <= MOST_ELEMENTS)
      new_room = greatest(new_room, ample);
    if (new_room > MOST_ELEMENTS) return too_large;
    if (take(machine, step->result, step->output, product(column_bytes, new_room)))
      return tenset_no_memory;
    tenset_copy_rows(machine->buffers[step->result].data, new_room * item_bytes, source.data,
                     room * item_bytes, rows, length * item_bytes);
  }
  Buffer result = machine->buffers[step->result];
  tenset_copy_rows(result.data + length * item_bytes, new_room * item_bytes,
                   buffer_at(machine, step->addition).data, added * item_bytes, rows,
                   added * item_bytes);
  result.memory->filled = needed;
  slots[step->new_room] = new_room;
  return NULL;
}

/* Calls */

static double start_clock(const Machine *machine) {
  return machine->options->seconds ? tenset_clock_seconds() : 0;
}

static void stop_clock(const Machine *machine, int call, double start) {
  if (machine->options->seconds) machine->options->seconds[call] += tenset_clock_seconds() - start;
}

static const char *call_kernel(Machine *machine, const Call *call) {
  const int64_t *slots = machine->slots;
  if (tenset_is_cancelled(machine->run)) return tenset_cancelled;
  if (!slots[call->output_bytes]) return NULL;
  int count = call->buffer_count;
  const int32_t *sizes = (const int32_t *)(call + 1);
  const int32_t *version = sizes + call->parameter_count + slots[call->version] * (2 + count);
  int64_t parameters[call->parameter_count + 1];
  void *arguments[count + 2];
  for (int i = 0; i < call->parameter_count; i++) parameters[i] = slots[sizes[i]];
  for (int i = 0; i < count; i++) arguments[i] = buffer_at(machine, version[2 + i]).data;
  void *output = arguments[count - 1];
  Memory *scratch = NULL;
  if (slots[version[1]] > 0 && !(scratch = tenset_take(machine, -1, slots[version[1]])))
    return tenset_no_memory;
  static _Alignas(64) char no_scratch[64];
  arguments[count] = scratch ? scratch->data : no_scratch;
  arguments[count + 1] = parameters;
  machine->run->call = call->number;
  machine->run->is_serial = !slots[call->is_parallel];
  double start = start_clock(machine);
  if (tenset_network.script->invoke(version[0], count + 2, arguments)) return tenset_no_memory;
  stop_clock(machine, call->number, start);
  tenset_release(machine, scratch);
  if (call->message >= 0 && *(int32_t *)output) return tenset_network.script->messages[call->message];
  if (machine->options->observe && machine->options->observe(output, slots[call->output_bytes]))
    return "the observer ended the run";
  return NULL;
}

static const char *call_native(Machine *machine, const Native *call) {
  if (tenset_is_cancelled(machine->run)) return tenset_cancelled;
  int count = call->input_count + call->output_count;
  const int32_t *names = (const int32_t *)(call + 1), *output_bytes = names + count;
  const int32_t *sizes = output_bytes + call->output_count;
  void *buffers[count + 1];
  int64_t numbers[call->number_count + 1];
  double start = start_clock(machine);
  for (int i = 0; i < count; i++) buffers[i] = buffer_at(machine, names[i]).data;
  for (int i = 0; i < call->output_count; i++)
    memset(buffers[call->input_count + i], 0, machine->slots[output_bytes[i]]);
  for (int i = 0; i < call->number_count; i++) numbers[i] = machine->slots[sizes[i]];
  const double *reals = tenset_network.script->reals + call->first_real;
  if (tenset_network.script->natives[call->function](buffers, numbers, reals))
    return call->message < 0 ? tenset_no_memory : tenset_network.script->messages[call->message];
  stop_clock(machine, call->number, start);
  return NULL;
}

/* The script */

static const char *follow(Machine *machine) {
  int64_t *slots = machine->slots;
  Purpose purpose = machine->options->purpose;
  const char *problem = NULL;
  for (const int32_t *next = tenset_network.script->steps; !problem;) {
    const int32_t *step = next, *x = step + 2; /* the operands */
    next += step[1];
#define A slots[x[1]]
#define B slots[x[2]]
    switch ((StepKind)*step) {
    case ADD: slots[*x] = sum(A, B); break;
    case MULTIPLY: slots[*x] = product(A, B); break;
    case DIVIDE: slots[*x] = floor_quotient(A, B); break;
    case LEAST: slots[*x] = A < B ? A : B; break;
    case GREATEST: slots[*x] = greatest(A, B); break;
    case BROADCAST: slots[*x] = A != 1 ? A : B; break;
    case COUNT: slots[*x] = product(greatest(A, 0), greatest(B, 0)); break;
    case IS_NEGATIVE: slots[*x] = A < 0; break;
    case IS_ZERO: slots[*x] = !A; break;
    case COPY: slots[*x] = A; break;
    case NEAREST: slots[*x] = nearest(slots, x + 1, next); break;
    case GUARD:
      if (slots[*x]) break;
      return tenset_refusal(machine, tenset_network.script->messages[x[1]], x + 2, next - x - 2);
    case LIMIT: problem = slots[*x] > MOST_ELEMENTS ? too_large : NULL; break;
    case READ: read_symbols(machine, x, next); break;
    case DRAW: slots[*x] = draw_key(machine, x[1] ? B : machine->options->random->seed); break;
    case TAKE: problem = take(machine, x[0], x[1], B); break;
    case SHARE: share(machine, x[0], buffer_at(machine, x[1])); break;
    case DROP:
      while (x < next) tenset_release(machine, machine->buffers[*x++].memory);
      break;
    case CALL: problem = call_kernel(machine, (const Call *)x); break;
    case NATIVE: problem = call_native(machine, (const Native *)x); break;
    case APPEND: problem = append(machine, (const Append *)x); break;
    case SKIP_UNLESS: next += slots[*x] ? 0 : x[1]; break;
    case SKIP: next += *x; break;
    case TURN: next += slots[*x] < A && B ? 0 : x[3]; break;
    case REPEAT:
      if (tenset_is_cancelled(machine->run)) return tenset_cancelled;
      slots[*x]++, next -= x[1];
      break;
    case INPUT: problem = tenset_take_input(machine, x); break;
    case SHAPE: problem = tenset_set_shape(machine, x); break;
    case SHAPES_KNOWN:
      if (purpose == KNOWN_SHAPES || (purpose == ALL_SHAPES && *x)) return NULL;
      break;
    case RESULT: {
      Output *output = &machine->outputs[*x];
      output->result = buffer_at(machine, x[1]);
      output->room = B;
      if (output->result.memory) output->result.memory->users++;
      break;
    }
    case END: return purpose == ALL_SHAPES ? NULL : tenset_deliver(machine);
    }
  }
  return problem;
}

const char *tenset_run_open(Run *run) {
  Machine *machine = run->session->machine;
  if (!machine && !(machine = run->session->machine = tenset_new_machine())) return tenset_no_memory;
  const Options *options = &run->request->options;
  int counts = options->purpose == RUN || options->purpose == RUN_INTO;
  machine->run = run;
  machine->options = options;
  machine->run_number = atomic_fetch_add(&options->random->runs, counts);
  machine->draws = 0;
  if (options->seconds) memset(options->seconds, 0, tenset_network.call_count * sizeof(double));
  tenset_clear_memory(machine);
  tenset_open_outputs(machine);
  const char *problem = follow(machine);
  tenset_free_heap(machine);
  if (!problem) tenset_report_shapes(machine);
  else if (counts) /* a run that fails gives its number back, unless another has started since */
    atomic_compare_exchange_strong(&options->random->runs, &(uint64_t){machine->run_number + 1},
                                   machine->run_number);
  return problem;
}

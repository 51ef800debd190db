/* The memory of a run. The arena is a chain of blocks that only grows, and is handed out first fit.
 * So low addresses are used again while they are in the caches, and a run at sizes that were seen
 * before makes the same choices again, and needs no new block. */
#include "open.h"

#include <stdlib.h>
#include <string.h>

Machine *tenset_new_machine(void) {
  const Script *script = tenset_network.script;
  /* Besides the buffers: a state's inputs, a copy of each output, and a kernel's scratch. */
  size_t most_memories = script->buffer_count + 2 * tenset_network.port_count + 2;
  Machine *machine = calloc(1, sizeof(Machine));
  if (!machine) return NULL;
  machine->slots = calloc(script->slot_count + 1, sizeof(int64_t));
  machine->sizes = calloc(tenset_network.size_count + 1, sizeof(int64_t));
  machine->buffers = calloc(script->buffer_count + 1, sizeof(Buffer));
  machine->outputs = calloc(tenset_network.port_count + 1, sizeof(Output));
  machine->memories = calloc(most_memories, sizeof(Memory));
  machine->gaps = calloc(most_memories + MOST_BLOCKS, sizeof(Gap));
  if (!machine->slots || !machine->sizes || !machine->buffers || !machine->outputs ||
      !machine->memories || !machine->gaps) {
    tenset_free_machine(machine);
    return NULL;
  }
  memcpy(machine->slots, script->first_slots, script->slot_count * sizeof(int64_t));
  return machine;
}

void tenset_free_machine(Machine *machine) {
  for (Gap *block = machine->blocks; block < machine->blocks + machine->block_count; block++)
    tenset_unmap_huge(block->start, block->end - block->start);
  free(machine->slots);
  free(machine->sizes);
  free(machine->buffers);
  free(machine->outputs);
  free(machine->memories);
  free(machine->gaps);
  free(machine);
}

void tenset_clear_memory(Machine *machine) {
  machine->memory_count = 0;
  machine->first_unused = NULL;
  machine->gap_count = machine->block_count;
  memcpy(machine->gaps, machine->blocks, machine->block_count * sizeof(Gap));
}

void tenset_free_heap(Machine *machine) {
  for (Memory *each = machine->memories; each < machine->memories + machine->memory_count; each++)
    if (each->home == HEAP && each->users) free(each->data);
}

/* Even an empty tensor has a few bytes that a kernel may read. */
static size_t padded(size_t bytes) { return bytes ? (bytes + 63) / 64 * 64 : 64; }

Memory *tenset_memory_at(Machine *machine, int home, int place, char *data, size_t bytes) {
  Memory *memory = machine->first_unused;
  if (memory) machine->first_unused = memory->next_unused;
  else memory = &machine->memories[machine->memory_count++];
  *memory = (Memory){home, place, 1, data, bytes, -1};
  return memory;
}

/* As large as all before it, where there is room for that. Untouched pages cost nothing. */
static int add_block(Machine *machine, size_t bytes) {
  if (machine->block_count == MOST_BLOCKS) return 0;
  size_t total = 0;
  for (int i = 0; i < machine->block_count; i++)
    total += machine->blocks[i].end - machine->blocks[i].start;
  char *start = total > bytes ? tenset_map_huge(total) : NULL;
  if (start) bytes = total;
  else if (!(start = tenset_map_huge(bytes))) return 0;
  Gap block = {machine->block_count, start, start + tenset_whole_pages(bytes) - 64};
  machine->gaps[machine->gap_count++] = machine->blocks[block.block] = block;
  machine->reached[block.block] = start;
  __atomic_store_n(&machine->block_count, block.block + 1, __ATOMIC_RELEASE); /* for a fork */
  return 1;
}

static void remove_gap(Machine *machine, Gap *gap) {
  memmove(gap, gap + 1, (machine->gaps + --machine->gap_count - gap) * sizeof(Gap));
}

static Memory *take_arena(Machine *machine, size_t bytes) {
  size_t needed = padded(bytes);
  Gap *gap = machine->gaps, *end = gap + machine->gap_count;
  while (gap < end && (size_t)(gap->end - gap->start) < needed) gap++;
  char *reached = gap < end ? machine->reached[gap->block] : NULL;
  size_t fresh = !reached ? needed : gap->start + needed > reached ? gap->start + needed - reached : 0;
  if (!tenset_charge(machine->run, fresh) || (gap == end && !add_block(machine, needed))) return NULL;
  machine->reached[gap->block] += fresh;
  machine->run->session->arena_bytes += fresh;
  Memory *memory = tenset_memory_at(machine, ARENA, gap->block, gap->start, bytes);
  if ((gap->start += needed) == gap->end) remove_gap(machine, gap);
  return memory;
}

static void return_to_arena(Machine *machine, const Memory *memory) {
  Gap freed = {memory->place, memory->data, memory->data + padded(memory->bytes)};
  Gap *next = machine->gaps, *end = next + machine->gap_count;
  while (next < end &&
         (next->block < freed.block || (next->block == freed.block && next->start < freed.start)))
    next++;
  int joins_next = next < end && next->start == freed.end; /* no two blocks touch */
  if (next > machine->gaps && next[-1].end == freed.start) {
    next[-1].end = joins_next ? next->end : freed.end;
    if (joins_next) remove_gap(machine, next);
  } else if (joins_next) {
    next->start = freed.start;
  } else {
    memmove(next + 1, next, (end - next) * sizeof(Gap));
    *next = freed;
    machine->gap_count++;
  }
}

Memory *tenset_take_heap(Machine *machine, size_t bytes) {
  char *data = tenset_charge(machine->run, bytes) ? aligned_alloc(64, padded(bytes)) : NULL;
  return data ? tenset_memory_at(machine, HEAP, 0, data, bytes) : NULL;
}

Memory *tenset_take(Machine *machine, int port, int64_t bytes) {
  if (bytes < 0 || bytes > INT64_MAX / 4) return NULL;
  if (port >= 0 && bytes) {
    Output *output = &machine->outputs[port];
    if (!output->tenant && output->offered_bytes >= (size_t)bytes)
      return output->tenant = tenset_memory_at(machine, OFFERED, port, output->offered, bytes);
    if (output->may_use_heap) return tenset_take_heap(machine, bytes);
  }
  return take_arena(machine, bytes);
}

void tenset_release(Machine *machine, Memory *memory) {
  if (!memory || --memory->users) return;
  if (memory->home == ARENA) return_to_arena(machine, memory);
  else if (memory->home == HEAP) free(memory->data), machine->run->allowance += memory->bytes;
  else if (memory->home == OFFERED) machine->outputs[memory->place].tenant = NULL;
  memory->next_unused = machine->first_unused;
  machine->first_unused = memory;
}

/* A grid on one CPU thread. A block's threads are coroutines. Each warp runs alone from one barrier
 * to the next, and each of its lanes from one shuffle to the next, in a new order each time. So a
 * thread that lacks a barrier meets data that are too old or too new, and the answer is wrong. */
#undef _FORTIFY_SOURCE /* whose longjmp refuses another stack */
#include "block.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 640 << 10 };
typedef enum { ENDED = 1, AT_BARRIER = 2, AT_SHUFFLE = 4 } Stop;

static struct {
  jmp_buf place; /* swapcontext would make a system call each time */
  Triple position;
  unsigned long long offered[2]; /* a lane may be at its next shuffle while another reads this one */
  int shuffles;
} threads[MOST_THREADS];
static jmp_buf scheduler;
static unsigned current, started, seed;
static Stop stop;
static Turn turn;
static const Entry *kernel;
static void *const *kernel_arguments;

__attribute__((noinline)) static void pause_thread(Stop why) {
  stop = why;
  if (!_setjmp(threads[current].place)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void resume(unsigned thread, const ucontext_t *start) {
  turn.thread = threads[current = thread].position;
  if (_setjmp(scheduler)) return;
  if (start) setcontext(start);
  _longjmp(threads[thread].place, 1);
}

static void meet(void) { pause_thread(AT_BARRIER); }

static unsigned long long swap(unsigned long long value, int lanes_apart) {
  int which = threads[current].shuffles++ % 2;
  threads[current].offered[which] = value;
  pause_thread(AT_SHUFFLE);
  return threads[current ^ lanes_apart].offered[which];
}

static void serve(void) {
  for (;;) {
    pause_thread(ENDED);
    kernel->run(&turn, kernel_arguments);
  }
}

static int start_threads(unsigned count) {
  for (; started < count; started++) {
    ucontext_t start;
    getcontext(&start);
    /* Stacks that all began alike would fight over a few of the cache's sets. */
    start.uc_stack.ss_size = STACK_BYTES - started % 64 * 1088;
    start.uc_stack.ss_sp = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (start.uc_stack.ss_sp == MAP_FAILED) return 1;
    makecontext(&start, serve, 0);
    resume(started, &start);
  }
  return 0;
}

static void shuffle(unsigned *order, unsigned count) {
  for (unsigned i = 0; i < count; i++) {
    unsigned at = (unsigned long long)(seed = seed * 1664525 + 1013904223) * (i + 1) >> 32;
    order[i] = order[at];
    order[at] = i;
  }
}

/* Each returns why its threads stopped, which must be one reason for all. */
static unsigned run_warp(unsigned first, unsigned lanes) {
  unsigned order[WARP] = {0}, stops = AT_SHUFFLE;
  while (stops == AT_SHUFFLE) {
    shuffle(order, lanes);
    stops = 0;
    for (unsigned i = 0; i < lanes; i++) resume(first + order[i], NULL), stops |= stop;
    if (stops == AT_SHUFFLE && lanes < WARP) return AT_SHUFFLE | ENDED;
  }
  return stops;
}

static unsigned run_block(unsigned count) {
  unsigned order[MOST_THREADS / WARP] = {0}, warps = (count + WARP - 1) / WARP, stops = AT_BARRIER;
  while (stops == AT_BARRIER) {
    shuffle(order, warps);
    stops = 0;
    for (unsigned i = 0, first; i < warps; i++)
      first = order[i] * WARP, stops |= run_warp(first, count - first < WARP ? count - first : WARP);
  }
  return stops;
}

static Triple position_in(Triple size, unsigned long long number) {
  return (Triple){number % size.x, number / size.x % size.y, number / size.x / size.y};
}

int run_grid(const Entry *entry, Triple grid, Triple block, void *const *arguments) {
  unsigned count = block.x * block.y * block.z;
  if (entry->meets && start_threads(count)) return 1;
  kernel = entry, kernel_arguments = arguments, seed = 0;
  turn.meet = meet, turn.swap = swap;
  for (unsigned t = 0; t < count; t++)
    threads[t].position = position_in(block, t), threads[t].shuffles = 0;
  for (unsigned long long b = 0; b < 1ULL * grid.x * grid.y * grid.z; b++) {
    turn.block = position_in(grid, b);
    if (entry->shared) memset(entry->shared, 0xFF, entry->shared_end - entry->shared); /* NaN */
    for (unsigned t = 0; t < count && !entry->meets; t++)
      turn.thread = threads[t].position, entry->run(&turn, arguments);
    if (entry->meets && run_block(count) != ENDED) return started = 0, 1;
  }
  return 0;
}

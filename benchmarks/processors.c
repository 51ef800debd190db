/* One core's clock, pipes and bandwidths, and what a message between two cores takes. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef float Vector __attribute__((vector_size(WIDTH), aligned(WIDTH)));
#ifdef __aarch64__
#define KEEP(x) __asm__ volatile("" : "+w"(x))
#else
#define KEEP(x) __asm__ volatile("" : "+v"(x))
#endif
#define EACH(count) _Pragma("GCC unroll 32") for (int at = 0; at < count; at++)

enum { TURNS = 200000, SUMS = 12, ROUNDS = 15 };
static Vector *memory;
static long stretch;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

/* Each returns how many things it did. */
static double additions(void) { /* one after another, so one a cycle */
  long total = 0, step = stretch;
  for (int turn = 0; turn < TURNS; turn++) EACH(16) {
      __asm__ volatile("" : "+r"(total), "+r"(step));
      total += step;
    }
  return 16.0 * TURNS;
}

static inline __attribute__((always_inline)) double sums(int count) {
  Vector totals[SUMS] = {0}, factor = memory[0];
  for (int turn = 0; turn < TURNS; turn++) EACH(count) {
      KEEP(factor);
      totals[at] += factor * factor;
      KEEP(totals[at]);
    }
  return (double)count * TURNS;
}
static double multiply_adds(void) { return sums(SUMS); }
static double chain(void) { return sums(1); }

static double stores(void) {
  Vector value = memory[0];
  for (int turn = 0; turn < TURNS; turn++) EACH(16)((volatile Vector *)memory)[at] = value;
  return 16.0 * TURNS;
}

static double loads(void) {
  long count = stretch / WIDTH, passes = 1 + 16 * TURNS / count;
  for (long pass = 0; pass < passes; pass++)
    for (volatile Vector *line = memory; line < memory + count; line += 16) EACH(16) {
        Vector value = line[at];
        KEEP(value);
      }
  return (double)passes * count;
}

static _Atomic int ball;
static void *returner(void *first) {
  for (int turn = first != NULL; turn < TURNS / 4; turn += 2) {
    while (ball != turn) {}
    ball = turn + 1;
  }
  return NULL;
}
static double messages(void) {
  pthread_t other;
  ball = 0;
  pthread_create(&other, NULL, returner, &other);
  returner(NULL);
  pthread_join(other, NULL);
  return TURNS / 4;
}

static double per_nanosecond(double (*work)(void)) { /* at best: neighbours only slow it down */
  double best = 0;
  for (int round = 0; round < ROUNDS; round++) {
    double start = now(), rate = work() / (now() - start);
    best = rate > best ? rate : best;
  }
  return best;
}

int main(int count, char **words) { /* the bytes that fit L2, L3 and neither; then the cores */
  memory = aligned_alloc(1 << 21, atol(words[3]));
  memset(memory, 0, atol(words[3]));
  stretch = 8192;
  double clock = per_nanosecond(additions);
  printf("gigahertz %f\n", clock);
  printf("multiply_adds %f\n", per_nanosecond(multiply_adds) / clock);
  printf("latency_cycles %f\n", clock / per_nanosecond(chain));
  printf("loads %f\n", per_nanosecond(loads) / clock);
  printf("stores %f\n", per_nanosecond(stores) / clock);
  const char *names[] = {"l2", "l3", "memory"};
  for (int level = 0; level < 3; level++) {
    stretch = atol(words[level + 1]);
    printf("%s %f\n", names[level], per_nanosecond(loads) * WIDTH / clock);
  }
  if (atoi(words[count - 1]) > 1) printf("message_cycles %f\n", clock / per_nanosecond(messages));
}

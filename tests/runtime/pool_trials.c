/* Puts runtime/driver/pool.c through its paces, on a machine of CORES that it is told it has. */
#include "driver.h"

#include <assert.h>
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CORES = 6, CALLERS = 12 };
static const Placement anywhere;
static atomic_int inside, served, begun;

/* In place of the C library's, and of cores.c's. */
int sched_getaffinity(pid_t process, size_t bytes, cpu_set_t *cpus) {
  CPU_ZERO(cpus);
  for (int cpu = 0; cpu < 2 * CORES; cpu++) CPU_SET(cpu, cpus);
  return 0;
}

double tenset_quota_cpus(void) { return CORES - 0.5; }

static int count_threads(void) {
  int count = -2;
  DIR *tasks = opendir("/proc/self/task");
  while (readdir(tasks)) count++;
  closedir(tasks);
  return count;
}

static void leave_late(Seat *seat) {
  usleep(200); /* or it would be a short call */
  tenset_leave(seat);
}

static int launch(Seat *seat, int pieces, LoopBody body, void *closure) {
  int threads = seat->threads;
  tenset_team_shrink(&seat->team, threads);
  return tenset_team_launch(&seat->team, (Cut){threads, pieces}, body, closure);
}

/* No piece ends before all have begun, so each needs a thread of its own. */
static int meet(int task, LoopGroup *group, void *count) {
  for (begun++; begun < group->task_count;) usleep(100);
  if (!task) *(int *)count = group->task_count;
  return 0;
}

static int real_threads(Seat *seat) {
  int count;
  begun = 0;
  launch(seat, 1, meet, &count);
  return count;
}

static void parts(void) {
  Seat *a = tenset_enter(&anywhere, CORES, NULL);
  assert(real_threads(a) == 6);
  int threads = count_threads();
  Seat *b = tenset_enter(&anywhere, CORES, NULL);
  assert(real_threads(b) == 1); /* the first has not let go of any yet */
  assert(real_threads(a) == 3 && real_threads(b) == 3);
  Seat *c = tenset_enter(&anywhere, 1, NULL), *d = tenset_enter(&anywhere, CORES, NULL);
  assert(real_threads(a) == 2 && real_threads(b) == 2 && real_threads(c) + real_threads(d) == 2);
  leave_late(a), leave_late(b), leave_late(c);
  assert(real_threads(d) == 6 && count_threads() == threads);
  leave_late(d);
}

static void *wait_for_turn(void *number) {
  atomic_int signal = 0;
  Seat *seat = tenset_enter(&anywhere, CORES, &signal);
  assert(served++ == (intptr_t)number && seat->threads == 1);
  leave_late(seat);
  return NULL;
}

static void line(void) {
  Seat *seats[CORES];
  pthread_t waiters[4];
  for (int i = 0; i < CORES; i++) seats[i] = tenset_enter(&anywhere, CORES, NULL);
  for (intptr_t i = 0; i < 4; i++, usleep(100000))
    pthread_create(&waiters[i], NULL, wait_for_turn, (void *)i);
  assert(!tenset_enter(&anywhere, 1, &(atomic_int){CANCELLED}) && !served);
  leave_late(seats[0]);
  for (int i = 0; i < 4; i++) pthread_join(waiters[i], NULL);
  for (int i = 1; i < CORES; i++) leave_late(seats[i]);
}

static void short_calls(void) {
  Seat *seats[CORES];
  for (int i = 0; i < CORES; i++) seats[i] = tenset_enter(&anywhere, 1, NULL);
  for (int i = 0; i < 20; i++) {
    Seat *seat = tenset_enter(&anywhere, 1, NULL);
    seat->start += 60; /* however busy this machine is */
    tenset_leave(seat);
  }
  leave_late(tenset_enter(&anywhere, 1, &(atomic_int){0}));
  assert(!tenset_enter(&anywhere, 1, &(atomic_int){CANCELLED})); /* that one was long */
  for (int i = 0; i < CORES; i++) leave_late(seats[i]);
}

/* Plain memory, which only the pool's own ordering keeps from racing. */
static int add_share(int task, LoopGroup *group, void *counts) {
  for (int i = task; i < 100; i += group->task_count) ((int *)counts)[i]++;
  return 0;
}

static void *keep_calling(void *seed) {
  unsigned state = (uintptr_t)seed;
  for (int call = 0; call < 60; call++, usleep(rand_r(&state) % (call % 20 < 10 ? 100 : 9000))) {
    Seat *seat = tenset_enter(&anywhere, 1 + rand_r(&state) % CORES, &(atomic_int){0});
    assert(++inside <= CORES);
    int counts[100] = {0};
    for (int i = 0; i < 5; i++) launch(seat, 1 + rand_r(&state) % 4, add_share, counts);
    for (int i = 0; i < 100; i++) assert(counts[i] == 5);
    inside--;
    leave_late(seat);
  }
  return NULL;
}

static void crowd(void) {
  pthread_t callers[CALLERS];
  for (intptr_t i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, keep_calling, (void *)i);
  for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
}

int main(int count, char **words) {
  const char *names[] = {"nothing", "parts", "line", "short_calls", "crowd"};
  void (*trials[])(void) = {tenset_free_pools, parts, line, short_calls, crowd};
  for (int i = 0; i < 5; i++)
    if (!strcmp(words[1], names[i])) {
      trials[i]();
      tenset_free_pools();
      return 0;
    }
  return 2;
}

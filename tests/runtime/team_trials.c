/* Puts runtime/driver/team.c through its paces. The arguments are a trial's name and a count. */
#include "driver.h"

#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { THREADS = 64 };
static Team team;
static pthread_t caller;
static atomic_int are_workers_held, held, finished;

/* In place of the C library's. An idle worker calls it, and here loses its core on demand. */
int sched_yield(void) {
  if (are_workers_held && !pthread_equal(pthread_self(), caller)) {
    for (held++; are_workers_held;) usleep(1000);
    held--;
  }
  return syscall(SYS_sched_yield);
}

/* Plain memory, which only the pool's own ordering keeps from racing. */
static int counts[THREADS * MOST_PIECES];

typedef struct {
  int pieces, failing, yielding;
} Plan;

static int count_piece(int task, LoopGroup *group, void *closure) {
  const Plan *plan = closure;
  assert(group->task_count == plan->pieces && task >= 0 && task < plan->pieces);
  if (task % 37 == plan->yielding) syscall(SYS_sched_yield); /* so that two cores mix the threads */
  counts[task]++;
  return task == plan->failing ? -1 : 0;
}

static void launch_and_check(Cut cut) {
  int pieces = cut.threads > 1 ? cut.threads * cut.pieces : 1;
  Plan plan = {pieces, rand() % (8 * pieces), rand() % 74};
  assert(tenset_team_launch(&team, cut, count_piece, &plan) == -(plan.failing < pieces));
  for (int task = 0; task < THREADS * MOST_PIECES; task++) assert(counts[task] == (task < pieces));
  memset(counts, 0, sizeof counts);
}

static void any_cuts(int launches) {
  for (int i = 0; i < launches; i++) {
    launch_and_check((Cut){i % 3 ? 1 + rand() % THREADS : THREADS, 1 + rand() % MOST_PIECES});
    if (rand() % 100 == 0) usleep(rand() % 20000); /* some or all fall asleep */
    if (rand() % 200 == 0) tenset_team_dismiss(&team);
  }
}

static void without_cores(int launches) {
  are_workers_held = 1;
  launch_and_check((Cut){THREADS, 1});
  while (held < THREADS - 1) usleep(1000);
  for (int i = 0; i < launches; i++) launch_and_check((Cut){2 + rand() % (THREADS - 1), 1 + i % 16});
  are_workers_held = 0; /* they come back to a notice that is long done */
  any_cuts(launches);
}

/* The first piece of one range ends only when all others have. */
static int wait_for_others(int task, LoopGroup *group, void *slow) {
  while (task == *(int *)slow && finished < group->task_count - 1) usleep(100);
  finished++;
  return 0;
}

static void one_slow(int threads) {
  for (int owner = 0; owner < threads; owner++) {
    finished = 0;
    tenset_team_launch(&team, (Cut){threads, 4}, wait_for_others, &(int){4 * owner});
    assert(finished == 4 * threads);
  }
}

/* No piece ends before all have begun, so each needs a thread of its own. */
static int meet(int task, LoopGroup *group, void *closure) {
  for (finished++; finished < group->task_count;) usleep(100);
  return 0;
}

static void all_wake(int launches) {
  for (int i = 0; i < launches; i++, usleep(30000)) {
    finished = 0;
    tenset_team_launch(&team, (Cut){THREADS, 1}, meet, NULL);
  }
}

int main(int count, char **words) {
  caller = pthread_self();
  if (!strcmp(words[1], "cut")) {
    tenset_announce(atoll(words[3]), atof(words[4]));
    Cut cut = tenset_cut(atoi(words[2])), next = tenset_cut(atoi(words[2]));
    return printf("%d %d %d %d\n", cut.threads, cut.pieces, next.threads, next.pieces), 0;
  }
  const char *names[] = {"any_cuts", "without_cores", "one_slow", "all_wake"};
  void (*trials[])(int) = {any_cuts, without_cores, one_slow, all_wake};
  for (int i = 0; i < 4; i++)
    if (!strcmp(words[1], names[i])) {
      trials[i](atoi(words[2]));
      tenset_team_dismiss(&team);
      return 0;
    }
  return 2;
}

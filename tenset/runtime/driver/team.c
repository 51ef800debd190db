/* The threads of `tenset.load`. TVM's pool cannot grow, is dead after a fork, and then hangs the
 * child's exit. This one shares its interface with the kernels, and pins nothing. */
#include "driver.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { IDLE, ASLEEP, OFFERED, WORKING, DISMISSED };
enum { SPINS_BEFORE_YIELD = 64 };
static const double AWAKE_SECONDS = 0.005; /* bridges serial kernels, and back-to-back runs */

typedef struct Worker {
  _Alignas(128) atomic_int state; /* a worker shares no cache line with another */
  int task, status;
  LoopGroup group;
  LoopBody body;
  void *closure;
  struct Worker *next;
  pthread_t thread;
} Worker;

static int advance(Worker *worker, int from, int to) {
  return atomic_compare_exchange_strong(&worker->state, &from, to);
}

static void announce(Worker *worker, int state) {
  if (atomic_exchange(&worker->state, state) == ASLEEP)
    syscall(SYS_futex, &worker->state, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

/* Returns soon in any case, having let other threads on this core run if the state is the same. */
static int spin_while(Worker *worker, int state) {
  for (int spin = 0; spin < SPINS_BEFORE_YIELD; spin++) {
    int now = atomic_load(&worker->state);
    if (now != state) return now;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
  }
  sched_yield();
  return atomic_load(&worker->state);
}

/* Whoever moves the state on from OFFERED does the task: the worker, or the caller in its place. */
static void take_task(Worker *worker) {
  if (!advance(worker, OFFERED, WORKING)) return;
  worker->status = worker->body(worker->task, &worker->group, worker->closure);
  atomic_store(&worker->state, IDLE);
}

static void *work(void *argument) {
  Worker *worker = argument;
  for (double last_seconds = tenset_clock_seconds();;) {
    int state = spin_while(worker, IDLE);
    if (state == DISMISSED) return NULL;
    if (state == OFFERED) {
      take_task(worker);
    } else if (tenset_clock_seconds() - last_seconds < AWAKE_SECONDS) {
      if (state == WORKING) spin_while(worker, WORKING);
      continue;
    } else if (advance(worker, IDLE, ASLEEP)) {
      while (atomic_load(&worker->state) == ASLEEP)
        syscall(SYS_futex, &worker->state, FUTEX_WAIT_PRIVATE, ASLEEP, NULL, NULL, 0);
    }
    last_seconds = tenset_clock_seconds();
  }
}

static Worker *hire(void) {
  Worker *worker = aligned_alloc(_Alignof(Worker), sizeof(Worker));
  if (!worker) return NULL;
  *worker = (Worker){.state = IDLE};
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  sigset_t all, before; /* the program's signals are for its own threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int failed = pthread_create(&worker->thread, &attributes, work, worker);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  if (!failed) return worker;
  free(worker);
  return NULL;
}

int tenset_team_launch(Team *team, int threads, LoopBody body, void *closure) {
  LoopGroup group = {NULL, 1}; /* stays short of `threads` if the system gives no more */
  for (Worker **link = &team->first; group.task_count < threads; link = &(*link)->next) {
    if (!*link && !(*link = hire())) break;
    group.task_count++;
  }
  Worker *end = team->first;
  for (int task = 1; task < group.task_count; task++, end = end->next) {
    end->task = task;
    end->group = group;
    end->body = body;
    end->closure = closure;
    announce(end, OFFERED);
  }
  int status = body(0, &group, closure);
  /* Do not wait for a worker that has no core, as when two processes share the machine. */
  for (Worker *worker = team->first; worker != end; worker = worker->next) take_task(worker);
  for (Worker *worker = team->first; worker != end; worker = worker->next) {
    while (spin_while(worker, WORKING) == WORKING) continue;
    status |= worker->status;
  }
  return status;
}

void tenset_team_dismiss(Team *team) {
  for (Worker *worker; (worker = team->first); free(worker)) {
    team->first = worker->next;
    announce(worker, DISMISSED);
    pthread_join(worker->thread, NULL);
  }
}

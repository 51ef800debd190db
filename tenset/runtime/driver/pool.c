/* Callers that overlap share the cores. Each gets a seat: a team, and its part of the cores. With a
 * caller for each core, each runs alone, which wastes nothing on barriers, and those who come later
 * wait in line. To take turns with them instead would make all calls late, and their caches cold. */
#include "driver.h"

#include <linux/futex.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* To sleep and be woken would take a good part of such a call, so after a few of them none waits. */
static const double SHORT_SECONDS = 0.0001;
enum { ENOUGH_SHORT_CALLS = 8 };

typedef struct Waiter {
  atomic_int *signal;
  int wanted;
  pid_t thread;
  cpu_set_t allowed;
  int was_steered;
  Seat *seat;
  struct Waiter *next;
} Waiter;

typedef struct Pool {
  pthread_mutex_t lock;
  Placement placement;
  cpu_set_t usable; /* by any of its callers, each of which may have an affinity of its own */
  int quota, cores, callers, short_calls;
  struct Staff *staff;
  Seat *taken, *free; /* the oldest first, and the newest first */
  Waiter *line;
  struct Pool *next;
} Pool;

static _Atomic(Pool *) pools; /* one for each placement; the list only grows */

static void count_cores(Pool *pool) {
  cpu_set_t own = pool->placement.cpus;
  if (!pool->placement.places) sched_getaffinity(0, sizeof own, &own);
  CPU_OR(&pool->usable, &pool->usable, &own);
  int count = CPU_COUNT(&pool->usable);
  pool->cores = count && count < pool->quota ? count : pool->quota;
}

static Pool *pool_for(const Placement *placement) {
  for (;;) {
    Pool *first = pools;
    for (Pool *pool = first; pool; pool = pool->next)
      if (pool->placement.places == placement->places &&
          CPU_EQUAL(&pool->placement.cpus, &placement->cpus))
        return pool;
    Pool *pool = malloc(sizeof(Pool));
    if (!pool) return NULL;
    *pool = (Pool){PTHREAD_MUTEX_INITIALIZER, *placement, .quota = ceil(tenset_quota_cpus()),
                   .next = first};
    count_cores(pool);
    if (!atomic_compare_exchange_strong(&pools, &first, pool)) free(pool);
  }
}

/* Each of these needs the pool's lock. */

/* A caller hears of its new part at its next launch. One that is alone has all that it wants. */
static void share_cores(Pool *pool) {
  int left = pool->cores, callers = pool->callers;
  for (Seat *seat = pool->taken; seat; seat = seat->next, callers--) {
    int part = pool->callers == 1 ? seat->wanted : left > callers ? (left - 1) / callers + 1 : 1;
    if (part > seat->wanted) part = seat->wanted;
    if (seat->threads != part) seat->threads = part;
    left -= part;
  }
}

static int has_room(const Pool *pool) {
  return pool->callers < pool->cores || pool->short_calls >= ENOUGH_SHORT_CALLS;
}

static Seat *take_seat(Pool *pool, int wanted) {
  if (!pool->staff && !(pool->staff = tenset_new_staff(&pool->placement))) return NULL;
  Seat *seat = pool->free, **end = &pool->taken;
  if (seat) pool->free = seat->next;
  else if (!(seat = calloc(1, sizeof(Seat)))) return NULL;
  seat->pool = pool;
  seat->next = NULL;
  seat->wanted = wanted;
  seat->was_first = !pool->callers++;
  seat->team.staff = pool->staff;
  seat->team.most_threads = wanted > pool->cores ? wanted : pool->cores;
  while (*end) end = &(*end)->next;
  return *end = seat;
}

/* Returns with the lock, and a seat unless the wait was cancelled. */
static Seat *wait_in_line(Pool *pool, int wanted, atomic_int *signal) {
  Waiter self = {signal, wanted, syscall(SYS_gettid)}, **place = &pool->line;
  sched_getaffinity(0, sizeof self.allowed, &self.allowed);
  while (*place) place = &(*place)->next;
  *place = &self;
  pthread_mutex_unlock(&pool->lock);
  for (int seen; !((seen = *signal) & (SEATED | CANCELLED));)
    syscall(SYS_futex, signal, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
  pthread_mutex_lock(&pool->lock);
  if (self.was_steered) sched_setaffinity(0, sizeof self.allowed, &self.allowed);
  if (atomic_fetch_and(signal, ~SEATED) & SEATED) return self.seat;
  for (place = &pool->line; *place != &self;) place = &(*place)->next;
  *place = self.next;
  return NULL;
}

/* Linux would wake it where it last ran, behind another caller, and leave this CPU idle until it next
 * balances them. That would cost an eighth of the throughput. */
static void steer_to_this_cpu(Waiter *waiter) {
  int cpu = sched_getcpu();
  if (cpu < 0 || !CPU_ISSET(cpu, &waiter->allowed)) return;
  cpu_set_t here = {0};
  CPU_SET(cpu, &here);
  waiter->was_steered = !sched_setaffinity(waiter->thread, sizeof here, &here);
}

void tenset_wake_caller(atomic_int *signal) {
  syscall(SYS_futex, signal, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

Seat *tenset_enter(const Placement *placement, int wanted, atomic_int *signal) {
  Pool *pool = pool_for(placement);
  if (!pool) return NULL;
  pthread_mutex_lock(&pool->lock);
  if (!has_room(pool)) count_cores(pool);
  Seat *seat = signal && !has_room(pool) ? wait_in_line(pool, wanted, signal)
                                         : take_seat(pool, wanted);
  share_cores(pool);
  pthread_mutex_unlock(&pool->lock);
  if (seat) seat->start = tenset_clock_seconds();
  return seat;
}

void tenset_leave(Seat *seat) {
  Pool *pool = seat->pool;
  int was_short = tenset_clock_seconds() - seat->start < SHORT_SECONDS;
  pthread_mutex_lock(&pool->lock);
  pool->short_calls = was_short ? pool->short_calls + (pool->short_calls < ENOUGH_SHORT_CALLS) : 0;
  Seat **place = &pool->taken;
  while (*place != seat) place = &(*place)->next;
  *place = seat->next;
  /* The last to leave keeps its workers, for the next to come, who takes the same seat. */
  if (--pool->callers) tenset_team_shrink(&seat->team, 1);
  seat->next = pool->free;
  pool->free = seat;
  atomic_int *to_wake = NULL; /* after the lock is free, as that is the first thing it wants */
  while (pool->line && has_room(pool)) {
    Waiter *first = pool->line;
    if (to_wake) tenset_wake_caller(to_wake);
    else steer_to_this_cpu(first);
    pool->line = first->next;
    first->seat = take_seat(pool, first->wanted);
    atomic_fetch_or(to_wake = first->signal, SEATED);
  }
  share_cores(pool);
  pthread_mutex_unlock(&pool->lock);
  if (to_wake) tenset_wake_caller(to_wake);
}

void tenset_forget_pools(void) { pools = NULL; }

void tenset_free_pools(void) {
  for (Pool *pool = atomic_exchange(&pools, NULL), *next; pool; pool = next) {
    tenset_team_dismiss(&(Team){pool->staff});
    for (Seat *seat = pool->free, *after; seat; seat = after) {
      after = seat->next;
      free(seat);
    }
    next = pool->next;
    free(pool);
  }
}

/* The threads of `tenset.load`. TVM's pool cannot grow, is dead after a fork, and then hangs the
 * child's exit. This one shares its interface with the kernels.
 *
 * A launch is cut into one range of pieces for each thread; the caller is thread 0. Each does its
 * own from the front, and then takes from the back of a few others'. A launch ends when its pieces
 * are done, whoever did them, so a thread that has no core is waited for only while it holds one.
 *
 * The caller writes one cache line, the notice, however many threads there are. A range counts what
 * was taken in the launch whose number it bears, so an older number means that it is whole. A
 * worker that comes late finds the ranges of its notice empty, or bearing a later number.
 *
 * So no launch depends on who is posted to its crew, and a worker may be moved at any time. */
#include "driver.h"

#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
  LINE_BYTES = 128, /* some CPUs fetch lines in pairs */
  SPINS_BEFORE_YIELD = 64,
  GROUP_THREADS = 8, /* that count their finished pieces on one line */
  WAKES = 4,         /* thread t wakes 4t + 1 to 4t + 4 */
};
static const double AWAKE_SECONDS = 0.005; /* bridges serial kernels, and back-to-back runs */
static const double TURN_SECONDS = 0.0005; /* less than the system lets a thread run at a stretch */

/* A notice and a range are one word each: the launch's number, and these 16 bits below it. */
enum {
  NEXT_LAUNCH = 1 << 16,
  ONE_THREAD = MOST_PIECES,        /* a notice has threads - 1, and pieces - 1 */
  FROM_FRONT = 256, FROM_BACK = 1, /* a range counts the pieces taken from each end */
};
_Static_assert(MOST_THREADS * ONE_THREAD <= NEXT_LAUNCH && ONE_THREAD < FROM_FRONT, "16 bits");

typedef struct {
  _Alignas(LINE_BYTES) _Atomic uint64_t range;
  atomic_int group_done; /* pieces; only the first of each group has it */
  _Alignas(LINE_BYTES) _Atomic(struct Worker *) worker; /* read at each launch, and seldom written */
  struct Crew *crew;
} Member;

typedef struct Worker {
  _Alignas(LINE_BYTES) _Atomic(Member *) post; /* or NULL */
  atomic_int is_asleep, is_dismissed;
  pthread_t thread;
} Worker;

typedef struct Crew {
  _Alignas(LINE_BYTES) _Atomic uint64_t notice;
  LoopBody body; /* only one who holds a piece may read these two */
  void *closure;
  _Alignas(LINE_BYTES) atomic_uint done; /* only grows: the first group's pieces, and other groups */
  atomic_int status;
  _Alignas(LINE_BYTES) unsigned due; /* the caller's own from here */
  struct Crew *next;
  Member members[MOST_THREADS]; /* only those in use take memory */
} Crew;

typedef struct Staff {
  pthread_mutex_t lock;
  atomic_int hired, unposted;
  Placement placement;
  Crew *crews;
  Worker workers[MOST_THREADS];
} Staff;

static uint64_t number_of(uint64_t word) { return word - word % NEXT_LAUNCH; }

static Cut cut_of(uint64_t notice) {
  return (Cut){notice % NEXT_LAUNCH / ONE_THREAD + 1, notice % ONE_THREAD + 1};
}

static int group_size(Cut cut, int first) {
  return cut.threads - first < GROUP_THREADS ? cut.threads - first : GROUP_THREADS;
}

/* Waiting */

/* One turn of a busy wait. It says when the time has come to let other threads on this core run. */
static int spin(unsigned *turns) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  __asm__ volatile("yield");
#endif
  return ++*turns % SPINS_BEFORE_YIELD == 0;
}

static void wake(Worker *worker) {
  if (worker->is_asleep && atomic_exchange(&worker->is_asleep, 0))
    syscall(SYS_futex, &worker->is_asleep, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

/* Pieces */

/* Returns the piece's place in the range, or -1 if none is left. */
static int take(Crew *crew, uint64_t notice, int owner, int end) {
  Cut cut = cut_of(notice);
  _Atomic uint64_t *range = &crew->members[owner].range;
  uint64_t seen = *range;
  int taken;
  do {
    int64_t age = number_of(notice) - number_of(seen);
    taken = age ? 0 : seen % NEXT_LAUNCH;
    if (age < 0 || taken / FROM_FRONT + taken % FROM_FRONT == cut.pieces) return -1;
  } while (!atomic_compare_exchange_weak(range, &seen, number_of(notice) + taken + end));
  /* Whoever opens a range wakes those below its owner, so one without a core delays no wake. */
  for (int next = owner * WAKES + 1; !taken && next <= (owner + 1) * WAKES; next++)
    if (next < cut.threads) wake(crew->members[next].worker);
  return end == FROM_FRONT ? taken / FROM_FRONT : cut.pieces - 1 - taken % FROM_FRONT;
}

/* Does what it can take of a range. Returns what that adds to the crew's `done`. */
static unsigned drain(Crew *crew, uint64_t notice, int owner, int end) {
  Cut cut = cut_of(notice);
  LoopGroup group = {NULL, cut.threads * cut.pieces};
  int count = 0, first = owner - owner % GROUP_THREADS;
  int share = cut.threads - 1 - owner; /* the caller starts first, and no share exceeds the last */
  for (int piece; count < cut.pieces && (piece = take(crew, notice, owner, end)) >= 0; count++) {
    if (!count && end == FROM_FRONT) tenset_fetch_code(crew->body);
    int status = crew->body(share * cut.pieces + piece, &group, crew->closure);
    if (status) crew->status |= status;
  }
  if (!count || !first) return count;
  atomic_int *group_done = &crew->members[first].group_done;
  if (atomic_fetch_add(group_done, count) + count < group_size(cut, first) * cut.pieces) return 0;
  atomic_store_explicit(group_done, 0, memory_order_relaxed);
  return 1;
}

/* A worker looks 1, 2, 4 ... ranges further on, so a slow thread has helpers near and far. */
static void help(Crew *crew, uint64_t notice, int thread) {
  int threads = cut_of(notice).threads;
  for (int step = 0; step < threads && crew->notice == notice; step += step ? step : 1) {
    unsigned done = drain(crew, notice, (thread + step) % threads, step ? FROM_BACK : FROM_FRONT);
    if (done) crew->done += done;
  }
}

/* Workers */

static void *work(void *argument) {
  Worker *self = argument;
  Member *post = NULL;
  unsigned turns = 0;
  uint64_t last = 0;
  for (double idle_since = tenset_clock_seconds(), yielded = idle_since; !self->is_dismissed;) {
    if (post != self->post) post = self->post, last = 0;
    Crew *crew = post ? post->crew : NULL;
    int thread = post ? post - crew->members : 0;
    uint64_t notice = post ? crew->notice : last;
    if (notice != last && thread < cut_of(notice).threads) {
      if (self->is_asleep) self->is_asleep = 0;
      help(crew, last = notice, thread);
      turns = 0;
      /* On a shared core it gives way here, where it holds no piece, before it is made to. */
      if ((idle_since = tenset_clock_seconds()) - yielded > TURN_SECONDS) {
        sched_yield();
        yielded = idle_since = tenset_clock_seconds();
      }
    } else if (self->is_asleep) { /* it said so before that look, so no notice is missed */
      syscall(SYS_futex, &self->is_asleep, FUTEX_WAIT_PRIVATE, 1, NULL, NULL, 0);
      yielded = idle_since = tenset_clock_seconds();
    } else if (!post) { /* another caller wants its core */
      self->is_asleep = 1;
    } else if (spin(&turns)) {
      sched_yield();
      if ((yielded = tenset_clock_seconds()) - idle_since > AWAKE_SECONDS) self->is_asleep = 1;
    }
  }
  return NULL;
}

/* Every n-th CPU, for n places. So with as many threads as CPUs, each has one of its own. */
cpu_set_t tenset_place(const Placement *placement, int thread) {
  cpu_set_t own;
  CPU_ZERO(&own);
  for (int cpu = 0, seen = 0, count = CPU_COUNT(&placement->cpus); seen < count; cpu++)
    if (CPU_ISSET(cpu, &placement->cpus) && seen++ % placement->places == thread % placement->places)
      CPU_SET(cpu, &own);
  return own;
}

static void *map_zeros(size_t bytes) {
  void *zeros = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return zeros == MAP_FAILED ? NULL : zeros;
}

Staff *tenset_new_staff(const Placement *placement) {
  Staff *staff = map_zeros(sizeof(Staff));
  if (!staff) return NULL;
  pthread_mutex_init(&staff->lock, NULL);
  staff->placement = *placement;
  return staff;
}

static int hire(Staff *staff) {
  Worker *worker = &staff->workers[staff->hired];
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  if (staff->placement.places) {
    cpu_set_t own = tenset_place(&staff->placement, staff->hired + 1);
    pthread_attr_setaffinity_np(&attributes, sizeof own, &own);
  }
  sigset_t all, before; /* the program's signals are for its own threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int failed = pthread_create(&worker->thread, &attributes, work, worker);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  staff->hired += !failed;
  staff->unposted += !failed;
  return !failed;
}

static int may_hire(const Team *team) {
  return team->staff->hired + 1 < (team->most_threads ? team->most_threads : MOST_THREADS);
}

/* The first workers first, so that a team that is alone has each at the place of its number. */
static void recruit(Team *team, int threads) {
  Staff *staff = team->staff;
  if (!team->crew) {
    if (!(team->crew = map_zeros(sizeof(Crew)))) return;
    team->crew->next = staff->crews;
    staff->crews = team->crew;
  }
  for (Worker *worker = staff->workers; team->workers + 1 < threads; worker++) {
    if (worker == staff->workers + staff->hired && !(may_hire(team) && hire(staff))) return;
    if (worker->post) continue;
    Member *member = &team->crew->members[++team->workers];
    if (!member->crew) member->crew = team->crew;
    member->worker = worker;
    worker->post = member;
    staff->unposted--;
  }
}

/* Returns how many threads there are: fewer, if other teams have them or the system gives no more. */
static int grow(Team *team, int threads) {
  if (team->workers + 1 >= threads) return threads;
  if (!team->staff && !(team->staff = tenset_new_staff(&(Placement){0}))) return 1;
  if (team->staff->unposted || may_hire(team)) {
    pthread_mutex_lock(&team->staff->lock);
    recruit(team, threads);
    pthread_mutex_unlock(&team->staff->lock);
  }
  return team->workers + 1;
}

void tenset_team_shrink(Team *team, int threads) {
  if (team->workers < threads) return;
  pthread_mutex_lock(&team->staff->lock);
  for (; team->workers >= threads; team->staff->unposted++) {
    Worker *worker = team->crew->members[team->workers--].worker;
    worker->post = NULL;
  }
  pthread_mutex_unlock(&team->staff->lock);
}

/* The caller */

/* A piece is short, and to yield to another program costs milliseconds. So the caller does that
 * only once it seems that a worker has lost its core, perhaps to the caller itself. */
static void wait_for_pieces(const Crew *crew) {
  double since = 0;
  for (unsigned turns = 0; crew->done != crew->due;) {
    if (!spin(&turns)) continue;
    double now = tenset_clock_seconds();
    if (!since) since = now;
    if (now - since > TURN_SECONDS) sched_yield();
  }
}

int tenset_team_launch(Team *team, Cut cut, LoopBody body, void *closure) {
  if (cut.threads > 1) cut.threads = grow(team, cut.threads);
  if (cut.threads == 1) {
    tenset_fetch_code(body);
    return body(0, &(LoopGroup){NULL, 1}, closure);
  }
  Crew *crew = team->crew;
  uint64_t notice =
      number_of(crew->notice) + NEXT_LAUNCH + (cut.threads - 1) * ONE_THREAD + cut.pieces - 1;
  crew->body = body;
  crew->closure = closure;
  crew->notice = notice;
  crew->due += group_size(cut, 0) * cut.pieces + (cut.threads - 1) / GROUP_THREADS;
  crew->due -= drain(crew, notice, 0, FROM_FRONT);
  /* It looks at all ranges, since no worker need have a core; but only while it would be idle. */
  for (int owner = 1; owner < cut.threads && crew->done != crew->due; owner++)
    crew->due -= drain(crew, notice, owner, FROM_BACK);
  wait_for_pieces(crew);
  return crew->status ? atomic_exchange(&crew->status, 0) : 0;
}

void tenset_team_dismiss(Team *team) {
  Staff *staff = team->staff;
  if (!staff) return;
  for (int i = 0; i < staff->hired; i++) {
    staff->workers[i].is_dismissed = 1;
    wake(&staff->workers[i]);
  }
  for (int i = 0; i < staff->hired; i++) pthread_join(staff->workers[i].thread, NULL);
  for (Crew *crew = staff->crews, *next; crew; crew = next) {
    next = crew->next;
    munmap(crew, sizeof(Crew));
  }
  munmap(staff, sizeof(Staff));
  *team = (Team){0};
}

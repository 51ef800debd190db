/* How many threads a parallel loop gets, and how many pieces each. backend/launch.py is the kernels'
 * side. Work is counted in stores, of which a core does from 0.2 to 8 in a nanosecond. */
#include "driver.h"

enum {
  THREAD_STORES = 512, /* with fewer for each, one more thread only lengthens the barrier */
  PIECE_STORES = 4096, /* with these, taking a piece costs at most 2% of doing it */
  CODE_BYTES = 8192,   /* nearly every body is shorter */
};

static _Thread_local struct {
  int is_new;
  int64_t jobs;
  double stores;
} announced;

int tenset_announce(int64_t jobs, double stores) {
  announced.is_new = 1;
  announced.jobs = jobs;
  announced.stores = stores;
  return 0;
}

static int between(int least, double wanted, int most) {
  int count = wanted < most ? (wanted > least ? (int)wanted : least) : most;
  return count < most ? count : most;
}

Cut tenset_cut(int threads) {
  threads = between(1, threads, MOST_THREADS);
  if (!announced.is_new) return (Cut){threads, 1};
  announced.is_new = 0;
  /* The search has found that this loop gains from threads, so it gets two however small it is. */
  threads = between(2, announced.stores / THREAD_STORES, between(1, announced.jobs, threads));
  int most_jobs = between(1, (double)(announced.jobs + threads - 1) / threads, MOST_PIECES);
  return (Cut){threads, between(1, announced.stores / (threads * PIECE_STORES), most_jobs)};
}

/* A kernel's code was last run a whole network ago, and a core would miss its lines one by one. */
void tenset_fetch_code(LoopBody body) {
  for (int at = 0; at < CODE_BYTES; at += 64) __builtin_prefetch((const char *)body + at, 0, 2);
}

int tenset_time_shares(Simulation *simulation, int call, int threads, LoopBody body,
                       void *closure) {
  int status = 0;
  double start = tenset_clock_seconds();
  for (int thread = 0; thread < threads; thread++) {
    tenset_fetch_code(body);
    status |= body(thread, &(LoopGroup){NULL, threads}, closure);
    double end = tenset_clock_seconds();
    if (simulation->count++ < simulation->room)
      simulation->shares[simulation->count - 1] = (Share){call, thread, end - start};
    start = end;
  }
  return status;
}

/* Runs kernels that are not in a library on the pool that a library has, runtime/driver/team.c.
 * Each calling thread has a team of its own. threads.py loads this, and agent.c links it. */
#include "driver.h"

#include <pthread.h>

static _Thread_local Team team;
static _Thread_local int threads = 1;
static _Thread_local Simulation *simulation;
static _Thread_local int simulated_threads;
static pthread_key_t on_exit_of_thread;

static void dismiss(void *own) { tenset_team_dismiss(own); }

static void forget_after_fork(void) { team = (Team){0}; }

__attribute__((constructor)) static void on_load(void) {
  pthread_key_create(&on_exit_of_thread, dismiss);
  pthread_atfork(NULL, NULL, forget_after_fork);
}

void dismiss_threads(void) { dismiss(&team); }

void use_threads(int count) {
  threads = count;
  pthread_setspecific(on_exit_of_thread, &team);
}

/* Until it is called with NULL. */
void simulate_threads(Simulation *notes, int count) {
  simulation = notes;
  simulated_threads = count;
}

int launch(LoopBody body, void *closure, int task_count) {
  if (simulation)
    return tenset_time_shares(simulation, 0, tenset_cut(simulated_threads).threads, body, closure);
  return tenset_team_launch(&team, tenset_cut(threads), body, closure);
}

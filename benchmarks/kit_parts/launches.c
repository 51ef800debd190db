/* A kernel that only launches parallel loops, on the pool of the library that it is linked into. */
#include "driver.h"

extern Launcher __TVMBackendParallelLaunch;

static int spin(int task, LoopGroup *group, void *seconds) {
  double share = *(const float *)seconds / group->task_count;
  if (share > 0)
    for (double end = tenset_clock_seconds() + share; tenset_clock_seconds() < end;) continue;
  return 0;
}

/* `wanted` has the number of launches, and the seconds of work in each for all threads together. */
int32_t launches(const float *wanted, float *mean_seconds, void *scratch) {
  int status = 0;
  double start = tenset_clock_seconds();
  for (int i = 0; i < wanted[0]; i++)
    status |= __TVMBackendParallelLaunch(spin, (void *)&wanted[1], 0);
  *mean_seconds = (tenset_clock_seconds() - start) / wanted[0];
  return status;
}

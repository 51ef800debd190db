/* How many threads this process can keep busy. runtime/cores.py is its twin, which also finds a
 * cgroup that is mounted in an unusual place. */
#include "driver.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The first line, or "". */
static char *read_line(char text[static 64], const char *folder, const char *name) {
  char path[1200];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (!file || !fgets(text, 64, file)) *text = 0;
  if (file) fclose(file);
  return text;
}

/* No limit is "max" or -1. */
static double quota_in(const char *folder) {
  char text[64], *rest;
  double quota = strtod(read_line(text, folder, "cpu.max"), &rest), period = strtod(rest, NULL);
  if (!*text) { /* version 1 */
    quota = strtod(read_line(text, folder, "cpu.cfs_quota_us"), NULL);
    period = strtod(read_line(text, folder, "cpu.cfs_period_us"), NULL);
  }
  return quota > 0 && period > 0 ? quota / period : MOST_THREADS;
}

/* Of this process's group and those above it, since each of them limits it. */
double tenset_quota_cpus(void) {
  double least = MOST_THREADS;
  char line[1024], folder[1100];
  FILE *groups = fopen("/proc/self/cgroup", "re");
  while (groups && fgets(line, sizeof line, groups)) {
    line[strcspn(line, "\n")] = 0;
    char *group = strchr(line, '/');
    int is_unified = !strncmp(line, "0::", 3);
    if (!group || !(is_unified || strstr(line, "cpu:/") || strstr(line, "cpu,"))) continue;
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
      *end = 0;
      snprintf(folder, sizeof folder, "/sys/fs/cgroup%s%s", is_unified ? "" : "/cpu", group);
      least = fmin(least, quota_in(folder));
    }
  }
  if (groups) fclose(groups);
  return least;
}

/* The first CPU of its core stands for that core. */
static int core_of(int cpu) {
  char folder[64], text[64];
  snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d/topology", cpu);
  return *read_line(text, folder, "thread_siblings_list") ? (int)strtod(text, NULL) : cpu;
}

int tenset_threads_for(int wanted) {
  cpu_set_t cpus, cores = {0};
  if (sched_getaffinity(0, sizeof cpus, &cpus)) return wanted ? wanted : 1;
  double quota = tenset_quota_cpus();
  if (wanted) return fmin(wanted, fmin(CPU_COUNT(&cpus), ceil(quota)));
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
    if (CPU_ISSET(cpu, &cpus)) CPU_SET(core_of(cpu), &cores);
  return fmax(1, fmin(CPU_COUNT(&cores), floor(quota)));
}

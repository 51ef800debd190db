/* The clock, the instruction sets of this CPU, and the heap for stages too large for the stack. */
#include "driver.h"

#include <stdlib.h>
#include <time.h>

#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

double tenset_clock_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

int tenset_cpu_has(const Feature *feature) {
#if defined(__x86_64__)
  unsigned value[4], saved_state = 0;
  __cpuid(1, value[0], value[1], value[2], value[3]);
  if (value[2] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved_state) : "c"(0) : "edx");
  return (saved_state & feature->saved_state) == feature->saved_state &&
         __get_cpuid_count(feature->leaf, feature->subleaf, &value[0], &value[1], &value[2],
                           &value[3]) &&
         value[feature->register_number] >> feature->bit & 1;
#else
  return getauxval(feature->leaf) >> feature->bit & 1;
#endif
}

void *tenset_allocate(int device, int id, uint64_t bytes, int type_code, int type_bits) {
  return aligned_alloc(64, (bytes + 63) / 64 * 64);
}

int tenset_free(int device, int id, void *workspace) {
  free(workspace);
  return 0;
}

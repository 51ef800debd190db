/* The clock, seeds, the CPU's instruction sets, and memory. */
#include "driver.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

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

uint64_t tenset_new_seed(void) {
  uint64_t seed;
  return getentropy(&seed, sizeof seed) ? (uint64_t)(tenset_clock_seconds() * 1e9) ^ getpid() : seed;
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

/* For stages too large for the stack. */
void *tenset_allocate(int device, int id, uint64_t bytes, int type_code, int type_bits) {
  return aligned_alloc(64, (bytes + 63) / 64 * 64);
}

int tenset_free(int device, int id, void *workspace) {
  free(workspace);
  return 0;
}

size_t tenset_whole_pages(size_t bytes) {
  return (bytes / HUGE_PAGE_BYTES + 1) * HUGE_PAGE_BYTES;
}

char *tenset_map_huge(size_t bytes) {
  size_t size = tenset_whole_pages(bytes);
  char *region = mmap(NULL, size + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (region == MAP_FAILED) return NULL;
  size_t lead = -(uintptr_t)region % HUGE_PAGE_BYTES;
  if (lead) munmap(region, lead);
  munmap(region + lead + size, HUGE_PAGE_BYTES - lead);
  madvise(region + lead, size, MADV_HUGEPAGE); /* only advice: small pages work too */
  return region + lead;
}

void tenset_unmap_huge(char *region, size_t bytes) {
  if (region) munmap(region, tenset_whole_pages(bytes));
}

void tenset_copy_rows(char *to, size_t to_stride, const char *from, size_t from_stride,
                      int64_t rows, size_t row_bytes) {
  if (!row_bytes || !rows) return;
  if (to_stride == row_bytes && from_stride == row_bytes) memcpy(to, from, rows * row_bytes);
  else
    for (int64_t row = 0; row < rows; row++)
      memcpy(to + row * to_stride, from + row * from_stride, row_bytes);
}

/* A stable merge sort of positions. qsort is not stable, takes no context, and may allocate. */
#ifndef TENSET_SORT_H
#define TENSET_SORT_H

#include <stdint.h>

typedef int (*IsBefore)(const void *context, int64_t a, int64_t b);

/* Both arrays have room for `count`. Returns the one that ends up with the sorted items. */
static inline int64_t *sort_positions(int64_t *items, int64_t *spare, int64_t count,
                                      IsBefore is_before, const void *context) {
  for (int64_t run = 1; run < count; run *= 2) {
    for (int64_t first = 0; first < count; first += 2 * run) {
      const int64_t middle = first + run < count ? first + run : count;
      const int64_t end = middle + run < count ? middle + run : count;
      for (int64_t to = first, a = first, b = middle; to < end; to++) {
        int takes_b = a == middle || (b < end && is_before(context, items[b], items[a]));
        spare[to] = items[takes_b ? b++ : a++];
      }
    }
    int64_t *merged = spare;
    spare = items, items = merged;
  }
  return items;
}

#endif

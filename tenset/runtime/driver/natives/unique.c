/* Unique, of the rows of [length, width]. All NaNs are one value, which comes after the numbers.
 * Buffers: the rows; then, all int64, each group's first row, each row's group, each group's count,
 * the count of groups, and scratch of [2, length].
 * Numbers: the type, length, width, and whether groups are sorted, or come as they first occur. */
#include "elements.h"
#include "sort.h"

typedef struct {
  const void *elements;
  int64_t type, width;
} Rows;

#define COMPARE_ROWS(NAME, Type, Wide)                                  \
  case NAME:                                                            \
    for (int64_t i = 0; i < rows->width; i++) {                         \
      Type x = ((const Type *)rows->elements)[a * rows->width + i];     \
      Type y = ((const Type *)rows->elements)[b * rows->width + i];     \
      if (x != y && (x == x || y == y)) return x < y || y != y;         \
    }                                                                   \
    break;

static int is_row_before(const void *context, int64_t a, int64_t b) {
  const Rows *rows = context;
  switch (rows->type) { EACH_ELEMENT_TYPE(COMPARE_ROWS) }
  return 0;
}

int tenset_unique(void *const *buffers, const int64_t *numbers, const double *reals) {
  (void)reals;
  const Rows rows = {buffers[0], numbers[0], numbers[2]};
  const int64_t length = numbers[1], is_sorted = numbers[3];
  int64_t *firsts = buffers[1], *groups = buffers[2], *counts = buffers[3], *scratch = buffers[5];
  for (int64_t row = 0; row < length; row++) scratch[row] = row;
  const int64_t *order = sort_positions(scratch, scratch + length, length, is_row_before, &rows);
  /* Each row first notes the first row of its group. That one is met first in either order. */
  for (int64_t at = 0; at < length; at++) {
    int is_new = !at || is_row_before(&rows, order[at - 1], order[at]);
    groups[order[at]] = is_new ? order[at] : groups[order[at - 1]];
  }
  int64_t count = 0;
  for (int64_t at = 0; at < length; at++) {
    const int64_t row = is_sorted ? order[at] : at;
    if (groups[row] == row) {
      firsts[count] = row, counts[count] = 0;
      groups[row] = count++;
    } else {
      groups[row] = groups[groups[row]];
    }
    counts[groups[row]]++;
  }
  *(int64_t *)buffers[4] = count;
  return 0;
}

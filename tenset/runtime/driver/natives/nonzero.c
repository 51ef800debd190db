/* NonZero. Buffers: bools; then int64 places as [rank, count], and the count.
 * Numbers: the rank, which is at least 1, and the shape. */
#include <stdint.h>

int tenset_nonzero(void *const *buffers, const int64_t *numbers, const double *reals) {
  (void)reals;
  const uint8_t *flags = buffers[0];
  const int64_t last = numbers[0] - 1, *shape = numbers + 1, line_length = shape[last];
  int64_t *places = buffers[1], lines = 1, count = 0, found = 0;
  for (int64_t axis = 0; axis < last; axis++) lines *= shape[axis];
  for (int64_t at = 0; at < lines * line_length; at++) count += flags[at] != 0;
  for (int64_t line = 0; found < count; line++, flags += line_length) {
    const int64_t first = found;
    /* A place is written before it is known to count, as a branch on the flag is hard to guess. */
    for (int64_t along = 0; along < line_length && found < count; along++) {
      places[last * count + found] = along;
      found += flags[along] != 0;
    }
    for (int64_t axis = last - 1, rest = line; axis >= 0 && first < found; rest /= shape[axis--]) {
      const int64_t place = rest % shape[axis];
      for (int64_t at = first; at < found; at++) places[axis * count + at] = place;
    }
  }
  *(int64_t *)buffers[2] = count;
  return 0;
}

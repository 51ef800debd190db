/* ScatterND. After a `Scatter`, the numbers are the count of updates, the count of axes that each
 * names, and those axes' lengths. Refuses an index that is out of range. */
#include "scatter.h"

int tenset_scatter_nd(void *const *buffers, const int64_t *numbers, const double *reals) {
  (void)reals;
  const Scatter scatter = start_scatter(buffers, numbers);
  const int64_t count = numbers[4], depth = numbers[5], *shape = numbers + 6, *indices = buffers[1];
  for (int64_t update = 0; update < count; update++) {
    int64_t row = 0;
    for (int64_t axis = 0; axis < depth; axis++) {
      int64_t place = place_of(indices[update * depth + axis], shape[axis]);
      if (place < 0) return 1;
      row = row * shape[axis] + place;
    }
    update_row(scatter, buffers, row, update);
  }
  return 0;
}

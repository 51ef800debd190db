/* ScatterElements. After a `Scatter`, the numbers are the axis, the rank, the data's shape in rows,
 * and the indices' shape, which lies inside that. Refuses an index that is out of range. */
#include "scatter.h"

int tenset_scatter_elements(void *const *buffers, const int64_t *numbers, const double *reals) {
  (void)reals;
  const Scatter scatter = start_scatter(buffers, numbers);
  const int64_t axis = numbers[4], last = numbers[5] - 1, *indices = buffers[1];
  const int64_t *shape = numbers + 6, *own_shape = shape + last + 1, line_length = own_shape[last];
  int64_t lines = 1, axis_stride = 1;
  for (int64_t each = 0; each < last; each++) lines *= own_shape[each];
  for (int64_t each = axis + 1; each <= last; each++) axis_stride *= shape[each];
  for (int64_t line = 0; line < lines && line_length; line++) {
    int64_t first = 0, rest = line, stride = shape[last];
    for (int64_t each = last - 1; each >= 0; stride *= shape[each--]) {
      if (each != axis) first += rest % own_shape[each] * stride;
      rest /= own_shape[each];
    }
    for (int64_t along = 0; along < line_length; along++) {
      int64_t update = line * line_length + along, place = place_of(indices[update], shape[axis]);
      if (place < 0) return 1;
      update_row(scatter, buffers, first + place * axis_stride + (axis < last) * along, update);
    }
  }
  return 0;
}

/* Det, by Gaussian elimination in float64 with the largest pivot of each column.
 * Buffers: the matrices; then their determinants, and one float64 matrix of scratch.
 * Numbers: the type, the count of matrices, and their side. */
#include <math.h>

#include "elements.h"

static double eliminate(double *matrix, int64_t side) {
  double product = 1;
  for (int64_t step = 0; step < side; step++) {
    double *top = matrix + step * side, *best = top, *end = matrix + side * side;
    for (double *row = top; row < end; row += side)
      if (fabs(row[step]) > fabs(best[step]) || isnan(row[step])) best = row;
    for (int64_t column = step; column < side; column++) {
      double kept = top[column];
      top[column] = best[column], best[column] = kept;
    }
    product *= best == top ? top[step] : -top[step];
    for (double *row = top + side; row < end && top[step] != 0; row += side) {
      double factor = row[step] / top[step];
      for (int64_t column = step + 1; column < side; column++) row[column] -= factor * top[column];
    }
  }
  return product;
}

int tenset_determinant(void *const *buffers, const int64_t *numbers, const double *reals) {
  (void)reals;
  const int64_t type = numbers[0], count = numbers[1], side = numbers[2];
  double *matrix = buffers[2];
  for (int64_t each = 0; each < count; each++) {
    for (int64_t at = 0; at < side * side; at++)
      matrix[at] = load_real(buffers[0], type, each * side * side + at);
    store_real(buffers[1], type, each, eliminate(matrix, side));
  }
  return 0;
}

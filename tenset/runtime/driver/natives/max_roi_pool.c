/* MaxRoiPool. Buffers: the images, and float32 rows of (image, left, top, right, bottom); then the
 * result. An empty bin is 0. Refuses a region that is in no image of the batch, or too far out. */
#include "regions.h"

enum { FARTHEST = 1 << 29 };

typedef struct {
  int64_t start, end;
} Span;

static int64_t inside(int64_t at, int64_t length) { return at < 0 ? 0 : at > length ? length : at; }

static Span span_of(int64_t first, int64_t last, int64_t bin, int64_t bins, int64_t length) {
  const float step = (float)(last < first ? 1 : last - first + 1) / (float)bins;
  return (Span){inside(first + (int64_t)floorf((float)bin * step), length),
                inside(first + (int64_t)ceilf((float)(bin + 1) * step), length)};
}

#define POOL_BIN(Real)                                                                  \
  do {                                                                                  \
    Real *restrict to = (Real *)buffers[2] + bin * pool.channels;                       \
    const int is_empty = rows.end <= rows.start || columns.end <= columns.start;        \
    for (int64_t c = 0; c < pool.channels; c++) to[c] = is_empty ? 0 : -INFINITY;       \
    for (int64_t y = rows.start; y < rows.end; y++)                                     \
      for (int64_t x = columns.start; x < columns.end; x++) {                           \
        const int64_t pixel = (image * pool.height + y) * pool.width + x;               \
        const Real *restrict from = (const Real *)buffers[0] + pixel * pool.channels;   \
        for (int64_t c = 0; c < pool.channels; c++) to[c] = LARGER(to[c], from[c]);     \
      }                                                                                 \
  } while (0)

int tenset_max_roi_pool(void *const *buffers, const int64_t *numbers, const double *reals) {
  const Pool pool = pool_of(numbers);
  for (int64_t each = 0, bin = 0; each < pool.regions; each++) {
    const float *region = (const float *)buffers[1] + 5 * each;
    if (!(region[0] > -1 && region[0] < (double)pool.images)) return 1;
    int64_t image = (int64_t)region[0], corners[4];
    for (int at = 0; at < 4; at++) {
      const float corner = region[1 + at] * (float)reals[0];
      if (!(fabsf(corner) <= FARTHEST)) return 1;
      corners[at] = (int64_t)roundf(corner);
    }
    for (int64_t i = 0; i < pool.rows; i++)
      for (int64_t j = 0; j < pool.columns; j++, bin++) {
        const Span rows = span_of(corners[1], corners[3], i, pool.rows, pool.height);
        const Span columns = span_of(corners[0], corners[2], j, pool.columns, pool.width);
        if (pool.type == FLOAT32) POOL_BIN(float);
        else POOL_BIN(double);
      }
  }
  return 0;
}

/* RoiAlign. Buffers: the images, rows of (left, top, right, bottom), and each one's int64 image;
 * then the result. After a `Pool`, the numbers are the samples along a bin (0 for one a pixel),
 * whether pixels' centres are at halves, and whether a bin is the maximum of its weighted pixels.
 * Refuses a region that is in no image of the batch, or has too many samples. */
#include "regions.h"

enum { MOST_SAMPLES = 1 << 24 }; /* in one bin */

#define Real float
#define TYPED(name) name##_float
#include "roi_align.h"
#undef Real
#undef TYPED

#define Real double
#define TYPED(name) name##_double
#include "roi_align.h"

int tenset_roi_align(void *const *buffers, const int64_t *numbers, const double *reals) {
  return (numbers[0] == FLOAT32 ? align_float : align_double)(buffers, numbers, reals[0]);
}

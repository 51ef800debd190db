/* What the pools over regions share. Their images and results have the channels last, and their
 * numbers start with a `Pool`. Their one real scales a region's corners to pixels. */
#ifndef TENSET_REGIONS_H
#define TENSET_REGIONS_H

#include <math.h>

#include "elements.h"

typedef struct {
  int64_t type, images, channels, height, width, regions, rows, columns; /* the last two of bins */
} Pool;

static inline Pool pool_of(const int64_t *n) {
  return (Pool){n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7]};
}

/* NaN if either is. */
#define LARGER(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))

#endif

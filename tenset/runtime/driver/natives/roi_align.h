/* The body of roi_align.c, which includes it for each type of `Real`. */

typedef struct { /* a region, along one axis */
  Real first, step, samples;
  int64_t length; /* the image's */
} TYPED(Side);

typedef struct {
  int64_t low, high; /* both -1 for a sample outside the image, which counts as 0 */
  Real fraction;
} TYPED(Taps);

static TYPED(Side) TYPED(side_of)(Real first, Real last, int64_t bins, int64_t length,
                                  int64_t ratio, int is_centred) {
  if (is_centred) first -= (Real)0.5, last -= (Real)0.5;
  const Real step = (!is_centred && last - first < 1 ? 1 : last - first) / (Real)bins;
  return (TYPED(Side)){first, step, ratio ? (Real)ratio : step > 0 ? (Real)ceil(step) : 0, length};
}

static inline TYPED(Taps) TYPED(taps_of)(TYPED(Side) side, int64_t bin, int64_t sample) {
  const Real start = side.first + (Real)bin * side.step;
  const Real at = start + ((Real)sample + (Real)0.5) * side.step / side.samples;
  if (!(at >= -1 && at <= (Real)side.length && side.length)) return (TYPED(Taps)){-1, -1, 0};
  const int64_t low = at > 0 ? (int64_t)at : 0, last = side.length - 1;
  if (low >= last) return (TYPED(Taps)){last, last, 0};
  return (TYPED(Taps)){low, low + 1, at > 0 ? at - (Real)low : 0};
}

static void TYPED(add_sample)(Real *restrict to, const Real *restrict image, const Pool *pool,
                              TYPED(Taps) y, TYPED(Taps) x, int takes_maximum) {
  const int64_t channels = pool->channels, line = pool->width * channels;
  if (y.low < 0 || x.low < 0) {
    for (int64_t c = 0; takes_maximum && c < channels; c++) to[c] = LARGER(to[c], 0);
    return;
  }
  const Real *top = image + y.low * line, *bottom = image + y.high * line;
  const int64_t left = x.low * channels, right = x.high * channels;
  const Real weights[] = {(1 - y.fraction) * (1 - x.fraction), (1 - y.fraction) * x.fraction,
                          y.fraction * (1 - x.fraction), y.fraction * x.fraction};
  const Real *pixels[] = {top + left, top + right, bottom + left, bottom + right};
  if (takes_maximum) {
    for (int at = 0; at < 4; at++)
      for (int64_t c = 0; c < channels; c++) to[c] = LARGER(to[c], weights[at] * pixels[at][c]);
  } else {
    for (int64_t c = 0; c < channels; c++)
      to[c] += weights[0] * pixels[0][c] + weights[1] * pixels[1][c] + weights[2] * pixels[2][c] +
               weights[3] * pixels[3][c];
  }
}

static int TYPED(align)(void *const *buffers, const int64_t *numbers, double real_scale) {
  const Pool pool = pool_of(numbers);
  const int64_t ratio = numbers[8], is_centred = numbers[9], takes_maximum = numbers[10];
  const Real scale = (Real)real_scale;
  Real *to = buffers[3];
  for (int64_t each = 0; each < pool.regions; each++) {
    const Real *region = (const Real *)buffers[1] + 4 * each;
    const int64_t chosen = ((const int64_t *)buffers[2])[each];
    const TYPED(Side) down = TYPED(side_of)(region[1] * scale, region[3] * scale, pool.rows,
                                            pool.height, ratio, is_centred);
    const TYPED(Side) across = TYPED(side_of)(region[0] * scale, region[2] * scale, pool.columns,
                                              pool.width, ratio, is_centred);
    if (chosen < 0 || chosen >= pool.images) return 1;
    if (fmax(down.samples, 1) * fmax(across.samples, 1) > MOST_SAMPLES) return 1;
    const Real *image = buffers[0];
    image += chosen * pool.height * pool.width * pool.channels;
    const Real samples = down.samples * across.samples;
    for (int64_t bin = 0; bin < pool.rows * pool.columns; bin++, to += pool.channels) {
      for (int64_t c = 0; c < pool.channels; c++) to[c] = takes_maximum && samples ? -INFINITY : 0;
      for (int64_t i = 0; i < (int64_t)down.samples; i++) {
        const TYPED(Taps) y = TYPED(taps_of)(down, bin / pool.columns, i);
        for (int64_t j = 0; j < (int64_t)across.samples; j++) {
          const TYPED(Taps) x = TYPED(taps_of)(across, bin % pool.columns, j);
          TYPED(add_sample)(to, image, &pool, y, x, takes_maximum);
        }
      }
      if (!takes_maximum && samples > 1)
        for (int64_t c = 0; c < pool.channels; c++) to[c] /= samples;
    }
  }
  return 0;
}

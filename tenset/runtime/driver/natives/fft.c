/* The discrete Fourier transform of any length, in float64 and n log n steps. A length that is no
 * power of two becomes a convolution with a chirp, at one that is (Bluestein's algorithm).
 * Buffers: lines of [given, parts]; then their transforms, and scratch of `Complex` [11, length].
 * Numbers: the type, the count of lines, given, parts, the length (at least 1), inverse, onesided.
 * A onesided inverse takes half of a spectrum, and gives real numbers. */
#include <math.h>

#include "elements.h"

typedef struct {
  double re, im;
} Complex;

typedef struct {
  int64_t length, size;            /* the size is a power of two, and below 4 lengths */
  Complex *roots, *chirp, *filter; /* size / 2, length and size of them */
} Plan;

static Complex times(Complex a, Complex b) {
  return (Complex){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

static Complex conjugate(Complex a) { return (Complex){a.re, -a.im}; }

/* exp(-2 pi i * part / whole) */
static Complex root(int64_t part, int64_t whole) {
  const double angle = -6.283185307179586477 * (double)part / (double)whole;
  return (Complex){cos(angle), sin(angle)};
}

static void radix_two(const Plan *plan, Complex *x) {
  const int64_t size = plan->size;
  for (int64_t at = 1, reversed = 0; at < size; at++) {
    for (int64_t bit = size / 2; !((reversed ^= bit) & bit);) bit /= 2;
    if (at < reversed) {
      Complex kept = x[at];
      x[at] = x[reversed], x[reversed] = kept;
    }
  }
  for (int64_t half = 1, stride = size / 2; half < size; half *= 2, stride /= 2)
    for (Complex *low = x; low < x + size; low += 2 * half)
      for (int64_t at = 0; at < half; at++) {
        const Complex a = low[at], b = times(low[half + at], plan->roots[at * stride]);
        low[at] = (Complex){a.re + b.re, a.im + b.im};
        low[half + at] = (Complex){a.re - b.re, a.im - b.im};
      }
}

static Plan plan_for(int64_t length, Complex *scratch) {
  const int64_t least = length & (length - 1) ? 2 * length - 1 : length;
  int64_t size = 1;
  while (size < least) size *= 2;
  const Plan plan = {length, size, scratch, scratch + 2 * length, scratch + 3 * length};
  for (int64_t at = 0; at < size / 2; at++) plan.roots[at] = root(at, size);
  if (size == length) return plan;
  for (int64_t at = 0; at < size; at++) plan.filter[at] = (Complex){0, 0};
  for (int64_t at = 0; at < length; at++) {
    const Complex chirp = plan.chirp[at] = root(at * at % (2 * length), 2 * length);
    plan.filter[at] = (Complex){chirp.re / size, -chirp.im / size};
    plan.filter[(size - at) % size] = plan.filter[at];
  }
  radix_two(&plan, plan.filter);
  return plan;
}

/* Forward, and in place. `x` is 0 from the length up to the size. */
static void transform(const Plan *plan, Complex *x) {
  if (plan->size == plan->length) {
    radix_two(plan, x);
    return;
  }
  for (int64_t at = 0; at < plan->length; at++) x[at] = times(x[at], plan->chirp[at]);
  radix_two(plan, x);
  for (int64_t at = 0; at < plan->size; at++) x[at] = conjugate(times(x[at], plan->filter[at]));
  radix_two(plan, x);
  for (int64_t at = 0; at < plan->length; at++) x[at] = times(conjugate(x[at]), plan->chirp[at]);
}

int tenset_fft(void *const *buffers, const int64_t *numbers, const double *reals) {
  (void)reals;
  const int64_t type = numbers[0], lines = numbers[1], given = numbers[2], parts = numbers[3];
  const int64_t length = numbers[4], inverse = numbers[5], onesided = numbers[6];
  const int64_t gives_reals = inverse && onesided, half = length / 2 + 1;
  const int64_t taken = gives_reals ? half : length, kept = onesided && !inverse ? half : length;
  /* The inverse is the forward transform between two conjugations. */
  const double sign = inverse ? -1 : 1, scale = inverse ? 1.0 / length : 1;
  if (!lines) return 0;
  const Plan plan = plan_for(length, buffers[2]);
  Complex *x = (Complex *)buffers[2] + 7 * length;
  for (int64_t line = 0, to = 0; line < lines; line++) {
    for (int64_t at = 0; at < plan.size; at++) x[at] = (Complex){0, 0};
    for (int64_t at = 0, from = line * given * parts; at < given && at < taken; at++) {
      x[at].re = load_real(buffers[0], type, from++);
      if (parts == 2) x[at].im = sign * load_real(buffers[0], type, from++);
    }
    for (int64_t at = taken; at < length; at++) x[at] = conjugate(x[length - at]);
    transform(&plan, x);
    for (int64_t at = 0; at < kept; at++) {
      store_real(buffers[1], type, to++, scale * x[at].re);
      if (!gives_reals) store_real(buffers[1], type, to++, sign * scale * x[at].im);
    }
  }
  return 0;
}

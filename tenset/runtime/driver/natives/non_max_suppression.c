/* NonMaxSuppression. Of equal scores the first box wins, and a NaN comes last.
 * Buffers: float32 boxes, scores, the IoU threshold and the score threshold; then int64 rows of
 * (image, class, box), their count, scratch of int64 [2, boxes], and of float32 [5, most + BLOCK].
 * Numbers: images, classes, boxes, the most to keep of a class, whether a box is a centre and a
 * size, and whether the score threshold counts. Refuses an IoU threshold outside [0, 1]. */
#include <string.h>

#include "sort.h"

enum { BLOCK = 16 }; /* kept boxes that are compared at once, in a loop that vectorizes */
enum { LOW = 0, HIGH = 2, AREA = 4, FIELDS }; /* of a box; each corner has two */

static int scores_higher(const void *context, int64_t a, int64_t b) {
  const float *scores = context;
  return scores[a] > scores[b] || (scores[a] == scores[a] && scores[b] != scores[b]);
}

static inline float lower(float a, float b) { return a < b ? a : b; }
static inline float higher(float a, float b) { return a < b ? b : a; }

static void describe_box(const float *given, int is_centred, float *box) {
  for (int axis = 0; axis < 2; axis++) {
    const float a = given[axis], b = given[2 + axis];
    box[LOW + axis] = is_centred ? a - b / 2 : lower(a, b);
    box[HIGH + axis] = is_centred ? a + b / 2 : higher(a, b);
  }
  box[AREA] = (box[HIGH] - box[LOW]) * (box[HIGH + 1] - box[LOW + 1]);
}

/* A block has each field of its boxes together. One that is all 0 overlaps nothing. */
static int overlaps(const float *box, const float (*block)[BLOCK], float threshold) {
  int any = 0;
  for (int at = 0; at < BLOCK; at++) {
    float height = lower(box[HIGH], block[HIGH][at]) - higher(box[LOW], block[LOW][at]);
    float width =
        lower(box[HIGH + 1], block[HIGH + 1][at]) - higher(box[LOW + 1], block[LOW + 1][at]);
    float shared = height * width, ratio = shared / (box[AREA] + block[AREA][at] - shared);
    any |= (height > 0) & (width > 0) & (ratio > threshold);
  }
  return any;
}

int tenset_non_max_suppression(void *const *buffers, const int64_t *numbers, const double *reals) {
  (void)reals;
  const int64_t images = numbers[0], classes = numbers[1], boxes = numbers[2], most = numbers[3];
  const float threshold = *(const float *)buffers[2], lowest_score = *(const float *)buffers[3];
  int64_t *rows = buffers[4], *scratch = buffers[6], found = 0;
  float(*blocks)[FIELDS][BLOCK] = buffers[7];
  if (!(threshold >= 0 && threshold <= 1)) return 1;
  for (int64_t line = 0; line < images * classes && most; line++) {
    const int64_t image = line / classes;
    const float *scores = (const float *)buffers[1] + line * boxes;
    int64_t candidates = 0, kept = 0;
    for (int64_t at = 0; at < boxes; at++)
      if (!numbers[5] || scores[at] > lowest_score) scratch[candidates++] = at;
    const int64_t *order =
        sort_positions(scratch, scratch + boxes, candidates, scores_higher, scores);
    for (int64_t at = 0; at < candidates && kept < most; at++) {
      float box[FIELDS];
      describe_box((const float *)buffers[0] + (image * boxes + order[at]) * 4, numbers[4], box);
      int64_t block = 0;
      while (block * BLOCK < kept && !overlaps(box, blocks[block], threshold)) block++;
      if (block * BLOCK < kept) continue;
      if (kept % BLOCK == 0) memset(blocks[kept / BLOCK], 0, sizeof *blocks);
      for (int field = 0; field < FIELDS; field++)
        blocks[kept / BLOCK][field][kept % BLOCK] = box[field];
      int64_t *row = rows + 3 * found;
      row[0] = image, row[1] = line % classes, row[2] = order[at];
      kept++, found++;
    }
  }
  *(int64_t *)buffers[5] = found;
  return 0;
}

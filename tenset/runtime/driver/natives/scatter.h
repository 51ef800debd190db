/* What the scatters share. Their buffers are the data, int64 indices, the updates and the result.
 * Their numbers start with a `Scatter`. An index moves a row of `width` elements. */
#ifndef TENSET_SCATTER_H
#define TENSET_SCATTER_H

#include <string.h>

#include "elements.h"

enum { REPLACE, ADD, MULTIPLY, MAXIMUM, MINIMUM };

typedef struct {
  int64_t type, reduction, size, width;
} Scatter;

/* Copies the data into the result. */
static inline Scatter start_scatter(void *const *buffers, const int64_t *numbers) {
  Scatter scatter = {numbers[0], numbers[1], numbers[2], numbers[3]};
  if (scatter.size) memcpy(buffers[3], buffers[0], scatter.size * element_bytes(scatter.type));
  return scatter;
}

/* From the front, or -1 if it is out of range. */
static inline int64_t place_of(int64_t index, int64_t length) {
  return index < -length || index >= length ? -1 : index < 0 ? index + length : index;
}

#define EACH_IN_ROW(value) \
  for (int64_t i = 0; i < scatter.width; i++) to[i] = value

#define UPDATE_ROW(NAME, Type, Wide)                                                            \
  case NAME: {                                                                                  \
    Type *restrict to = (Type *)buffers[3] + row * scatter.width;                               \
    const Type *restrict from = (const Type *)buffers[2] + update * scatter.width;              \
    switch (scatter.reduction) {                                                                \
      case ADD: EACH_IN_ROW((Type)((Wide)to[i] + (Wide)from[i])); break;                        \
      case MULTIPLY: EACH_IN_ROW((Type)((Wide)to[i] * (Wide)from[i])); break;                   \
      case MAXIMUM: EACH_IN_ROW(to[i] > from[i] || to[i] != to[i] ? to[i] : from[i]); break;    \
      case MINIMUM: EACH_IN_ROW(to[i] < from[i] || to[i] != to[i] ? to[i] : from[i]); break;    \
      default:                                                                                  \
        if (scatter.width == 1) *to = *from;                                                    \
        else if (scatter.width) memcpy(to, from, scatter.width * sizeof(Type));                 \
    }                                                                                           \
    break;                                                                                      \
  }

static inline void update_row(Scatter scatter, void *const *buffers, int64_t row, int64_t update) {
  switch (scatter.type) { EACH_ELEMENT_TYPE(UPDATE_ROW) }
}

#endif

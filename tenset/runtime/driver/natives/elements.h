/* The types of elements, as program/natives/elements.py numbers them. */
#ifndef TENSET_ELEMENTS_H
#define TENSET_ELEMENTS_H

#include <stdint.h>

/* Each one's name, its type, and the type in which it adds and multiplies without overflow. */
#define EACH_ELEMENT_TYPE(DO)      \
  DO(FLOAT32, float, float)        \
  DO(FLOAT64, double, double)      \
  DO(INT8, int8_t, uint32_t)       \
  DO(INT16, int16_t, uint32_t)     \
  DO(INT32, int32_t, uint32_t)     \
  DO(INT64, int64_t, uint64_t)     \
  DO(UINT8, uint8_t, uint32_t)     \
  DO(UINT16, uint16_t, uint32_t)   \
  DO(UINT32, uint32_t, uint32_t)   \
  DO(UINT64, uint64_t, uint64_t)

#define ELEMENT_NAME(NAME, Type, Wide) NAME,
enum { EACH_ELEMENT_TYPE(ELEMENT_NAME) };

static inline int64_t element_bytes(int64_t type) {
#define ELEMENT_BYTES(NAME, Type, Wide) sizeof(Type),
  static const uint8_t bytes[] = {EACH_ELEMENT_TYPE(ELEMENT_BYTES)};
  return bytes[type];
}

/* For algorithms that take either float, and work in float64. */
static inline double load_real(const void *buffer, int64_t type, int64_t at) {
  return type == FLOAT32 ? ((const float *)buffer)[at] : ((const double *)buffer)[at];
}

static inline void store_real(void *buffer, int64_t type, int64_t at, double value) {
  if (type == FLOAT32) ((float *)buffer)[at] = (float)value;
  else ((double *)buffer)[at] = value;
}

#endif

// As much of CUDA C++ as our kernels use, for a CPU's compiler.
#pragma once
#include "block.h"

#define __global__
#define __device__
#define __shared__ static __attribute__((section("shared")))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(threads, blocks)
#define ASSUME(test) ((test) ? (void)0 : __builtin_trap())
#define threadIdx (turn_in_hand->thread)
#define blockIdx (turn_in_hand->block)

static const Turn *turn_in_hand;
extern char __start_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared[] __attribute__((weak, visibility("hidden")));

static inline void __syncthreads() { turn_in_hand->meet(); }

template <class T> T __shfl_xor_sync(unsigned, T value, int lanes_apart) {
  union { unsigned long long bits; T value; } both = {0};
  both.value = value;
  both.bits = turn_in_hand->swap(both.bits, lanes_apart);
  return both.value;
}

template <class... Pointers> void call(void (*kernel)(Pointers...), void *const *arguments) {
  struct InOrder {  // braces evaluate from left to right, and a call's parentheses need not
    InOrder(void (*kernel)(Pointers...), Pointers... each) { kernel(each...); }
  };
  InOrder{kernel, (Pointers)*arguments++...};
}

template <class... Pointers>
constexpr int count_of(void (*)(Pointers...)) {
  return sizeof...(Pointers);
}

#define ENTRY(kernel, threads, meets)                                    \
  extern "C" const Entry kernel##_entry = {                              \
      count_of(kernel), threads, meets, __start_shared, __stop_shared,   \
      [](const Turn *turn, void *const *arguments) { turn_in_hand = turn, call(kernel, arguments); }};

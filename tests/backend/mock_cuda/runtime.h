// As much of CUDA's runtime as the `run` of a `cuda_source()` uses.
#ifdef __cplusplus
#include <stdlib.h>
#include <string.h>
#include <time.h>

extern "C" {
#include "block.h"
}

struct dim3 : Triple {
  dim3(unsigned x, unsigned y, unsigned z) : Triple{x, y, z} {}
};
typedef int cudaError_t;
typedef double *cudaEvent_t;
enum { cudaSuccess, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };

// A function ignores the arguments that it does not take.
static const void *launched;
static void run_launched(const Turn *turn, void *const *at);

template <int N>
int cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void *(&given)[N], int, int) {
  void *arguments[6] = {};
  static_assert(N <= 6);
  for (int i = 0; i < N; i++) arguments[i] = *(void **)given[i];
  const Entry entry = {N, 1024, 1, 0, 0, run_launched};
  return launched = kernel, run_grid(&entry, grid, block, arguments);
}

#include "cuda_runtime.h"

static void run_launched(const Turn *turn, void *const *at) {
  turn_in_hand = turn;
  ((void (*)(void *, void *, void *, void *, void *, void *))launched)(at[0], at[1], at[2], at[3],
                                                                       at[4], at[5]);
}

static const char *cudaGetErrorString(int) { return "some threads missed a barrier"; }
static int cudaMalloc(void **pointer, size_t bytes) { return !(*pointer = malloc(bytes)); }
static int cudaFree(void *pointer) { return free(pointer), 0; }
static int cudaMemcpy(void *to, void *from, size_t bytes, int) { return !memcpy(to, from, bytes); }
static int cudaMemset(void *to, int byte, size_t bytes) { return !memset(to, byte, bytes); }
static int cudaEventCreate(cudaEvent_t *event) {
  return !(*event = (double *)malloc(sizeof(double)));
}
static int cudaEventDestroy(cudaEvent_t event) { return free(event), 0; }
static int cudaEventSynchronize(cudaEvent_t) { return 0; }
static int cudaEventRecord(cudaEvent_t event) { return *event = clock() * 1e3 / CLOCKS_PER_SEC, 0; }
static int cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return *milliseconds = *end - *start + 1e-3, 0;
}
#endif

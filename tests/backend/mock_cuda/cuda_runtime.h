// As much of CUDA as generated code uses, on one CPU thread. A block's threads are coroutines that
// run from barrier to barrier, in a new order each time, so a missing barrier gives a wrong answer.
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#define __global__ static
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 0, unsigned y = 0, unsigned z = 0) : x(x), y(y), z(z) {}
  unsigned size() const { return x * y * z; }
  dim3 at(unsigned i) const { return dim3(i % x, i / x % y, i / x / y); }
};
typedef int cudaError_t;
typedef double *cudaEvent_t;
enum { cudaSuccess, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, STACK_BYTES = 640 << 10 };

static dim3 threadIdx, blockIdx;
static jmp_buf scheduler, threads[1024], *running; // swapcontext makes a system call each time
static bool has_ended;

__attribute__((noinline)) static void pause_thread(bool at_end) {
  has_ended = at_end;
  if (!_setjmp(*running)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void run_thread(unsigned t, ucontext_t *start) {
  running = &threads[t];
  if (_setjmp(scheduler)) return;
  if (start) setcontext(start);
  _longjmp(*running, 1);
}

static void __syncthreads() { pause_thread(false); }

struct Tensors;
template <class Argument> struct Call {
  static inline const void *kernel;
  static inline Argument *argument;
  static void run() { // once for each block
    for (;;) {
      pause_thread(true);
      ((void (*)(Argument))kernel)(*argument);
    }
  }
};

template <class Argument = Tensors>
static int cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, int, int) {
  Call<Argument>::kernel = kernel;
  Call<Argument>::argument = (Argument *)arguments[0];
  unsigned order[1024], seed = 0, ended = block.size();
  char *stacks = (char *)malloc((size_t)block.size() * STACK_BYTES);
  for (unsigned t = 0; t < block.size(); t++) {
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {stacks + (size_t)t * STACK_BYTES, 0, STACK_BYTES};
    makecontext(&start, Call<Argument>::run, 0);
    run_thread(order[t] = t, &start);
  }
  for (unsigned b = 0; b < grid.size() && ended == block.size(); b++) {
    blockIdx = grid.at(b);
    for (ended = 0; !ended;) {
      for (unsigned left = block.size(); left; left--) {
        unsigned at = rand_r(&seed) % left, t = order[at];
        order[at] = order[left - 1];
        threadIdx = block.at(order[left - 1] = t);
        run_thread(t, NULL);
        ended += has_ended;
      }
    }
  }
  free(stacks);
  return ended != block.size();
}

static const char *cudaGetErrorString(int) { return "some threads missed a barrier"; }
static int cudaMalloc(void **pointer, size_t bytes) { return !(*pointer = malloc(bytes)); }
static int cudaFree(void *pointer) { return free(pointer), 0; }
static int cudaMemcpy(void *to, void *from, size_t bytes, int) { return !memcpy(to, from, bytes); }
static int cudaMemset(void *to, int byte, size_t bytes) { return !memset(to, byte, bytes); }
static int cudaEventCreate(cudaEvent_t *event) { return !(*event = new double); }
static int cudaEventDestroy(cudaEvent_t event) { return delete event, 0; }
static int cudaEventSynchronize(cudaEvent_t) { return 0; }
static int cudaEventRecord(cudaEvent_t event) { return *event = clock() * 1e3 / CLOCKS_PER_SEC, 0; }
static int cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return *milliseconds = *end - *start + 1e-3, 0;
}

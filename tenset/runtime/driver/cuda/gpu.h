/* A network on an NVIDIA GPU. It needs only the driver, which api.c opens when the library is first
 * used. graph.c makes launches into a CUDA graph, and sessions.c runs a library's. */
#ifndef TENSET_GPU_H
#define TENSET_GPU_H

#include "../driver.h"

/* As much of cuda.h as is used. tests/runtime/test_gpu_library.py holds it to that file. */
typedef unsigned long long Address;
typedef void *Handle;
typedef struct {
  Handle function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, **extra;
} KernelNode;
enum {
  OUT_OF_MEMORY = 2, STUB_LIBRARY = 34, NO_DEVICE = 100, NO_BINARY = 209, NEWER_PTX = 222,
  DRIVER_MISMATCH = 803
};
enum { MULTIPROCESSORS = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };

#define CUDA_FUNCTIONS(F)                                                                \
  F(cuInit, unsigned)                                                                    \
  F(cuDriverGetVersion, int *)                                                           \
  F(cuGetErrorString, int, const char **)                                                \
  F(cuDeviceGet, int *, int)                                                             \
  F(cuDeviceGetName, char *, int, int)                                                   \
  F(cuDeviceGetAttribute, int *, int, int)                                               \
  F(cuDevicePrimaryCtxRetain, Handle *, int)                                             \
  F(cuDevicePrimaryCtxRelease_v2, int)                                                   \
  F(cuCtxPushCurrent_v2, Handle)                                                         \
  F(cuCtxPopCurrent_v2, Handle *)                                                        \
  F(cuCtxSynchronize, void)                                                              \
  F(cuModuleLoadData, Handle *, const void *)                                            \
  F(cuModuleUnload, Handle)                                                              \
  F(cuModuleGetFunction, Handle *, Handle, const char *)                                 \
  F(cuMemGetInfo_v2, size_t *, size_t *)                                                 \
  F(cuMemAlloc_v2, Address *, size_t)                                                    \
  F(cuMemFree_v2, Address)                                                               \
  F(cuMemcpyAsync, Address, Address, size_t, Handle)                                     \
  F(cuMemsetD8Async, Address, unsigned char, size_t, Handle)                             \
  F(cuStreamCreate, Handle *, unsigned)                                                  \
  F(cuStreamSynchronize, Handle)                                                         \
  F(cuStreamDestroy_v2, Handle)                                                          \
  F(cuGraphCreate, Handle *, unsigned)                                                   \
  F(cuGraphAddKernelNode, Handle *, Handle, const Handle *, size_t, const KernelNode *)  \
  F(cuGraphInstantiateWithFlags, Handle *, Handle, unsigned long long)                   \
  F(cuGraphLaunch, Handle, Handle)                                                       \
  F(cuGraphExecDestroy, Handle)                                                          \
  F(cuGraphDestroy, Handle)                                                              \
  F(cuEventCreate, Handle *, unsigned)                                                   \
  F(cuEventRecord, Handle, Handle)                                                       \
  F(cuEventElapsedTime, float *, Handle, Handle)                                         \
  F(cuEventDestroy_v2, Handle)

#define CUDA_POINTER(name, ...) int (*name)(__VA_ARGS__);
extern struct Cuda { CUDA_FUNCTIONS(CUDA_POINTER) } cuda;

/* Makes the call unless an earlier one has failed. */
#define TRY(call) (status = status ? status : (call))

/* api.c. What returns an int returns CUDA's status. What returns text returns NULL, or a message
 * that lasts until the thread's next one. */
typedef struct {
  int32_t capability, multiprocessors, cuda_version; /* 90, 132 and 13000 */
  char name[116];
} GpuFacts;
extern GpuFacts tenset_gpu;
const char *tenset_open_gpu(int cuda_version, int capability); /* that the code was built for */
int tenset_enter_gpu(void); /* if this succeeds, the thread must leave again */
void tenset_leave_gpu(void);
void tenset_close_gpu(void);
int tenset_gpu_alloc(Address *address, size_t bytes);
const char *tenset_gpu_problem(int status);
tenset_status tenset_gpu_status(const char *problem); /* TENSET_OK if it is not one of those */

/* graph.c */
typedef struct { /* the words that start a launch; backend/cuda/plan.py writes them */
  int64_t call, kernel, function, grid[3], block[3], argument_count;
  struct {
    int64_t is_weight, offset;
  } arguments[];
} GpuLaunch;

typedef struct {
  int kernel_count, launch_count;
  const void *const *images; /* a fat binary for each kernel */
  const char *const *symbols;
  const int64_t *launches;
} GpuCode;

typedef struct { /* all zeros is an empty one */
  Handle nodes, last, ready;
} Graph;

enum { ALL_CALLS = -1 };
int tenset_load_modules(const GpuCode *code, Handle *modules);
void tenset_unload_modules(const GpuCode *code, Handle *modules);
int tenset_add_launches(Graph *graph, const GpuCode *code, const Handle *modules, Address weights,
                        Address memory, int call);
int tenset_launch_graph(Graph *graph, Handle stream); /* after which it takes no more launches */
int tenset_time_graph(Graph *graph, Handle stream, double *seconds);
void tenset_free_graph(Graph *graph);

/* sessions.c. backend/cuda/export_source.py generates the network. */
typedef struct {
  GpuCode code;
  int cuda_version, capability, check_count;
  const int64_t *port_offsets;     /* in a session's memory */
  int64_t checks_offset;           /* of an int32 for each check, which fails unless it is 0 */
  const char *const *check_errors;
} GpuNetwork;
extern const GpuNetwork tenset_gpu_network;
extern const Accelerator tenset_cuda;

#endif

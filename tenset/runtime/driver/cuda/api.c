/* NVIDIA's driver, its first visible GPU, and what its errors mean for a user. The context is the
 * GPU's primary one, which PyTorch and CuPy use too, so their addresses hold here. */
#include "gpu.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { OLDEST_CUDA = 11040, IS_FORKED = -1 }; /* the first that has all of our functions */

struct Cuda cuda;
GpuFacts tenset_gpu;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int device, is_forked;
static _Atomic(Handle) context;
static char refusal[512];
static _Thread_local char no_memory[256], failure[512];
static _Thread_local size_t wanted_bytes, free_bytes;

__attribute__((format(printf, 1, 2))) static const char *fail(const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(failure, sizeof failure, format, values);
  va_end(values);
  return failure;
}

static const char *text_of(int status) {
  const char *text = NULL;
  return cuda.cuGetErrorString(status, &text) || !text ? "an unknown error" : text;
}

static const char *too_old(int needed) {
  int version = tenset_gpu.cuda_version;
  return fail(
      "NVIDIA's driver here is for CUDA %d.%d, and the kernels need %d.%d; update the driver, "
      "or build them with an older nvcc",
      version / 1000, version % 1000 / 10, needed / 1000, needed % 1000 / 10);
}

static const char *no_gpu(const char *why) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && !why)
    return fail("there is no GPU among CUDA_VISIBLE_DEVICES=%.64s; name one there, or unset it",
                visible);
  return fail("there is no GPU here (%s); use a machine with an NVIDIA GPU and its driver",
              why ? why : "NVIDIA's driver finds none");
}

static const char *open_driver(void) {
  const char *named = getenv("TENSET_LIBCUDA"), *missing = NULL;
  void *library = dlopen(named && *named ? named : "libcuda.so.1", RTLD_NOW);
  if (!library && named && *named)
    return fail("%.300s; correct TENSET_LIBCUDA, or unset it", dlerror());
  if (!library) return no_gpu("libcuda.so.1 is not installed");
#define FIND(name, ...) \
  if (!(*(void **)&cuda.name = dlsym(library, #name))) missing = #name;
  CUDA_FUNCTIONS(FIND)
  if (cuda.cuDriverGetVersion && cuda.cuDriverGetVersion(&tenset_gpu.cuda_version) == STUB_LIBRARY)
    return no_gpu("libcuda.so.1 is the toolkit's stub");
  if (missing && tenset_gpu.cuda_version) return too_old(OLDEST_CUDA);
  if (missing) return no_gpu("what stands for libcuda.so.1 is no driver");
  int status = cuda.cuInit(0), major = 0, minor = 0;
  if (status == NO_DEVICE) return no_gpu(NULL);
  if (status == DRIVER_MISMATCH)
    return fail(
        "NVIDIA's driver and its kernel module are of different versions; restart the machine");
  TRY(cuda.cuDeviceGet(&device, 0));
  TRY(cuda.cuDeviceGetName(tenset_gpu.name, sizeof tenset_gpu.name - 1, device));
  TRY(cuda.cuDeviceGetAttribute(&major, CAPABILITY_MAJOR, device));
  TRY(cuda.cuDeviceGetAttribute(&minor, CAPABILITY_MINOR, device));
  TRY(cuda.cuDeviceGetAttribute(&tenset_gpu.multiprocessors, MULTIPROCESSORS, device));
  tenset_gpu.capability = 10 * major + minor;
  return status ? fail("NVIDIA's driver cannot start (%s); see whether nvidia-smi works, and do not "
                       "fork a process that has used CUDA", text_of(status))
                : NULL;
}

static void note_fork(void) { is_forked = 1; }

static void open_once(void) {
  const char *problem = open_driver();
  if (problem) snprintf(refusal, sizeof refusal, "%s", problem);
  else pthread_atfork(NULL, NULL, note_fork);
}

const char *tenset_open_gpu(int cuda_version, int capability) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_once);
  if (*refusal) return fail("%s", refusal);
  if (is_forked) return tenset_gpu_problem(IS_FORKED);
  /* Machine code runs on any driver of its major version. */
  if (tenset_gpu.cuda_version / 1000 < cuda_version / 1000)
    return too_old(cuda_version / 1000 * 1000);
  if (tenset_gpu.capability < capability)
    return fail("the kernels are for sm_%d, and this GPU (%s) is sm_%d; tune again with that -arch",
                capability, tenset_gpu.name, tenset_gpu.capability);
  return NULL;
}

int tenset_enter_gpu(void) {
  if (is_forked) return IS_FORKED;
  int status = 0;
  if (!context) {
    pthread_mutex_lock(&lock);
    Handle made;
    if (!context && !(status = cuda.cuDevicePrimaryCtxRetain(&made, device))) context = made;
    pthread_mutex_unlock(&lock);
  }
  wanted_bytes = 0;
  return TRY(cuda.cuCtxPushCurrent_v2(context));
}

void tenset_leave_gpu(void) { cuda.cuCtxPopCurrent_v2(&(Handle){NULL}); }

void tenset_close_gpu(void) {
  if (atomic_exchange(&context, NULL) && !is_forked) cuda.cuDevicePrimaryCtxRelease_v2(device);
}

int tenset_gpu_alloc(Address *address, size_t bytes) {
  Address made = 0;
  int status = cuda.cuMemAlloc_v2(&made, bytes ? bytes : 1);
  if (status && !cuda.cuMemGetInfo_v2(&free_bytes, &(size_t){0})) wanted_bytes = bytes;
  *address = status ? 0 : made;
  return status;
}

const char *tenset_gpu_problem(int status) {
  static const char advice[] = "free some, or name another GPU in CUDA_VISIBLE_DEVICES";
  switch (status) {
    case 0: return NULL;
    case IS_FORKED:
      return fail("CUDA does not survive a fork; spawn the process, or fork before any load");
    case OUT_OF_MEMORY:
      if (!wanted_bytes)
        snprintf(no_memory, sizeof no_memory, "the GPU is out of memory; %s", advice);
      else
        snprintf(no_memory, sizeof no_memory,
                 "the GPU has %.1f MB free, and %.1f MB are needed; %s", free_bytes / 1e6,
                 wanted_bytes / 1e6, advice);
      return no_memory;
    case NO_BINARY:
    case NEWER_PTX:
      return fail("the kernels have no code that this driver can run on sm_%d (%s); tune again with "
                  "that -arch, or update the driver", tenset_gpu.capability, tenset_gpu.name);
  }
  return fail("the GPU failed (%s); check it with nvidia-smi, and start the process again",
              text_of(status));
}

tenset_status tenset_gpu_status(const char *problem) {
  return problem == no_memory ? TENSET_NO_MEMORY : problem == failure ? TENSET_UNUSABLE : TENSET_OK;
}

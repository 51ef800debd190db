/* What stands in for NVIDIA's driver where there is no GPU. It does all at once, on the caller's
 * thread. It reads no fat binary: the kernel NAME_0 is in NAME.so beside it, built for the CPU from
 * the same source. Device memory starts as NaN, and ends at a page that cannot be touched. */
#include "cuda/gpu.h"

#include "block.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500, LAUNCH_FAILED = 719 };
enum { ALIGNMENT = 64, NEWEST = 99990 };

#define CUDA_PROTOTYPE(name, ...) int name(__VA_ARGS__);
CUDA_FUNCTIONS(CUDA_PROTOTYPE)

typedef struct Node {
  struct Node *next;
  const Entry *entry;
  Triple grid, block;
  void *arguments[];
} Node;

typedef struct {
  Node *first, *last;
  int owners; /* an instantiated graph is the graph itself */
} Nodes;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int contexts;
static int fault; /* which lasts, as on a GPU */

#define IN_CONTEXT if (!contexts || fault) return contexts ? fault : INVALID_CONTEXT

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { return *version = NEWEST, 0; }
int cuDeviceGet(int *device, int number) { return *device = number, 0; }
int cuDeviceGetName(char *name, int room, int device) { return snprintf(name, room, "stand-in"), 0; }
int cuDevicePrimaryCtxRetain(Handle *context, int device) { return *context = &fault, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxPushCurrent_v2(Handle context) {
  return context == &fault ? contexts++, 0 : INVALID_CONTEXT;
}
int cuCtxPopCurrent_v2(Handle *context) { return contexts ? contexts--, 0 : INVALID_CONTEXT; }
int cuCtxSynchronize(void) { IN_CONTEXT; return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == CAPABILITY_MAJOR   ? CAPABILITY / 10
           : attribute == CAPABILITY_MINOR ? CAPABILITY % 10
                                           : 1;
  return 0;
}

int cuGetErrorString(int status, const char **text) {
  *text = status == LAUNCH_FAILED ? "some threads missed a barrier"
          : status == NOT_FOUND   ? "a kernel was not built for the CPU"
                                  : "the driver was misused";
  return 0;
}

/* Modules */

int cuModuleLoadData(Handle *module, const void *image) {
  IN_CONTEXT;
  return (*module = calloc(1, sizeof(void *))) ? 0 : OUT_OF_MEMORY;
}

int cuModuleUnload(Handle module) {
  if (*(void **)module) dlclose(*(void **)module);
  return free(module), 0;
}

int cuModuleGetFunction(Handle *function, Handle module, const char *name) {
  IN_CONTEXT;
  void **library = module;
  char text[4400];
  Dl_info self;
  dladdr(&fault, &self);
  snprintf(text, sizeof text, "%.*s/%.*s.so", (int)(strrchr(self.dli_fname, '/') - self.dli_fname),
           self.dli_fname, (int)(strrchr(name, '_') - name), name);
  pthread_mutex_lock(&lock);
  if (!*library) *library = dlopen(text, RTLD_NOW);
  pthread_mutex_unlock(&lock);
  snprintf(text, sizeof text, "%s_entry", name);
  return *library && (*function = dlsym(*library, text)) ? 0 : NOT_FOUND;
}

/* Memory. The page before an allocation has the bytes of its mapping. */

int cuMemGetInfo_v2(size_t *free_bytes, size_t *all_bytes) {
  *free_bytes = sysconf(_SC_AVPHYS_PAGES) * getpagesize();
  *all_bytes = sysconf(_SC_PHYS_PAGES) * getpagesize();
  return 0;
}

int cuMemAlloc_v2(Address *address, size_t bytes) {
  IN_CONTEXT;
  if (!bytes) return INVALID_VALUE;
  size_t page = getpagesize(), padded = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  size_t mapped = (padded + page - 1) / page * page + 2 * page;
  char *start = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return OUT_OF_MEMORY;
  memset(start, 0xFF, mapped - page);
  *(size_t *)start = mapped;
  mprotect(start + mapped - page, page, PROT_NONE);
  *address = (Address)(start + mapped - page - padded);
  return 0;
}

int cuMemFree_v2(Address address) {
  size_t *start = (size_t *)(address - address % getpagesize() - getpagesize());
  return contexts ? munmap(start, *start) : INVALID_CONTEXT;
}

int cuMemcpyAsync(Address to, Address from, size_t bytes, Handle stream) {
  IN_CONTEXT;
  return memcpy((void *)to, (void *)from, bytes), 0;
}

int cuMemsetD8Async(Address to, unsigned char byte, size_t bytes, Handle stream) {
  IN_CONTEXT;
  return memset((void *)to, byte, bytes), 0;
}

/* Streams and events */

int cuStreamCreate(Handle *stream, unsigned flags) { IN_CONTEXT; return *stream = &fault, 0; }
int cuStreamSynchronize(Handle stream) { IN_CONTEXT; return 0; }
int cuStreamDestroy_v2(Handle stream) { return 0; }
int cuEventDestroy_v2(Handle event) { return free(event), 0; }

int cuEventCreate(Handle *event, unsigned flags) {
  IN_CONTEXT;
  return (*event = malloc(sizeof(struct timespec))) ? 0 : OUT_OF_MEMORY;
}

int cuEventRecord(Handle event, Handle stream) {
  IN_CONTEXT;
  return clock_gettime(CLOCK_MONOTONIC, event);
}

int cuEventElapsedTime(float *milliseconds, Handle start, Handle end) {
  const struct timespec *from = start, *to = end;
  *milliseconds = (to->tv_sec - from->tv_sec) * 1e3 + (to->tv_nsec - from->tv_nsec) / 1e6;
  return 0;
}

/* Graphs, which must be chains */

int cuGraphCreate(Handle *graph, unsigned flags) {
  IN_CONTEXT;
  if (!(*graph = calloc(1, sizeof(Nodes)))) return OUT_OF_MEMORY;
  return ((Nodes *)*graph)->owners = 1, 0;
}

int cuGraphAddKernelNode(Handle *made, Handle graph, const Handle *before, size_t count,
                         const KernelNode *given) {
  IN_CONTEXT;
  Nodes *nodes = graph;
  const Entry *entry = given->function;
  const unsigned *grid = given->grid, *block = given->block, threads = block[0] * block[1] * block[2];
  if (count > 1 || (count ? *before : NULL) != nodes->last || nodes->owners > 1) return INVALID_VALUE;
  if (!threads || threads > entry->most_threads || !grid[0] || !grid[1] || !grid[2])
    return INVALID_VALUE;
  Node *node = malloc(sizeof(Node) + entry->argument_count * sizeof(void *));
  if (!node) return OUT_OF_MEMORY;
  *node = (Node){NULL, entry, {grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}};
  for (int i = 0; i < entry->argument_count; i++)
    memcpy(&node->arguments[i], given->arguments[i], sizeof(void *));
  *(nodes->last ? &nodes->last->next : &nodes->first) = node;
  *made = nodes->last = node;
  return 0;
}

int cuGraphInstantiateWithFlags(Handle *ready, Handle graph, unsigned long long flags) {
  IN_CONTEXT;
  return ((Nodes *)(*ready = graph))->owners++, 0;
}

int cuGraphLaunch(Handle ready, Handle stream) {
  IN_CONTEXT;
  pthread_mutex_lock(&lock);
  for (Node *node = ((Nodes *)ready)->first; node && !fault; node = node->next)
    if (run_grid(node->entry, node->grid, node->block, node->arguments)) fault = LAUNCH_FAILED;
  pthread_mutex_unlock(&lock);
  return 0;
}

int cuGraphDestroy(Handle graph) {
  Nodes *nodes = graph;
  if (--nodes->owners) return 0;
  for (Node *node = nodes->first, *next; node; node = next) next = node->next, free(node);
  return free(nodes), 0;
}

int cuGraphExecDestroy(Handle ready) { return cuGraphDestroy(ready); }

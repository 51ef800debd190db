/* The stand-in as a GPU that can be hidden, old, small, full or faulty, as MOCK_GPU says.
 * It counts what the tests ask about. */
#define cuInit plain_init
#define cuDriverGetVersion plain_version
#define cuDeviceGetName plain_name
#define cuDeviceGetAttribute plain_attribute
#define cuMemGetInfo_v2 plain_memory
#define cuMemAlloc_v2 plain_allocate
#define cuMemFree_v2 plain_free
#define cuGraphLaunch plain_launch
#define cuModuleLoadData plain_load
#include <libcuda.c>
#undef cuInit
#undef cuDriverGetVersion
#undef cuDeviceGetName
#undef cuDeviceGetAttribute
#undef cuMemGetInfo_v2
#undef cuMemAlloc_v2
#undef cuMemFree_v2
#undef cuGraphLaunch
#undef cuModuleLoadData

_Atomic long allocations, live_allocations, graph_launches;

static int is(const char *word) { return getenv("MOCK_GPU") && strstr(getenv("MOCK_GPU"), word); }

int cuInit(unsigned flags) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && strcmp(visible, "0") ? NO_DEVICE : 0;
}

int cuDriverGetVersion(int *version) { return *version = is("old") ? 11080 : 12020, 0; }
int cuDeviceGetName(char *name, int room, int device) { return snprintf(name, room, "Mock GPU"), 0; }
int cuMemGetInfo_v2(size_t *free_bytes, size_t *all_bytes) { return *free_bytes = *all_bytes = 0, 0; }
int cuMemFree_v2(Address address) { return live_allocations--, plain_free(address); }
int cuGraphLaunch(Handle ready, Handle stream) {
  return graph_launches++, plain_launch(ready, stream);
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  if (!is("small") || attribute == MULTIPROCESSORS) return plain_attribute(value, attribute, device);
  return *value = attribute == CAPABILITY_MAJOR ? 7 : 5, 0;
}

int cuMemAlloc_v2(Address *address, size_t bytes) {
  if (is("full")) return OUT_OF_MEMORY;
  return allocations++, live_allocations++, plain_allocate(address, bytes);
}

/* The mock's fat binary is its kernel's symbol. A file SYMBOL.faults or SYMBOL.hangs spoils it. */
int cuModuleLoadData(Handle *module, const void *image) {
  const char *driver = getenv("TENSET_LIBCUDA");
  char path[4400];
  snprintf(path, sizeof path, "%.*s/%.23s.hangs", (int)(strrchr(driver, '/') - driver), driver,
           (char *)image);
  while (!access(path, F_OK)) pause();
  strcpy(strrchr(path, '.'), ".faults");
  if (!access(path, F_OK)) fault = LAUNCH_FAILED;
  return plain_load(module, image);
}

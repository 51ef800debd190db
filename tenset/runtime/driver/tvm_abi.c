/* The functions that TVM's module loader finds: main, profile, output_shapes, use_cpus and manifest.
 * They trust no argument. The library links against nothing of TVM's, and looks up what it needs. */
#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

/* TVM's runtime fills this in when it loads the library. tvm-ffi alone does not. */
void (*__TVMFFIErrorSetRaisedFromCStr)(const char *kind, const char *message);

__attribute__((format(printf, 2, 3))) static int fail(const char *kind, const char *format, ...) {
  char message[2048];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  /* Python decodes the message, so a cut must not fall inside a character. */
  size_t end = strlen(message);
  if (end == sizeof message - 1)
    while (end && message[end - 1] & 0x80) message[--end] = 0;
  void (*raise_error)(const char *, const char *) = __TVMFFIErrorSetRaisedFromCStr;
  if (!raise_error) raise_error = dlsym(RTLD_DEFAULT, "TVMFFIErrorSetRaisedFromCStr");
  if (raise_error) raise_error(kind, message);
  return -1;
}

static const DLTensor *tensor_of(const TVMFFIAny *argument) {
  if (argument->type_index == kTVMFFITensor) return (const DLTensor *)(argument->v_obj + 1);
  return argument->type_index == kTVMFFIDLTensorPtr ? argument->v_ptr : NULL;
}

typedef struct {
  char *data;
  size_t bytes;
} Extent;

/* Sets `extent` and `shape`, or returns what is wrong. */
static const char *unpack(const TVMFFIAny *argument, const Port *port, Extent *extent, int64_t *shape) {
  const DLTensor *tensor = tensor_of(argument);
  if (!tensor) return "is not a tensor";
  int is_on_gpu = tenset_network.gpu && port->shown.name && tensor->device.device_type == kDLCUDA;
  if (is_on_gpu && tensor->device.device_id) return "is not on the first visible GPU";
  if (!is_on_gpu && tensor->device.device_type != kDLCPU) return "is not on the CPU";
  DLDataType type = tensor->dtype;
  if (port->type_code == kDLBfloat && type.code == kDLUInt) type.code = kDLBfloat; /* as NumPy's */
  if (type.code != port->type_code || type.bits != port->type_bits || type.lanes != 1)
    return "has another type";
  if (tensor->ndim != port->rank) return "has another shape";
  *extent = (Extent){(char *)tensor->data + tensor->byte_offset, port->type_bits / 8};
  for (int axis = 0; axis < port->rank; axis++) {
    shape[axis] = tensor->shape[axis];
    if (shape[axis] < 0 || (port->shape[axis] >= 0 && shape[axis] != port->shape[axis]))
      return "has another shape";
    extent->bytes *= shape[axis];
  }
  if (!extent->bytes) return NULL;
  int64_t stride = 1;
  for (int axis = port->rank - 1; tensor->strides && axis >= 0; stride *= shape[axis--])
    if (shape[axis] != 1 && tensor->strides[axis] != stride) return "is not contiguous";
  if (!tensor->data) return "has no data";
  return (uintptr_t)extent->data % (port->type_bits / 8) ? "is not aligned to its elements" : NULL;
}

static int overlap(Extent a, Extent b) {
  return a.bytes && b.bytes && a.data < b.data + b.bytes && b.data < a.data + a.bytes;
}

static Random shared_random;

static void draw_seed(void) { shared_random.seed = tenset_new_seed(); }

static void start_random(void) {
  draw_seed();
  pthread_atfork(NULL, NULL, draw_seed);
}

/* On TVM's pool, like any TVM library. Where only tvm-ffi is loaded, or the caller has named CPUs,
 * on our own threads. */
static int serve(Purpose purpose, void **data, int64_t *sizes, double *seconds) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  static _Atomic(Launcher) tvms_pool;
  pthread_once(&once, start_random);
  if (!tvms_pool) tvms_pool = (Launcher)dlsym(RTLD_DEFAULT, "TVMBackendParallelLaunch");
  int threads = tenset_named_cpus();
  Launcher pool = threads ? NULL : tvms_pool;
  cpu_set_t cpus;
  if (!threads) threads = pool || sched_getaffinity(0, sizeof cpus, &cpus) ? 1 : CPU_COUNT(&cpus);
  const char *problem =
      tenset_serve(&(Request){{purpose, threads, seconds, &shared_random}, data, sizes, pool});
  Dl_info library;
  if (problem == tenset_damaged_weights && dladdr(problem, &library))
    return fail("RuntimeError", "%s: %s", library.dli_fname, problem);
  return problem ? fail("RuntimeError", "%s", problem) : 0;
}

/* The arguments are the first `ports` ports, and then `last` if there is one. */
static int unpack_all(const TVMFFIAny *arguments, int count, int ports, const Port *last,
                      void **data, int64_t *sizes, void **last_data) {
  const Network *network = &tenset_network;
  int expected = ports + !!last;
  if (count != expected)
    return fail("TypeError", "expected %d arguments (%d inputs, then %d outputs%s%s), but got %d",
                expected, network->input_count, ports - network->input_count,
                last ? ", then the " : "", last ? last->name : "", count);
  Extent extents[count + 1];
  for (int i = 0; i < count; i++) {
    const Port *port = i < ports ? &network->ports[i] : last;
    int64_t length, *shape = i < ports ? sizes + port->first_size : &length;
    const char *problem = unpack(&arguments[i], port, &extents[i], shape);
    for (int j = 0; !problem && i >= network->input_count && j < i; j++)
      if (overlap(extents[i], extents[j])) problem = "shares memory with an earlier argument";
    if (problem) return fail("TypeError", "argument %d %s; expected %s", i, problem, port->label);
    *(i < ports ? &data[i] : last_data) = extents[i].data;
  }
  return 0;
}

static int run(const TVMFFIAny *arguments, int count, const Port *last) {
  void *data[tenset_network.port_count + 1], *seconds = NULL;
  int64_t sizes[tenset_network.size_count + 1];
  if (unpack_all(arguments, count, tenset_network.port_count, last, data, sizes, &seconds))
    return -1;
  return serve(RUN_INTO, data, sizes, seconds);
}

/* main(*inputs, *outputs) */
int __tvm_ffi_main(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  return run(arguments, count, NULL);
}

/* profile(*inputs, *outputs, seconds) */
int __tvm_ffi_profile(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  const Port seconds = {"seconds", "seconds float64[one for each of the manifest's calls]",
                        kDLFloat, 64, 1, &(int64_t){tenset_network.call_count}};
  return run(arguments, count, &seconds);
}

/* output_shapes(*inputs, dimensions) */
int __tvm_ffi_output_shapes(void *handle, const TVMFFIAny *arguments, int32_t count,
                            TVMFFIAny *result) {
  const Network *network = &tenset_network;
  void *data[network->port_count + 1], *answer;
  int64_t sizes[network->size_count + 1], length = 0;
  for (int i = network->input_count; i < network->port_count; i++) {
    const Port *port = &network->ports[i];
    for (int axis = 0; axis < port->rank; axis++, length++)
      sizes[port->first_size + axis] = port->shape[axis];
  }
  const Port last = {"dimensions", "dimensions int64[the sum of the outputs' ranks]", kDLInt, 64, 1,
                     &length};
  if (unpack_all(arguments, count, network->input_count, &last, data, sizes, &answer)) return -1;
  if (network->run_open && serve(ALL_SHAPES, data, sizes, NULL)) return -1;
  if (length) memcpy(answer, sizes + network->size_count - length, length * sizeof *sizes);
  return 0;
}

/* use_cpus(*numbers) */
int __tvm_ffi_use_cpus(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  int cpus[CPU_SETSIZE];
  if (count > CPU_SETSIZE) return fail("ValueError", "name at most %d CPUs", CPU_SETSIZE);
  for (int i = 0; i < count; i++)
    if (arguments[i].type_index != kTVMFFIInt ||
        (cpus[i] = arguments[i].v_int64) != arguments[i].v_int64)
      return fail("TypeError", "argument %d is not the number of a CPU", i);
  const char *problem = tenset_use_cpus(cpus, count);
  return problem ? fail("ValueError", "%s", problem) : 0;
}

/* manifest() -> JSON text */
int __tvm_ffi_manifest(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  int (*make_string)(const TVMFFIByteArray *, TVMFFIAny *) =
      dlsym(RTLD_DEFAULT, "TVMFFIStringFromByteArray");
  if (!make_string) return fail("RuntimeError", "load libtvm_ffi.so with RTLD_GLOBAL");
  TVMFFIByteArray text = {tenset_network.manifest, strlen(tenset_network.manifest)};
  return make_string(&text, result);
}

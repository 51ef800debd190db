/* The functions that TVM's module loader finds: main, profile and manifest. They trust no argument.
 * The library links against nothing of TVM's, and looks up the little that it needs. */
#include "driver.h"

#include <dlfcn.h>
#include <sched.h>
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

/* Sets `data`, or returns what is wrong. */
static const char *unpack(const TVMFFIAny *argument, const Port *port, void **data) {
  const DLTensor *tensor = tensor_of(argument);
  if (!tensor) return "is not a tensor";
  if (tensor->device.device_type != kDLCPU) return "is not on the CPU";
  DLDataType type = tensor->dtype;
  if (port->type_code == kDLBfloat && type.code == kDLUInt) type.code = kDLBfloat; /* as NumPy's */
  if (type.code != port->type_code || type.bits != port->type_bits || type.lanes != 1)
    return "has another type";
  if (tensor->ndim != port->rank) return "has another shape";
  for (int axis = 0; axis < port->rank; axis++)
    if (tensor->shape[axis] != port->shape[axis]) return "has another shape";
  *data = (char *)tensor->data + tensor->byte_offset;
  if (!port->bytes) return NULL;
  int64_t stride = 1;
  for (int axis = port->rank - 1; tensor->strides && axis >= 0; stride *= port->shape[axis--])
    if (port->shape[axis] != 1 && tensor->strides[axis] != stride) return "is not contiguous";
  if (!tensor->data) return "has no data";
  return (uintptr_t)*data % (port->type_bits / 8) ? "is not aligned to its elements" : NULL;
}

static int overlap(const char *a, size_t a_bytes, const char *b, size_t b_bytes) {
  return a_bytes && b_bytes && a < b + b_bytes && b < a + a_bytes;
}

/* TVM's pool, like any TVM library. Where only tvm-ffi is loaded, our own threads. */
static const char *run_on_tvm_pool(void *const *data, double *seconds) {
  static _Atomic(Launcher) pool;
  if (!pool) pool = (Launcher)dlsym(RTLD_DEFAULT, "TVMBackendParallelLaunch");
  cpu_set_t cpus;
  int threads = pool || sched_getaffinity(0, sizeof cpus, &cpus) ? 1 : CPU_COUNT(&cpus);
  return tenset_run_on(data, pool, threads, seconds);
}

static int run(const TVMFFIAny *arguments, int count, int is_profiled) {
  const Network *network = &tenset_network;
  int expected = network->port_count + is_profiled;
  if (count != expected)
    return fail("TypeError", "expected %d arguments (%d inputs, then %d outputs%s), but got %d",
                expected, network->input_count, network->port_count - network->input_count,
                is_profiled ? ", then the seconds" : "", count);
  int64_t calls = network->call_count;
  const Port seconds = {"seconds float64[one for each of the manifest's calls]", kDLFloat, 64, 1,
                        &calls, calls * sizeof(double)};
  void *data[count + 1];
  for (int i = 0; i < count; i++) {
    const Port *port = i < network->port_count ? &network->ports[i] : &seconds;
    const char *problem = unpack(&arguments[i], port, &data[i]);
    for (int j = 0; !problem && i >= network->input_count && j < i; j++)
      if (overlap(data[i], port->bytes, data[j], network->ports[j].bytes))
        problem = "shares memory with an earlier argument";
    if (problem) return fail("TypeError", "argument %d %s; expected %s", i, problem, port->label);
  }
  const char *problem = run_on_tvm_pool(data, is_profiled ? data[count - 1] : NULL);
  Dl_info library;
  if (problem == tenset_damaged_weights && dladdr(problem, &library))
    return fail("RuntimeError", "%s: %s", library.dli_fname, problem);
  return problem ? fail("RuntimeError", "%s", problem) : 0;
}

/* main(*inputs, *outputs) */
int __tvm_ffi_main(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  return run(arguments, count, 0);
}

/* profile(*inputs, *outputs, seconds) */
int __tvm_ffi_profile(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  return run(arguments, count, 1);
}

/* manifest() -> JSON text */
int __tvm_ffi_manifest(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  int (*make_string)(const TVMFFIByteArray *, TVMFFIAny *) =
      dlsym(RTLD_DEFAULT, "TVMFFIStringFromByteArray");
  if (!make_string) return fail("RuntimeError", "load libtvm_ffi.so with RTLD_GLOBAL");
  TVMFFIByteArray text = {tenset_network.manifest, strlen(tenset_network.manifest)};
  return make_string(&text, result);
}

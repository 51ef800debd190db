/* Python takes a model.so in its path for a module, before the one that model.whl installed. The
 * export names this function as that module's, so that the error says what to do. */
#include "driver.h"

#include <dlfcn.h>
#include <stdio.h>

void *tenset_refuse_import(void) {
  void (*raise_error)(void *, const char *) = dlsym(RTLD_DEFAULT, "PyErr_SetString");
  void **kind = dlsym(RTLD_DEFAULT, "PyExc_ImportError");
  Dl_info library;
  if (!raise_error || !kind || !dladdr(tenset_damaged_weights, &library)) return NULL;
  char message[4400];
  snprintf(message, sizeof message,
           "%s: is a library of tenset's, which hides any module of its name; "
           "move it, or open it with tenset.load",
           library.dli_fname);
  raise_error(*kind, message);
  return NULL;
}

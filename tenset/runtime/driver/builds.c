/* A library has a build of its network for each of its targets. One is chosen as it loads. */
#include "driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

Network tenset_network;
static int chosen;
static char cpu_problem[1024];

static int is_disabled(const char *feature) {
  const char *list = getenv("TENSET_DISABLE_CPU_FEATURES");
  for (size_t length; list && *list; list += length + !!list[length]) {
    length = strcspn(list, ", ");
    if (length == strlen(feature) && !memcmp(list, feature, length)) return 1;
  }
  return 0;
}

/* If none can run, the last one stands, which asks the least of a CPU. */
__attribute__((constructor)) static void choose_build(void) {
  char lacking[768]; /* all that there are fit twice */
  int is_hidden;
  for (chosen = 0;; chosen++) {
    tenset_network = *tenset_builds[chosen];
    *lacking = is_hidden = 0;
    for (int i = 0; i < tenset_network.feature_count; i++) {
      const Feature *feature = &tenset_network.features[i];
      int is_there = tenset_cpu_has(feature);
      if (is_there && !is_disabled(feature->name)) continue;
      is_hidden |= is_there;
      strcat(strcat(lacking, *lacking ? ", " : ""), feature->name);
    }
    if (!*lacking) return;
    if (!tenset_builds[chosen + 1]) break;
  }
  snprintf(cpu_problem, sizeof cpu_problem, "this CPU lacks %s, which the library uses; %s", lacking,
           is_hidden ? "unset TENSET_DISABLE_CPU_FEATURES"
                     : "export it again with this CPU's --target");
}

int tenset_chosen_build(void) { return chosen; }

const char *tenset_check_cpu(void) {
  if (tenset_network.gpu) return tenset_network.gpu->open();
  return *cpu_problem ? cpu_problem : NULL;
}

/* Launches as a CUDA graph, each after the one before. It is built node by node, since capturing a
 * stream would make other threads' use of CUDA fail meanwhile. */
#include "gpu.h"

#include <stdio.h>

int tenset_load_modules(const GpuCode *code, Handle *modules) {
  int status = 0;
  for (int i = 0; i < code->kernel_count; i++) {
    Handle made = modules[i];
    if (!made && !TRY(cuda.cuModuleLoadData(&made, code->images[i]))) modules[i] = made;
  }
  return status;
}

void tenset_unload_modules(const GpuCode *code, Handle *modules) {
  for (int i = 0; i < code->kernel_count; i++) {
    if (modules[i]) cuda.cuModuleUnload(modules[i]);
    modules[i] = NULL;
  }
}

static int add_launch(Graph *graph, const GpuLaunch *launch, const char *symbol, Handle module,
                      Address weights, Address memory) {
  Address values[launch->argument_count + 1];
  void *arguments[launch->argument_count + 1];
  for (int i = 0; i < launch->argument_count; i++) {
    values[i] = (launch->arguments[i].is_weight ? weights : memory) + launch->arguments[i].offset;
    arguments[i] = &values[i];
  }
  KernelNode node = {.arguments = arguments};
  for (int axis = 0; axis < 3; axis++) {
    node.grid[axis] = launch->grid[axis];
    node.block[axis] = launch->block[axis];
  }
  char name[128];
  snprintf(name, sizeof name, "%s_%d", symbol, (int)launch->function);
  Handle before = graph->last;
  int status = graph->nodes ? 0 : cuda.cuGraphCreate(&graph->nodes, 0);
  TRY(cuda.cuModuleGetFunction(&node.function, module, name));
  return TRY(cuda.cuGraphAddKernelNode(&graph->last, graph->nodes, before ? &before : NULL,
                                       !!before, &node));
}

int tenset_add_launches(Graph *graph, const GpuCode *code, const Handle *modules, Address weights,
                        Address memory, int call) {
  const GpuLaunch *launch = (const GpuLaunch *)code->launches;
  int status = 0;
  for (int i = 0; i < code->launch_count; i++) {
    if (call == ALL_CALLS || call == launch->call)
      TRY(add_launch(graph, launch, code->symbols[launch->kernel], modules[launch->kernel], weights,
                     memory));
    launch = (const GpuLaunch *)&launch->arguments[launch->argument_count];
  }
  return status;
}

int tenset_launch_graph(Graph *graph, Handle stream) {
  if (!graph->nodes) return 0;
  int status = graph->ready ? 0 : cuda.cuGraphInstantiateWithFlags(&graph->ready, graph->nodes, 0);
  return TRY(cuda.cuGraphLaunch(graph->ready, stream));
}

/* Whatever the stream still has to do hides the time that the launch takes this thread. */
int tenset_time_graph(Graph *graph, Handle stream, double *seconds) {
  Handle start = NULL, end = NULL;
  float milliseconds = 0;
  int status = cuda.cuEventCreate(&start, 0);
  TRY(cuda.cuEventCreate(&end, 0));
  TRY(cuda.cuEventRecord(start, stream));
  TRY(tenset_launch_graph(graph, stream));
  TRY(cuda.cuEventRecord(end, stream));
  TRY(cuda.cuStreamSynchronize(stream));
  TRY(cuda.cuEventElapsedTime(&milliseconds, start, end));
  if (start) cuda.cuEventDestroy_v2(start);
  if (end) cuda.cuEventDestroy_v2(end);
  *seconds = milliseconds / 1e3;
  return status;
}

void tenset_free_graph(Graph *graph) {
  if (graph->ready) cuda.cuGraphExecDestroy(graph->ready);
  if (graph->nodes) cuda.cuGraphDestroy(graph->nodes);
  *graph = (Graph){0};
}

"""Programs that bind GPU threads, as CUDA C++. Nothing here needs TVM."""

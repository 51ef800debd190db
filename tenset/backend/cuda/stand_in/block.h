/* What a kernel that was built for the CPU shares with threads.c, which runs it. */
#ifndef TENSET_BLOCK_H
#define TENSET_BLOCK_H

typedef struct {
  unsigned x, y, z;
} Triple;

typedef struct {
  Triple thread, block; /* of the thread whose turn it is */
  void (*meet)(void);
  unsigned long long (*swap)(unsigned long long value, int lanes_apart);
} Turn;

typedef struct {
  int argument_count, most_threads;
  int meets; /* whether it has barriers or shuffles */
  char *shared, *shared_end;
  void (*run)(const Turn *turn, void *const *arguments);
} Entry;

/* Returns 0, or else some threads did not meet the others. One caller at a time. */
int run_grid(const Entry *entry, Triple grid, Triple block, void *const *arguments);

#endif

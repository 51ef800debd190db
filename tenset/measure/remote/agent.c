/* A program that holds arrays and libraries in numbered slots, and times calls on them. It needs
 * neither Python nor tenset. agent.py is the other end of its standard input and output.
 *
 * A request is a Header, its words, and its bytes. A reply is a Header and its bytes. */
#include "driver.h"

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
  STORE, FETCH, OPEN, TIME_KERNEL, TIME_NETWORK, READ_FILE, HAS_FEATURE, GATHER, COMPARE,
  FIND_SHAPES, TIME_SHARES
};
enum { SLOTS = 4096, MOST_ARGUMENTS = 128, POOL = 0, MOST_SHARES = 1 << 22 };

typedef struct {
  int64_t kind, words, bytes; /* a reply's kind is 1 if its bytes are a complaint */
} Header;

static struct Slot {
  char *data; /* an array, or a library's function */
  size_t bytes;
  void *library;
  int file;
} slots[SLOTS];

/* launcher.c */
void use_threads(int count), dismiss_threads(void), simulate_threads(Simulation *notes, int count);
int launch(LoopBody body, void *closure, int task_count);

static void reply(int64_t has_failed, const void *data, size_t bytes) {
  fwrite(&(Header){has_failed, 0, bytes}, sizeof(Header), 1, stdout);
  fwrite(data, 1, bytes, stdout);
  fflush(stdout);
}

static void complain(const char *problem) {
  reply(1, problem, strlen(problem));
  exit(1);
}

static void receive(void *data, size_t bytes) {
  if (fread(data, 1, bytes, stdin) != bytes) exit(0);
}

static struct Slot *emptied(int64_t number) {
  if (number >= SLOTS) complain("a batch is too large; use a smaller one");
  struct Slot *slot = &slots[number];
  if (slot->library) {
    dlclose(slot->library);
    close(slot->file);
  } else {
    free(slot->data);
  }
  *slot = (struct Slot){0};
  return slot;
}

static void *with_room(int64_t number, size_t bytes) {
  struct Slot *slot = &slots[number % SLOTS];
  if (number >= SLOTS || slot->library || slot->bytes < bytes || !bytes) {
    size_t page = bytes < HUGE_PAGE_BYTES / 8 ? 4096 : HUGE_PAGE_BYTES;
    slot = emptied(number);
    slot->bytes = (bytes / page + 1) * page;
    if (!(slot->data = aligned_alloc(page, slot->bytes))) complain("there is too little memory");
    madvise(slot->data, slot->bytes, MADV_HUGEPAGE);
  }
  return slot->data;
}

/* What is sent has the start of each row, which repeats until the row is full. */
static void store(int64_t number, size_t rows, size_t row_bytes, size_t sent) {
  char *row = with_room(number, rows * row_bytes);
  for (size_t i = 0; i < rows; i++, row += row_bytes) {
    receive(row, sent / rows);
    for (size_t done = sent / rows; done < row_bytes; done *= 2)
      memcpy(row + done, row, done < row_bytes - done ? done : row_bytes - done);
  }
  reply(0, "", 0);
}

static inline void copy_row(char *to, const char *from, const int64_t *offsets, int64_t count,
                            size_t size) {
  for (int64_t j = 0; j < count; j++) memcpy(to + size * j, from + size * offsets[j], size);
}

/* Copies elements into a new order. An element's place in the source is the sum of an entry of each
 * table. The words are the target, the source, the numbers of elements, axes and tables, an
 * element's bytes, each table's start,
 * and for each axis its extent and its step in each table. */
static void gather(const int64_t *words, size_t sent) {
  int32_t *entries = malloc(sent);
  receive(entries, sent);
  int64_t axes = words[3], tables = words[4], size = words[5], at[tables], counts[axes];
  char *target = with_room(words[0], size * words[2]), *source = slots[words[1]].data;
  const int64_t(*axis)[1 + tables] = (void *)(words + 6 + tables);
  memcpy(at, words + 6, sizeof at);
  memset(counts, 0, sizeof counts);
  /* The last axis is a loop of its own, over the tables that change along it. */
  const int64_t *last = axis[axes - 1];
  int64_t length = last[0], *offsets = calloc(length, sizeof(int64_t)), known[tables];
  memset(known, -1, sizeof known);
  for (int64_t i = 0; i < words[2]; i += length) {
    const char *row = source;
    for (int t = 0; t < tables; t++) {
      if (!last[1 + t]) row += size * entries[at[t]];
      for (int64_t j = 0; last[1 + t] && known[t] != at[t] && j < length; j++)
        offsets[j] += entries[at[t] + j * last[1 + t]] -
                      (known[t] < 0 ? 0 : entries[known[t] + j * last[1 + t]]);
      known[t] = at[t];
    }
    switch (size) { /* a copy of a known size is one instruction */
      case 1: copy_row(target + i, row, offsets, length, 1); break;
      case 2: copy_row(target + 2 * i, row, offsets, length, 2); break;
      case 4: copy_row(target + 4 * i, row, offsets, length, 4); break;
      default: copy_row(target + size * i, row, offsets, length, size);
    }
    for (int a = axes - 2; a >= 0; counts[a--] = 0) {
      int64_t steps = ++counts[a] < axis[a][0] ? 1 : 1 - axis[a][0];
      for (int t = 0; t < tables; t++) at[t] += steps * axis[a][1 + t];
      if (steps == 1) break;
    }
  }
  free(offsets);
  free(entries);
  reply(0, "", 0);
}

static void largest_difference(const float *a, const float *b, size_t count) {
  float largest = 0;
  for (size_t i = 0; i < count && !isnan(largest); i++)
    if (!(fabsf(a[i] - b[i]) <= largest)) largest = fabsf(a[i] - b[i]);
  reply(0, &largest, sizeof largest);
}

static void provide(void *library, const char *name, void *function) {
  void **pointer = dlsym(library, name);
  if (pointer) *pointer = function;
}

/* The bytes are a function's name, and then its library. */
static void open_library(int64_t number, size_t name_bytes, size_t sent) {
  struct Slot *slot = emptied(number);
  char name[name_bytes + 1], path[32], chunk[1 << 16];
  receive(name, name_bytes);
  name[name_bytes] = 0;
  slot->file = memfd_create("library", 0); /* stays open, so that no other takes its path */
  for (size_t left = sent - name_bytes, bytes; left; left -= bytes) {
    receive(chunk, bytes = left < sizeof chunk ? left : sizeof chunk);
    if (write(slot->file, chunk, bytes) != bytes) complain("there is too little memory");
  }
  sprintf(path, "/proc/self/fd/%d", slot->file);
  if (!(slot->library = dlopen(path, RTLD_NOW)) || !(slot->data = dlsym(slot->library, name)))
    complain(dlerror());
  provide(slot->library, "__TVMBackendParallelLaunch", launch);
  provide(slot->library, "__TVMBackendAllocWorkspace", tenset_allocate);
  provide(slot->library, "__TVMBackendFreeWorkspace", tenset_free);
  reply(0, "", 0);
}

/* A function ignores the arguments that it does not take. */
#define FOUR(a, i) a[i], a[i + 1], a[i + 2], a[i + 3]
#define SIXTEEN(a, i) FOUR(a, i), FOUR(a, i + 4), FOUR(a, i + 8), FOUR(a, i + 12)
#define SIXTY_FOUR(a, i) SIXTEEN(a, i), SIXTEEN(a, i + 16), SIXTEEN(a, i + 32), SIXTEEN(a, i + 48)

/* As timer.py does it. Each argument is a slot, or minus the bytes that it takes from the pool.
 * Returns the number of runs. */
static int64_t run_kernel(const int64_t *words, int count, int least_runs, double *seconds) {
  static size_t cursor;
  int (*kernel)(void *, ...) = (void *)slots[words[0]].data;
  int64_t most_runs = words[2], cycle = words[4], runs = 0;
  double budget = words[3] * 1e-6, spent = 0;
  void *a[MOST_ARGUMENTS] = {0};
  if (count - 5 > MOST_ARGUMENTS) complain("the kernel has too many arguments");
  while (runs < most_runs && (runs == 1 ? spent < 10 * budget : spent < budget || runs < least_runs)) {
    cursor *= cursor < cycle;
    for (int i = 5; i < count; i++) {
      a[i - 5] = words[i] < 0 ? slots[POOL].data + cursor : slots[words[i]].data;
      cursor -= words[i] < 0 ? words[i] : 0;
    }
    double start = tenset_clock_seconds();
    if (kernel(SIXTY_FOUR(a, 0), SIXTY_FOUR(a, 64))) complain("the kernel reported a failure");
    spent += seconds[runs++] = tenset_clock_seconds() - start;
  }
  return runs;
}

static void time_kernel(const int64_t *words, int count) {
  double seconds[words[2]];
  use_threads(words[1]);
  reply(0, seconds, run_kernel(words, count, 2, seconds) * sizeof(double));
}

/* The same, share by share. The reply has a place for the seconds of each run that there might have
 * been, with -1 for those that were not, and then all runs' shares. */
static void time_shares(const int64_t *words, int count) {
  static Simulation *notes;
  if (!notes && !(notes = malloc(sizeof(Simulation) + MOST_SHARES * sizeof(Share))))
    complain("there is too little memory");
  *notes = (Simulation){MOST_SHARES};
  double seconds[words[2]];
  for (int run = 0; run < words[2]; run++) seconds[run] = -1;
  simulate_threads(notes, words[1]);
  run_kernel(words, count, 4, seconds); /* SIMULATED_RUNS in timer.py */
  simulate_threads(NULL, 0);
  if (notes->count > notes->room) complain("the kernel launches too many parallel loops");
  size_t bytes = notes->count * sizeof(Share);
  fwrite(&(Header){0, 0, sizeof seconds + bytes}, sizeof(Header), 1, stdout);
  fwrite(seconds, 1, sizeof seconds, stdout);
  fwrite(notes->shares, 1, bytes, stdout);
  fflush(stdout);
}

/* The words are the library, threads, runs, the calls to profile, and the ports. A row of the
 * reply has a run's seconds, and then those of each call. */
static void time_network(const int64_t *words, int count) {
  const char *(*run)(void *const *, int, double *) = (void *)slots[words[0]].data;
  int64_t runs = words[2], width = 1 + words[3];
  double *seconds = calloc(runs * width, sizeof(double));
  void *ports[count];
  for (int i = 4; i < count; i++) ports[i - 4] = slots[words[i]].data;
  dismiss_threads();
  for (double *row = seconds; row < seconds + runs * width; row += width) {
    double start = tenset_clock_seconds();
    const char *problem = run(ports, words[1], width > 1 ? row + 1 : NULL);
    if (problem) complain(problem);
    row[0] = tenset_clock_seconds() - start;
  }
  reply(0, seconds, runs * width * sizeof(double));
  free(seconds);
}

/* The words are an open library, threads, the numbers of inputs and of ports, the inputs, and all
 * ports' dimensions. The reply has those dimensions, with the outputs' filled in. */
static void find_shapes(const int64_t *words, int count) {
  const char *(*call)(Options *) = dlsym(slots[words[0]].library, "tenset_call");
  int inputs = words[2], ports = words[3];
  size_t bytes = (count - 4 - inputs) * sizeof(int64_t);
  Options *options = calloc(1, sizeof(Options) + ports * sizeof(void *) + bytes);
  *options = (Options){ALL_SHAPES, words[1], NULL, &(Random){0}};
  void **data = (void **)(options + 1);
  for (int i = 0; i < inputs; i++) data[i] = slots[words[4 + i]].data;
  memcpy(data + ports, words + 4 + inputs, bytes);
  dismiss_threads();
  const char *problem = call(options);
  if (problem) complain(problem);
  reply(0, data + ports, bytes);
  free(options);
}

/* The start of a file that describes the machine; nothing if there is none. */
static void read_file(size_t sent) {
  char path[sent + 1], text[1 << 17];
  receive(path, sent);
  path[sent] = 0;
  FILE *file = fopen(path, "r");
  reply(0, text, file ? fread(text, 1, sizeof text, file) : 0);
  if (file) fclose(file);
}

int main(void) {
  for (Header header;;) {
    receive(&header, sizeof header);
    int64_t words[header.words + 1];
    receive(words, header.words * sizeof(int64_t));
    switch (header.kind) {
      case STORE: store(words[0], words[1], words[2], header.bytes); break;
      case FETCH: reply(0, slots[words[0]].data, words[1]); break;
      case OPEN: open_library(words[0], words[1], header.bytes); break;
      case TIME_KERNEL: time_kernel(words, header.words); break;
      case TIME_SHARES: time_shares(words, header.words); break;
      case TIME_NETWORK: time_network(words, header.words); break;
      case FIND_SHAPES: find_shapes(words, header.words); break;
      case READ_FILE: read_file(header.bytes); break;
      case GATHER: gather(words, header.bytes); break;
      case COMPARE:
        largest_difference((float *)slots[words[0]].data, (float *)slots[words[1]].data, words[2]);
        break;
      case HAS_FEATURE: {
        Feature feature = {"", words[0], words[1], words[2], words[3], words[4]};
        reply(0, "y", tenset_cpu_has(&feature));
      }
    }
  }
}

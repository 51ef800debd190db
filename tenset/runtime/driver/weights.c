/* The weights are read where the system has mapped the file, so processes share them. The first run
 * checks them, on all its threads. */
#include "driver.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

const char tenset_damaged_weights[] = "has damaged weights; copy or export it again";

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int is_checked, is_damaged, is_copy_due;
static _Atomic(char *) copy; /* in huge pages, for whoever asks */

typedef struct { /* see backend/checksum.py */
  uint64_t sum, sum_of_sums;
} Checksum;

typedef struct { /* over one span */
  const char *stored;
  char *copy; /* or NULL */
  size_t bytes;
  _Atomic uint64_t sum, sum_of_sums;
} Pass;

/* Four sums run side by side, each over every fourth word, and are joined at the end. */
static Checksum checksum_of(const char *data, size_t bytes) {
  typedef uint64_t Pair __attribute__((vector_size(16), may_alias));
  Pair even = {0}, odd = {0}, even_sums = {0}, odd_sums = {0}; /* words 0 and 2; 1 and 3 */
  for (const Pair *words = (const Pair *)data; words < (const Pair *)(data + bytes); words++) {
    even_sums += even += *words & UINT32_MAX;
    odd_sums += odd += *words >> 32;
  }
  Pair sums = even + odd, sums_of_sums = even_sums + odd_sums;
  return (Checksum){sums[0] + sums[1],
                    4 * (sums_of_sums[0] + sums_of_sums[1]) - (odd[0] + 2 * even[1] + 3 * odd[1])};
}

static size_t page_count(size_t bytes) { return (bytes + HUGE_PAGE_BYTES - 1) / HUGE_PAGE_BYTES; }

static int pass_over_share(int task, LoopGroup *group, void *closure) {
  Pass *pass = closure;
  size_t pages = page_count(pass->bytes), end = pages * (task + 1) / group->task_count;
  for (size_t page = pages * task / group->task_count; page < end; page++) {
    size_t at = page * HUGE_PAGE_BYTES, left = pass->bytes - at;
    size_t bytes = left < HUGE_PAGE_BYTES ? left : HUGE_PAGE_BYTES;
    if (pass->copy) memcpy(pass->copy + at, pass->stored + at, bytes);
    Checksum part = checksum_of((pass->copy ? pass->copy : pass->stored) + at, bytes);
    pass->sum += part.sum;
    pass->sum_of_sums += part.sum_of_sums + (left - bytes) / 4 * part.sum;
    if (pass->copy) madvise((void *)(pass->stored + at), bytes, MADV_DONTNEED);
  }
  return 0;
}

static void check_and_copy(Launcher launch, char *to) {
  const Network *network = &tenset_network;
  /* A file system that has large folios then reads the file into huge pages, for all to share. */
  madvise((void *)network->weights, network->weights_bytes, MADV_HUGEPAGE);
  for (const Span *span = network->spans; span < network->spans + network->span_count; span++) {
    const char *stored = network->weights + span->offset;
    Pass pass = {stored, to ? to + span->offset : NULL, span->bytes, 1, span->bytes / 4};
    tenset_announce(page_count(span->bytes), span->bytes / 16);
    launch(pass_over_share, &pass, 0);
    if (memcmp(&(Checksum){pass.sum, pass.sum_of_sums}, stored + span->bytes, sizeof(Checksum)))
      is_damaged = 1;
  }
}

const char *tenset_weights(Launcher launch) {
  if (!is_checked || is_copy_due) {
    pthread_mutex_lock(&lock);
    int is_due = is_copy_due;
    /* Where there is no room for a copy, the file's own pages serve. */
    char *new_copy = is_due && !copy ? tenset_map_huge(tenset_network.weights_bytes) : NULL;
    if (new_copy || !is_checked) check_and_copy(launch, new_copy);
    if (new_copy) copy = new_copy;
    is_checked = 1;
    if (is_due) is_copy_due = 0;
    pthread_mutex_unlock(&lock);
  }
  return is_damaged ? NULL : copy ? copy : tenset_network.weights;
}

void tenset_model_use_huge_pages(void) { is_copy_due = 1; }

void tenset_reset_weights_after_fork(void) { pthread_mutex_init(&lock, NULL); }

void tenset_free_weights(void) { tenset_unmap_huge(copy, tenset_network.weights_bytes); }

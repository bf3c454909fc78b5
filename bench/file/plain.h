/* The baselines: the same I/Os at the same depth, with no library in between. */
#ifndef BENCH_FILE_PLAIN_H
#define BENCH_FILE_PLAIN_H

#include "file/workload.h"

/* Runs an iteration with io_uring or, where that is unavailable, with a thread for each block in
 * flight. */
far_status plain_move(struct mover *self, struct bench_round *round);
const char *plain_name(void);

/* plain_threads divides the iteration's I/Os among threads. `call` does one I/O, and returns the
 * bytes moved or a negative error code. */
typedef int64_t plain_call(const struct mover *self, struct io_location location);
far_status plain_threads(const struct mover *self, size_t threads, plain_call *call,
                         struct bench_round *round);

/* Returns an error unless `result` equals the block size. */
far_status plain_check(const struct mover *self, int64_t result);

#endif

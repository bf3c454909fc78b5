/* The baselines: the same I/Os at the same depth, with no library in between. */
#ifndef CLI_FILE_PLAIN_H
#define CLI_FILE_PLAIN_H

#include "file/workload.h"

/* With io_uring, or where that is not to be had with a thread for each block in flight. */
far_status plain_move(struct mover *self, struct bench_round *round);
const char *plain_name(void);

/* Has threads share out the stretch. `call` gives the bytes moved, or minus an error code. */
typedef int64_t plain_call(const struct mover *self, struct place place);
far_status plain_threads(const struct mover *self, size_t threads, plain_call *call,
                         struct bench_round *round);

/* Gives an error unless `result` is a whole block. */
far_status plain_check(const struct mover *self, int64_t result);

#endif

/* What every storage engine must do beyond the conformance suite. */
#ifndef TESTS_FILE_CASES_H
#define TESTS_FILE_CASES_H

#include "conformance/conformance.h"
#include "file/media.h"

/* An agent with memory and a file of one size, both registered. */
typedef struct rig {
    node *owner;
    buffer *memory;
    buffer *file;
} rig;

rig rig_open(process *home, const char *options, const medium *memory, const medium *file,
             uint64_t bytes);

/* `count` blocks that follow one another in the file, and lie the other way round in memory. */
plan *rig_plan(rig both, far_operation operation, size_t count, uint64_t length);

/* Checks that it ends with `status`, that exactly the blocks from `first` to before `end` have
 * failed and the others have landed, and that the message names the first and holds `words`. */
void check_blocks_fail(const plan *moves, size_t first, size_t end, far_status status,
                       const char *words);

/* The whole of `main`. Runs the cases for each setup as SETUP/CASE, and then `others`. */
int storage_main(int argc, char **argv, const setup *setups, size_t count, const test_case *others,
                 size_t other_count);

#endif

/* For tests that call <farcopy/file.h> themselves, with an agent in their own process. */
#ifndef TESTS_FILE_CALLS_H
#define TESTS_FILE_CALLS_H

#include "file/cases.h"

#define OPTIONS(...) (&(far_file_options){.size = sizeof(far_file_options), __VA_ARGS__})

char *fresh_path(void);

/* The descriptor is closed when the case ends. */
int open_for_case(const char *path, int flags);

/* Lowers RLIMIT_NOFILE until the case ends. Skips the case where farcopy could not park files. */
void limit_descriptors(unsigned most);

/* An agent with default options, and 1 MiB each of host memory and of a file. */
rig plain_rig(void);

far_region_info describe_region(const far_region *region);

/* Each makes a transfer of one block, and gives the status that it ends with. */
far_status move(rig both, far_operation operation, far_block local, far_block remote,
                far_transfer_options options);
far_status move_file(rig both, far_operation operation, uint64_t at, far_block remote);

#endif

/* Files for the harness's buffers. A store's handle is a descriptor without O_DIRECT. */
#ifndef TESTS_FILE_MEDIA_H
#define TESTS_FILE_MEDIA_H

#include "harness/buffer.h"

#include <farcopy/file.h>

extern const medium cached_medium; /* registered by descriptor */
extern const medium direct_medium; /* registered by path, with O_DIRECT */

/* On a file system of 4 MiB, in a process that was started with `own_mounts`. */
extern const medium small_disk_medium;
extern const char *const own_mounts[];

/* /proc/self/mem over a mapping of the handle. Truncating that makes its end give a real EIO. */
extern const medium failing_medium;

/* Reasons to skip, or null. */
const char *direct_lacking(void);
const char *uring_lacking(void);

/* What an agent with these options says of a path. */
far_path_info path_probe(const char *options, const char *name);

#endif

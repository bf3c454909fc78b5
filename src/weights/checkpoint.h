/* The files of a safetensors checkpoint, as regions with a catalog. */
#ifndef FAR_WEIGHTS_CHECKPOINT_H
#define FAR_WEIGHTS_CHECKPOINT_H

#include "weights/catalog.h"
#include "weights/member.h"

#include <sys/stat.h>

typedef struct far_checkpoint_file {
    char *path;
    struct stat opened; /* as it was when its header was read */
    far_region *region;
    uint64_t id; /* of the region */
    size_t layout_end;
} far_checkpoint_file;

typedef struct far_checkpoint {
    far_checkpoint_file *files;
    size_t file_count;
    size_t file_capacity;
    far_table by_inode;
    far_layout layouts;
    far_catalog catalog;
} far_checkpoint;

/* Fills a zeroed struct, which is closed even after a failure. The member's lock is not held. */
far_status far_checkpoint_open(far_checkpoint *self, const far_member *member, const char *path,
                               uint64_t until);

/* Gives FAR_ERR_STALE if a file was written or replaced since it was opened. */
far_status far_checkpoint_check_unchanged(const far_checkpoint *self);

void far_checkpoint_close(far_checkpoint *self);

#endif

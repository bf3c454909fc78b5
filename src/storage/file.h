/* An open file or block device. All regions of one file with the same flags share one, whichever
 * agent they belong to. It is safe to use while one of them is entered. */
#ifndef FAR_STORAGE_FILE_H
#define FAR_STORAGE_FILE_H

#include "base/sync.h"

#include <sys/types.h>

typedef struct far_file {
    dev_t device; /* these four identify it */
    ino_t inode;
    int flags; /* of open, as far as they bear on reading and writing */
    uint32_t epoch;
    size_t regions; /* under the lock of the table of files */

    int descriptor;
    bool direct;
    uint32_t sector;           /* O_DIRECT wants offsets and lengths in these, */
    uint32_t memory_alignment; /* and addresses in these */
    uint32_t page;             /* the unit in which the page cache writes back; whole sectors */

    far_mutex lock;     /* for filling in `cached` and `handle` */
    _Atomic int cached; /* a second descriptor without O_DIRECT, or -1 */

    /* What a GPU vendor's library knows the file as, or else the code with which it refused it. */
    _Atomic(void *) handle;
    _Atomic int refusal;
    void (*release_handle)(void *handle);

    _Atomic uint64_t durable_writes; /* that have ended */
    far_mutex flush_lock;
    uint64_t flushed_writes;
    int flush_error;
} far_file;

/* Finds or makes the file that `descriptor` is open on. The descriptor stays the caller's. */
far_status far_file_share(int descriptor, far_file **file);
void far_file_release(far_file *file);

far_file *far_file_of(const far_region *region);

/* A descriptor that writes through the page cache, or minus an errno value. */
int far_file_cached_descriptor(far_file *file);

/* Puts the durable writes that have ended on the disk. Blocks. */
far_status far_file_flush(far_file *file);

/* Its present path, for messages. */
void far_file_name(const far_file *file, char *name, size_t size);

#endif

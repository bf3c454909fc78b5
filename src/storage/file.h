/* An open file or block device. All regions of one file with the same flags share one, whichever
 * agent they belong to. It is safe to use while one of them is entered. */
#ifndef FAR_STORAGE_FILE_H
#define FAR_STORAGE_FILE_H

#include "base/chain.h"
#include "base/sync.h"
#include "storage/fdstore.h"

#include <fcntl.h>
#include <sys/types.h>

/* The flags of open that bear on reading and writing. */
#define FAR_FILE_IO_FLAGS (O_ACCMODE | O_DIRECT | O_SYNC | O_DSYNC | O_NOATIME)

/* What a file lies on, as far as farcopy tells the kinds apart. */
typedef enum far_file_system {
    FAR_FS_OTHER,
    FAR_FS_DEVICE, /* the file is a block device */
    FAR_FS_EXT4_OR_XFS,
    FAR_FS_BTRFS_OR_ZFS,
    FAR_FS_OTHER_LOCAL,
    FAR_FS_TMPFS,
    FAR_FS_NFS, /* this and the rest are on a network */
    FAR_FS_LUSTRE,
    FAR_FS_GPFS,
    FAR_FS_WEKA,
    FAR_FS_BEEGFS,
    FAR_FS_COUNT,
} far_file_system;

typedef struct far_file {
    dev_t device; /* these three identify it */
    ino_t inode;
    int flags;

    bool direct;
    far_file_system file_system;
    uint32_t sector;           /* O_DIRECT wants offsets and lengths in these, */
    uint32_t memory_alignment; /* and addresses in these */
    uint32_t page;             /* the unit in which the page cache writes back; whole sectors */

    size_t references; /* these two are under the lock of the table of files */
    far_chain node;

    /* The descriptors and the handle may be used between far_file_enter and far_file_leave. While
     * the gate is closed the file is parked: it has none of them, and `stored` keeps it open. */
    far_gate gate;
    far_mutex lock; /* for filling them in, and for parking */
    int descriptor;
    _Atomic int cached; /* a second descriptor without O_DIRECT, or -1 */
    far_stored_fd stored;
    _Atomic bool was_parked;

    /* What a GPU vendor's library knows the file as, or else the code with which it refused it. */
    _Atomic(void *) handle;
    _Atomic int refusal;
    void (*release_handle)(void *handle);

    _Atomic uint64_t durable_writes; /* that have ended */
    far_mutex flush_lock;
    uint64_t flushed_writes;
    bool flushed_name;
    int flush_error;
} far_file;

far_file *far_file_of(const far_region *region);

/* Fills in what is known of the file that `descriptor` is open on, or says why it cannot serve. */
far_status far_file_describe(int descriptor, far_file *file);

/* A bit for each far_file_system of which this process has described a file. */
uint32_t far_file_systems_seen(void);

/* FAR_OWN for a file's new descriptor. In a program that has closed its standard streams, it also
 * moves the descriptor off their numbers, so that nothing is ever printed into the file. */
int far_file_own(int descriptor);

/* For a file that is entered: a descriptor that writes through the page cache, or minus an errno
 * value. For a file with O_DIRECT, other hosts can read such a write once it has returned. */
int far_file_cached_descriptor(far_file *file);

/* The present path of a file that is entered. Returns false if that is unknown or too long. */
bool far_file_path(const far_file *file, char *name, size_t size);

/* The same for messages, and for any file. */
void far_file_name(far_file *file, char *name, size_t size);

#endif

/* An open file or block device. All regions that have the same file and the same flags share one
 * far_file, whichever agent they belong to. A far_file may be used while one of its regions is
 * entered. */
#ifndef FAR_STORAGE_FILE_H
#define FAR_STORAGE_FILE_H

#include "backends/storage/fdstore.h"

#include <farcopy/backend/dlist.h>
#include <farcopy/backend/sync.h>

#include <fcntl.h>
#include <sys/types.h>

/* The flags of open(2) that affect reading and writing. */
#define FAR_FILE_IO_FLAGS (O_ACCMODE | O_DIRECT | O_SYNC | O_DSYNC | O_NOATIME)

/* The kinds of file system that farcopy tells apart. */
typedef enum far_file_system {
    FAR_FS_OTHER,
    FAR_FS_DEVICE, /* the file is a block device */
    FAR_FS_EXT4_OR_XFS,
    FAR_FS_BTRFS_OR_ZFS,
    FAR_FS_OTHER_LOCAL,
    FAR_FS_TMPFS,
    FAR_FS_NFS, /* This kind and all later ones are network file systems. */
    FAR_FS_LUSTRE,
    FAR_FS_GPFS,
    FAR_FS_WEKA,
    FAR_FS_BEEGFS,
    FAR_FS_COUNT,
} far_file_system;

typedef struct far_file {
    dev_t device; /* The device, the inode and the flags identify the far_file. */
    ino_t inode;
    int flags;

    bool direct;
    far_file_system file_system;
    uint32_t sector;           /* O_DIRECT's alignment for offsets and lengths */
    uint32_t memory_alignment; /* O_DIRECT's alignment for addresses */
    uint32_t page;             /* the page cache's unit of write-back; a multiple of `sector` */

    /* The file table's lock guards `references` and `node`. */
    size_t references;
    far_dlist node;

    /* The descriptors and the handle may be used between far_file_enter and far_file_leave. While
     * the gate is closed the file is parked: it has no descriptor and no handle, and `stored` keeps
     * it open. */
    far_gate gate;
    far_mutex lock; /* held to create a descriptor or the handle, and to park the file */
    int descriptor;
    _Atomic int cached; /* a second descriptor without O_DIRECT, or -1 */
    far_stored_fd stored;
    _Atomic bool was_parked;

    /* The file's handle in the GPU vendor's library, or the error code with which that library
     * refused the file. */
    _Atomic(void *) handle;
    _Atomic int refusal;
    void (*release_handle)(void *handle);

    _Atomic uint64_t durable_writes; /* the number of durable write requests that have ended */
    far_mutex flush_lock;
    uint64_t flushed_writes;
    bool flushed_name;
    int flush_error;
} far_file;

far_file *far_file_of(const far_region *region);

/* Fills in the properties of the file that `descriptor` is open on. Fails with a message if the
 * file cannot be used for transfers. */
far_status far_file_describe(int descriptor, far_file *file);

/* Returns a mask with a bit for each far_file_system on which this process has described a file. */
uint32_t far_file_systems_seen(void);

/* Applies FAR_OWN to a file's new descriptor. If the program has closed its standard streams, also
 * moves the descriptor off their numbers, so that nothing is ever printed into the file. */
int far_file_own(int descriptor);

/* Returns a descriptor of an entered file that writes through the page cache, or minus an errno
 * value. If the file has O_DIRECT, other hosts can read such a write once it has returned. */
int far_file_cached_descriptor(far_file *file);

/* Gets the current path of an entered file. Returns false if the path is unknown or too long. */
bool far_file_path(const far_file *file, char *name, size_t size);

/* Gets a name for use in messages: the path, or else the inode number. The file need not be
 * entered. */
void far_file_name(far_file *file, char *name, size_t size);

/* Returns whether this process holds an fcntl lock on a file, which must not be parked. Closing any
 * descriptor of the file would release that lock. On a network file system the call may ask the
 * server. */
bool far_file_is_locked(const far_file *file);

#endif

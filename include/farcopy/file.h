/* Files and block devices as regions.
 *
 * A file region belongs to its agent and never appears in metadata. It is always the remote side of
 * a transfer, with a null peer: FAR_READ copies from the file to memory, and FAR_WRITE from memory
 * to the file. A block's `address` is an offset in the file, and its `file` is the region's id.
 * far_region_describe tells that id, and far_region_deregister ends the region.
 */
#ifndef FARCOPY_FILE_H
#define FARCOPY_FILE_H

#include <farcopy/farcopy.h>

#ifdef __cplusplus
extern "C" {
#endif

enum far_file_flags {
    FAR_FILE_READ_ONLY = 1 << 0, /* set for you on a descriptor that is not open for writing */
    FAR_FILE_USE_ID = 1 << 1,    /* `id` is meant even if it is zero */

    /* For far_file_open alone: a descriptor keeps the flags that it was opened with. */
    FAR_FILE_CREATE = 1 << 2,  /* if it is missing */
    FAR_FILE_DIRECT = 1 << 3,  /* O_DIRECT; blocks may still have any address, offset and length */
    FAR_FILE_SYNC = 1 << 4,    /* O_SYNC */
    FAR_FILE_NOATIME = 1 << 5, /* O_NOATIME */
};

typedef struct far_file_options {
    size_t size;
    uint32_t flags;  /* far_file_flags */
    uint64_t offset; /* where the region starts in the file */
    uint64_t length; /* may reach past the file's end, for writes that extend it; 0: no bound */

    /* What blocks put in their `file` field. By default farcopy chooses a number from 2^48 up that
     * will never name another file. Where you give regions one id, a block resolves to the newest
     * that covers it. */
    uint64_t id;

    uint32_t mode; /* of a file that FAR_FILE_CREATE makes, less the umask; 0: 0600 */
} far_file_options;

/* Registers a range of an open regular file or block device. farcopy keeps a descriptor of its own,
 * so the caller's may be closed at once. Regions of one file with the same flags share that
 * descriptor, which is closed when the last of them, and the last transfer on them, is gone.
 * It is a duplicate, so the caller must not set O_APPEND or O_DIRECT on its own afterwards.
 *
 * Unless you give an id, blocks may also name the file by the number of `descriptor`. While that
 * number stands for several registered files, such a block gives FAR_ERR_INVALID. */
FAR_API far_status far_file_register(far_agent *agent, int descriptor,
                                     const far_file_options *options, far_region **region);

/* The same by path. A missing file gives FAR_ERR_NOT_FOUND. Nothing is ever truncated. */
FAR_API far_status far_file_open(far_agent *agent, const char *path,
                                 const far_file_options *options, far_region **region);

typedef struct far_file_info {
    size_t size;
    far_status status; /* FAR_OK if it exists, FAR_ERR_NOT_FOUND if not, or why that is unknown */
    uint32_t mode;     /* type and permissions, as st_mode */
    uint64_t length;   /* of a file, or of a block device that the caller may open */
    int64_t modified;  /* nanoseconds since 1970 */
} far_file_info;

/* Looks up `count` paths, following symbolic links. Set `size` in the first element of `infos`.
 * A path that cannot be looked up is no error of the call: its element's `status` says why. */
FAR_API far_status far_file_query(const char *const *paths, size_t count, far_file_info *infos);

#ifdef __cplusplus
}
#endif

#endif

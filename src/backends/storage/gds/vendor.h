/* The interface to a GPU vendor's storage library. The rest of farcopy calls the library only
 * through this table.
 *
 * A `code` is 0, an errno value, or one of the library's own codes, which start at
 * FAR_GDS_OWN_CODES. */
#ifndef FAR_STORAGE_GDS_VENDOR_H
#define FAR_STORAGE_GDS_VENDOR_H

#include "backends/storage/file.h"

#define FAR_GDS_OWN_CODES 4096

/* The most entries that farcopy passes, or asks for, in one call. */
#define FAR_GDS_BATCH_ENTRIES 256

/* A result that says neither how many bytes have moved nor what went wrong. */
#define FAR_GDS_UNEXPLAINED INT64_MIN

typedef struct far_gds_entry {
    void *file;
    void *base; /* the buffer's address, as it was registered */
    uint64_t base_offset;
    uint64_t file_offset;
    uint64_t length;
    bool write;
    void *cookie;
} far_gds_entry;

typedef struct far_gds_event {
    void *cookie;
    int64_t result; /* bytes, or minus a code */
} far_gds_event;

typedef struct far_gds_caps {
    char name[32];         /* the library's name and version */
    char dma_summary[192]; /* whether and for what the library does DMA, as far as known */
    bool host_memory;      /* whether the library accepts host memory */

    /* These fields are known once the library is open. */
    bool dma; /* whether any storage gets DMA; if not, the library uses bounce buffers */
    unsigned batch_limit; /* the most entries in a batch */
    unsigned gpu_limit;   /* the most entries in all of the process's batches; 0: no limit */

    /* If `dma` is set, this has a static text for each file system that is known to get no DMA. The
     * first index is 0 for blocking calls and 1 for batches. */
    const char *without_dma[2][FAR_FS_COUNT];
} far_gds_caps;

typedef struct far_gds_vendor {
    /* `load` touches no GPU, and reports the first capabilities. `open` reports the rest, and may
     * take seconds. Neither is ever undone, because the libraries do not survive that. */
    far_status (*load)(far_gds_caps *caps);
    far_status (*open)(far_gds_caps *caps);
    const char *(*explain)(int code); /* returns a static text for one of the library's own codes */

    int (*add_file)(int descriptor, void **file);
    void (*remove_file)(void *file);
    int (*add_buffer)(void *base, uint64_t length);
    void (*remove_buffer)(void *base, int device); /* may run on the program's threads too */

    int64_t (*move)(const far_gds_entry *entry); /* blocks; returns bytes, or minus a code */

    /* A batch accepts only GPU memory, and accepts new entries only once all earlier entries have
     * had their events. `poll` never waits. `cancel` may wait, and may discard events. No entry is
     * still running after `destroy_batch`. */
    int (*create_batch)(unsigned entries, void **batch);
    int (*submit)(void *batch, const far_gds_entry *entries, unsigned count);
    int (*poll)(void *batch, far_gds_event events[FAR_GDS_BATCH_ENTRIES], unsigned *count);
    int (*cancel)(void *batch);
    void (*destroy_batch)(void *batch);
} far_gds_vendor;

extern const far_gds_vendor far_cufile;

#endif

/* The calls of a GPU vendor's storage library. Nothing else in farcopy names one of them.
 *
 * A `code` is 0, an errno value, or one of the library's own, from FAR_GDS_OWN_CODES up. */
#ifndef FAR_BACKENDS_GDS_VENDOR_H
#define FAR_BACKENDS_GDS_VENDOR_H

#include "storage/file.h"

#define FAR_GDS_OWN_CODES 4096

/* The most entries that farcopy passes, or asks for, in one call. */
#define FAR_GDS_BATCH_ENTRIES 256

/* A result that says neither how many bytes have moved nor what went wrong. */
#define FAR_GDS_UNEXPLAINED INT64_MIN

typedef struct far_gds_entry {
    void *file;
    void *base; /* as it was registered */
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

typedef struct far_gds_facts {
    char name[32];    /* with the version */
    char manner[192]; /* whether it does DMA and for what, as far as that is known yet */
    bool host_memory; /* it takes that too */

    /* These are known once it is open. */
    bool dma;             /* for some storage; otherwise it copies through buffers of its own */
    unsigned batch_limit; /* entries in a batch */
    unsigned gpu_limit;   /* entries in all of the process's batches; 0: any */

    /* With `dma`, a static text for each file system that is known to get none: in blocking calls,
     * and in batches. */
    const char *without_dma[2][FAR_FS_COUNT];
} far_gds_facts;

typedef struct far_gds_vendor {
    /* Load touches no GPU, and gives the first facts; open gives the rest, and may take seconds.
     * Neither is ever undone, since the libraries do not survive that. */
    far_status (*load)(far_gds_facts *facts);
    far_status (*open)(far_gds_facts *facts);
    const char *(*explain)(int code); /* one of its own; the text is static */

    int (*add_file)(int descriptor, void **file);
    void (*remove_file)(void *file);
    int (*add_buffer)(void *base, uint64_t length);
    void (*remove_buffer)(void *base, int device); /* on any thread, the program's too */

    int64_t (*move)(const far_gds_entry *entry); /* blocks; gives bytes, or minus a code */

    /* A batch takes GPU memory alone, and new entries only once all earlier ones have had their
     * event. Poll never waits. Cancel may wait, and may swallow events. No entry runs on after
     * destroy. */
    int (*create_batch)(unsigned entries, void **batch);
    int (*submit)(void *batch, const far_gds_entry *entries, unsigned count);
    int (*poll)(void *batch, far_gds_event events[FAR_GDS_BATCH_ENTRIES], unsigned *count);
    int (*cancel)(void *batch);
    void (*destroy_batch)(void *batch);
} far_gds_vendor;

extern const far_gds_vendor far_cufile;

#endif

/* A process's own shards: their layout, their regions, and the exports that let others read them.
 *
 * The memory is registered once, closed to peers, which keeps pins and peers' mappings alive. An
 * *export* registers it a second time, under new keys. Revoking the export deregisters those, and
 * so no read that could see a later change of the memory is reported as done. */
#ifndef FAR_WEIGHTS_SHARDS_H
#define FAR_WEIGHTS_SHARDS_H

#include "weights/layout.h"
#include "weights/message.h"

typedef struct far_shards {
    far_agent *agent;
    far_layout layout; /* in the order of the names */
    uint64_t bytes;
    bool on_gpu; /* whether any shard is */

    /* Each has `region_count` elements. Shards that overlap share a region. */
    size_t region_count;
    far_block *spans;
    uint64_t *keys;
    far_region **exported;
    bool is_exported;
} far_shards;

/* Fills a zeroed struct, which is closed even after a failure. */
far_status far_shards_open(far_shards *self, far_agent *agent, const far_shard *shards,
                           size_t count, bool to_be_written);

/* Frees the struct's memory. The regions end with the agent, which is destroyed first. */
void far_shards_close(far_shards *self);

/* Revokes any earlier export, and makes a new one. */
far_status far_shards_export(far_shards *self);
void far_shards_revoke(far_shards *self);

/* Writes what a reader needs of the export: its keys and its metadata. */
void far_shards_write_export(const far_shards *self, far_message *message);

/* A rank or a relay, which points into the message that its export came in. Or a file, which has no
 * metadata, and its id as its one key. */
typedef struct far_source {
    far_bytes keys;
    far_bytes metadata;
    uint64_t peer; /* 0 until its metadata is loaded */
    bool failed;
} far_source;

far_source far_export_read(far_reader *reader);

#endif

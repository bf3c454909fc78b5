/* Memory or a file in a node's process, with a model in this process of what it should hold.
 * Buffers are filled with random bytes, so every byte outside a transfer is a canary. */
#ifndef FAR_HARNESS_BUFFER_H
#define FAR_HARNESS_BUFFER_H

#include "harness/node.h"

/* A buffer as its own process sees it. */
typedef struct store {
    uint64_t length;
    uint64_t address; /* of its first byte; for a file, that byte's offset */
    int64_t handle;   /* the medium's own, such as a descriptor */
    bool watched;     /* ThreadSanitizer is shown the test's accesses: no peer starts one here */
} store;

/* How one kind of memory or file is handled. It must be a static object. Its functions run in the
 * owner's process, on the thread that serves calls, and fail through check(). */
typedef struct medium {
    far_kind kind;
    void (*allocate)(store *place); /* `length` is set */
    void (*release)(store *place);
    void (*write)(const store *place, uint64_t offset, const void *bytes, size_t length);
    void (*read)(const store *place, uint64_t offset, void *bytes, size_t length);

    /* Optional: registers a range with far_region_flags. The default is far_region_register.
     * The regions of one file must share an id. */
    far_status (*enroll)(far_agent *agent, const store *place, uint64_t offset, uint64_t length,
                         uint32_t flags, far_region **region);
} medium;

extern const medium host_medium;   /* private anonymous memory, unmapped when it is freed */
extern const medium mapped_medium; /* from far_memory_allocate */

/* For other media that the processor can reach. */
void host_write(const store *place, uint64_t offset, const void *bytes, size_t length);
void host_read(const store *place, uint64_t offset, void *bytes, size_t length);

typedef struct buffer {
    node *owner;
    const medium *medium;
    store place;
    uint64_t file;      /* what its blocks put in that field */
    far_region *region; /* over all of it, if buffer_open made one */
    uint8_t *model;
    bool freed;
} buffer;

/* Filled and not registered. When the case ends its owner's agent is destroyed, and it is freed. */
buffer *buffer_create(node *owner, const medium *kind, uint64_t length);

/* Registers and deregisters all of it. */
void buffer_open(buffer *self, uint32_t flags);
void buffer_close(buffer *self);

far_region *buffer_register(buffer *self, uint64_t offset, uint64_t length, uint32_t flags);

/* Registers `count` ranges of `length` bytes, `stride` apart, in one call into the process. */
far_region **buffer_register_many(buffer *self, uint64_t length, uint64_t stride, size_t count);

/* Its regions must be gone. */
void buffer_free(buffer *self);

far_block buffer_block(const buffer *self, uint64_t offset, uint64_t length);

/* Writes fresh random bytes to it and to the model. */
void buffer_fill(buffer *self);

/* Overwrites it and keeps the model, as a program does that reuses its memory. */
void buffer_scribble(buffer *self);

/* Writes a range of the model to it. */
void buffer_write(buffer *self, uint64_t offset, uint64_t length);

void buffer_read(const buffer *self, uint64_t offset, void *bytes, uint64_t length);

/* Checks that it equals the model. */
#define buffer_check(self) buffer_check_at(__FILE__, __LINE__, (self))
void buffer_check_at(const char *file, int line, const buffer *self);

/* Both are quick under the sanitizers too. The second gives `length` if there is no difference. */
void bytes_copy(void *to, const void *from, size_t length);
size_t bytes_differ_at(const void *one, const void *other, size_t length);

#endif

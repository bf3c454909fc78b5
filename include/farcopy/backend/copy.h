/* Copies of many scattered ranges by the processor. */
#ifndef FARCOPY_BACKEND_COPY_H
#define FARCOPY_BACKEND_COPY_H

#include <farcopy/backend/common.h>

typedef struct far_span {
    uint64_t to;
    uint64_t from;
    uint64_t length;
} far_span;

typedef enum far_copy_style {
    FAR_COPY_CACHED,   /* the destination will be read soon, or is small */
    FAR_COPY_STREAMED, /* The stores bypass the caches, which saves reading the old bytes. */
} far_copy_style;

/* A span's source and destination may overlap, but the spans are copied in no set order. On return
 * the stores are ordered like ordinary stores. */
FAR_API void far_copy_spans(const far_span *spans, size_t count, far_copy_style style);

/* Returns the name of the instruction set that streamed copies use on this processor, such as
 * "AVX2". */
FAR_API const char *far_copy_instructions(void);

#endif

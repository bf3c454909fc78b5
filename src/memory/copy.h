/* Copies of many scattered ranges by the processor. */
#ifndef FAR_MEMORY_COPY_H
#define FAR_MEMORY_COPY_H

#include "base/common.h"

typedef struct far_span {
    uint64_t to;
    uint64_t from;
    uint64_t length;
} far_span;

typedef enum far_copy_style {
    FAR_COPY_CACHED,   /* the destination will be read soon, or is small */
    FAR_COPY_STREAMED, /* the stores go past the caches, which saves reading what they replace */
} far_copy_style;

/* A span may overlap itself, but spans move in no set order. On return the stores are ordered like
 * any others. */
void far_copy_spans(const far_span *spans, size_t count, far_copy_style style);

/* The instructions that stream on this processor, such as "AVX2". */
const char *far_copy_instructions(void);

#endif

/* An origin is where a subscriber's bytes come from in the end: the publishers, or a checkpoint. It
 * keeps their catalog and the plan, for as long as the layouts stay the same. */
#ifndef FAR_WEIGHTS_ORIGIN_H
#define FAR_WEIGHTS_ORIGIN_H

#include "weights/pull.h"

/* Zero is no origin. */
typedef struct far_origin {
    far_catalog catalog;
    uint64_t generation; /* the directory's number for the layouts, or 0 */
    far_plan plan;
    bool plan_is_partial; /* it was made after a source had failed */
    uint64_t plans;
    uint64_t plan_time;
    uint64_t catalog_time; /* which counts towards the next plan's */

    /* Of one version. Each array has an element for each of the catalog's sources. */
    far_source *sources;
    bool *failed;

    /* The directory's documents. */
    far_transfer *fetch;
    uint64_t fetched_generation;
    far_bytes layouts; /* while they are fetched */
    far_bytes exports;
} far_origin;

/* Starts reading the documents that an offer names, from its generation on. */
far_status far_origin_fetch(far_origin *origin, far_member *member, far_reader *offer);

/* Gives FAR_PENDING until the documents have come, and then how the read went. */
far_status far_origin_test(far_origin *origin);

/* Makes the catalog and the sources from the documents. */
far_status far_origin_read(far_origin *origin, const uint8_t *key);

/* Takes over the catalog of a checkpoint, whose files have these ids. */
far_status far_origin_adopt(far_origin *origin, far_catalog *catalog, const uint64_t *ids);

/* Makes sure that there is a plan for the pieces from `first` on, without the failed sources. */
far_status far_origin_plan(far_origin *origin, const far_slicing *slicing, size_t first);

void far_origin_fail(far_origin *origin, uint32_t source);

/* Frees what belongs to one version. */
void far_origin_end_version(far_origin *origin);
void far_origin_close(far_origin *origin);

#endif

/* An origin is where a subscriber's bytes come from in the end: the publishers, or a checkpoint. It
 * keeps their catalog and the plan, for as long as the layouts stay the same. */
#ifndef FAR_WEIGHTS_ORIGIN_H
#define FAR_WEIGHTS_ORIGIN_H

#include "weights/checkpoint.h"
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

    far_source *sources; /* of one version; one for each of the catalog's */

    /* The directory's documents. */
    far_transfer *fetch;
    uint64_t fetched_generation;
    far_bytes layouts; /* while they are fetched */
    far_bytes exports;
} far_origin;

/* Posts `fetch`, which reads the documents that an offer names, from its generation on. */
far_status far_origin_fetch(far_origin *origin, far_member *member, far_reader *offer);

/* Makes the catalog and the sources from the documents, once `fetch` is done. */
far_status far_origin_read(far_origin *origin, const uint8_t *key);

/* Takes over the catalog of a checkpoint, whose files become the sources. */
far_status far_origin_adopt(far_origin *origin, far_checkpoint *checkpoint);

/* Makes sure that there is a plan for the pieces from `first` on, without the failed sources. */
far_status far_origin_plan(far_origin *origin, const far_slicing *slicing, size_t first);

void far_origin_fail(far_origin *origin, uint32_t source);

/* Frees what belongs to one version. */
void far_origin_end_version(far_origin *origin);
void far_origin_close(far_origin *origin);

#endif

/* The memory that the two ends of a connection share. The initiator makes it.
 *
 * A request takes a few neighbouring units of the arena, and is known by the first. Its number goes
 * through `urgent` or `bulk` and comes back through `answers`, also if it was recalled. Only then
 * are its units free, so no queue can overflow. Neither end trusts what the other has written. */
#ifndef FAR_LOCAL_LANE_H
#define FAR_LOCAL_LANE_H

#include "core/aperture.h"

#define FAR_LANE_UNIT (16 * FAR_KIB)
#define FAR_LANE_MOST_UNITS 512
#define FAR_LANE_MOST_MESSAGE FAR_MIB /* a longer one is attached to a message on the socket */

/* One end's threads put, with no lock, and the other's take in that order under their end's lock.
 * The cell of the nth put holds the low 16 bits of n over the request's number. */
typedef struct far_lane_queue {
    _Alignas(FAR_CACHE_LINE) _Atomic uint32_t cells[FAR_LANE_MOST_UNITS];
} far_lane_queue;

/* Whoever puts then loads `attended`, and the last to stop attending then looks at the queues. */
typedef struct far_bell {
    _Alignas(FAR_CACHE_LINE) _Atomic uint32_t attended;
    _Atomic uint32_t rung; /* a bell is on its way */
} far_bell;

typedef struct far_lane {
    /* The owner's, though an initiator that gives the connection up sets `closed` too. */
    _Alignas(FAR_CACHE_LINE) _Atomic uint32_t closed; /* the status that ended the connection */
    _Atomic uint32_t cma_denial;                      /* a far_denial: why it cannot pull */
    _Atomic uint32_t spool_files;                     /* that it has opened */

    far_bell owner;
    far_bell initiator;
    far_bell spool; /* for the owner's loop, so never attended */
    far_lane_queue urgent;
    far_lane_queue bulk;
    far_lane_queue answers;
    far_access_count accesses[FAR_WORKERS]; /* through the initiator's apertures */
    _Alignas(4096) uint8_t arena[];
} far_lane;

typedef enum far_request_state {
    FAR_REQUEST_POSTED = 1, /* whichever end moves it on from here decides whether it is served */
    FAR_REQUEST_CLAIMED,
    FAR_REQUEST_RECALLED,
} far_request_state;

/* What a request asks for. Its body holds, in this order: the segments; the keys of the owner's
 * regions; for a pull, the views of the initiator's regions; and on `ring`, or in a notification or
 * a call, the payload; and room for a call's reply. */
typedef struct far_errand {
    uint8_t kind; /* far_chunk_kind */
    uint8_t path;
    uint16_t flags; /* far_chunk_flags */
    uint16_t keys;
    uint16_t views;
    uint32_t segments;
    uint32_t payload;
    uint32_t reply;
    uint32_t processor; /* that the initiator was on; only a hint */
    uint64_t transfer;
    uint64_t number;
    uint64_t floor;
} far_errand;

/* Among an errand's flags. */
enum {
    FAR_ERRAND_RELAYED =
        1 << 15,                /* the other end of the payload is a GPU, which needs no threads */
    FAR_ERRAND_PICKS = 1 << 13, /* in place of the segments: far_picks, then all indices */
};

typedef struct far_request {
    _Atomic uint32_t state;
    _Atomic uint32_t status; /* after an error, the body begins with its text */
    far_errand errand;
    _Alignas(FAR_CACHE_LINE) uint8_t body[];
} far_request;

/* As a request's status: the path is denied after all, and the initiator should pick another. */
#define FAR_REQUEST_DENIED FAR_ERR_NO_PATH

/* Offsets in a request's body. */
typedef struct far_layout {
    uint64_t keys;
    uint64_t views;
    uint64_t payload;
    uint64_t end;
} far_layout;

static inline far_layout far_layout_of(const far_errand *errand)
{
    far_layout layout;
    layout.keys = (uint64_t)errand->segments * sizeof(far_segment);
    layout.views = layout.keys + errand->keys * sizeof(uint64_t);
    layout.payload = layout.views + errand->views * sizeof(far_region_view);
    if (errand->payload > FAR_CACHE_LINE)
        layout.payload = far_round_up(layout.payload, FAR_CACHE_LINE);
    layout.end = layout.payload + errand->payload + errand->reply;
    return layout;
}

static inline uint64_t far_lane_bytes(uint64_t units)
{
    return sizeof(far_lane) + units * FAR_LANE_UNIT;
}

static inline far_request *far_lane_request(far_lane *lane, uint32_t number)
{
    return (far_request *)(void *)(lane->arena + number * FAR_LANE_UNIT);
}

/* `*put` and `taken` are each end's own counts. */
static inline void far_lane_put(far_lane_queue *queue, _Atomic uint32_t *put, uint32_t number)
{
    uint32_t before = atomic_fetch_add_explicit(put, 1, memory_order_relaxed);
    atomic_store(&queue->cells[before % FAR_LANE_MOST_UNITS], (before + 1) << 16 | number);
}

static inline bool far_lane_has_more(const far_lane_queue *queue, uint32_t taken)
{
    return atomic_load(&queue->cells[taken % FAR_LANE_MOST_UNITS]) >> 16 == (uint16_t)(taken + 1);
}

static inline uint32_t far_lane_peek(const far_lane_queue *queue, uint32_t taken)
{
    return (uint16_t)atomic_load_explicit(&queue->cells[taken % FAR_LANE_MOST_UNITS],
                                          memory_order_relaxed);
}

#endif

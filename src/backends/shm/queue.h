/* The shared queue: the memory that the two endpoints of a connection share. The initiator creates
 * it.
 *
 * A request takes a few neighbouring units of the arena, and its number is that of its first unit.
 * The number goes to the owner through `urgent` or `bulk`, and comes back through `answers`, even
 * if the request was cancelled. Only then are its units free, so no FIFO can overflow. Neither
 * endpoint trusts what the other has written. */
#ifndef FAR_SHM_QUEUE_H
#define FAR_SHM_QUEUE_H

#include <farcopy/backend/mapped_window.h>

#define FAR_SHM_QUEUE_UNIT (16 * FAR_KIB)
#define FAR_SHM_QUEUE_MAX_UNITS 512
/* A longer notification is attached to a message on the socket. */
#define FAR_SHM_QUEUE_MAX_MESSAGE FAR_MIB

/* A FIFO of request numbers. The threads of one endpoint put without a lock, and those of the other
 * take in the same order under their endpoint's lock. The cell of the nth put holds the low 16 bits
 * of n above the request's number. */
typedef struct far_shm_fifo {
    _Alignas(FAR_CACHE_LINE) _Atomic uint32_t cells[FAR_SHM_QUEUE_MAX_UNITS];
} far_shm_fifo;

/* A producer loads `pollers` after each put, and the last consumer to stop polling checks the FIFOs
 * afterwards, so no wake-up is lost. */
typedef struct far_shm_doorbell {
    _Alignas(FAR_CACHE_LINE) _Atomic uint32_t pollers;
    _Atomic uint32_t rung;   /* a doorbell message is on its way */
    _Atomic uint32_t leased; /* the owner's alone: see waiter.c */
} far_shm_doorbell;

typedef struct far_shm_queue {
    /* The owner writes these fields, but an initiator that gives up the connection also sets
     * `closed`. */
    _Alignas(FAR_CACHE_LINE) _Atomic uint32_t closed; /* the status that ended the connection */
    /* A far_denial that says why the owner cannot pull on `cma`. */
    _Atomic uint32_t cma_denial;
    /* The number of spool files that the owner has opened. */
    _Atomic uint32_t spool_files;

    far_shm_doorbell owner;
    far_shm_doorbell initiator;
    /* The owner's loop reads the spool, so this doorbell never has pollers. */
    far_shm_doorbell spool;
    far_shm_fifo urgent;
    far_shm_fifo bulk;
    far_shm_fifo answers;
    /* Counts the accesses in progress through the initiator's mapped windows. */
    far_access_count accesses[FAR_ACCESS_COUNTS];
    /* The initiator counts the bytes that it has read and written here, because the owner takes no
     * part in most reads. They serve the owner's metrics alone. */
    _Alignas(FAR_CACHE_LINE) _Atomic uint64_t bytes_moved[2];
    _Alignas(4096) uint8_t arena[];
} far_shm_queue;

typedef enum far_shm_request_state {
    /* The endpoint that first changes this state decides whether the request is served. */
    FAR_REQUEST_POSTED = 1,
    FAR_REQUEST_CLAIMED,
    FAR_REQUEST_CANCELLED,
} far_shm_request_state;

/* Says what a request asks for. The request's body holds, in this order: the segments; the keys of
 * the owner's regions; for a pull, the views of the initiator's regions; on `ring`, or in a
 * notification or a call, the payload; and room for a call's reply. */
typedef struct far_shm_request_header {
    uint8_t kind; /* far_chunk_kind */
    uint8_t path;
    uint16_t flags; /* far_chunk_flags */
    uint16_t keys;
    uint16_t views;
    uint32_t segments;
    uint32_t payload;
    uint32_t reply;
    /* The processor that the initiator ran on. It is only a hint. */
    uint32_t processor;
    uint64_t transfer;
    uint64_t number;
    uint64_t floor;
} far_shm_request_header;

/* A header's `flags` may hold these bits besides those of far_chunk_flags. */
enum {
    /* A GPU copies the payload at one endpoint or both, and needs no copy threads for that. */
    FAR_HEADER_RELAYED = 1 << 15,
    /* In place of the segments, the body holds a far_picks and then all indices. */
    FAR_HEADER_PICKS = 1 << 13,
};

typedef struct far_shm_request {
    _Atomic uint32_t state;
    /* After an error, the body begins with the error's text. */
    _Atomic uint32_t status;
    far_shm_request_header header;
    _Alignas(FAR_CACHE_LINE) uint8_t body[];
} far_shm_request;

/* As a request's status, this says that the path has turned out to be denied, and that the
 * initiator should choose another. */
#define FAR_REQUEST_DENIED FAR_ERR_NO_PATH

/* Offsets in a request's body. */
typedef struct far_shm_layout {
    uint64_t keys;
    uint64_t views;
    uint64_t payload;
    uint64_t end;
} far_shm_layout;

static inline far_shm_layout far_shm_layout_of(const far_shm_request_header *header)
{
    far_shm_layout layout;
    layout.keys = (uint64_t)header->segments * sizeof(far_segment);
    layout.views = layout.keys + header->keys * sizeof(uint64_t);
    layout.payload = layout.views + header->views * sizeof(far_region_view);
    if (header->payload > FAR_CACHE_LINE)
        layout.payload = far_round_up(layout.payload, FAR_CACHE_LINE);
    layout.end = layout.payload + header->payload + header->reply;
    return layout;
}

static inline uint64_t far_shm_queue_bytes(uint64_t units)
{
    return sizeof(far_shm_queue) + units * FAR_SHM_QUEUE_UNIT;
}

static inline far_shm_request *far_shm_queue_request(far_shm_queue *queue, uint32_t number)
{
    return (far_shm_request *)(void *)(queue->arena + number * FAR_SHM_QUEUE_UNIT);
}

/* Begins to take a cache line from the other endpoint's processor. GCC's built-in would ask for a
 * shared copy on x86, and the store that follows would then wait a second time. */
static inline void far_shm_prefetch_to_write(const void *line)
{
#ifdef __x86_64__
    __asm__("prefetchw %0" : : "m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
}

/* A small call costs little but the trips of cache lines, so these two travel together. */
static inline void far_shm_request_prefetch(const far_shm_request *request)
{
    far_shm_prefetch_to_write(request);
    far_shm_prefetch_to_write(request->body);
}

/* `*put` and `taken` are counters that the producer and the consumer keep in private memory. */
static inline void far_shm_fifo_put(far_shm_fifo *fifo, _Atomic uint32_t *put, uint32_t number)
{
    uint32_t before = atomic_fetch_add_explicit(put, 1, memory_order_relaxed);
    atomic_store(&fifo->cells[before % FAR_SHM_QUEUE_MAX_UNITS], (before + 1) << 16 | number);
}

static inline bool far_shm_fifo_has_more(const far_shm_fifo *fifo, uint32_t taken)
{
    return atomic_load(&fifo->cells[taken % FAR_SHM_QUEUE_MAX_UNITS]) >> 16 ==
           (uint16_t)(taken + 1);
}

static inline uint32_t far_shm_fifo_peek(const far_shm_fifo *fifo, uint32_t taken)
{
    return (uint16_t)atomic_load_explicit(&fifo->cells[taken % FAR_SHM_QUEUE_MAX_UNITS],
                                          memory_order_relaxed);
}

#endif

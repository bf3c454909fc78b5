/* What pins.c, ahead.c, room.c and owner/grants.c share behind pins.h. The lock of far_rdma_pins
 * guards all fields of these structs, except where pins.h says otherwise. */
#ifndef FAR_RDMA_PIN_STATE_H
#define FAR_RDMA_PIN_STATE_H

#include "backends/rdma/pins.h"

struct record {
    far_rdma_pin_table table;
    far_region *region;
    struct pin *pins;     /* those of the table, as a list */
    far_dlist node;       /* in `records` or `spares` */
    far_dlist unplanned;  /* until it has been considered for pinning ahead */
    far_dlist remappable; /* from the first pin of such memory on */
};

struct pin {
    _Alignas(FAR_CACHE_LINE) far_rdma_pin open;
    struct pin *next;
    struct record *record;
    far_rdma_domain *domain;
    far_rdma_export *export;
    far_registration *cached;
    uint64_t granted; /* the serial number of an export that a peer may reach, or 0 */
    bool needed;      /* a peer has not just prefetched that export's key */

    /* The work to be done. One thread at a time is busy with a pin, and drops the lock meanwhile.
     */
    far_dlist node;
    far_rdma_urgency urgency;
    bool busy;
    bool outdated;
    bool wanted;
    bool export_wanted;
    bool ahead;
    uint64_t since; /* of the latest request */

    far_status failure;
    uint64_t failed_at;
    char *cause;
};

struct far_rdma_pins {
    far_rdma *rdma;
    far_mutex lock;
    _Atomic uint32_t turns; /* grows whenever a thread ceases to be busy */
    far_dlist records;
    far_dlist spares;
    far_dlist waiters;

    far_dlist unplanned; /* regions since the last call of far_rdma_pin_ahead */
    far_dlist to_plan;
    far_task planner;
    bool planning;
    size_t ahead; /* pins with that flag */

    far_dlist remappable;
    far_task remap_check;
};

static inline const far_region_view *far_rdma_pin_view(const struct pin *pin)
{
    return far_region_view_of(pin->record->region);
}

static inline far_status far_rdma_pin_failure(const struct pin *pin)
{
    return far_fail(pin->failure, "%s", pin->cause ? pin->cause : "cannot pin a region");
}

/* These calls need the lock. Wanting gives FAR_PENDING, or the error of a failure that stands. */
far_status far_rdma_pin_need(far_rdma_domain *domain, far_region *region, struct pin **found);
far_status far_rdma_pin_want(struct pin *pin, bool export, uint64_t since);
void far_rdma_pin_enqueue(struct pin *pin, far_rdma_urgency urgency);
void far_rdma_pin_outdate(struct pin *pin);
const far_rdma_export *far_rdma_pin_export(struct pin *pin); /* null unless it is current */
void far_rdma_pins_announce(struct far_rdma_pins *pins);     /* that a turn has ended */

/* These two drop the lock for a while. Unpinning keeps the record from being closed meanwhile. */
void far_rdma_pins_await(struct far_rdma_pins *pins, uint64_t until);
void far_rdma_unpin(struct far_rdma_pins *pins, struct pin *pin);

#endif

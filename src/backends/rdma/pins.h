/* A pin is what one of the agent's regions has registered with one port.
 *
 * A region that peers use, or that is pinned ahead, has an export, which serves all peers and the
 * agent's own transfers too. A region that only the agent uses mostly has a registration from the
 * cache, which may be wider and may outlive the region. A region inside a wider one uses that one's
 * pin for the agent's own transfers, unless it may be remapped. No call here waits for a card,
 * except where it says so. */
#ifndef FAR_RDMA_PINS_H
#define FAR_RDMA_PINS_H

#include "backends/rdma/registration.h"

/* The part of a pin that each chunk uses. Its fields hold still for whoever is inside the gate,
 * which is closed while nothing is registered. A pin lasts as long as the backend, and serves a
 * later region once its own is gone. */
typedef struct far_rdma_pin {
    far_gate gate;
    const far_region *region;
    const far_rdma_memory *pieces;
    uint64_t offset; /* of the region's first byte in the first piece */
    uint64_t stamp;  /* of remappable GPU memory, or 0 */
} far_rdma_pin;

/* The backend's context of a region begins with this. It too lasts as long as the backend. */
typedef struct far_rdma_pin_table {
    far_rdma_pin *_Atomic by_port[FAR_RDMA_PORTS];
} far_rdma_pin_table;

/* Enters the gate of the region's pin, or returns null. The region itself need not be entered,
 * since deregistering it waits for the gate. */
static inline far_rdma_pin *far_rdma_pin_enter(const far_rdma_domain *domain, far_region *region)
{
    far_rdma_pin_table *table =
        __atomic_load_n(far_region_context(region, domain->rdma->index), __ATOMIC_ACQUIRE);
    far_rdma_pin *pin =
        table ? atomic_load_explicit(&table->by_port[domain->index], memory_order_acquire) : NULL;
    if (!pin || !far_gate_enter(&pin->gate))
        return NULL;
    if (pin->region == region)
        return pin;
    far_gate_leave(&pin->gate);
    return NULL;
}

/* Its task is deferred on the loop when a pin has been made, or has failed. */
typedef struct far_rdma_waiter {
    far_dlist node;
    far_task task;
} far_rdma_waiter;

/* Has a region pinned that the caller has entered. Gives FAR_PENDING and later wakes the waiter,
 * which is then to try far_rdma_pin_enter again; or gives the error of a try that has failed since
 * the time `since`. FAR_ERR_UNSUPPORTED means that the card cannot reach the memory at present. */
far_status far_rdma_pin_request(far_rdma_domain *domain, far_region *region, uint64_t since,
                                far_rdma_waiter *waiter);
void far_rdma_waiter_cancel(far_rdma *rdma, far_rdma_waiter *waiter);

/* Returns whether an entered pin still has the pages that are mapped at its region. If it has not,
 * the pin is closed and will be made again on request. */
bool far_rdma_pin_is_current(far_rdma_pin *pin);

/* Works like far_rdma_pin_request for a peer, without a waiter. With FAR_OK it has written the
 * export's part of a reply to FAR_RDMA_KEYS. */
far_status far_rdma_pin_grant(far_rdma_domain *domain, far_region *region, uint64_t since,
                              far_writer *reply);

/* Does the same only for a region that has an export already, and returns whether it has. */
bool far_rdma_pin_offer(far_rdma_domain *domain, far_region *region, far_writer *reply);

/* Returns whether the export with this serial number still has the entered region's pages. */
bool far_rdma_pin_has_export(far_rdma_domain *domain, far_region *region, uint64_t serial);

/* Ends the port's exports that peers have had keys to, and waits for that. */
void far_rdma_pins_withdraw(far_rdma_domain *domain);

/* Enters and returns a wider region whose pin can serve an entered one, or returns null. */
far_region *far_rdma_enter_wider(far_region *region);

/* Has the large regions that exist by now pinned on their nearest ports. */
void far_rdma_pin_ahead(far_rdma *rdma);

far_status far_rdma_pins_open(far_rdma *rdma);
void far_rdma_pins_close(far_rdma *rdma);

#endif

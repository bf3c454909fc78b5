#include "backends/rdma/room.h"

#include "backends/rdma/pin_state.h"

#define CONNECTION_BYTES (4 * FAR_MIB) /* more than the queues of one connection lock */

/* `only` is null for all ports. Returns the bytes that were unpinned. */
static uint64_t evict(struct far_rdma_pins *pins, const far_rdma_domain *only, bool granted,
                      uint64_t bytes, uint64_t since)
{
    uint64_t freed = 0;
    for (far_dlist *node = pins->records.next; node != &pins->records && freed < bytes;
         node = node->next)
        for (struct pin *pin = FAR_CONTAINER(node, struct record, node)->pins; pin;
             pin = pin->next) {
            uint32_t idle = 0;
            if (pin->busy || pin->needed || (pin->granted && !granted) || pin->since >= since ||
                (only && pin->domain != only) ||
                !atomic_compare_exchange_strong(&pin->open.gate, &idle, FAR_GATE_CLOSED))
                continue;
            freed += far_rdma_pin_view(pin)->length;
            far_rdma_unpin(pins, pin);
        }
    return freed;
}

/* Prefetched keys go last. A peer that uses one is refused by the card, and then asks for it as a
 * key that it needs, so no region is taken from that peer twice. */
bool far_rdma_pins_evict(far_rdma_domain *domain, far_status failure, uint64_t bytes,
                         uint64_t since)
{
    if (!far_rdma_lacks_room(failure))
        return false;
    struct far_rdma_pins *pins = domain->rdma->pins;
    far_error kept;
    far_error_keep(&kept, failure);
    const far_rdma_domain *only = failure == FAR_ERR_LIMIT ? NULL : domain;
    far_lock(&pins->lock);
    uint64_t freed = evict(pins, only, false, bytes, since);
    if (freed < bytes)
        freed += evict(pins, only, true, bytes - freed, since);
    far_unlock(&pins->lock);
    bool made =
        far_cache_make_room(bytes, false) || freed; /* the cache keeps what a pin releases */
    (void)far_error_raise(&kept);
    return made;
}

far_status far_rdma_buffer_register(far_rdma_domain *domain, const far_rdma_range *range,
                                    far_rdma_memory *memory)
{
    far_status status;
    do
        status = far_rdma_register(domain, range, memory);
    while (far_rdma_pins_evict(domain, status, range->length, far_now()));
    return status;
}

/* A card that is out of queue pairs fails in the same way, so room is made only once. */
far_status far_rdma_connection_make(far_rdma_domain *domain, const far_rdma_shape *shape,
                                    const far_reader *theirs, far_writer *ours,
                                    far_rdma_connection **connection)
{
    const far_rdma_provider *provider = domain->rdma->provider;
    const far_writer unwritten = *ours;
    far_status status = provider->create(domain->port, shape, theirs, ours, connection);
    if (!far_rdma_pins_evict(domain, status, CONNECTION_BYTES, far_now()))
        return status;
    if (*connection)
        (void)provider->destroy(*connection, true); /* the peer has not heard of it */
    *connection = NULL;
    *ours = unwritten;
    return provider->create(domain->port, shape, theirs, ours, connection);
}

/* Gives peers the keys of regions' exports, and takes them back. */
#include "backends/rdma/pin_state.h"

/* Returns null if the record is null, or has no pin on this port. */
static struct pin *pin_on(const far_rdma_domain *domain, const struct record *record)
{
    return record ? (struct pin *)record->table.by_port[domain->index] : NULL;
}

static void write_key(struct pin *pin, far_writer *reply)
{
    const far_rdma_export *export = pin->export;
    pin->granted = export->serial;
    far_write_number(reply, FAR_OK, 1);
    far_write_number(reply, export->serial, 8);
    far_rdma_place_write(reply, export->flush);
    far_write_number(reply, export->count, 2);
    for (size_t i = 0; i < export->count; i++)
        far_rdma_place_write(reply, export->pieces[i].remote);
}

bool far_rdma_pin_offer(far_rdma_domain *domain, far_region *region, far_writer *reply)
{
    far_lock(&domain->rdma->pins->lock);
    struct pin *pin = pin_on(domain, *far_region_context(region, domain->rdma->index));
    bool exported = pin && far_rdma_pin_export(pin);
    if (exported)
        write_key(pin, reply);
    far_unlock(&domain->rdma->pins->lock);
    return exported;
}

far_status far_rdma_pin_grant(far_rdma_domain *domain, far_region *region, uint64_t since,
                              far_writer *reply)
{
    const far_region_view *view = far_region_view_of(region);
    struct pin *pin;
    far_lock(&domain->rdma->pins->lock);
    far_status status = far_rdma_pin_need(domain, region, &pin);
    const far_rdma_export *export = status == FAR_OK ? far_rdma_pin_export(pin) : NULL;
    if (export) {
        write_key(pin, reply);
        pin->needed = true;
    } else if (status == FAR_OK) {
        status = far_rdma_is_remappable(view) && !far_gpu_stamp(view->address, view->length)
                     ? far_gpu_explain_unmapped(view->address)
                     : far_rdma_pin_want(pin, true, since);
    }
    far_unlock(&domain->rdma->pins->lock);
    return status;
}

bool far_rdma_pin_has_export(far_rdma_domain *domain, far_region *region, uint64_t serial)
{
    far_lock(&domain->rdma->pins->lock);
    struct pin *pin = pin_on(domain, *far_region_context(region, domain->rdma->index));
    const far_rdma_export *export = pin ? far_rdma_pin_export(pin) : NULL;
    bool same = export && export->serial == serial;
    far_unlock(&domain->rdma->pins->lock);
    return same;
}

/* Returns whether a peer may still reach one of the port's exports up to this serial number. */
static bool has_granted(far_rdma_domain *domain, uint64_t last_serial)
{
    FAR_DLIST_EACH (node, &domain->rdma->pins->records) {
        const struct pin *pin = pin_on(domain, FAR_CONTAINER(node, struct record, node));
        if (pin && pin->granted && pin->granted <= last_serial)
            return true;
    }
    return false;
}

void far_rdma_pins_withdraw(far_rdma_domain *domain)
{
    struct far_rdma_pins *pins = domain->rdma->pins;
    uint64_t last_serial = atomic_load(&domain->rdma->exports);
    far_lock(&pins->lock);
    FAR_DLIST_EACH (node, &pins->records) {
        struct pin *pin = pin_on(domain, FAR_CONTAINER(node, struct record, node));
        if (pin && pin->granted && pin->export)
            far_rdma_pin_outdate(pin);
    }
    while (has_granted(domain, last_serial))
        far_rdma_pins_await(pins, FAR_FOREVER);
    far_unlock(&pins->lock);
}

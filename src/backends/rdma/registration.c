#include "backends/rdma/registration.h"

#include <farcopy/backend/gpu.h>

#include <linux/capability.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

/* One byte of a GPU's memory that holds nothing, and that every peer may read. */
struct far_rdma_gpu_sink {
    struct far_rdma_gpu_sink *next;
    far_rdma_range range;
    far_rdma_memory memory;
};

far_status far_rdma_status_of_enomem(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2] = {0};
    struct rlimit limit;
    bool exempt = syscall(SYS_capget, &header, sets) == 0 && sets[0].effective >> CAP_IPC_LOCK & 1;
    bool limited = getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
    return limited && !exempt ? FAR_ERR_LIMIT : FAR_ERR_NO_MEMORY;
}

static far_status try_to_register(far_rdma_domain *domain, const far_rdma_range *range,
                                  far_rdma_memory *memory)
{
    const far_rdma_address *port = &domain->port->address;
    if (far_rdma_piece_count(range->length, port->piece_bits) > 1)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s registers at most %" PRIu64 " bytes at a time",
                        port->name, UINT64_C(1) << port->piece_bits);
    if (range->device >= 0)
        far_gpu_expose(range->device, range->address);
    const far_rdma_provider *provider = domain->rdma->provider;
    far_error outcome;
    do
        far_error_keep(&outcome, provider->register_memory(domain->port, range, memory));
    while (far_rdma_lacks_room(outcome.status) && far_cache_make_room(range->length, true));
    return far_error_raise(&outcome);
}

far_status far_rdma_register(far_rdma_domain *domain, const far_rdma_range *range,
                             far_rdma_memory *memory)
{
    far_status status = try_to_register(domain, range, memory);
    return status == FAR_ERR_LIMIT ? far_cache_explain_limit(range->length) : status;
}

void far_rdma_deregister(far_rdma_domain *domain, far_rdma_memory *memory)
{
    if (memory->handle)
        domain->rdma->provider->deregister(domain->port, memory);
    *memory = (far_rdma_memory){0};
}

/* ---- For the cache ---- */

/* A card keeps freed GPU memory from being used again, by dma-buf and by peer memory alike. */
static far_status pin(far_registrar *registrar, far_registration *registration)
{
    far_rdma_range range = {registration->address, registration->length, registration->device,
                            registration->writable ? FAR_RDMA_LOCAL_WRITE : 0};
    far_rdma_memory *memory = calloc(1, sizeof *memory);
    if (!memory)
        return FAR_FAIL_MEMORY("a registration");
    far_status status =
        try_to_register(FAR_CONTAINER(registrar, far_rdma_domain, registrar), &range, memory);
    registration->holds_memory = registration->device >= 0;
    if (status == FAR_OK)
        registration->handle = memory;
    else
        free(memory);
    return status;
}

static void unpin(far_registrar *registrar, const far_registration *registration)
{
    far_rdma_deregister(FAR_CONTAINER(registrar, far_rdma_domain, registrar), registration->handle);
    free(registration->handle);
}

/* ---- Exports ---- */

static far_status add_gpu_sink(far_rdma_domain *domain, int device)
{
    struct far_rdma_gpu_sink *sink = calloc(1, sizeof *sink);
    if (!sink)
        return FAR_FAIL_MEMORY("a registration");
    sink->range = (far_rdma_range){0, 1, device, FAR_RDMA_REMOTE_READ};
    far_status status = far_gpu_buffer_create(device, sink->range.length, &sink->range.address);
    if (status == FAR_OK)
        status = far_rdma_register(domain, &sink->range, &sink->memory);
    if (status != FAR_OK) {
        far_gpu_buffer_destroy(device, sink->range.address, sink->range.length);
        free(sink);
        return status;
    }
    sink->next = domain->gpu_sinks;
    domain->gpu_sinks = sink;
    return FAR_OK;
}

static far_status find_gpu_sink(far_rdma_domain *domain, int device, far_rdma_place *place)
{
    far_lock(&domain->gpu_sink_lock);
    const struct far_rdma_gpu_sink *sink = domain->gpu_sinks;
    while (sink && sink->range.device != device)
        sink = sink->next;
    far_status status = sink ? FAR_OK : add_gpu_sink(domain, device);
    if (status == FAR_OK)
        *place = (sink ? sink : domain->gpu_sinks)->memory.remote;
    far_unlock(&domain->gpu_sink_lock);
    return status;
}

static unsigned access_to(const far_region_view *region)
{
    unsigned access = region->flags & FAR_REGION_NO_REMOTE_READ ? 0 : FAR_RDMA_REMOTE_READ;
    if (region->flags & FAR_REGION_READ_ONLY)
        return access;
    access |= FAR_RDMA_LOCAL_WRITE;
    return region->flags & FAR_REGION_NO_REMOTE_WRITE ? access : access | FAR_RDMA_REMOTE_WRITE;
}

/* Only a read from the same device is sure to wait for the writes before it. */
static far_status fill_export(far_rdma_domain *domain, const far_region_view *region,
                              far_rdma_export *export)
{
    unsigned bits = domain->port->address.piece_bits;
    unsigned access = access_to(region);
    for (size_t i = 0; i < export->count; i++) {
        uint64_t offset = (uint64_t)i << bits;
        far_rdma_range range = {region->address + offset,
                                far_min(region->length - offset, UINT64_C(1) << bits),
                                region->device, access};
        FAR_TRY(far_rdma_register(domain, &range, &export->pieces[i]));
    }
    export->flush = domain->sink.remote;
    if (region->kind != FAR_KIND_GPU || !(access & FAR_RDMA_REMOTE_WRITE))
        return FAR_OK;
    export->flush = export->pieces[0].remote;
    return access & FAR_RDMA_REMOTE_READ ? FAR_OK
                                         : find_gpu_sink(domain, region->device, &export->flush);
}

far_status far_rdma_export_create(far_rdma_domain *domain, const far_region_view *region,
                                  far_rdma_export **made)
{
    const far_rdma_address *port = &domain->port->address;
    uint64_t count = far_rdma_piece_count(region->length, port->piece_bits);
    if (count > FAR_RDMA_MOST_PIECES)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s takes regions of up to %" PRIu64 " bytes",
                        port->name, (uint64_t)FAR_RDMA_MOST_PIECES << port->piece_bits);
    far_rdma_export *export = calloc(1, sizeof *export + count * sizeof *export->pieces);
    if (!export)
        return FAR_FAIL_MEMORY("a registration");
    export->serial = atomic_fetch_add(&domain->rdma->exports, 1) + 1;
    export->count = count;
    far_status status = fill_export(domain, region, export);
    if (status == FAR_OK)
        *made = export;
    else
        far_rdma_export_destroy(domain, export);
    return status;
}

void far_rdma_export_destroy(far_rdma_domain *domain, far_rdma_export *export)
{
    for (size_t i = 0; export && i < export->count; i++)
        far_rdma_deregister(domain, &export->pieces[i]);
    free(export);
}

/* ---- A domain's own ---- */

far_status far_rdma_registrations_open(far_rdma_domain *domain)
{
    domain->registrar = (far_registrar){.kind = FAR_CACHE_VERBS, .pin = pin, .unpin = unpin};
    if (!(domain->bytes = calloc(3, FAR_RDMA_SINK_BYTES)))
        return FAR_FAIL_MEMORY("a port");
    far_rdma_range sink = {(uintptr_t)domain->bytes, FAR_RDMA_SINK_BYTES, -1,
                           FAR_RDMA_LOCAL_WRITE | FAR_RDMA_REMOTE_READ | FAR_RDMA_REMOTE_WRITE};
    far_rdma_range scratch = {sink.address + sink.length, 2 * sink.length, -1,
                              FAR_RDMA_LOCAL_WRITE};
    FAR_TRY(far_rdma_register(domain, &sink, &domain->sink));
    return far_rdma_register(domain, &scratch, &domain->scratch);
}

void far_rdma_registrations_close(far_rdma_domain *domain)
{
    far_cache_close(&domain->registrar);
    for (struct far_rdma_gpu_sink *sink; (sink = domain->gpu_sinks); free(sink)) {
        domain->gpu_sinks = sink->next;
        far_rdma_deregister(domain, &sink->memory);
        far_gpu_buffer_destroy(sink->range.device, sink->range.address, sink->range.length);
    }
    far_rdma_deregister(domain, &domain->sink);
    far_rdma_deregister(domain, &domain->scratch);
    free(domain->bytes);
}

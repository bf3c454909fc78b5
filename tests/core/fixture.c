#include "fixture.h"

#include <sys/mman.h>

buffer *fixture_buffer(const char *name, uint64_t length)
{
    buffer *memory = buffer_create(node_start(NULL, name, NULL), &host_medium, length);
    buffer_open(memory, 0);
    return memory;
}

struct reservation {
    void *address;
    uint64_t length;
    far_region *region;
};

static void unreserve(void *argument)
{
    const struct reservation *space = argument;
    check_ok(far_region_deregister(space->region));
    check(munmap(space->address, space->length) == 0);
}

uint64_t fixture_reserve(node *owner, uint64_t length)
{
    struct reservation *space = test_memory(1, sizeof *space);
    space->length = length;
    space->address = mmap(NULL, length, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (space->address == MAP_FAILED)
        skip_because("this system does not let a process reserve that much address space");
    check_ok(far_region_register(owner->agent, space->address, length, NULL, &space->region));
    test_defer(unreserve, space);
    return (uintptr_t)space->address;
}

static void release_list(void *list)
{
    check_ok(far_list_release(list));
}

far_list *fixture_list(node *user, far_peer *peer, const buffer *memory, uint64_t offset,
                       uint64_t length, uint64_t count)
{
    far_run run = {memory->place.address + offset, length, 0, length, count};
    far_list *list;
    check_ok(far_list_create_runs(user->agent, peer, FAR_KIND_MEMORY, &run, 1, &list));
    test_defer(release_list, list);
    return list;
}

far_list_info fixture_describe(const far_list *list)
{
    far_list_info info = FAR_INIT(info);
    check_ok(far_list_describe(list, &info));
    return info;
}

far_status fixture_finish(far_transfer *transfer)
{
    far_status status = far_transfer_post(transfer);
    if (status == FAR_OK)
        status = far_transfer_wait(transfer, PATIENCE);
    check(status != FAR_PENDING);
    check_ok(far_transfer_release(transfer));
    return status;
}

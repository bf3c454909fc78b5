#include "cache/gdrcopy_standin.h"

#include "gpu/standin/standin.h"

#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

enum { GPU_PAGE = 65536 };

typedef struct pin {
    uint64_t address;
    size_t size;
    unsigned long long moment;
    char *mapping; /* which only the copy calls can use */
    size_t mapped;
} pin;

typedef struct handle {
    pin *pin;
} handle;

gdr_standin_state gdr_standin;

static atomic_flag changing = ATOMIC_FLAG_INIT;

static void demand(bool kept, const char *rule)
{
    if (kept)
        return;
    (void)fprintf(stderr, "stand-in GDRCopy: %s\n", rule);
    abort();
}

static void change(void *driver)
{
    demand(driver == &gdr_standin, "the driver is not open");
    demand(!atomic_flag_test_and_set(&changing), "two threads change the pins");
    (void)sched_yield();
    atomic_flag_clear(&changing);
}

void *gdr_open(void)
{
    return &gdr_standin;
}

int gdr_pin_buffer(void *driver, unsigned long address, size_t size, uint64_t token, uint32_t space,
                   handle *pinned)
{
    change(driver);
    demand(address % GPU_PAGE == 0 && size > 0 && !token && !space, "a pin is not aligned");
    bool refused = gdr_standin.largest && size > gdr_standin.largest;
    gdr_standin.refusals += refused;
    if (refused || !(pinned->pin = malloc(sizeof(pin))))
        return ENOMEM;
    *pinned->pin = (pin){address, size, standin_bar_moment(), NULL, 0};
    gdr_standin.pins++;
    gdr_standin.live++;
    return 0;
}

int gdr_unpin_buffer(void *driver, handle pinned)
{
    change(driver);
    demand(!pinned.pin->mapping, "a pin ends while it is mapped");
    free(pinned.pin);
    gdr_standin.live--;
    return 0;
}

int gdr_map(void *driver, handle pinned, void **mapping, size_t size)
{
    change(driver);
    demand(!pinned.pin->mapping, "a pin is mapped twice");
    demand(size % GPU_PAGE == 0 && size <= pinned.pin->size, "a mapping does not fit its pin");
    *mapping = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*mapping == MAP_FAILED)
        return ENOMEM;
    pinned.pin->mapping = *mapping;
    pinned.pin->mapped = size;
    gdr_standin.maps++;
    return 0;
}

int gdr_unmap(void *driver, handle pinned, void *mapping, size_t size)
{
    change(driver);
    demand(mapping == pinned.pin->mapping && size == pinned.pin->mapped, "no such mapping");
    pinned.pin->mapping = NULL;
    return munmap(mapping, size) == 0 ? 0 : errno;
}

static void *bytes_behind(const pin *pinned, const char *address, size_t size)
{
    size_t offset = (size_t)(address - pinned->mapping);
    demand(pinned->mapping && offset < pinned->mapped && size <= pinned->mapped - offset,
           "a copy leaves its mapping");
    void *bytes = standin_bar_bytes(pinned->address + offset, size, pinned->moment);
    demand(bytes, "a copy goes to memory that was freed");
    return bytes;
}

int gdr_copy_to_mapping(handle pinned, void *to, const void *from, size_t size)
{
    memcpy(bytes_behind(pinned.pin, to, size), from, size);
    gdr_standin.written += size;
    return 0;
}

int gdr_copy_from_mapping(handle pinned, void *to, const void *from, size_t size)
{
    memcpy(to, bytes_behind(pinned.pin, from, size), size);
    gdr_standin.read += size;
    return 0;
}

#include "memory/gdrcopy.h"

#include "memory/gpu.h"
#include "util/fork.h"

#include <farcopy/backend/library.h>

#include <dlfcn.h>
#include <stdlib.h>

#define GPU_PAGE (64 * FAR_KIB)
#define SECTION_BYTES (2 * FAR_MIB)

enum { ATTRIBUTE_PERSISTENT = 1 };

/* The interface of libgdrapi 2, whose header is rarely installed. Its calls return errno values. */
typedef struct handle {
    unsigned long value;
} handle;

static struct library {
    void *(*open)(void);
    int (*pin_buffer)(void *driver, unsigned long address, size_t size, uint64_t token,
                      uint32_t space, handle *pinned);
    int (*unpin_buffer)(void *driver, handle pinned);
    int (*map)(void *driver, handle pinned, void **mapping, size_t size);
    int (*unmap)(void *driver, handle pinned, void *mapping, size_t size);
    int (*copy_to_mapping)(handle pinned, void *to, const void *from, size_t size);
    int (*copy_from_mapping)(handle pinned, void *to, const void *from, size_t size);
    int (*get_attribute)(void *driver, int attribute, int *value); /* from 2.5 on */
} gdr;

static void *driver;
static int persistent; /* whether the driver's pins keep freed memory from being reused */
static uint32_t opened_fork_epoch;
static far_mutex lock = FAR_MUTEX_INIT; /* guards the library's list of pins, which has no lock */

/* A section is the unit in which GPU memory is mapped. A registration's handle is an array of
 * sections, one for each SECTION_BYTES from its first page on. The last two fields are set under
 * `lock`, before `state`. */
typedef struct section {
    _Atomic enum { UNTRIED, MAPPED, REFUSED } state;
    handle pinned;
    char *bytes;
} section;

static void load(void)
{
    void *library = dlopen("libgdrapi.so.2", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return;
#define BIND(name) far_library_bind(library, "gdr_" #name, (void *)&gdr.name)
    if (BIND(open) && BIND(pin_buffer) && BIND(unpin_buffer) && BIND(map) && BIND(unmap) &&
        BIND(copy_to_mapping) && BIND(copy_from_mapping))
        driver = gdr.open();
    if (driver && BIND(get_attribute) &&
        gdr.get_attribute(driver, ATTRIBUTE_PERSISTENT, &persistent) != 0)
        persistent = 1;
#undef BIND
    opened_fork_epoch = far_fork_epoch;
    far_log(FAR_LOG_INFO, "GDRCopy is installed, and its driver %s", driver ? "too" : "is not");
}

bool far_gdrcopy_present(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, load);
    return driver && opened_fork_epoch == far_fork_epoch;
}

/* ---- Sections ---- */

static uint64_t first_page(const far_registration *range)
{
    return range->address - range->address % GPU_PAGE;
}

static size_t index_of(const far_registration *range, uint64_t address)
{
    return (address - first_page(range)) / SECTION_BYTES;
}

static size_t section_count(const far_registration *range)
{
    return index_of(range, range->address + range->length - 1) + 1;
}

typedef struct extent {
    uint64_t start;
    size_t size;
} extent;

/* The last section ends with the registration's last page. */
static extent extent_of(const far_registration *range, size_t index)
{
    uint64_t start = first_page(range) + index * SECTION_BYTES;
    uint64_t end = far_round_up(range->address + range->length, GPU_PAGE);
    return (extent){start, far_min(end - start, SECTION_BYTES)};
}

/* Gives up if another thread holds the lock, because the caller has another way to copy. */
static void map_section(const far_registration *range, size_t index)
{
    section *self = (section *)range->handle + index;
    extent pages = extent_of(range, index);
    if (!far_try_lock(&lock))
        return;
    int error = 0;
    if (atomic_load(&self->state) == UNTRIED) {
        error = gdr.pin_buffer(driver, pages.start, pages.size, 0, 0, &self->pinned);
        if (!error && (error = gdr.map(driver, self->pinned, (void **)&self->bytes, pages.size)))
            (void)gdr.unpin_buffer(driver, self->pinned);
        atomic_store(&self->state, error ? REFUSED : MAPPED);
    }
    far_unlock(&lock);
    if (error)
        far_log(FAR_LOG_INFO, "GDRCopy cannot map %zu bytes at %#" PRIx64 " (errno %d)", pages.size,
                pages.start, error);
}

/* ---- Registrations ---- */

/* Allocates the sections, but maps none yet. Memory from cuMemMap is refused: its allocator may put
 * other pages there while the region exists, and a mapping would still show the old pages. */
static far_status pin(far_registrar *registrar, far_registration *range)
{
    (void)registrar;
    if (!far_gpu_buffer_of(range->address, range->length).id)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "GDRCopy is only for memory from cudaMalloc");
    range->handle = calloc(section_count(range), sizeof(section));
    if (!range->handle)
        return FAR_FAIL_MEMORY("a mapping");
    far_gpu_expose(range->device, range->address);
    range->holds_memory = persistent;
    return FAR_OK;
}

/* The memory may have been freed by now. The library's calls then fail harmlessly. */
static void unpin(far_registrar *registrar, const far_registration *range)
{
    (void)registrar;
    section *sections = range->handle;
    for (size_t i = 0; i < section_count(range); i++) {
        if (atomic_load(&sections[i].state) != MAPPED)
            continue;
        far_lock(&lock);
        (void)gdr.unmap(driver, sections[i].pinned, sections[i].bytes, extent_of(range, i).size);
        (void)gdr.unpin_buffer(driver, sections[i].pinned);
        far_unlock(&lock);
    }
    free(sections);
}

far_status far_gdrcopy_map(const far_cache_request *request, far_registration **mapping)
{
    static far_registrar registrar = {.kind = FAR_CACHE_GDRCOPY, .pin = pin, .unpin = unpin};
    /* A mapping for a single copy would cost far more than it saves. */
    if (!request->owner)
        return far_cache_find(&registrar, request, mapping);
    return far_cache_acquire(&registrar, request, mapping);
}

/* ---- Copies ---- */

far_status far_gdrcopy_copy(const far_registration *range, uint64_t address, char *host,
                            size_t length, bool write)
{
    while (length) {
        size_t index = index_of(range, address);
        const section *through = (const section *)range->handle + index;
        if (atomic_load(&through->state) != MAPPED) {
            map_section(range, index);
            return FAR_ERR_UNSUPPORTED;
        }
        extent pages = extent_of(range, index);
        char *mapped = through->bytes + (address - pages.start);
        size_t bytes = far_min(length, pages.start + pages.size - address);
        int error = write ? gdr.copy_to_mapping(through->pinned, mapped, host, bytes)
                          : gdr.copy_from_mapping(through->pinned, host, mapped, bytes);
        if (error)
            return FAR_FAIL(FAR_ERR_DEVICE, "a copy through GDRCopy gave errno %d", error);
        address += bytes;
        host += bytes;
        length -= bytes;
    }
    return FAR_OK;
}

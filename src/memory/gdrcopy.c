#include "memory/gdrcopy.h"

#include "base/fork.h"
#include "base/library.h"
#include "memory/gpu.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define GPU_PAGE (64 * FAR_KIB)

enum { ATTRIBUTE_PERSISTENT = 1 };

/* The interface of libgdrapi 2, whose header is rarely installed. Its calls give errno values. */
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
static int persistent; /* its pins keep freed memory from being reused */
static uint32_t opened_in;
static far_mutex lock = FAR_MUTEX_INIT; /* the library's list of pins has none */

struct mapping {
    handle pinned;
    uint64_t start;
    size_t size;
    void *bytes;
};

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
    opened_in = far_fork_epoch;
    far_log(FAR_LOG_INFO, "GDRCopy is installed, and its driver %s", driver ? "too" : "is not");
}

bool far_gdrcopy_present(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, load);
    return driver && opened_in == far_fork_epoch;
}

/* Both ends must lie on pages of the GPU. */
static far_status pin(far_registrar *registrar, far_registration *range)
{
    (void)registrar;
    struct mapping *made = malloc(sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a mapping");
    made->start = range->address - range->address % GPU_PAGE;
    made->size = far_round_up(range->address + range->length - made->start, GPU_PAGE);
    far_gpu_expose(range->device, range->address);
    far_lock(&lock);
    int error = gdr.pin_buffer(driver, made->start, made->size, 0, 0, &made->pinned);
    if (!error && (error = gdr.map(driver, made->pinned, &made->bytes, made->size)))
        (void)gdr.unpin_buffer(driver, made->pinned);
    far_unlock(&lock);
    if (error) {
        free(made);
        (void)far_fail_errno(error, "GDRCopy cannot map %" PRIu64 " bytes", range->length);
        far_log(FAR_LOG_INFO, "%s", far_last_error());
        return FAR_ERR_UNSUPPORTED;
    }
    range->handle = made;
    range->holds_memory = persistent;
    return FAR_OK;
}

/* The memory may have been freed by now, which these two report and survive. */
static void unpin(far_registrar *registrar, const far_registration *range)
{
    (void)registrar;
    struct mapping *mapping = range->handle;
    far_lock(&lock);
    (void)gdr.unmap(driver, mapping->pinned, mapping->bytes, mapping->size);
    (void)gdr.unpin_buffer(driver, mapping->pinned);
    far_unlock(&lock);
    free(mapping);
}

far_status far_gdrcopy_map(const far_cache_request *request, far_registration **mapping)
{
    static far_registrar registrar = {.kind = FAR_CACHE_GDRCOPY, .pin = pin, .unpin = unpin};
    /* A mapping for a single copy would cost far more than it saves. */
    if (!request->owner)
        return far_cache_find(&registrar, request, mapping);
    return far_cache_acquire(&registrar, request, mapping);
}

static void *locate(const struct mapping *mapping, uint64_t address)
{
    return (char *)mapping->bytes + (address - mapping->start);
}

static far_status check(int error)
{
    return error ? FAR_FAIL(FAR_ERR_DEVICE, "a copy through GDRCopy gave errno %d", error) : FAR_OK;
}

far_status far_gdrcopy_write(const far_registration *mapping, uint64_t address, const void *from,
                             size_t length)
{
    const struct mapping *mapped = mapping->handle;
    return check(gdr.copy_to_mapping(mapped->pinned, locate(mapped, address), from, length));
}

far_status far_gdrcopy_read(const far_registration *mapping, void *to, uint64_t address,
                            size_t length)
{
    const struct mapping *mapped = mapping->handle;
    return check(gdr.copy_from_mapping(mapped->pinned, to, locate(mapped, address), length));
}

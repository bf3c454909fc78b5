#include "harness/buffer.h"

#include <string.h>
#include <sys/mman.h>

/* Small enough to stay in the cache on its way through the scratch memory. */
#define PIECE (2 * FAR_MIB)

#if TEST_TSAN
void AnnotateIgnoreReadsBegin(const char *file, int line);
void AnnotateIgnoreReadsEnd(const char *file, int line);
#endif

/* ThreadSanitizer cannot see an order that runs through another process, so it is not shown what
 * a test does to most buffers. The models catch a late byte without it. */
void bytes_copy(void *to, const void *from, size_t length)
{
#if TEST_TSAN
    AnnotateIgnoreReadsBegin(__FILE__, __LINE__); /* in spite of its name, writes as well */
#endif
    memcpy(to, from, length);
#if TEST_TSAN
    AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
#endif
}

__attribute__((no_sanitize("address", "thread", "undefined"))) size_t
bytes_differ_at(const void *one, const void *other, size_t length)
{
    typedef uint64_t __attribute__((may_alias, aligned(1))) word;
    size_t words = 0;
    while (words < length / sizeof(word) &&
           ((const word *)one)[words] == ((const word *)other)[words])
        words++;
    size_t at = words * sizeof(word);
    while (at < length && ((const uint8_t *)one)[at] == ((const uint8_t *)other)[at])
        at++;
    return at;
}

/* ---- Host memory --------------------------------------------------------------------------- */

void host_write(const store *place, uint64_t offset, const void *bytes, size_t length)
{
    if (place->watched)
        memcpy(far_pointer(place->address + offset), bytes, length);
    else
        bytes_copy(far_pointer(place->address + offset), bytes, length);
}

void host_read(const store *place, uint64_t offset, void *bytes, size_t length)
{
    bytes_copy(bytes, far_pointer(place->address + offset), length);
}

static void allocate_host(store *place)
{
    void *memory = mmap(NULL, place->length, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    check(memory != MAP_FAILED);
    place->address = (uintptr_t)memory;
}

static void release_host(store *place)
{
    check(munmap(far_pointer(place->address), place->length) == 0);
}

static void allocate_mapped(store *place)
{
    void *memory;
    check_ok(far_memory_allocate(place->length, &memory));
    place->address = (uintptr_t)memory;
}

static void release_mapped(store *place)
{
    check_ok(far_memory_free(far_pointer(place->address)));
}

const medium host_medium = {FAR_KIND_HOST, allocate_host, release_host,
                            host_write,    host_read,     NULL};
const medium mapped_medium = {FAR_KIND_HOST, allocate_mapped, release_mapped,
                              host_write,    host_read,       NULL};

/* ---- Calls into the owner's process -------------------------------------------------------- */

struct call {
    const medium *medium;
    far_agent *agent;
    store place;
    uint64_t offset;
    uint64_t length;
    uint64_t stride;
    size_t count;
    uint32_t flags;
    uint64_t file;
};

static struct call run(const buffer *self, far_status (*function)(void *), struct call call)
{
    call.medium = process_static(self->owner->home, self->medium);
    call.agent = self->owner->agent;
    call.place = self->place;
    check_ok(process_call(self->owner->home, function, &call, sizeof call));
    return call;
}

static far_status allocate_here(void *argument)
{
    struct call *call = argument;
    call->medium->allocate(&call->place);
    return FAR_OK;
}

static far_status release_here(void *argument)
{
    struct call *call = argument;
    call->medium->release(&call->place);
    return FAR_OK;
}

static far_status write_here(void *argument)
{
    struct call *call = argument;
    call->medium->write(&call->place, call->offset, process_scratch(NULL), call->length);
    return FAR_OK;
}

static far_status read_here(void *argument)
{
    struct call *call = argument;
    call->medium->read(&call->place, call->offset, process_scratch(NULL), call->length);
    return FAR_OK;
}

static far_status enroll_memory(far_agent *agent, const store *place, uint64_t offset,
                                uint64_t length, uint32_t flags, far_region **region)
{
    far_region_options options = {.size = sizeof options, .flags = flags};
    return far_region_register(agent, far_pointer(place->address + offset), length, &options,
                               region);
}

static far_status register_here(void *argument)
{
    struct call *call = argument;
    far_region **regions = process_scratch(NULL);
    for (size_t i = 0; i < call->count; i++)
        FAR_TRY((call->medium->enroll ? call->medium->enroll : enroll_memory)(
            call->agent, &call->place, call->offset + i * call->stride, call->length, call->flags,
            &regions[i]));
    far_region_info info = FAR_INIT(info);
    FAR_TRY(far_region_describe(regions[0], &info));
    check(info.kind == call->medium->kind && info.length == call->length);
    call->file = info.file;
    return FAR_OK;
}

/* ---- Buffers ------------------------------------------------------------------------------- */

void buffer_free(buffer *self)
{
    self->freed = true;
    run(self, release_here, (struct call){0});
}

static void finish(void *argument)
{
    buffer *self = argument;
    process *home = self->owner->home;
    if (self->freed || !process_alive(home) || (home && test_abandoned()))
        return;
    if (home)
        process_resume(home);
    if (self->owner->agent)
        node_destroy(self->owner);
    buffer_free(self);
}

buffer *buffer_create(node *owner, const medium *kind, uint64_t length)
{
    buffer *self = test_memory(1, sizeof *self);
    *self = (buffer){.owner = owner, .medium = kind, .place.length = length};
    self->model = test_memory(length, 1);
    self->place = run(self, allocate_here, (struct call){0}).place;
    test_defer(finish, self);
    buffer_fill(self);
    return self;
}

far_region *buffer_register(buffer *self, uint64_t offset, uint64_t length, uint32_t flags)
{
    struct call call = {.offset = offset, .length = length, .count = 1, .flags = flags};
    self->file = run(self, register_here, call).file;
    return *(far_region **)process_scratch(self->owner->home);
}

far_region **buffer_register_many(buffer *self, uint64_t length, uint64_t stride, size_t count)
{
    check(count <= PROCESS_SCRATCH_BYTES / sizeof(far_region *));
    struct call call = {.length = length, .stride = stride, .count = count};
    self->file = run(self, register_here, call).file;
    return memcpy(test_memory(count, sizeof(far_region *)), process_scratch(self->owner->home),
                  count * sizeof(far_region *));
}

void buffer_open(buffer *self, uint32_t flags)
{
    self->region = buffer_register(self, 0, self->place.length, flags);
}

void buffer_close(buffer *self)
{
    check_ok(node_deregister(self->owner, self->region));
    self->region = NULL;
}

far_block buffer_block(const buffer *self, uint64_t offset, uint64_t length)
{
    return (far_block){self->place.address + offset, length, self->file};
}

void buffer_write(buffer *self, uint64_t offset, uint64_t length)
{
    check(far_within(offset, length, self->place.length));
    for (uint64_t end = offset + length; offset < end; offset += PIECE) {
        uint64_t piece = far_min(PIECE, end - offset);
        bytes_copy(process_scratch(self->owner->home), self->model + offset, piece);
        run(self, write_here, (struct call){.offset = offset, .length = piece});
    }
}

void buffer_fill(buffer *self)
{
    test_random_bytes(self->model, self->place.length);
    buffer_write(self, 0, self->place.length);
}

void buffer_scribble(buffer *self)
{
    test_random_bytes(process_scratch(self->owner->home), far_min(PIECE, self->place.length));
    for (uint64_t offset = 0; offset < self->place.length; offset += PIECE)
        run(self, write_here,
            (struct call){.offset = offset, .length = far_min(PIECE, self->place.length - offset)});
}

static const uint8_t *read_piece(const buffer *self, uint64_t offset, uint64_t length)
{
    run(self, read_here, (struct call){.offset = offset, .length = length});
    return process_scratch(self->owner->home);
}

void buffer_read(const buffer *self, uint64_t offset, void *bytes, uint64_t length)
{
    check(far_within(offset, length, self->place.length));
    for (uint64_t done = 0; done < length; done += PIECE) {
        uint64_t piece = far_min(PIECE, length - done);
        bytes_copy((char *)bytes + done, read_piece(self, offset + done, piece), piece);
    }
}

void buffer_check_at(const char *file, int line, const buffer *self)
{
    for (uint64_t offset = 0; offset < self->place.length; offset += PIECE) {
        uint64_t piece = far_min(PIECE, self->place.length - offset);
        const uint8_t *bytes = read_piece(self, offset, piece);
        size_t at = bytes_differ_at(bytes, self->model + offset, piece);
        if (at < piece)
            test_fail_at(file, line, "byte %" PRIu64 " of a buffer of '%s' is %#x, and not %#x",
                         offset + at, self->owner->name, bytes[at], self->model[offset + at]);
    }
}

#include "cache/fake.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

uint64_t page_bytes(void)
{
    return (uint64_t)sysconf(_SC_PAGESIZE);
}

static uint64_t stamp_of(uint64_t page)
{
    return *(const uint64_t *)far_pointer(page * page_bytes());
}

static far_status pin(far_registrar *registrar, far_registration *registration)
{
    fake *self = FAR_CONTAINER(registrar, fake, registrar);
    self->asked++;
    if (self->pinning)
        self->pinning(self);
    if (self->answer != FAR_OK)
        return far_fail(self->answer, "the fake refuses");
    if (self->live_bytes + registration->length > self->most_bytes)
        return far_fail(FAR_ERR_LIMIT, "the fake is full");
    uint64_t first = registration->address / page_bytes();
    uint64_t count = (registration->address + registration->length - 1) / page_bytes() + 1 - first;
    uint64_t *stamps = calloc(count, sizeof *stamps);
    check(stamps);
    registration->holds_memory = self->holds_memory;
    for (uint64_t i = 0; !self->blind && i < count; i++)
        stamps[i] = stamp_of(first + i);
    registration->handle = stamps;
    self->pins++;
    self->live++;
    self->live_bytes += registration->length;
    return FAR_OK;
}

static void unpin(far_registrar *registrar, const far_registration *registration)
{
    fake *self = FAR_CONTAINER(registrar, fake, registrar);
    free(registration->handle);
    self->live_bytes -= registration->length;
    self->live--;
}

static void close_fake(void *argument)
{
    fake *self = argument;
    far_cache_configure(4096, FAR_GIB);
    if (test_abandoned()) /* it may still hold something, which closing would wait for */
        return;
    far_cache_close(&self->registrar);
    check(self->live == 0);
    free(self);
}

fake *fake_open(bool exclusive)
{
    fake *self = calloc(1, sizeof *self);
    check(self);
    self->registrar = (far_registrar){FAR_CACHE_VERBS, exclusive, pin, unpin, 0};
    self->most_bytes = UINT64_MAX;
    test_defer(close_fake, self);
    return self;
}

void pages_stamp(void *address, size_t count)
{
    static _Atomic uint64_t last;
    uint64_t stamp = ++last;
    for (size_t i = 0; i < count; i++)
        *(uint64_t *)((uint8_t *)address + i * page_bytes()) = stamp;
}

uint8_t *pages_map(void *address, size_t count)
{
    uint8_t *pages = mmap(address, count * page_bytes(), PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);
    check(pages != MAP_FAILED);
    pages_stamp(pages, count);
    return pages;
}

void pages_unmap(void *address, size_t count)
{
    check(munmap(address, count * page_bytes()) == 0);
}

far_registration *fake_acquire(fake *self, const void *address, size_t length,
                               far_cache_owner *owner)
{
    far_cache_request request = {(uintptr_t)address, length, -1, true, false, owner};
    far_registration *got;
    check_ok(far_cache_acquire(&self->registrar, &request, &got));
    check(got->writable && request.address >= got->address &&
          far_within(request.address - got->address, length, got->length));
    const uint64_t *stamps = got->handle;
    uint64_t last = (request.address + length - 1) / page_bytes();
    for (uint64_t page = request.address / page_bytes(); !self->blind && page <= last; page++)
        check_that(stamps[page - got->address / page_bytes()] == stamp_of(page), "a stale hit");
    return got;
}

bool fake_touch(fake *self, const void *address, size_t length, far_cache_owner *owner)
{
    uint64_t before = self->asked;
    far_cache_release(fake_acquire(self, address, length, owner));
    return self->asked == before;
}

far_cache_info fake_counters(void)
{
    far_cache_info info = FAR_INIT(info);
    check_ok(far_cache_describe(FAR_CACHE_VERBS, &info));
    return info;
}

void need_userfaultfd(void)
{
    fake *probe = fake_open(false);
    uint8_t *page = pages_map(NULL, 1);
    fake_touch(probe, page, 1, NULL);
    bool kept = probe->live;
    check_ok(far_cache_flush());
    pages_unmap(page, 1);
    if (!kept)
        skip_because("userfaultfd's write-protect mode is denied here, or missing");
}

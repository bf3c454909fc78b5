/* Registrations, windows and their keys, and the cards' access to memory. */
#include "fabric.h"

#include "gpu/standin/pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };

/* The fabric's own mapping of an allocation on a GPU, which keeps the pages whatever their owner
 * does. Registrations share it, since a process may have only so many mappings. */
typedef struct allocation {
    LIST_ENTRY(allocation) link;
    uint64_t inode, size;
    char *bytes;
    size_t users;
} allocation;

typedef struct mapping {
    allocation *whole;
    char *bytes;
    uint64_t length;
    int gpu;
} mapping;

/* A write that a card has posted to PCIe, and that has not reached the GPU. */
typedef struct gpu_write {
    TAILQ_ENTRY(gpu_write) link;
    uint64_t due, length;
    char *target;
    char bytes[];
} gpu_write;

static TAILQ_HEAD(gpu_writes, gpu_write) lagging[CARD_MOST][CARD_GPUS];
static size_t lagging_count;
static LIST_HEAD(, allocation) allocations;

/* ---- Keys ---------------------------------------------------------------------------------- */

/* As in Linux's hw/mlx5/mr.c, a key is an index that is soon used again and a tag of 8 bits that
 * counts on, so keys recur. */
static region *create(client *owner, kind what, object *domain, command *message)
{
    card *self = owner->card;
    uint32_t index = self->first_free_key ? self->first_free_key : 1;
    while (index < self->key_slots && self->keys[index])
        index++;
    if (index >= self->key_slots) {
        region **grown = allocate(2 * index * sizeof(region *));
        for (uint32_t i = 0; i < self->key_slots; i++)
            grown[i] = self->keys[i];
        free(self->keys);
        self->keys = grown;
        self->key_slots = 2 * index;
    }
    region *made = self->keys[index] = object_create(owner, what, sizeof *made, message);
    self->first_free_key = index + 1;
    made->key = message->memory.key = index << 8 | self->key_tag++;
    made->domain = domain;
    domain->users++;
    return made;
}

static region *keyed(const pair *user, uint32_t key)
{
    const card *self = card_of(user);
    region *found = key >> 8 < self->key_slots ? self->keys[key >> 8] : NULL;
    return found && found->key == key && found->domain == user->domain ? found : NULL;
}

static bool covers(const region *whole, uint64_t address, uint64_t length)
{
    return address >= whole->iova && length <= whole->length &&
           address - whole->iova <= whole->length - length;
}

region *region_find(const pair *user, uint32_t key, uint64_t address, uint64_t length,
                    unsigned access)
{
    region *found = keyed(user, key);
    if (!found || !covers(found, address, length) || (found->access & access) != access)
        return NULL;
    if (found->object.kind == MR)
        return found;
    bool ours = found->type == IBV_MW_TYPE_1 || found->bound_by == user->object.handle;
    return ours && access & REMOTE ? found->bound : NULL;
}

/* ---- Registrations ------------------------------------------------------------------------- */

/* If the owner has freed the allocation since the export, nobody else can see its pages, and so
 * fresh ones serve as well. */
static allocation *map_allocation(pid_t process, const standin_extent *extent)
{
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)process, extent->descriptor);
    bool there = stat(path, &status) == 0 && status.st_ino == extent->inode;
    int file = there ? open(path, O_RDWR | O_CLOEXEC) : -1;
    there = file >= 0 && fstat(file, &status) == 0 && status.st_ino == extent->inode;
    allocation *made = allocate(sizeof *made);
    made->inode = extent->inode;
    made->size = extent->size;
    made->bytes = mmap(NULL, made->size, PROT_READ | PROT_WRITE,
                       there ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS, there ? file : -1, 0);
    if (made->bytes == MAP_FAILED)
        die("mapping GPU memory");
    if (file >= 0)
        close(file);
    LIST_INSERT_HEAD(&allocations, made, link);
    return made;
}

static mapping map_extent(pid_t process, const standin_extent *extent)
{
    allocation *whole = LIST_FIRST(&allocations);
    while (whole && whole->inode != extent->inode)
        whole = LIST_NEXT(whole, link);
    if (!whole)
        whole = map_allocation(process, extent);
    whole->users++;
    return (mapping){whole, whole->bytes + extent->offset, extent->length, extent->gpu};
}

static void release_allocation(allocation *whole)
{
    if (--whole->users)
        return;
    munmap(whole->bytes, whole->size);
    LIST_REMOVE(whole, link);
    free(whole);
}

/* Linux, ib_umem_dmabuf_get: the descriptor must be a dma-buf that holds the whole range. */
static int map_table(region *made, int table)
{
    char path[64];
    char name[64] = "";
    struct stat status;
    snprintf(path, sizeof path, "/proc/self/fd/%d", table);
    if (readlink(path, name, sizeof name - 1) < 0 || !strstr(name, "/memfd:" STANDIN_DMABUF) ||
        fstat(table, &status) != 0)
        return EINVAL;
    made->mappings = allocate((size_t)status.st_size / sizeof(standin_extent) * sizeof(mapping));
    uint64_t length = 0;
    standin_extent extent;
    for (off_t at = 0; pread(table, &extent, sizeof extent, at) == sizeof extent;
         at += (off_t)sizeof extent) {
        made->mappings[made->mapping_count++] = map_extent(made->object.client->process, &extent);
        length += extent.length;
    }
    return made->start + made->length <= length ? 0 : EINVAL;
}

int region_register(client *owner, command *message, int table)
{
    const settings *set = &owner->card->set;
    card_counts *counts = &owner->card->counts;
    object *domain = object_find(owner, PD, message->handle);
    uint64_t page = (uint64_t)getpagesize();
    uint64_t pages = (message->memory.iova % page + message->memory.length + page - 1) / page;
    if (!domain)
        return EINVAL;
    if (message->memory.dmabuf && !set->dmabuf)
        return EOPNOTSUPP;
    if (message->memory.length > set->max_mr_size || counts->registrations >= set->max_mr ||
        counts->pinned_pages + pages > set->max_pages)
        return ENOMEM;
    region *made = create(owner, MR, domain, message);
    made->access = message->memory.access;
    made->iova = message->memory.iova;
    made->start = message->memory.start;
    made->length = message->memory.length;
    made->pages = pages;
    counts->pinned_pages += pages;
    int error = table < 0 ? 0 : map_table(made, table);
    if (error) {
        object_destroy(&made->object);
        return error;
    }
    counts->registrations_made++;
    counts->dmabuf_made += message->memory.dmabuf;
    counts->peer_memory_made += table >= 0 && !message->memory.dmabuf;
    counts->relaxed_made += (made->access & IBV_ACCESS_RELAXED_ORDERING) != 0;
    return 0;
}

static void unbind(region *window)
{
    if (window->bound)
        window->bound->object.users--;
    window->bound = NULL;
}

void region_release(region *gone)
{
    card *self = gone->object.client->card;
    if (gone->mapping_count)
        gpu_writes_flush(self, -1);
    for (size_t i = 0; i < gone->mapping_count; i++)
        release_allocation(gone->mappings[i].whole);
    free(gone->mappings);
    unbind(gone);
    gone->domain->users--;
    self->counts.pinned_pages -= gone->pages;
    self->keys[gone->key >> 8] = NULL;
    self->first_free_key = (uint32_t)least(self->first_free_key, gone->key >> 8);
}

/* ---- Windows ------------------------------------------------------------------------------- */

int window_allocate(client *owner, command *message)
{
    object *domain = object_find(owner, PD, message->handle);
    enum ibv_mw_type type = message->memory.type;
    if (!owner->card->set.max_window)
        return EOPNOTSUPP;
    if (!domain || (type != IBV_MW_TYPE_1 && type != IBV_MW_TYPE_2))
        return EINVAL;
    create(owner, MW, domain, message)->type = type;
    return 0;
}

/* ibv_bind_mw(3), and the InfiniBand specification, 10.6.7.2. A length of 0 unbinds a window of
 * type 1. One of type 2 must be invalidated before it is bound again. */
bool window_bind(const pair *binder, const work *request)
{
    region *window = object_find(binder->object.client, MW, request->bind.window);
    region *memory = object_find(binder->object.client, MR, request->bind.region);
    unsigned access = request->bind.access;
    unsigned needed = IBV_ACCESS_MW_BIND;
    if (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC))
        needed |= IBV_ACCESS_LOCAL_WRITE;
    if (!window || window->domain != binder->domain || access & ~(unsigned)REMOTE ||
        (window->type == IBV_MW_TYPE_2 && (window->bound || !request->length)))
        return false;
    if (request->length &&
        (!memory || !region_find(binder, memory->key, request->remote, request->length, needed)))
        return false;
    unbind(window);
    window->key = (window->key & ~0xffU) | (request->rkey & 0xff);
    window->iova = request->remote;
    window->length = request->length;
    window->access = access;
    window->bound_by = binder->object.handle;
    if (request->length) {
        window->bound = memory;
        memory->object.users++;
    }
    return true;
}

bool window_invalidate(const pair *user, uint32_t key, bool only_check)
{
    region *window = keyed(user, key);
    if (!window || window->type != IBV_MW_TYPE_2)
        return false;
    if (!only_check)
        unbind(window);
    return true;
}

/* ---- Access -------------------------------------------------------------------------------- */

/* Gives the time of the first write that stays. */
static uint64_t land(struct gpu_writes *writes, uint64_t now)
{
    gpu_write *first = TAILQ_FIRST(writes);
    for (gpu_write *next; first && first->due <= now; first = next) {
        next = TAILQ_NEXT(first, link);
        memcpy(first->target, first->bytes, first->length);
        TAILQ_REMOVE(writes, first, link);
        free(first);
        lagging_count--;
    }
    return first ? first->due : NEVER;
}

uint64_t gpu_writes_land(uint64_t now)
{
    uint64_t next = NEVER;
    for (int i = 0; lagging_count && i < CARD_MOST * CARD_GPUS; i++)
        next = least(next, land(&lagging[i / CARD_GPUS][i % CARD_GPUS], now));
    return next;
}

void gpu_writes_flush(const card *writer, int gpu)
{
    for (int each = 0; each < CARD_GPUS; each++)
        if (gpu < 0 || gpu == each)
            land(&lagging[writer->number][each], NEVER);
}

/* PCIe orders a read behind the writes that took the same way, but a completion goes to the host
 * and so can pass them. NCCL's ncclIbIflush reads a GPU for this reason. */
static void copy_gpu(card *self, int gpu, char *memory, char *bytes, uint64_t length, bool write)
{
    struct gpu_writes *writes = &lagging[self->number][gpu];
    self->counts.gpu_bytes[gpu] += length;
    if (!write || !self->set.gpu_lag) {
        gpu_writes_flush(self, gpu);
        memcpy(write ? memory : bytes, write ? bytes : memory, length);
        return;
    }
    gpu_write *posted = allocate(sizeof *posted + length);
    *posted = (gpu_write){.due = clock_now() + self->set.gpu_lag, length, memory};
    memcpy(posted->bytes, bytes, length);
    if (TAILQ_EMPTY(writes))
        TAILQ_INIT(writes);
    TAILQ_INSERT_TAIL(writes, posted, link);
    lagging_count++;
}

/* A card would go on using pages that their owner has unmapped. Their content is lost here, so a
 * read of them gives a pattern. */
static bool copy_host(const client *owner, uint64_t address, char *bytes, uint64_t length,
                      bool write)
{
    for (uint64_t done = 0; done < length;) {
        off_t at = (off_t)(address + done);
        ssize_t moved = write ? pwrite(owner->memory, bytes + done, length - done, at)
                              : pread(owner->memory, bytes + done, length - done, at);
        if (moved == 0)
            return false;
        if (moved < 0) {
            owner->card->counts.strays++;
            if (!write)
                memset(bytes + done, 0xdb, length - done);
            break;
        }
        done += (uint64_t)moved;
    }
    return true;
}

bool region_copy(region *memory, uint64_t address, char *bytes, uint64_t length, bool write)
{
    uint64_t at = memory->start + (address - memory->iova);
    if (!memory->mappings)
        return copy_host(memory->object.client, at, bytes, length, write);
    for (const mapping *each = memory->mappings; length; each++) {
        uint64_t part = at < each->length ? least(length, each->length - at) : 0;
        if (part)
            copy_gpu(memory->object.client->card, each->gpu, each->bytes + at, bytes, part, write);
        at -= least(at, each->length);
        bytes += part;
        length -= part;
    }
    return true;
}

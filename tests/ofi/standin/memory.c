/* Registrations and their keys. */
#include "gpu/standin/pages.h"
#include "ofi/standin/standin.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* These two are from the headers of release 1.20. */
#define DMABUF_FLAG (1ULL << 40)

struct dmabuf {
    int fd;
    uint64_t offset;
    size_t len;
    void *base_addr;
};

static size_t registrations;

size_t fi_standin_registrations(void)
{
    pthread_mutex_lock(&fabric_lock);
    size_t count = registrations;
    pthread_mutex_unlock(&fabric_lock);
    return count;
}

region *find_region(const domain *owner, uint64_t key)
{
    region *found = (uint32_t)key < owner->capacity ? owner->regions[(uint32_t)key] : NULL;
    return found && found->key == key ? found : NULL;
}

static void give_key(domain *owner, region *made)
{
    size_t index = owner->first_free;
    while (index < owner->capacity && owner->regions[index])
        index++;
    if (index == owner->capacity) {
        owner->capacity = 2 * index + 16;
        region **grown = allocate(owner->capacity * sizeof(region *));
        for (size_t i = 0; i < index; i++)
            grown[i] = owner->regions[i];
        free((void *)owner->regions);
        owner->regions = grown;
    }
    owner->regions[index] = made;
    owner->first_free = index + 1;
    bool robust = owner->cxi && owner->match_events && !owner->optimized;
    made->key = robust ? ++owner->keys_made << 32 | index : index;
    made->fid.key = owner->cxi ? FI_KEY_NOTAVAIL : owner->caches ? made->address : made->key;
}

static int close_region(struct fid *fid)
{
    region *self = (region *)fid;
    domain *owner = self->domain;
    pthread_mutex_lock(&fabric_lock);
    RULE(self->requests == 0);
    owner->regions[(uint32_t)self->key] = NULL;
    if ((uint32_t)self->key < owner->first_free)
        owner->first_free = (uint32_t)self->key;
    owner->children--;
    if (self->bound)
        self->bound->bound_regions--;
    pthread_mutex_unlock(&fabric_lock);
    if (self->mapping)
        munmap(self->mapping, self->mapping_length);
    free(self);
    return 0;
}

static int bind_region(struct fid *fid, struct fid *to, uint64_t flags)
{
    region *self = (region *)fid;
    pthread_mutex_lock(&fabric_lock);
    RULE(self->domain->cxi && !self->bound && !flags && ((endpoint *)to)->name);
    self->bound = (endpoint *)to;
    self->bound->bound_regions++;
    pthread_mutex_unlock(&fabric_lock);
    return 0;
}

static int enable_region(struct fid *fid, int command, void *argument)
{
    region *self = (region *)fid;
    pthread_mutex_lock(&fabric_lock);
    RULE(command == FI_ENABLE && !argument && self->bound);
    self->enabled = true;
    self->fid.key = self->key;
    pthread_mutex_unlock(&fabric_lock);
    return 0;
}

/* Memory that has been freed since the export is left as fresh pages, which nobody else sees. */
static void map_dmabuf(region *made, const struct dmabuf *buffer)
{
    made->address = (uintptr_t)buffer->base_addr + buffer->offset;
    made->length = buffer->len;
    made->mapping_length = buffer->offset + buffer->len;
    made->mapping = mmap(NULL, made->mapping_length, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    RULE(made->mapping != MAP_FAILED);
    made->bytes = (char *)made->mapping + buffer->offset;
    standin_extent extent;
    for (size_t used = 0, at = 0; used < made->mapping_length;
         used += extent.length, at += sizeof extent) {
        RULE(pread(buffer->fd, &extent, sizeof extent, (off_t)at) == sizeof extent);
        size_t rest = made->mapping_length - used;
        struct stat status;
        if (fstat(extent.descriptor, &status) == 0 && status.st_ino == extent.inode)
            (void)mmap((char *)made->mapping + used, rest < extent.length ? rest : extent.length,
                       PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, extent.descriptor,
                       (off_t)extent.offset);
    }
}

int register_region(struct fid *fid, const struct fi_mr_attr *wanted, uint64_t flags,
                    struct fid_mr **result)
{
    static struct fi_ops ops = {
        .size = sizeof ops, .close = close_region, .bind = bind_region, .control = enable_region};
    domain *owner = (domain *)fid;
    RULE(wanted->iov_count == 1 && !wanted->offset && !(flags & ~DMABUF_FLAG));
    RULE(wanted->iface == FI_HMEM_SYSTEM || (owner->hmem && !owner->lacks_p2p));
    if (wanted->iface == FI_HMEM_CUDA && !flags)
        return -FI_EFAULT;
    region *made = allocate(sizeof *made);
    made->fid = (struct fid_mr){{FI_CLASS_MR, NULL, &ops}, made, 0};
    made->domain = owner;
    made->access = wanted->access;
    if (flags) {
        map_dmabuf(made, (const struct dmabuf *)wanted->mr_iov);
    } else {
        made->bytes = wanted->mr_iov->iov_base;
        made->address = (uintptr_t)made->bytes;
        made->length = wanted->mr_iov->iov_len;
    }
    pthread_mutex_lock(&fabric_lock);
    give_key(owner, made);
    owner->children++;
    registrations++;
    pthread_mutex_unlock(&fabric_lock);
    *result = &made->fid;
    return 0;
}

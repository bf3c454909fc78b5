/* Regions, as a backend sees them. */
#ifndef FARCOPY_BACKEND_REGION_H
#define FARCOPY_BACKEND_REGION_H

#include <farcopy/farcopy.h>

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FAR_MAX_BACKENDS 8
#define FAR_UUID_BYTES 16

/* A key is a slot below FAR_MAX_REGIONS over a generation that grows with each registration. */
#define FAR_KEY_SLOT(key) ((uint64_t)(key) >> 42)
#define FAR_KEY_GENERATION(key) ((key) & ((UINT64_C(1) << 42) - 1))

/* Files and objects are storage. Only their own agent reaches them, as the remote side. */
static inline bool far_kind_is_storage(far_kind kind)
{
    return kind == FAR_KIND_FILE || kind == FAR_KIND_OBJECT;
}

/* The first member of every region, the agent's own or a peer's. It never changes. */
typedef struct far_region_view {
    uint64_t key;
    uint64_t address;
    uint64_t length;
    /* The id of the far_memory_allocate allocation within its process, or 0 for other memory. */
    uint64_t allocation;
    uint64_t allocation_offset; /* where the region starts in that allocation */
    uint64_t span; /* in GPU memory: equal among an agent's regions in the same allocations */
    far_kind kind;
    uint32_t flags;
    int device;                   /* the GPU's ordinal in the owner's process, or -1 */
    uint8_t uuid[FAR_UUID_BYTES]; /* the GPU's id, the same in every process */
} far_region_view;

static inline const far_region_view *far_region_view_of(const far_region *region)
{
    return (const far_region_view *)(const void *)region;
}

/* One pointer in each of the agent's own regions that is the backend's to use. */
FAR_API void **far_region_context(far_region *region, unsigned backend_index);

/* Returns the agent that has registered a region, or null for a peer's region. */
FAR_API far_agent *far_region_agent(const far_region *region);

/* Sets the `span` of a GPU region's view, from `region_open` of the backend that shares spans. */
FAR_API void far_region_set_span(far_region *region, uint64_t span);

/* The agent's own memory is touched only between enter and leave, and deregistering waits for that:
 * never stay inside while waiting for a peer. Entering a closed region gives FAR_ERR_STALE. */
FAR_API far_status far_region_enter(far_region *region);
FAR_API void far_region_leave(far_region *region);

/* Finds and enters one of the agent's memory regions, for this process's own use. A key from a peer
 * goes to far_region_authorize. */
FAR_API far_status far_region_enter_key(far_agent *agent, uint64_t key, far_region **region);

/* Take and drop a reference, which keeps the struct alive but not the memory behind it. A chunk's
 * regions need no extra reference. */
FAR_API void far_region_hold(far_region *region);
FAR_API void far_region_drop(far_region *region);

#ifdef __cplusplus
}
#endif

#endif

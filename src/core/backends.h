/* An agent's backends, and the numbering of their paths. */
#ifndef FAR_CORE_BACKENDS_H
#define FAR_CORE_BACKENDS_H

#include <farcopy/backend/common.h>
#include <farcopy/backend/gpu_mapping.h>
#include <farcopy/backend/table.h>

/* A set of paths, with a bit for each: a backend's own numbers, shifted by its `first_path`. */
typedef uint32_t far_paths;
#define FAR_MAX_PATHS 32

typedef struct far_backend_slot {
    const far_backend *table;
    far_option_value *option_values;
    void *state;
    bool open;
    bool required; /* by another backend */
    unsigned first_path;
    unsigned path_count;
    char unavailable_reason[256]; /* why it is not open */
} far_backend_slot;

typedef struct far_backends {
    far_backend_slot slots[FAR_MAX_BACKENDS]; /* by priority */
    unsigned count;
    far_backend tables[FAR_MAX_BACKENDS]; /* copies, of this library's size */
    uint32_t region_hooks[8];         /* by far_kind: a bit for each open slot with a region hook */
    struct far_pool *work_threads;    /* serve the backends' work queues */
    const char *paths[FAR_MAX_PATHS]; /* the names of all backends' paths, by number */
    unsigned path_count;
    far_paths allowed;
    const char *_Atomic fallbacks_logged[32]; /* their reasons */
} far_backends;

far_status far_backends_open(far_agent *agent);

/* Opens a backend for another one that is being opened, even if none of its paths is allowed. */
far_status far_backends_require(far_agent *agent, const char *name);

/* Lists the paths that the agent may use, and where those over the network listen. */
void far_backends_summarize(const far_backends *backends, char *text, size_t size);

void far_backends_close(far_agent *agent);

/* These are in backend_options.c. Releasing follows even a failure. */
far_status far_backend_options_resolve(far_backends *backends);
void far_backend_options_release(far_backends *backends);

/* variables.c: warns of each FARCOPY_ variable that nothing reads, once in a process. */
void far_variables_check(far_agent *agent);

/* Returns null if the agent has no backend of this name. */
const far_backend_slot *far_backends_find(const far_backends *backends, const char *name);

/* Reads a list such as "cma,ring". */
far_status far_paths_parse(const far_backends *backends, const char *text, far_paths *paths);

/* Returns those of `paths` that belong to one backend, in its own numbers. */
static inline uint32_t far_paths_of(const far_backend_slot *slot, far_paths paths)
{
    return (uint32_t)((paths >> slot->first_path) & ((UINT64_C(1) << slot->path_count) - 1));
}

#endif

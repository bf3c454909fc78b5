/* The table through which the core calls a backend. docs/backends.md introduces the kit.
 *
 * A backend offers paths and moves chunks. The core slices transfers, picks rails, and owns
 * deadlines, cancellation, retries, notifications and statistics.
 *
 * While it calls a backend, the core holds no lock that the calls below take. The backend must hold
 * none of its own when it hands a chunk back, because the core may go straight on to route and
 * submit.
 */
#ifndef FARCOPY_BACKEND_TABLE_H
#define FARCOPY_BACKEND_TABLE_H

#include <farcopy/backend/error.h>
#include <farcopy/backend/link.h>
#include <farcopy/backend/options.h>
#include <farcopy/backend/session.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The version changes only with a change that breaks built backends. Within a version, the table
 * and the structs that the core fills grow at their ends. */
#define FAR_BACKEND_VERSION 2

#define FAR_KIND_BIT(kind) (UINT32_C(1) << (kind))

typedef struct far_mapped_window far_mapped_window;

typedef enum far_poll {
    FAR_POLL_LATER = 0, /* the backend's own threads or descriptors will finish what is in flight */
    FAR_POLL_SOON = 1,  /* the same, but it is worth spinning for */
    FAR_POLL_NEEDED = 2, /* only polling will finish it */
    FAR_POLL_WORKED = 3,
} far_poll;

enum far_backend_flags {
    FAR_BACKEND_NOTIFIES = 1 << 0,
    FAR_BACKEND_ALWAYS = 1 << 1, /* opened even with none of its paths allowed */
    FAR_BACKEND_CALLS = 1 << 2,
    FAR_BACKEND_NETWORK = 1 << 3,    /* probe is quick, and says where it listens: that is logged */
    FAR_BACKEND_WINDOW_OPS = 1 << 4, /* see <farcopy/backend/window_op.h> */
};

/* `state` is what `open` gave, and `context` what `link_open` gave. Entries marked optional may be
 * null. Only open, close, probe, region_close, revoke and link_close may wait, for a bounded time.
 */
typedef struct far_backend {
    uint32_t version; /* FAR_BACKEND_VERSION */
    uint32_t flags;
    size_t size; /* sizeof(far_backend); the entries beyond it count as null */
    const char *name;
    const char *const *paths; /* their names, ending in null */
    int priority;             /* backends are asked for a route from the lowest value up */

    /* A FAR_KIND_BIT for each kind of memory that the backend takes on either side of a transfer. 0
     * stands for host and GPU memory. The backend hears of no other transfers or regions. */
    uint32_t local_kinds;
    uint32_t remote_kinds;

    const far_option *options; /* optional: the backend's own, ending in one without a name */

    /* `index` is for far_region_context and far_backend_options. FAR_ERR_UNSUPPORTED leaves the
     * agent without this backend, and the message becomes its paths' detail. Any other error fails
     * far_agent_create. */
    far_status (*open)(far_agent *agent, unsigned index, uint32_t allowed, void **state);

    /* Every link and region is closed by now. The agent's threads still run. */
    void (*close)(void *state);

    /* Whether a path works on this host; `detail` says on what, or why not. */
    bool (*probe)(void *state, unsigned path, char *detail, size_t size);

    /* Optional. Up to 65,535 bytes for the metadata, asked for each time that is made. They stay
     * as they are until `close`, even if a later call gives others. No peer can know of the agent
     * before the first call, so a backend that listens begins to only then. */
    const void *(*address)(void *state, size_t *length);

    /* Optional. Close is called once nothing is inside the region, and none can enter. */
    far_status (*region_open)(void *state, far_region *region);
    void (*region_close)(void *state, far_region *region);

    /* Optional. Cuts off the sessions for which far_session_revoked has become true. */
    void (*revoke)(void *state);

    /* Open connects nothing yet, and is not called again for a peer once it has succeeded. Close is
     * called with no chunk in flight and no other call on the link under way. */
    far_status (*link_open)(void *state, far_link *link, void **context);
    void (*link_close)(void *context);

    /* Called for each post, so it must be quick. Gives FAR_OK and a route; FAR_PENDING while it
     * connects, with far_link_changed to follow; FAR_ERR_NO_PATH to pass; or another error with a
     * message, which the transfer gets if no later backend takes it. */
    far_status (*route)(void *context, const far_query *query, far_answer *answer);

    /* Posting threads call this, several at once. It should not make one of them wait for
     * another. */
    void (*submit)(void *context, far_chunk *chunk);

    /* Acts on far_chunk_order for each chunk that the link has. The core repeats the call until the
     * stopped chunks have been handed back. */
    void (*cancel_pending)(void *context);

    /* Optional. Lets a waiting thread finish chunks, without blocking. */
    far_poll (*poll)(void *context);

    /* Optional. Marks the start and the end of a period in which a thread polls the link, so that
     * the backend need wake no thread. Calls nest. */
    void (*set_polling)(void *context, bool polling);

    /* Optional, for a backend that lets a peer store into the agent's memory without it: see
     * <farcopy/backend/mapped_window.h>. `map` opens a peer's region to direct loads and stores, or
     * gives FAR_PENDING or FAR_ERR_NO_PATH. `has_active_access` is called after `revoke`, and says
     * whether an agent of that name may still be storing. */
    far_status (*map)(void *context, const far_region_view *region,
                      far_mapped_window **mapped_window);
    bool (*has_active_access)(void *state, const char *name);

    /* Optional. Answers a far_link_call, on any thread and without waiting. `message` may lie in
     * memory that the caller can change. With FAR_OK all of `reply` must be written. */
    far_status (*answer)(void *state, const void *message, size_t length, void *reply,
                         size_t reply_length);

    /* Optional. Does for this backend what far_agent_wait_pinned says, up to the time `until`. */
    far_status (*wait_pinned)(void *state, uint64_t until);

    /* Optional. A thread of the program that waits for a peer calls `serve` again and again, which
     * answers calls that have arrived, without blocking, and returns whether there were any.
     * `incarnation` is that of the peer whose calls the thread expects, FAR_LATEST_CALLER, or 0.
     * `*held` is null at first, and is the backend's to set; if it does, `stop_serving` gets that
     * value at the end, perhaps on another thread. */
    bool (*serve)(void *state, uint64_t incarnation, void **held);
    void (*stop_serving)(void *state, void *held);
} far_backend;

/* Stands for whichever peer has called last. */
#define FAR_LATEST_CALLER UINT64_MAX

/* Each *.so in the `backend_dir` folder exports this function. It gets the core's
 * FAR_BACKEND_VERSION, and returns its table or null. A table with the name of a built-in backend
 * takes its place, and can pass calls down to it. */
FAR_API const far_backend *far_backend_entry(uint32_t version);

/* Copies the table of a built-in backend. The caller sets `table->size`. */
FAR_API far_status far_backend_builtin(const char *name, far_backend *table);

/* For a backend's own public calls: checks the handle, and gives the state that the backend of this
 * name has in the agent. Gives FAR_ERR_NO_PATH, and says why, if it is not open there. */
FAR_API far_status far_agent_backend_state(far_agent *agent, const char *name, void **state);

#ifdef __cplusplus
}
#endif

#endif

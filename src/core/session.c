#include "core/session.h"

#include "core/agent.h"
#include "core/queue.h"

#include <farcopy/backend/array.h>
#include <farcopy/backend/clock.h>

#include <stdlib.h>
#include <string.h>

/* How many notifications a sender may deliver while an earlier one is still unconfirmed. */
enum { MOST_REMEMBERED = 1 << 22 };

#define ACCESS_DRAIN_TIMEOUT (100 * FAR_MILLISECOND)

struct far_session {
    far_agent *agent;
    uint64_t incarnation;
    uint64_t id;
    far_gate gate;

    /* Under the sessions' lock. */
    far_interval node;
    size_t users;
    uint64_t metadata_epoch; /* the lowest that it was opened with */
    far_session *next_revoked;
    const _Atomic uint64_t *counters; /* the peer's own, or null */

    far_sender sender;

    far_mutex lock;
    uint64_t floor;
    uint64_t *seen; /* the notifications from `floor` up, sorted */
    size_t seen_count;
    size_t seen_capacity;

    char name[];
};

size_t far_sessions_count(far_sessions *sessions)
{
    far_lock(&sessions->lock);
    size_t count = sessions->count;
    far_unlock(&sessions->lock);
    return count;
}

void far_sessions_served(far_sessions *sessions, uint64_t bytes[2])
{
    far_lock(&sessions->lock);
    for (size_t i = 0; i < 2; i++) {
        bytes[i] = atomic_load(&sessions->served[i]);
        FAR_INTERVALS_EACH (node, sessions->open, far_covering(UINT64_MAX, 0)) {
            const far_session *session = FAR_CONTAINER(node, far_session, node);
            bytes[i] += session->counters ? atomic_load(&session->counters[i]) : 0;
        }
    }
    far_unlock(&sessions->lock);
}

uint64_t far_sessions_least_epoch(far_sessions *sessions, const char *name)
{
    far_lock(&sessions->lock);
    uint64_t least = far_bans_least_epoch(&sessions->bans, name);
    far_unlock(&sessions->lock);
    return least;
}

/* An open session began after its name was last revoked, so its metadata epoch is recent enough. */
static bool has_open_session(far_sessions *sessions, const char *name, uint64_t metadata_epoch)
{
    FAR_INTERVALS_EACH (node, sessions->open, far_name_index_query(name)) {
        const far_session *session = FAR_CONTAINER(node, far_session, node);
        if (session->metadata_epoch <= metadata_epoch && !far_gate_closed(&session->gate) &&
            strcmp(session->name, name) == 0)
            return true;
    }
    return false;
}

static far_status refuse(const far_agent *agent, const char *name)
{
    return FAR_FAIL(FAR_ERR_REVOKED, "'%s' has revoked '%s', which needs newer metadata from it",
                    agent->self->name, name);
}

static far_status open_locked(far_agent *agent, const char *name, uint64_t incarnation, uint64_t id,
                              uint64_t metadata_epoch, far_session **opened)
{
    far_sessions *sessions = &agent->sessions;
    if (metadata_epoch < far_bans_least_epoch(&sessions->bans, name) &&
        !has_open_session(sessions, name, metadata_epoch))
        return refuse(agent, name);
    FAR_INTERVALS_EACH (node, sessions->open, far_name_index_query(name)) {
        far_session *session = FAR_CONTAINER(node, far_session, node);
        if (session->incarnation == incarnation && session->id == id &&
            !far_gate_closed(&session->gate) && strcmp(session->name, name) == 0) {
            session->users++;
            session->metadata_epoch = far_min(session->metadata_epoch, metadata_epoch);
            *opened = session;
            return FAR_OK;
        }
    }

    size_t name_size = strlen(name) + 1;
    far_session *session = calloc(1, sizeof *session + name_size);
    if (!session)
        return FAR_FAIL_MEMORY("a session");
    session->agent = agent;
    session->incarnation = incarnation;
    session->id = id;
    session->users = 1;
    session->metadata_epoch = metadata_epoch;
    session->sender = (far_sender){agent, session->name, incarnation, NULL};
    memcpy(session->name, name, name_size);
    far_name_index_insert(&sessions->open, &session->node, name);
    sessions->count++;
    *opened = session;
    return FAR_OK;
}

far_status far_session_open(far_agent *agent, const char *name, uint64_t incarnation, uint64_t id,
                            uint64_t metadata_epoch, far_session **session)
{
    far_lock(&agent->sessions.lock);
    far_status status = open_locked(agent, name, incarnation, id, metadata_epoch, session);
    far_unlock(&agent->sessions.lock);
    return status;
}

void far_session_close(far_session *session)
{
    far_sessions *sessions = &session->agent->sessions;
    far_lock(&sessions->lock);
    bool last = --session->users == 0;
    if (last) {
        far_intervals_remove(&sessions->open, &session->node);
        sessions->count--;
    }
    far_unlock(&sessions->lock);
    if (last) {
        far_reassembly_release(&session->sender);
        free(session->seen);
        free(session);
    }
}

far_status far_session_enter(far_session *session)
{
    return far_gate_enter(&session->gate) ? FAR_OK : refuse(session->agent, session->name);
}

void far_session_leave(far_session *session)
{
    far_gate_leave(&session->gate);
}

bool far_session_revoked(const far_session *session)
{
    return far_gate_closed(&session->gate);
}

void far_session_count(far_session *session, far_operation operation, uint64_t bytes)
{
    atomic_fetch_add_explicit(&session->agent->sessions.served[operation == FAR_WRITE], bytes,
                              memory_order_relaxed);
}

void far_session_set_counters(far_session *session, const void *counters)
{
    far_sessions *sessions = &session->agent->sessions;
    far_lock(&sessions->lock);
    for (size_t i = 0; session->counters && i < 2; i++)
        atomic_fetch_add(&sessions->served[i], atomic_load(&session->counters[i]));
    session->counters = counters;
    far_unlock(&sessions->lock);
}

/* ---- Revoking ---- */

/* Bans the name, closes the gates of its sessions, and holds them on the list `*revoked`. */
static far_status revoke_sessions(far_agent *agent, const char *name, far_session **revoked)
{
    far_sessions *sessions = &agent->sessions;
    FAR_TRY(
        far_bans_add(&sessions->bans, name, atomic_fetch_add(&agent->self->metadata_epoch, 1) + 1));

    FAR_INTERVALS_EACH (node, sessions->open, far_name_index_query(name)) {
        far_session *session = FAR_CONTAINER(node, far_session, node);
        if (strcmp(session->name, name) == 0 && far_gate_close(&session->gate)) {
            session->users++;
            session->next_revoked = *revoked;
            *revoked = session;
        }
    }
    return FAR_OK;
}

static bool any_active_access(far_agent *agent, const char *name)
{
    for (unsigned i = 0; i < agent->backends.count; i++) {
        const far_backend_slot *slot = &agent->backends.slots[i];
        if (slot->open && slot->table->has_active_access &&
            slot->table->has_active_access(slot->state, name))
            return true;
    }
    return false;
}

/* Waits for accesses through mapped windows to end, which takes only moments unless the accessing
 * process is stopped. */
static far_status drain_accesses(far_agent *agent, const char *name)
{
    for (uint64_t until = far_now() + ACCESS_DRAIN_TIMEOUT; any_active_access(agent, name);) {
        if (far_now() >= until)
            return FAR_FAIL(FAR_ERR_BUSY,
                            "'%s' is shut out, and still in the midst of an access to a window",
                            name);
        far_nap(FAR_MILLISECOND);
    }
    return FAR_OK;
}

far_status far_agent_revoke(far_agent *agent, const char *name)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(name);
    if (!*name || strnlen(name, FAR_MAX_NAME + 1) > FAR_MAX_NAME)
        return FAR_FAIL(FAR_ERR_INVALID, "an agent's name has 1 to %d bytes", FAR_MAX_NAME);

    far_session *revoked = NULL;
    far_lock(&agent->sessions.revoking);
    far_lock(&agent->sessions.lock);
    far_status status = revoke_sessions(agent, name, &revoked);
    far_unlock(&agent->sessions.lock);

    for (unsigned i = 0; revoked && i < agent->backends.count; i++) {
        const far_backend_slot *slot = &agent->backends.slots[i];
        if (slot->open && slot->table->revoke)
            slot->table->revoke(slot->state);
    }
    while (revoked) {
        far_session *session = revoked;
        revoked = session->next_revoked;
        far_gate_drain(&session->gate);
        far_session_close(session);
    }
    far_unlock(&agent->sessions.revoking);
    FAR_TRY(status);
    return drain_accesses(agent, name);
}

/* ---- Notifications ---- */

/* How many of the remembered numbers are below `number`. */
static size_t count_below(const far_session *session, uint64_t number)
{
    size_t low = 0;
    for (size_t high = session->seen_count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (session->seen[middle] < number)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static far_status deliver_once(far_session *session, uint64_t number, uint64_t floor,
                               const void *message, size_t length)
{
    session->floor = far_max(session->floor, floor);
    size_t old = count_below(session, session->floor);
    session->seen_count -= old;
    if (old)
        memmove(session->seen, session->seen + old, session->seen_count * sizeof *session->seen);

    size_t position = count_below(session, number);
    if (number < session->floor ||
        (position < session->seen_count && session->seen[position] == number))
        return FAR_OK;
    if (session->seen_count == MOST_REMEMBERED)
        return FAR_FAIL(FAR_ERR_LIMIT, "too many notifications have passed an unconfirmed one");
    FAR_TRY(FAR_RESERVE(session->seen, session->seen_capacity, session->seen_count + 1));
    FAR_TRY(far_queue_notify(session->agent->queue, session->name, session->incarnation, message,
                             length));
    memmove(session->seen + position + 1, session->seen + position,
            (session->seen_count++ - position) * sizeof *session->seen);
    session->seen[position] = number;
    return FAR_OK;
}

far_status far_session_notify(far_session *session, uint64_t number, uint64_t floor,
                              const void *message, size_t length)
{
    if (length > FAR_MAX_NOTIFICATION)
        return FAR_FAIL(FAR_ERR_LIMIT, "a notification has at most %u bytes", FAR_MAX_NOTIFICATION);
    FAR_TRY(far_session_enter(session));
    far_lock(&session->lock);
    far_status status = number ? deliver_once(session, number, floor, message, length)
                               : far_reassembly_take(&session->sender, message, length);
    far_unlock(&session->lock);
    far_session_leave(session);
    return status;
}

far_status far_session_call(far_session *session, const void *message, size_t length, void *reply,
                            size_t reply_length)
{
    FAR_TRY(far_session_enter(session));
    far_status status = far_is_receipt_request(message, length, reply_length)
                            ? far_reassembly_answer(&session->sender, message, reply)
                            : far_call_answer(session->agent, message, length, reply, reply_length);
    far_session_leave(session);
    return status;
}

/* Clients and the objects that they own, as Linux's uverbs keeps them. */
#include "fabric.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

/* A handle is also a queue pair's number, which has 24 bits. None is given twice. */
enum { FIRST_HANDLE = 0x100, HANDLES = 1 << 24 };

static LIST_HEAD(, client) clients;
static object **objects;
static uint32_t object_slots;
static uint32_t next_handle = FIRST_HANDLE;

static void count(const object *counted, int change)
{
    card_counts *counts = &counted->client->card->counts;
    uint64_t *totals[KINDS] = {[QP] = &counts->queue_pairs,
                               [MW] = &counts->windows,
                               [MR] = &counts->registrations,
                               [CQ] = &counts->completion_queues};
    if (totals[counted->kind])
        *totals[counted->kind] += (uint64_t)change;
}

void *object_create(client *owner, kind what, size_t bytes, command *message)
{
    if (next_handle >= object_slots) {
        object_slots = 2 * next_handle;
        objects = reallocarray(objects, object_slots, sizeof(object *));
        if (!objects)
            die("growing the table of handles");
    }
    if (next_handle == HANDLES)
        die("every handle has been used");
    object *made = allocate(bytes);
    *made = (object){.kind = what, .handle = next_handle++, .client = owner};
    LIST_INSERT_HEAD(&owner->objects[what], made, link);
    count(made, 1);
    message->handle = made->handle;
    return objects[made->handle] = made;
}

void *object_find(const client *owner, kind what, uint32_t handle)
{
    object *found = handle >= FIRST_HANDLE && handle < next_handle ? objects[handle] : NULL;
    return found && found->kind == what && (!owner || found->client == owner) ? found : NULL;
}

void *object_place(object *placed, uint64_t bytes, command *message)
{
    client *owner = placed->client;
    uint64_t page = (uint64_t)getpagesize();
    uint64_t size = (bytes + page - 1) / page * page;
    uint64_t place = page;
    object *next = TAILQ_FIRST(&owner->placed);
    for (; next && next->place - place < size; next = TAILQ_NEXT(next, by_place))
        place = next->place + next->size;
    if (size > ARENA_BYTES - place)
        return NULL;
    if (next)
        TAILQ_INSERT_BEFORE(next, placed, by_place);
    else
        TAILQ_INSERT_TAIL(&owner->placed, placed, by_place);
    placed->size = size;
    placed->place = message->place = place;
    return owner->arena + place;
}

void object_destroy(object *gone)
{
    if (gone->kind == QP)
        pair_release((pair *)gone);
    else if (gone->kind == MR || gone->kind == MW)
        region_release((region *)gone);
    else if (gone->kind == CHANNEL)
        close(((channel *)gone)->pipe);
    else if (gone->kind == CQ && ((queue *)gone)->channel)
        ((queue *)gone)->channel->object.users--;
    if (gone->size) {
        if (madvise(gone->client->arena + gone->place, gone->size, MADV_REMOVE) != 0)
            die("clearing a queue");
        TAILQ_REMOVE(&gone->client->placed, gone, by_place);
    }
    count(gone, -1);
    LIST_REMOVE(gone, link);
    objects[gone->handle] = NULL;
    free(gone);
}

/* ---- Events and completions ---------------------------------------------------------------- */

static void tell(int pipe, const void *record, size_t size)
{
    if (write(pipe, record, size) < 0 && errno != EPIPE && errno != EAGAIN)
        die("raising an event");
}

void raise_event(const client *owner, enum ibv_event_type type, uint32_t handle)
{
    tell(owner->events, &(async_record){type, handle}, sizeof(async_record));
}

void raise_port_event(const card *changed, enum ibv_event_type type)
{
    for (client *each = LIST_FIRST(&clients); each; each = LIST_NEXT(each, link))
        if (each->card == changed)
            raise_event(each, type, 0);
}

static void raise_cq_event(const queue *target)
{
    if (target && target->channel)
        tell(target->channel->pipe, &target->object.handle, sizeof target->object.handle);
}

/* The InfiniBand specification, 11.6.3.2: an overrun is an error of the completion queue, and a
 * catastrophic one of each queue pair that uses it. */
static void overrun(queue *target)
{
    client *owner = target->object.client;
    target->broken = true;
    owner->card->counts.overruns++;
    raise_event(owner, IBV_EVENT_CQ_ERR, target->object.handle);
    for (object *each = LIST_FIRST(&owner->objects[QP]); each; each = LIST_NEXT(each, link)) {
        pair *user = (pair *)each;
        if (user->page->state != IBV_QPS_RESET &&
            (user->send_cq == target || user->recv_cq == target)) {
            pair_fail(user);
            raise_event(owner, IBV_EVENT_QP_FATAL, each->handle);
        }
    }
}

void queue_add(queue *target, const struct completed *entry, bool solicited)
{
    if (target->broken)
        return;
    if (!cq_push(target->page, entry))
        overrun(target);
    else if (cq_disarm(target->page, solicited || entry->wc.status != IBV_WC_SUCCESS))
        raise_cq_event(target);
}

static int queue_create(client *owner, command *message)
{
    channel *events = object_find(owner, CHANNEL, message->handle);
    uint64_t depth = (uint64_t)message->entries;
    if (depth < 1 || depth > owner->card->set.max_cqe || (message->handle && !events))
        return EINVAL;
    queue *made = object_create(owner, CQ, sizeof *made, message);
    made->page = object_place(&made->object, sizeof(cq_page) + depth * sizeof(completion), message);
    if (!made->page) {
        object_destroy(&made->object);
        return ENOMEM;
    }
    made->page->depth = (uint32_t)depth;
    made->channel = events;
    if (events)
        events->object.users++;
    return 0;
}

/* ---- Clients ------------------------------------------------------------------------------- */

client *client_add(int socket)
{
    struct ucred peer = {0};
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    client *added = allocate(sizeof *added);
    added->socket = socket;
    added->process = peer.pid;
    TAILQ_INIT(&added->placed);
    LIST_INSERT_HEAD(&clients, added, link);
    return added;
}

void client_remove(client *gone)
{
    for (kind what = 0; what < KINDS; what++)
        for (object *each = LIST_FIRST(&gone->objects[what]), *next; each; each = next) {
            next = LIST_NEXT(each, link);
            object_destroy(each);
        }
    if (gone->card) {
        gone->card->counts.contexts--;
        munmap(gone->arena, ARENA_BYTES);
        close(gone->memory);
        close(gone->events);
    }
    close(gone->socket);
    LIST_REMOVE(gone, link);
    free(gone);
}

/* Nothing that a client does may block the fabric. */
static int keep(int *descriptor)
{
    int kept = *descriptor;
    *descriptor = -1;
    fcntl(kept, F_SETFL, O_NONBLOCK);
    return kept;
}

void publish_rules(const card *changed)
{
    for (client *each = LIST_FIRST(&clients); each; each = LIST_NEXT(each, link)) {
        if (each->card != changed)
            continue;
        pinning_rules *rules = (pinning_rules *)each->arena;
        rules->max_mr_size = changed->set.max_mr_size;
        rules->pin_delay = changed->set.pin_delay;
        rules->memlock = changed->set.memlock;
        rules->peer_memory = changed->set.peer_memory;
    }
}

static int open_device(client *caller, card *opened, int *descriptors)
{
    caller->arena = mmap(NULL, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, descriptors[0], 0);
    if (caller->arena == MAP_FAILED)
        return errno;
    caller->memory = keep(&descriptors[1]);
    caller->events = keep(&descriptors[2]);
    caller->card = opened;
    opened->counts.contexts++;
    publish_rules(opened);
    return 0;
}

/* Linux's uverbs refuses to destroy an object that another depends on. */
static int destroy(const client *caller, uint32_t handle)
{
    object *found = NULL;
    for (kind what = 0; what < KINDS && !found; what++)
        found = object_find(caller, what, handle);
    if (!found || found->users)
        return found ? EBUSY : EINVAL;
    object_destroy(found);
    return 0;
}

static int serve_pair(pair *named, command *message)
{
    if (!named)
        return EINVAL;
    if (message->verb == MODIFY_QP)
        return pair_modify(named, message);
    if (message->verb == DOORBELL) {
        named->page->rung = false;
        pair_wake(named);
    }
    message->modify.attr = named->attr;
    message->modify.attr.qp_state = message->modify.attr.cur_qp_state = named->page->state;
    return 0;
}

int client_serve(client *caller, command *message, int *descriptors)
{
    card *named = card_numbered(message->card);
    switch (message->verb) {
    case SET_CARD:
        return cards_set(message->card, message->text);
    case COUNT_CARD:
        return cards_count(message->card, &message->counts);
    case QUERY_CARD:
        if (named)
            message->view = named->view;
        return named ? 0 : ENODEV;
    case OPEN_DEVICE:
        return named ? open_device(caller, named, descriptors) : ENODEV;
    case ALLOC_PD:
        object_create(caller, PD, sizeof(object), message);
        return 0;
    case REG_MR:
        return region_register(caller, message, descriptors[0]);
    case ALLOC_MW:
        return window_allocate(caller, message);
    case CREATE_CHANNEL:
        ((channel *)object_create(caller, CHANNEL, sizeof(channel), message))->pipe =
            keep(descriptors);
        return 0;
    case CREATE_CQ:
        return queue_create(caller, message);
    case RAISE_CQ_EVENT:
        raise_cq_event(object_find(caller, CQ, message->handle));
        return 0;
    case CREATE_QP:
        return pair_create(caller, message);
    case DESTROY:
        return destroy(caller, message->handle);
    default:
        return serve_pair(object_find(caller, QP, message->handle), message);
    }
}

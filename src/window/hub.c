#include "window/hub.h"

#include "core/transfer.h"
#include "window/circle.h"
#include "window/ping.h"
#include "window/window.h"

#include <stdlib.h>
#include <string.h>

static far_status answer(far_service *service, const void *message, size_t length, void *reply,
                         size_t reply_length)
{
    far_hub *hub = FAR_CONTAINER(service, far_hub, service);
    far_ask ask = {.reply = reply, .reply_length = reply_length};
    if (length < sizeof ask.head)
        return far_ask_refuse(&ask);
    memcpy(&ask.head, message, sizeof ask.head);
    ask.body = (const char *)message + sizeof ask.head;
    ask.body_length = length - sizeof ask.head;

    switch (ask.head.verb) {
    case FAR_VERB_PUT:
    case FAR_VERB_GET:
    case FAR_VERB_REDUCE:
    case FAR_VERB_COMPARE:
        return far_access_answer(hub, &ask);
    case FAR_VERB_LOOK_UP:
        return far_window_answer_look_up(hub, &ask);
    case FAR_VERB_LOCK:
    case FAR_VERB_UNLOCK:
    case FAR_VERB_DISOWN:
        return far_lock_answer(hub, &ask);
    case FAR_VERB_MAIL:
        return far_circle_answer_mail(hub, &ask);
    case FAR_VERB_PING:
        return far_circle_answer_ping(hub, &ask);
    default:
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "farcopy %s knows no call of kind %u", far_version(),
                        ask.head.verb);
    }
}

/* No group or window is left at this point, since each holds a reference to the agent's struct. */
static void destroy(far_service *service)
{
    far_hub *hub = FAR_CONTAINER(service, far_hub, service);
    void *letter;
    for (size_t position = 0; (letter = far_table_next(&hub->letters, &position));)
        free(letter);
    far_table_clear(&hub->letters);
    far_table_clear(&hub->lineages);
    far_table_clear(&hub->groups);
    far_table_clear(&hub->windows);
    free(hub);
}

far_status far_hub_of(far_agent *agent, far_hub **hub)
{
    far_service *service = far_agent_service(agent);
    if (!service) {
        far_hub *made = aligned_alloc(_Alignof(far_hub), sizeof *made);
        if (!made)
            return FAR_FAIL_MEMORY("the agent's groups");
        *made = (far_hub){.service = {answer, destroy}, .agent = agent};
        far_chain_init(&made->untold);
        for (size_t i = 0; i < FAR_WORKERS; i++)
            far_chain_init(&made->desks[i].requests);
        service = far_agent_install_service(agent, &made->service);
        if (service != &made->service)
            free(made);
    }
    *hub = FAR_CONTAINER(service, far_hub, service);
    return FAR_OK;
}

/* A lock request is safe to repeat: with the same ticket it keeps its place in the queue. */
static bool is_repeatable(far_verb verb)
{
    return verb == FAR_VERB_PUT || verb == FAR_VERB_GET || verb == FAR_VERB_LOOK_UP ||
           verb == FAR_VERB_LOCK || verb == FAR_VERB_PING || verb == FAR_VERB_DISOWN;
}

far_status far_ask_make(far_peer *peer, const far_ask *ask, far_transfer **transfer)
{
    far_call call = {&ask->head,
                     sizeof ask->head,
                     ask->body,
                     ask->body_length,
                     ask->reply,
                     ask->reply_length,
                     is_repeatable(ask->head.verb)};
    return far_call_make(peer, &call, transfer);
}

far_status far_ask_now(far_peer *peer, const far_ask *ask)
{
    far_transfer *transfer = NULL;
    FAR_TRY(far_ask_make(peer, ask, &transfer));
    return far_transfer_run(transfer);
}

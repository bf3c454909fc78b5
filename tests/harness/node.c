#include "harness/node.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The arguments and results of every call below. Bulk data goes through the scratch memory. */
struct call {
    far_agent *agent;
    far_queue *queue;
    far_peer *peer;
    far_region *region;
    bool whole;
    size_t length;
    uint64_t timeout;
    uint16_t port;
    char name[FAR_MAX_NAME + 1];
    far_agent_info info;
    note received;
};

static far_status run(const node *self, far_status (*function)(void *), struct call *call)
{
    call->agent = self->agent;
    call->queue = self->queue;
    return process_call(self->home, function, call, sizeof *call);
}

static void stage(node *self, const void *bytes, size_t length)
{
    check(length <= PROCESS_SCRATCH_BYTES);
    if (length)
        memcpy(process_scratch(self->home), bytes, length);
}

static far_status create_here(void *argument)
{
    struct call *call = argument;
    far_agent_options options = FAR_INIT(options);
    char *words = process_scratch(NULL);
    for (char *word; (word = strsep(&words, " "));) {
        const char *name = strsep(&word, "=");
        if (*name)
            FAR_TRY(far_option_parse(&options, name, word));
    }
    FAR_TRY(far_agent_create(call->name, &options, &call->agent));
    return far_agent_queue(call->agent, &call->queue);
}

static far_status destroy_here(void *argument)
{
    struct call *call = argument;
    FAR_TRY(far_queue_release(call->queue));
    return far_agent_destroy(call->agent);
}

void node_destroy(node *self)
{
    far_status status = run(self, destroy_here, &(struct call){0});
    self->agent = NULL;
    check_ok(status);
}

static void finish(void *argument)
{
    node *self = argument;
    if (!self->agent || !process_alive(self->home) || (self->home && test_abandoned()))
        return;
    if (self->home)
        process_resume(self->home);
    node_destroy(self);
}

node *node_start(process *home, const char *name, const char *options)
{
    node *self = test_memory(1, sizeof *self);
    self->home = home;
    self->name = test_text("%s", name);
    struct call call = {0};
    snprintf(call.name, sizeof call.name, "%s", name);
    options = options ? options : "";
    stage(self, options, strlen(options) + 1);
    check_ok(run(self, create_here, &call));
    self->agent = call.agent;
    self->queue = call.queue;
    test_defer(finish, self);
    return self;
}

static far_status metadata_here(void *argument)
{
    struct call *call = argument;
    void *scratch = process_scratch(NULL);
    void *bytes;
    FAR_TRY(far_agent_metadata(call->agent, call->whole ? NULL : scratch, call->length, &bytes,
                               &call->length));
    check(call->length <= PROCESS_SCRATCH_BYTES);
    memcpy(scratch, bytes, call->length);
    far_free(bytes);
    return FAR_OK;
}

blob node_metadata(node *self, far_region *const *regions, size_t count)
{
    struct call call = {.whole = !regions, .length = count};
    if (regions)
        stage(self, regions, count * sizeof(far_region *));
    check_ok(run(self, metadata_here, &call));
    blob metadata = {test_memory(call.length, 1), call.length};
    memcpy(metadata.bytes, process_scratch(self->home), call.length);
    return metadata;
}

static far_status load_here(void *argument)
{
    struct call *call = argument;
    return far_peer_add(call->agent, process_scratch(NULL), call->length, &call->peer);
}

far_peer *node_load(node *self, blob metadata)
{
    struct call call = {.length = metadata.length};
    stage(self, metadata.bytes, metadata.length);
    check_ok(run(self, load_here, &call));
    return call.peer;
}

far_peer *node_meet(node *self, node *other)
{
    return node_load(self, node_metadata(other, NULL, 0));
}

static far_status remove_here(void *argument)
{
    return far_peer_remove(((struct call *)argument)->peer);
}

far_status node_remove(node *self, far_peer *peer)
{
    return run(self, remove_here, &(struct call){.peer = peer});
}

static far_status revoke_here(void *argument)
{
    struct call *call = argument;
    return far_agent_revoke(call->agent, call->name);
}

far_status node_revoke(node *self, const char *name)
{
    struct call call = {0};
    snprintf(call.name, sizeof call.name, "%s", name);
    return run(self, revoke_here, &call);
}

static far_status deregister_here(void *argument)
{
    return far_region_deregister(((struct call *)argument)->region);
}

far_status node_deregister(node *self, far_region *region)
{
    return run(self, deregister_here, &(struct call){.region = region});
}

static far_status describe_here(void *argument)
{
    struct call *call = argument;
    return far_agent_describe(call->agent, &call->info);
}

far_agent_info node_describe(node *self)
{
    struct call call = {.info.size = sizeof call.info};
    check_ok(run(self, describe_here, &call));
    return call.info;
}

static far_status port_here(void *argument)
{
    static const char lead[] = "port ";
    struct call *call = argument;
    far_path_info info = FAR_INIT(info);
    for (size_t i = 0; far_agent_path(call->agent, i, &info) == FAR_OK; i++)
        if (strcmp(info.name, "tcp") == 0 && strncmp(info.detail, lead, strlen(lead)) == 0)
            call->port = (uint16_t)strtoul(info.detail + strlen(lead), NULL, 10);
    return FAR_OK;
}

uint16_t node_port(const node *self)
{
    struct call call = {0};
    check_ok(run(self, port_here, &call));
    return call.port;
}

static far_status notify_here(void *argument)
{
    struct call *call = argument;
    return far_notify(call->agent, call->peer, process_scratch(NULL), call->length);
}

far_status node_notify(node *self, far_peer *peer, const void *message, size_t length)
{
    stage(self, message, length);
    return run(self, notify_here, &(struct call){.peer = peer, .length = length});
}

static far_status receive_here(void *argument)
{
    struct call *call = argument;
    far_event event;
    size_t count;
    FAR_TRY(far_queue_wait(call->queue, &event, 1, call->timeout, &count));
    check(count == 1 && event.notification && !event.transfer);
    snprintf(call->received.sender, sizeof call->received.sender, "%s", event.notification->sender);
    call->received.incarnation = event.notification->incarnation;
    call->received.length = event.notification->length;
    memcpy(process_scratch(NULL), event.notification->message, event.notification->length + 1);
    far_free(event.notification);
    return FAR_OK;
}

far_status node_receive(node *self, uint64_t timeout, note *received)
{
    struct call call = {.timeout = timeout};
    far_status status = run(self, receive_here, &call);
    *received = call.received;
    received->message = process_scratch(self->home);
    return status;
}

/* The follower owns the remote memory. It validates commands, which may come from another host. */
#include "transfer/side.h"

#include "harness/net.h"

#include <endian.h>

static far_status prepare(struct side *side, const struct command *command, struct reply *reply)
{
    FAR_TRY(plan_check(&command->plan));
    FAR_TRY(side_prepare(side, &command->plan));
    reply->values[0] = (uintptr_t)side->own.pool.memory;
    return far_agent_metadata(side->agent, NULL, 0, &reply->blob, &reply->blob_length);
}

static far_status listen_for_sockets(int *listener, struct reply *reply)
{
    if (*listener < 0)
        FAR_TRY(net_listen("127.0.0.1:0", listener));
    unsigned port = 0;
    FAR_TRY(net_port(*listener, &port));
    reply->values[0] = port;
    return FAR_OK;
}

static far_status accept_socket(struct plain_link *link, int listener, uint64_t token)
{
    if (listener < 0 || link->socket_count == PLAIN_MAX_CHANNELS)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the other side asked for a socket too many");
    int *socket = &link->sockets[link->socket_count];
    FAR_TRY(net_accept(listener, false, socket));
    link->socket_count++;
    uint64_t received;
    FAR_TRY(net_read(*socket, &received, sizeof received));
    if (le64toh(received) != token)
        return FAR_FAIL(FAR_ERR_AUTH, "a stranger connected to the baseline's port");
    return FAR_OK;
}

static bool can_run(const struct side *side, uint64_t method, uint64_t threads)
{
    if (method >= PLAIN_SOCKET)
        return method < PLAIN_METHODS && threads >= 1 && threads <= side->link.socket_count;
    /* Only a leader that forked this process shares the rings, and its commands are trusted. */
    return side->link.rings != NULL;
}

static far_status run_plain(struct side *side, const struct command *command, struct reply *reply)
{
    if (!can_run(side, command->arguments[0], command->arguments[1]))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the other side asked for a baseline that cannot run");
    struct plain_job job;
    struct bench_round round = {0};
    FAR_TRY(side_plain_job(side, command->arguments[0], command->arguments[1], &job));
    FAR_TRY(plain_run(&job, &round));
    reply->values[0] = round.time;
    reply->values[1] = round.cpu;
    return FAR_OK;
}

static far_status run_command(struct side *side, int *listener, const struct command *command,
                              struct reply *reply)
{
    if (!side->agent && command->opcode != COMMAND_PREPARE && command->opcode != COMMAND_QUIT &&
        command->opcode != COMMAND_HAS_GPU)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the other side gave an order before a case");
    switch (command->opcode) {
    case COMMAND_PREPARE:
        return prepare(side, command, reply);
    case COMMAND_PROBE:
        side->other_address = command->arguments[0];
        reply->values[0] = plain_can_read(&side->link, side->other_address);
        return FAR_OK;
    case COMMAND_DRAW:
        side_draw(side);
        return FAR_OK;
    case COMMAND_CHECK:
        return side_check(side, NULL, command->arguments[0]);
    case COMMAND_CPU_TIME:
        reply->values[0] = bench_cpu_time(0);
        return FAR_OK;
    case COMMAND_LISTEN:
        return listen_for_sockets(listener, reply);
    case COMMAND_ACCEPT:
        return accept_socket(&side->link, *listener, command->arguments[0]);
    case COMMAND_PLAIN:
        return run_plain(side, command, reply);
    case COMMAND_HAS_GPU:
        reply->values[0] = side_has_gpu();
        return FAR_OK;
    case COMMAND_QUIT:
        return FAR_OK;
    default:
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the other side gave an unknown order");
    }
}

static far_status run_commands(struct side *side, int *listener)
{
    for (;;) {
        struct command command;
        struct reply reply = {0};
        FAR_TRY(control_receive_command(side, &command));
        far_status status = run_command(side, listener, &command, &reply);
        far_status sent = control_send_reply(side, status, &reply);
        far_free(reply.blob);
        FAR_TRY(sent);
        bool wrong_byte = command.opcode == COMMAND_CHECK && status == FAR_ERR_MISMATCH;
        if (command.opcode == COMMAND_QUIT || (status != FAR_OK && !wrong_byte))
            return status;
    }
}

far_status follower_run(struct side *side)
{
    int listener = -1;
    far_status status = run_commands(side, &listener);
    side_close(side);
    net_close(&listener);
    return status;
}

/* The follower owns the remote memory. It validates commands, which may come from another host. */
#include "transfer/side.h"

#include "net.h"

#include <endian.h>

static far_status prepare(struct side *side, const struct order *order, struct answer *answer)
{
    FAR_TRY(plan_check(&order->plan));
    FAR_TRY(side_prepare(side, &order->plan));
    answer->values[0] = (uintptr_t)side->own.pool.memory;
    return far_agent_metadata(side->agent, NULL, 0, &answer->blob, &answer->blob_length);
}

static far_status listen_for_sockets(int *listener, struct answer *answer)
{
    if (*listener < 0)
        FAR_TRY(net_listen("127.0.0.1:0", listener));
    unsigned port = 0;
    FAR_TRY(net_port(*listener, &port));
    answer->values[0] = port;
    return FAR_OK;
}

static far_status accept_socket(struct plain_link *link, int listener, uint64_t greeting)
{
    if (listener < 0 || link->socket_count == PLAIN_MAX_LANES)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the other side asked for a socket too many");
    int *socket = &link->sockets[link->socket_count];
    FAR_TRY(net_accept(listener, false, socket));
    link->socket_count++;
    uint64_t received;
    FAR_TRY(net_read(*socket, &received, sizeof received));
    if (le64toh(received) != greeting)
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

static far_status run_plain(struct side *side, const struct order *order, struct answer *answer)
{
    if (!can_run(side, order->arguments[0], order->arguments[1]))
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the other side asked for a baseline that cannot run");
    struct plain_job job;
    struct bench_round round = {0};
    FAR_TRY(side_plain_job(side, order->arguments[0], order->arguments[1], &job));
    FAR_TRY(plain_run(&job, &round));
    answer->values[0] = round.time;
    answer->values[1] = round.cpu;
    return FAR_OK;
}

static far_status obey(struct side *side, int *listener, const struct order *order,
                       struct answer *answer)
{
    if (!side->agent && order->verb != ORDER_PREPARE && order->verb != ORDER_QUIT)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the other side gave an order before a case");
    switch (order->verb) {
    case ORDER_PREPARE:
        return prepare(side, order, answer);
    case ORDER_PROBE:
        side->other_address = order->arguments[0];
        answer->values[0] = plain_can_read(&side->link, side->other_address);
        return FAR_OK;
    case ORDER_DEAL:
        side_deal(side);
        return FAR_OK;
    case ORDER_CHECK:
        return side_check(side, NULL, order->arguments[0]);
    case ORDER_CPU_TIME:
        answer->values[0] = bench_cpu_time(0);
        return FAR_OK;
    case ORDER_LISTEN:
        return listen_for_sockets(listener, answer);
    case ORDER_ACCEPT:
        return accept_socket(&side->link, *listener, order->arguments[0]);
    case ORDER_PLAIN:
        return run_plain(side, order, answer);
    case ORDER_QUIT:
        return FAR_OK;
    default:
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the other side gave an unknown order");
    }
}

static far_status obey_all(struct side *side, int *listener)
{
    for (;;) {
        struct order order;
        struct answer answer = {0};
        FAR_TRY(order_receive(side, &order));
        far_status status = obey(side, listener, &order, &answer);
        far_status sent = answer_send(side, status, &answer);
        far_free(answer.blob);
        FAR_TRY(sent);
        bool wrong_byte = order.verb == ORDER_CHECK && status == FAR_ERR_MISMATCH;
        if (order.verb == ORDER_QUIT || (status != FAR_OK && !wrong_byte))
            return status;
    }
}

far_status follow(struct side *side, int listener)
{
    far_status status = obey_all(side, &listener);
    side_close(side);
    net_close(&listener);
    return status;
}

#include "net/dial.h"

#include <farcopy/backend/clock.h>

#include <errno.h>
#include <stdio.h>
#include <sys/epoll.h>

#define HANDSHAKE_TIMEOUT (5 * FAR_SECOND)

static void stop(far_dial *dial)
{
    dial->active = false;
    far_loop_cancel(dial->loop, &dial->timer);
    for (unsigned i = 0; i < dial->leg_count; i++)
        if (dial->legs[i].channel.descriptor >= 0)
            far_loop_unwatch(dial->loop, &dial->legs[i].watch);
}

static void reset_legs(far_dial *dial)
{
    for (unsigned i = 0; i < dial->leg_count; i++) {
        far_socket_abort(dial->legs[i].channel.descriptor);
        far_channel_close(&dial->legs[i].channel);
    }
}

void far_dial_cancel(far_dial *dial)
{
    if (!dial->active)
        return;
    stop(dial);
    reset_legs(dial);
}

static void finish(far_dial *dial, far_status status)
{
    (void)snprintf(dial->cause, sizeof dial->cause, "%s", status == FAR_OK ? "" : far_last_error());
    stop(dial);
    dial->done(dial, status);
    reset_legs(dial);
}

static far_status connect_error(int error)
{
    (void)far_fail_errno(error, "cannot connect");
    return error == ECONNREFUSED ? FAR_ERR_PEER_LOST : FAR_ERR_TIMEOUT;
}

static far_status advance(far_dial_leg *leg)
{
    far_dial *dial = leg->dial;
    if (!leg->connected && (dial->error = far_socket_error(leg->channel.descriptor)))
        return connect_error(dial->error);
    if (!dial->connected) {
        far_loop_cancel(dial->loop, &dial->timer);
        far_loop_defer(dial->loop, &dial->timer, HANDSHAKE_TIMEOUT);
    }
    dial->connected = leg->connected = true;
    far_status status = far_handshake_initiate(&leg->handshake, &leg->channel);
    if (status == FAR_OK && --dial->legs_left > 0) {
        far_loop_unwatch(dial->loop, &leg->watch);
        return FAR_PENDING;
    }
    if (status != FAR_PENDING)
        return status == FAR_ERR_PEER_LOST ? FAR_ERR_TIMEOUT : status;
    FAR_TRY(far_loop_watch(dial->loop, &leg->watch, leg->handshake.sending ? EPOLLOUT : EPOLLIN));
    return FAR_PENDING;
}

static void on_ready(far_watch *watch, uint32_t events)
{
    (void)events;
    far_dial_leg *leg = FAR_CONTAINER(watch, far_dial_leg, watch);
    far_status status = leg->dial->error ? connect_error(leg->dial->error) : advance(leg);
    if (status != FAR_PENDING)
        finish(leg->dial, status);
}

static void on_timer(far_task *task)
{
    far_dial *dial = FAR_CONTAINER(task, far_dial, timer);
    if (dial->error)
        finish(dial, connect_error(dial->error));
    else
        finish(dial, far_fail(FAR_ERR_TIMEOUT, "its %s does not answer",
                              dial->connected ? "process" : "host"));
}

void far_dial_start(far_dial *dial, far_loop *loop, const far_pairing *pairing,
                    const far_handshake *handshake, uint64_t timeout)
{
    const far_interface *local = &pairing->local;
    dial->leg_count = dial->legs_left = handshake->hello.bulk ? 1 : 2;
    dial->error = 0;
    dial->active = true;
    dial->connected = false;
    dial->loop = loop;
    dial->timer = (far_task){.run = on_timer};
    for (far_dial_leg *leg = dial->legs; leg < dial->legs + dial->leg_count; leg++) {
        int descriptor =
            far_socket_connect(&pairing->remote, pairing->bind_address ? &local->address : NULL,
                               pairing->bind_device ? local->name : NULL);
        if (descriptor < 0)
            dial->error = errno;
        *leg = (far_dial_leg){.dial = dial,
                              .handshake = *handshake,
                              .channel.descriptor = descriptor,
                              .watch = {on_ready, descriptor}};
        if (descriptor >= 0 && far_loop_watch(loop, &leg->watch, EPOLLOUT) != FAR_OK)
            dial->error = ENOMEM;
    }
    far_loop_defer(loop, &dial->timer, dial->error ? 0 : timeout);
}

void far_dial_report_add(far_dial_report *report, const far_dial *dial, const far_pairing *pairing)
{
    enum { ENDING_BYTES = 64 };
    const char *result = dial->cause;
    if (dial->active && (dial->connected || !*result))
        result = dial->connected ? "its process has not answered yet" : "no answer yet";
    if (!*result)
        return;
    char address[FAR_ADDRESS_TEXT];
    size_t room = report->left_out ? 0 : sizeof report->text - ENDING_BYTES - report->used;
    size_t length = (size_t)snprintf(
        report->text + report->used, room, "%s%s from %s: %s", report->used ? "; " : "tried ",
        far_address_format(&pairing->remote, address), pairing->local.name, result);
    if (length < room)
        report->used += length;
    else
        report->left_out++;
}

const char *far_dial_report_end(far_dial_report *report)
{
    report->text[report->used] = '\0';
    if (report->left_out)
        (void)snprintf(report->text + report->used, sizeof report->text - report->used,
                       "; and %zu more, which the debug log names", report->left_out);
    return report->text;
}

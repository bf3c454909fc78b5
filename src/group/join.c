/* Creates a world group from a launcher's environment. The ranks meet at a listener of rank 0. In
 * each round the other ranks send their parts to it, and poll until it has published all the
 * parts. */
#include "group/group.h"

#include "group/launcher.h"
#include "net/exchange/exchange.h"

#include <farcopy/backend/array.h>
#include <farcopy/backend/bytes.h>
#include <farcopy/backend/clock.h>
#include <farcopy/backend/parse.h>
#include <farcopy/backend/sized.h>

#include <stdlib.h>

#define DEFAULT_TIMEOUT (300 * FAR_SECOND)
#define LONGEST_PAUSE (100 * FAR_MILLISECOND)

/* Each rendezvous message begins with the job, the round, a rank and the number of ranks. */
enum { HEADER_BYTES = 28 };

struct rendezvous {
    far_group_options options;
    far_launch launch;
    char host[256];
    uint32_t port;
    uint64_t deadline;
    far_listener *listener;
    uint32_t round;
    far_writer message; /* what this rank sends or publishes in the round */
    far_error outcome;  /* of the round */
};

/* ---- The rendezvous address ---- */

static far_status set_host(struct rendezvous *rendezvous, const char *host, size_t length)
{
    int port = -1;
    if (!far_parse_host(host, length, rendezvous->host, sizeof rendezvous->host, &port) ||
        port >= 0)
        return FAR_FAIL(FAR_ERR_INVALID,
                        "the rendezvous has no host, or one malformed or too long");
    return FAR_OK;
}

static far_status find_address(struct rendezvous *rendezvous)
{
    const char *given = rendezvous->options.rendezvous;
    const char *address = given ? given : secure_getenv("FARCOPY_RENDEZVOUS");
    if (address) {
        const char *colon = strrchr(address, ':');
        if (!colon || strcmp(colon, ":0") == 0)
            return FAR_FAIL(FAR_ERR_INVALID, "the rendezvous is '%s', and not HOST:PORT", address);
        FAR_TRY(far_launch_number("the port of the rendezvous", colon + 1, UINT16_MAX,
                                  &rendezvous->port));
        return set_host(rendezvous, address, (size_t)(colon - address));
    }
    const char *host = secure_getenv("MASTER_ADDR");
    const char *port = secure_getenv("MASTER_PORT");
    if (!host || !port)
        return FAR_FAIL(FAR_ERR_NOT_FOUND,
                        "the ranks have no place to meet: set FARCOPY_RENDEZVOUS to HOST:PORT, "
                        "where HOST is that of rank 0");
    FAR_TRY(far_launch_number("MASTER_PORT", port, UINT16_MAX - 1, &rendezvous->port));
    rendezvous->port++;
    return set_host(rendezvous, host, strlen(host));
}

/* ---- Rounds ---- */

static uint64_t time_left(const struct rendezvous *rendezvous)
{
    uint64_t now = far_now();
    return rendezvous->deadline > now ? rendezvous->deadline - now : 1;
}

static far_status make_message(struct rendezvous *rendezvous, const void *bytes, size_t length)
{
    far_writer *message = &rendezvous->message;
    FAR_TRY(FAR_RESERVE(message->buffer, message->capacity, HEADER_BYTES + length));
    message->used = 0;
    far_write_number(message, rendezvous->launch.job.launch, 8);
    far_write_number(message, rendezvous->launch.job.allocation, 8);
    far_write_number(message, rendezvous->round, 4);
    far_write_number(message, rendezvous->launch.rank, 4);
    far_write_number(message, rendezvous->launch.size, 4);
    far_write_bytes(message, bytes, length);
    return FAR_OK;
}

static bool is_of_this_job(const struct rendezvous *rendezvous, far_reader *reader)
{
    const far_job *own = &rendezvous->launch.job;
    uint64_t launch = far_read_number(reader, 8);
    uint64_t allocation = far_read_number(reader, 8);
    return !reader->failed && launch == own->launch &&
           (allocation == own->allocation || !allocation || !own->allocation);
}

/* Reads the header's fields after the job. Returns FAR_PENDING for the previous round's message. */
static far_status read_header(const struct rendezvous *rendezvous, far_reader *reader,
                              size_t length, uint32_t *rank)
{
    uint64_t round = far_read_number(reader, 4);
    *rank = (uint32_t)far_read_number(reader, 4);
    uint64_t size = far_read_number(reader, 4);
    if (reader->failed || size != rendezvous->launch.size || *rank >= size)
        return FAR_FAIL(FAR_ERR_MISMATCH, "the ranks disagree on their number");
    if (round + 1 == rendezvous->round)
        return FAR_PENDING;
    if (round != rendezvous->round || reader->left != length)
        return FAR_FAIL(FAR_ERR_MISMATCH, "rank %" PRIu32 " is out of step", *rank);
    return FAR_OK;
}

/* Returns FAR_PENDING at the deadline. A part from another job is ignored, so that it cannot fail
 * this job. Its sender learns of the mistake when it fetches the result. */
static far_status receive_part(const struct rendezvous *rendezvous, void **part, far_reader *reader)
{
    while (far_now() < rendezvous->deadline) {
        size_t length = 0;
        FAR_TRY(far_check_interrupted(&rendezvous->options));
        far_status status = far_listener_receive(
            rendezvous->listener, far_min(time_left(rendezvous), LONGEST_PAUSE), part, &length);
        if (status == FAR_PENDING)
            continue;
        FAR_TRY(status);
        *reader = (far_reader){*part, length, false};
        if (is_of_this_job(rendezvous, reader))
            return FAR_OK;
        far_log(FAR_LOG_WARN,
                "a process of another job has come to the rendezvous on port %" PRIu32,
                rendezvous->port);
        far_free(*part);
    }
    return FAR_PENDING;
}

static far_status collect_part(const struct rendezvous *rendezvous, bool *arrived, uint8_t *all,
                               size_t length)
{
    void *part = NULL;
    far_reader reader = {0};
    uint32_t rank = 0;
    far_status status = receive_part(rendezvous, &part, &reader);
    if (status == FAR_PENDING) {
        while (arrived[rank])
            rank++;
        return FAR_FAIL(FAR_ERR_TIMEOUT, "rank %" PRIu32 " has not come", rank);
    }
    FAR_TRY(status);
    status = read_header(rendezvous, &reader, length, &rank);
    if (status == FAR_PENDING || (status == FAR_OK && arrived[rank]))
        status = FAR_FAIL(FAR_ERR_MISMATCH, "two processes have the rank %" PRIu32, rank);
    if (status == FAR_OK) {
        arrived[rank] = true;
        memcpy(all + rank * length, reader.at, length);
    }
    far_free(part);
    return status;
}

static far_status run_root_round(struct rendezvous *rendezvous, void *all, size_t length)
{
    bool *arrived = calloc(rendezvous->launch.size, sizeof *arrived);
    if (!arrived)
        return FAR_FAIL_MEMORY("the rendezvous");
    arrived[0] = true;
    far_status status = FAR_OK;
    for (uint32_t count = 1; status == FAR_OK && count < rendezvous->launch.size; count++)
        status = collect_part(rendezvous, arrived, all, length);
    free(arrived);
    FAR_TRY(status);
    FAR_TRY(make_message(rendezvous, all, rendezvous->launch.size * length));
    return far_listener_publish(rendezvous->listener, rendezvous->message.buffer,
                                rendezvous->message.used);
}

static far_fetch_options fetch_options(const struct rendezvous *rendezvous)
{
    return (far_fetch_options){sizeof(far_fetch_options), rendezvous->options.token,
                               time_left(rendezvous), 0};
}

static far_status fetch_whole(const struct rendezvous *rendezvous, void *all, size_t length)
{
    far_fetch_options options = fetch_options(rendezvous);
    void *whole = NULL;
    far_reader reader = {0};
    uint32_t rank = 0;
    FAR_TRY(far_metadata_fetch(rendezvous->host, rendezvous->port, &options, &whole, &reader.left));
    reader.at = whole;
    far_status status =
        is_of_this_job(rendezvous, &reader)
            ? read_header(rendezvous, &reader, length, &rank)
            : far_fail(FAR_ERR_MISMATCH,
                       "another job meets there: give each job a rendezvous of its own, or to join "
                       "several launches set FARCOPY_JOB_ID to the same text in all");
    if (status == FAR_OK)
        memcpy(all, reader.at, length);
    far_free(whole);
    return status;
}

/* The first round retries, since rank 0 may not be listening yet and its name may not resolve. */
static far_status send_part(const struct rendezvous *rendezvous)
{
    for (uint64_t pause = FAR_MILLISECOND;; pause = far_min(2 * pause, LONGEST_PAUSE)) {
        far_fetch_options options = fetch_options(rendezvous);
        far_status status = far_metadata_send(rendezvous->host, rendezvous->port, &options,
                                              rendezvous->message.buffer, rendezvous->message.used);
        if (rendezvous->round > 1 || (status != FAR_ERR_PEER_LOST && status != FAR_ERR_NOT_FOUND))
            return status;
        if (time_left(rendezvous) <= pause)
            return far_fail(FAR_ERR_TIMEOUT, "nothing came to listen in time: %s",
                            far_last_error());
        far_nap(pause);
        FAR_TRY(far_check_interrupted(&rendezvous->options));
    }
}

static far_status run_member_round(struct rendezvous *rendezvous, const void *own, void *all,
                                   size_t length)
{
    FAR_TRY(make_message(rendezvous, own, length));
    FAR_TRY(send_part(rendezvous));
    for (uint64_t pause = FAR_MILLISECOND; far_now() < rendezvous->deadline;
         pause = far_min(2 * pause, LONGEST_PAUSE)) {
        far_nap(pause);
        FAR_TRY(far_check_interrupted(&rendezvous->options));
        far_status status = fetch_whole(rendezvous, all, rendezvous->launch.size * length);
        if (status != FAR_PENDING)
            return status;
    }
    return FAR_FAIL(FAR_ERR_TIMEOUT, "not all ranks have come");
}

/* far_group_create knows no cause of an all-gather's failure, so the rendezvous keeps it. */
static int gather(void *context, const void *own, void *all, size_t length)
{
    struct rendezvous *rendezvous = context;
    rendezvous->round++;
    memcpy(all, own, length);
    if (rendezvous->launch.rank > 0)
        far_error_keep(&rendezvous->outcome, run_member_round(rendezvous, own, all, length));
    else if (rendezvous->listener)
        far_error_keep(&rendezvous->outcome, run_root_round(rendezvous, all, length));
    return rendezvous->outcome.status != FAR_OK;
}

/* ---- Joining ---- */

static far_status open_listener(far_agent *agent, struct rendezvous *rendezvous)
{
    far_listener_options options = {sizeof options, rendezvous->host, rendezvous->options.token,
                                    rendezvous->port, FAR_LISTENER_RECEIVES};
    FAR_TRY(make_message(rendezvous, NULL, 0));
    return far_listener_create_publishing(agent, &options, rendezvous->message.buffer,
                                          rendezvous->message.used, &rendezvous->listener);
}

static void close_listener(struct rendezvous *rendezvous)
{
    if (rendezvous->listener)
        (void)far_listener_release(rendezvous->listener); /* the handle is good */
    rendezvous->listener = NULL;
}

/* After the first barrier all ranks have fetched the result. After the second, the port is free for
 * another rendezvous. */
static far_status finish_rendezvous(struct rendezvous *rendezvous, far_group *group)
{
    uint64_t timeout = group->options.timeout;
    group->options.timeout = time_left(rendezvous);
    FAR_TRY(far_collective_gather(&group->collective, NULL, NULL, 0));
    close_listener(rendezvous);
    FAR_TRY(far_collective_gather(&group->collective, NULL, NULL, 0));
    group->options.timeout = timeout;
    return FAR_OK;
}

static far_status run_rendezvous(far_agent *agent, struct rendezvous *rendezvous, far_group **group)
{
    far_group *made = NULL;
    if (rendezvous->launch.rank == 0 && rendezvous->launch.size > 1)
        FAR_TRY(open_listener(agent, rendezvous));
    far_status status = far_group_create(agent, rendezvous->launch.rank, rendezvous->launch.size,
                                         gather, rendezvous, &rendezvous->options, &made);
    if (status != FAR_OK)
        return rendezvous->outcome.status == FAR_OK ? status
                                                    : far_error_raise(&rendezvous->outcome);
    status = finish_rendezvous(rendezvous, made);
    if (status != FAR_OK) {
        far_group_drop(made);
        return status;
    }
    *group = made;
    return FAR_OK;
}

far_status far_group_join(far_agent *agent, const far_group_options *options, far_group **group)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(group);
    struct rendezvous rendezvous = {0};
    far_group_options *given = &rendezvous.options;
    FAR_TRY(far_sized_read(given, sizeof *given, options, "far_group_options"));
    FAR_TRY(far_launch_read(&rendezvous.launch));
    rendezvous.deadline = far_after(far_now(), given->timeout ? given->timeout : DEFAULT_TIMEOUT);
    if (rendezvous.launch.size <= 1)
        return run_rendezvous(agent, &rendezvous, group);

    FAR_TRY(find_address(&rendezvous));
    far_status status = run_rendezvous(agent, &rendezvous, group);
    if (status != FAR_OK)
        far_fail(status, "at the rendezvous %s:%" PRIu32 ": %s", rendezvous.host, rendezvous.port,
                 far_last_error());
    close_listener(&rendezvous);
    free(rendezvous.message.buffer);
    return status;
}

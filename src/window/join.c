/* A world group from a launcher's environment. The ranks meet at a listener of rank 0: in each
 * round the others send it their parts, and fetch until it has published the whole. */
#include "window/group.h"

#include "base/bytes.h"
#include "base/clock.h"
#include "base/parse.h"
#include "base/sized.h"

#include <farcopy/network.h>
#include <stdio.h>
#include <stdlib.h>

#define DEFAULT_PATIENCE (300 * FAR_SECOND)
#define LONGEST_PAUSE (100 * FAR_MILLISECOND)

/* A part, or the whole, begins with the round, a rank and the number of ranks. */
enum { LABEL_BYTES = 12 };

struct rendezvous {
    uint32_t rank;
    uint32_t size;
    char host[256];
    uint32_t port;
    const char *token;
    uint64_t deadline;
    far_interrupter interrupter;
    uint32_t round;
    far_listener *listener;
};

/* ---- The environment ---- */

static far_status read_number(const char *what, const char *text, uint64_t most, uint32_t *number)
{
    uint64_t value = 0;
    if (!far_parse_count(text, &value) || value > most)
        return FAR_FAIL(FAR_ERR_INVALID, "%s is '%s', and not a whole number up to %" PRIu64, what,
                        text, most);
    *number = (uint32_t)value;
    return FAR_OK;
}

/* One launcher may run under another, so the innermost come first. */
static far_status find_rank(struct rendezvous *rendezvous)
{
    static const char *const variables[][2] = {
        {"FARCOPY_RANK", "FARCOPY_SIZE"},
        {"RANK", "WORLD_SIZE"},
        {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
        {"PMI_RANK", "PMI_SIZE"},
        {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
        {"SLURM_PROCID", "SLURM_NTASKS"},
    };
    for (size_t i = 0; i < FAR_COUNT(variables); i++) {
        const char *rank = secure_getenv(variables[i][0]);
        const char *size = secure_getenv(variables[i][1]);
        if (!rank || !size)
            continue;
        FAR_TRY(read_number(variables[i][0], rank, FAR_MAX_RANKS, &rendezvous->rank));
        return read_number(variables[i][1], size, FAR_MAX_RANKS, &rendezvous->size);
    }
    return FAR_FAIL(FAR_ERR_NOT_FOUND,
                    "this process has no rank: start it with mpirun, srun or torchrun, or set "
                    "FARCOPY_RANK and FARCOPY_SIZE");
}

static far_status set_host(struct rendezvous *rendezvous, const char *host, size_t length)
{
    if (length >= 2 && host[0] == '[' && host[length - 1] == ']') {
        host++;
        length -= 2;
    }
    if (!length || length >= sizeof rendezvous->host)
        return FAR_FAIL(FAR_ERR_INVALID, "the rendezvous has no host, or one too long");
    memcpy(rendezvous->host, host, length);
    return FAR_OK;
}

static far_status find_place(struct rendezvous *rendezvous, const char *given)
{
    const char *place = given ? given : secure_getenv("FARCOPY_RENDEZVOUS");
    if (place) {
        const char *colon = strrchr(place, ':');
        if (!colon || strcmp(colon, ":0") == 0)
            return FAR_FAIL(FAR_ERR_INVALID, "the rendezvous is '%s', and not HOST:PORT", place);
        FAR_TRY(
            read_number("the port of the rendezvous", colon + 1, UINT16_MAX, &rendezvous->port));
        return set_host(rendezvous, place, (size_t)(colon - place));
    }
    const char *host = secure_getenv("MASTER_ADDR");
    const char *port = secure_getenv("MASTER_PORT");
    if (!host || !port)
        return FAR_FAIL(FAR_ERR_NOT_FOUND,
                        "the ranks have no place to meet: set FARCOPY_RENDEZVOUS to HOST:PORT, "
                        "where HOST is that of rank 0");
    FAR_TRY(read_number("MASTER_PORT", port, UINT16_MAX - 1, &rendezvous->port));
    rendezvous->port++;
    return set_host(rendezvous, host, strlen(host));
}

/* ---- Rounds ---- */

static uint64_t time_left(const struct rendezvous *rendezvous)
{
    uint64_t now = far_now();
    return rendezvous->deadline > now ? rendezvous->deadline - now : 1;
}

static far_status label(const struct rendezvous *rendezvous, const void *bytes, size_t length,
                        far_writer *labelled)
{
    *labelled = (far_writer){malloc(LABEL_BYTES + length), LABEL_BYTES + length, 0, false};
    if (!labelled->buffer)
        return FAR_FAIL_MEMORY("the rendezvous");
    far_write_number(labelled, rendezvous->round, 4);
    far_write_number(labelled, rendezvous->rank, 4);
    far_write_number(labelled, rendezvous->size, 4);
    far_write_bytes(labelled, bytes, length);
    return FAR_OK;
}

/* Gives FAR_PENDING for the round before this one. */
static far_status unlabel(const struct rendezvous *rendezvous, far_reader *reader, size_t length,
                          uint32_t *rank)
{
    uint64_t round = far_read_number(reader, 4);
    *rank = (uint32_t)far_read_number(reader, 4);
    uint64_t size = far_read_number(reader, 4);
    if (reader->failed || size != rendezvous->size || *rank >= size)
        return FAR_FAIL(FAR_ERR_MISMATCH, "a process of another job has come, or the ranks "
                                          "disagree on their number");
    if (round + 1 == rendezvous->round)
        return FAR_PENDING;
    if (round != rendezvous->round || reader->left != length)
        return FAR_FAIL(FAR_ERR_MISMATCH, "rank %" PRIu32 " is out of step", *rank);
    return FAR_OK;
}

static far_status publish(const struct rendezvous *rendezvous, const void *whole, size_t length)
{
    far_writer labelled;
    FAR_TRY(label(rendezvous, whole, length, &labelled));
    far_status status = far_listener_publish(rendezvous->listener, labelled.buffer, labelled.used);
    free(labelled.buffer);
    return status;
}

static far_status collect_part(const struct rendezvous *rendezvous, bool *come, uint8_t *all,
                               size_t length)
{
    void *part = NULL;
    far_reader reader = {0};
    uint32_t rank = 0;
    far_status status = FAR_PENDING;
    while (status == FAR_PENDING && far_now() < rendezvous->deadline) {
        FAR_TRY(far_interrupter_poll(&rendezvous->interrupter));
        status = far_listener_receive(rendezvous->listener,
                                      far_min(time_left(rendezvous), LONGEST_PAUSE), &part,
                                      &reader.left);
    }
    if (status == FAR_PENDING) {
        while (come[rank])
            rank++;
        return FAR_FAIL(FAR_ERR_TIMEOUT, "rank %" PRIu32 " has not come", rank);
    }
    FAR_TRY(status);
    reader.at = part;
    status = unlabel(rendezvous, &reader, length, &rank);
    if (status == FAR_PENDING || (status == FAR_OK && come[rank]))
        status = FAR_FAIL(FAR_ERR_MISMATCH, "two processes have the rank %" PRIu32, rank);
    if (status == FAR_OK) {
        come[rank] = true;
        memcpy(all + rank * length, reader.at, length);
    }
    far_free(part);
    return status;
}

static far_status host_round(const struct rendezvous *rendezvous, void *all, size_t length)
{
    bool *come = calloc(rendezvous->size, sizeof *come);
    if (!come)
        return FAR_FAIL_MEMORY("the rendezvous");
    come[0] = true;
    far_status status = FAR_OK;
    for (uint32_t count = 1; status == FAR_OK && count < rendezvous->size; count++)
        status = collect_part(rendezvous, come, all, length);
    free(come);
    FAR_TRY(status);
    return publish(rendezvous, all, rendezvous->size * length);
}

static far_fetch_options fetch_options(const struct rendezvous *rendezvous)
{
    return (far_fetch_options){sizeof(far_fetch_options), rendezvous->token, time_left(rendezvous),
                               0};
}

static far_status fetch_whole(const struct rendezvous *rendezvous, void *all, size_t length)
{
    far_fetch_options options = fetch_options(rendezvous);
    void *whole = NULL;
    far_reader reader = {0};
    uint32_t rank = 0;
    FAR_TRY(far_metadata_fetch(rendezvous->host, rendezvous->port, &options, &whole, &reader.left));
    reader.at = whole;
    far_status status = unlabel(rendezvous, &reader, length, &rank);
    if (status == FAR_OK)
        memcpy(all, reader.at, length);
    far_free(whole);
    return status;
}

/* In the first round rank 0 may not listen yet, nor its name be known. */
static far_status send_part(const struct rendezvous *rendezvous, const far_writer *part)
{
    for (uint64_t pause = FAR_MILLISECOND;; pause = far_min(2 * pause, LONGEST_PAUSE)) {
        far_fetch_options options = fetch_options(rendezvous);
        far_status status = far_metadata_send(rendezvous->host, rendezvous->port, &options,
                                              part->buffer, part->used);
        if (rendezvous->round > 1 || (status != FAR_ERR_PEER_LOST && status != FAR_ERR_NOT_FOUND))
            return status;
        if (time_left(rendezvous) <= pause)
            return far_fail(FAR_ERR_TIMEOUT, "nothing came to listen in time: %s",
                            far_last_error());
        far_nap(pause);
        FAR_TRY(far_interrupter_poll(&rendezvous->interrupter));
    }
}

static far_status attend_round(const struct rendezvous *rendezvous, const void *own, void *all,
                               size_t length)
{
    far_writer part;
    FAR_TRY(label(rendezvous, own, length, &part));
    far_status status = send_part(rendezvous, &part);
    free(part.buffer);
    FAR_TRY(status);

    for (uint64_t pause = FAR_MILLISECOND; far_now() < rendezvous->deadline;
         pause = far_min(2 * pause, LONGEST_PAUSE)) {
        far_nap(pause);
        FAR_TRY(far_interrupter_poll(&rendezvous->interrupter));
        status = fetch_whole(rendezvous, all, rendezvous->size * length);
        if (status != FAR_PENDING)
            return status;
    }
    return FAR_FAIL(FAR_ERR_TIMEOUT, "not all ranks have come");
}

static far_status gather(void *context, const void *own, void *all, size_t length)
{
    struct rendezvous *rendezvous = context;
    rendezvous->round++;
    if (rendezvous->rank > 0)
        return attend_round(rendezvous, own, all, length);
    memcpy(all, own, length);
    return rendezvous->listener ? host_round(rendezvous, all, length) : FAR_OK;
}

/* ---- Joining ---- */

static far_status open_door(far_agent *agent, struct rendezvous *rendezvous)
{
    far_listener_options options = {sizeof options, rendezvous->host, rendezvous->token,
                                    rendezvous->port, FAR_LISTENER_RECEIVES};
    FAR_TRY(far_listener_create(agent, &options, &rendezvous->listener));
    return publish(rendezvous, NULL, 0);
}

static void close_door(struct rendezvous *rendezvous)
{
    if (rendezvous->listener)
        (void)far_listener_release(rendezvous->listener); /* the handle is good */
    rendezvous->listener = NULL;
}

/* After the first barrier all have fetched, and after the second the port is free for another
 * meeting. */
static far_status adjourn(struct rendezvous *rendezvous, far_group *group)
{
    uint64_t timeout = group->timeout;
    group->timeout = time_left(rendezvous);
    FAR_TRY(far_circle_gather(&group->circle, NULL, NULL, 0));
    close_door(rendezvous);
    FAR_TRY(far_circle_gather(&group->circle, NULL, NULL, 0));
    group->timeout = timeout;
    return FAR_OK;
}

static far_status meet(far_agent *agent, struct rendezvous *rendezvous,
                       const far_group_options *options, far_group **group)
{
    far_group *made = NULL;
    if (rendezvous->rank == 0 && rendezvous->size > 1)
        FAR_TRY(open_door(agent, rendezvous));
    FAR_TRY(far_group_gather_world(agent, rendezvous->rank, rendezvous->size, gather, rendezvous,
                                   options, &made));
    far_status status = adjourn(rendezvous, made);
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
    far_group_options given;
    FAR_TRY(far_sized_read(&given, sizeof given, options, "far_group_options"));
    struct rendezvous rendezvous = {
        .token = given.token,
        .interrupter = {given.interrupted, given.context},
        .deadline = far_after(far_now(), given.timeout ? given.timeout : DEFAULT_PATIENCE)};
    FAR_TRY(find_rank(&rendezvous));
    if (rendezvous.size <= 1)
        return meet(agent, &rendezvous, &given, group);

    FAR_TRY(find_place(&rendezvous, given.rendezvous));
    far_status status = meet(agent, &rendezvous, &given, group);
    if (status != FAR_OK)
        far_fail(status, "at the rendezvous %s:%" PRIu32 ": %s", rendezvous.host, rendezvous.port,
                 far_last_error());
    close_door(&rendezvous);
    return status;
}

#include "weights/pull.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>

/* The pieces that are under way stage no more than this, unless there is only one. */
#define MOST_STAGED_BYTES (128 * FAR_MIB)

/* Makes a read from `count` local runs and as many remote ones, which follow them. */
static far_status make_read(far_agent *agent, far_peer *peer, far_kind kind, const far_run *runs,
                            size_t count, const far_transfer_options *options, far_transfer **made)
{
    far_list *local = NULL;
    far_list *remote = NULL;
    far_list_info info = FAR_INIT(info);
    far_status status = far_list_create_runs(agent, NULL, FAR_KIND_KEYED, runs, count, &local);
    if (status == FAR_OK)
        status = far_list_create_runs(agent, peer, kind, runs + count, count, &remote);
    if (status == FAR_OK)
        status = far_list_describe(local, &info);
    if (status == FAR_OK)
        status = far_transfer_make(FAR_READ, local, NULL, remote, NULL, info.blocks, options, made);
    /* Releasing a list cannot fail, and the transfer keeps both. */
    if (local)
        (void)far_list_release(local);
    if (remote)
        (void)far_list_release(remote);
    return status;
}

/* ---- Starting a piece ---- */

/* In a long pull, a rank may have been removed as idle since its last piece. */
static far_status find_peer(far_pull *pull, far_source *source, far_peer **peer)
{
    if (source->peer && far_member_peer(pull->member, source->peer, peer) == FAR_OK)
        return FAR_OK;
    FAR_TRY(far_member_add_peer(pull->member, source->metadata, &source->peer));
    return far_member_peer(pull->member, source->peer, peer);
}

/* Every run names its region by key. A key of 0 would stand for any region at that address. */
static far_status add_keys(const far_pull *pull, const far_pull_slot *slot,
                           const far_plan_run *planned, size_t count, far_run *runs)
{
    far_bytes keys = pull->sources[planned->source].keys;
    for (size_t i = 0; i < count; i++) {
        const far_plan_run *run = &planned[i];
        bool staged = run->local_region == FAR_PLAN_STAGED;
        far_reader reader = {keys.at, keys.length, false};
        (void)far_read_bytes(&reader, run->remote_region * sizeof(uint64_t));
        uint64_t key = far_read_word(&reader);
        if (!key)
            return FAR_FAIL(FAR_ERR_PROTOCOL, "its export lacks the key of a region");
        runs[i] =
            (far_run){run->local + (staged ? (uintptr_t)slot->staging : 0), run->length,
                      staged ? slot->staging_key : pull->slicing->shards->keys[run->local_region],
                      run->local_stride, run->count};
        runs[count + i] = (far_run){run->remote, run->length, key, run->remote_stride, run->count};
    }
    return FAR_OK;
}

static far_status post_runs(far_pull *pull, far_pull_slot *slot, const far_plan_run *planned,
                            size_t count)
{
    far_source *source = &pull->sources[planned->source];
    bool is_file = !source->metadata.at;
    far_peer *peer = NULL;
    pull->failed_source = planned->source;
    if (!is_file)
        FAR_TRY(find_peer(pull, source, &peer));
    FAR_TRY(FAR_RESERVE(slot->transfers, slot->capacity, slot->count + 1));
    far_run *runs = calloc(count, 2 * sizeof *runs);
    if (!runs)
        return FAR_FAIL_MEMORY("a piece's runs");

    far_transfer_options options = {
        .size = sizeof options, .timeout = pull->timeout, .queue = pull->member->queue};
    far_transfer *transfer = NULL;
    far_status status = add_keys(pull, slot, planned, count, runs);
    if (status == FAR_OK)
        status = make_read(pull->member->agent, peer, is_file ? FAR_KIND_FILE : FAR_KIND_KEYED,
                           runs, count, &options, &transfer);
    free(runs);
    FAR_TRY(status);
    slot->transfers[slot->count++] = (far_pull_transfer){transfer, planned->source};
    pull->changed = true;
    return far_transfer_post(transfer);
}

/* For a GPU the buffer has a second half, which holds the items in the order of the shard, and
 * which the agent then reads as if it were its own peer. */
static far_status make_staging(far_pull *pull, far_pull_slot *slot, uint64_t bytes)
{
    far_region_options options = {.size = sizeof options, .flags = FAR_REGION_NO_REMOTE_WRITE};
    far_region_info info = FAR_INIT(info);
    bytes *= pull->slicing->shards->on_gpu ? 2 : 1;
    if (!(slot->staging = malloc(bytes)))
        return FAR_FAIL_MEMORY("a staging buffer");
    FAR_TRY(far_region_register(pull->member->agent, slot->staging, bytes, &options,
                                &slot->staging_region));
    FAR_TRY(far_region_describe(slot->staging_region, &info));
    slot->staging_key = info.key;
    return FAR_OK;
}

static bool has_room_to_stage(const far_pull *pull)
{
    const far_plan_piece *pieces = pull->plan->pieces;
    uint64_t bytes = 0;
    for (size_t i = pull->landed; i <= pull->started; i++)
        bytes += pieces[i].staging_bytes;
    return bytes <= MOST_STAGED_BYTES || bytes == pieces[pull->started].staging_bytes ||
           !pieces[pull->started].staging_bytes;
}

far_status far_pull_start(far_pull *pull, size_t available)
{
    while (pull->started < far_min(available, pull->landed + FAR_PULL_WINDOW) &&
           has_room_to_stage(pull)) {
        const far_plan_piece *piece = &pull->plan->pieces[pull->started];
        far_pull_slot *slot = &pull->slots[pull->started++ % FAR_PULL_WINDOW];
        pull->failed_source = pull->plan->runs[piece->first_run].source;
        if (piece->staging_bytes)
            FAR_TRY(make_staging(pull, slot, piece->staging_bytes));
        for (size_t i = piece->first_run, count; i < piece->end_run; i += count) {
            count = far_plan_transfer_runs(&pull->plan->runs[i], piece->end_run - i);
            FAR_TRY(post_runs(pull, slot, &pull->plan->runs[i], count));
        }
    }
    return FAR_OK;
}

/* ---- Completing a piece ---- */

static far_status upload(far_pull *pull, const far_pull_slot *slot, const far_box *to,
                         const far_nest *nest)
{
    far_run *runs = NULL;
    size_t count = 0;
    FAR_TRY(far_nest_runs(nest, &runs, &count));
    for (size_t i = 0; i < count; i++) {
        runs[i].file = pull->slicing->shards->keys[to->region];
        runs[count + i].file = slot->staging_key;
    }
    far_transfer *transfer = NULL;
    far_status status =
        make_read(pull->member->agent, NULL, FAR_KIND_KEYED, runs, count, NULL, &transfer);
    free(runs);
    FAR_TRY(status);
    far_error error;
    status = far_transfer_post(transfer);
    far_error_keep(&error, status == FAR_OK ? far_transfer_wait(transfer, FAR_FOREVER) : status);
    (void)far_transfer_release(transfer); /* the handle is good */
    return far_error_raise(&error);
}

static far_status scatter_staged(far_pull *pull, const far_pull_slot *slot,
                                 const far_plan_piece *piece, const far_plan_scatter *scatter)
{
    far_nest nest;
    far_plan_scatter_nest(pull->plan, scatter, (uintptr_t)slot->staging, &nest);
    if (!scatter->to->on_gpu) {
        far_nest_copy(&nest);
        return FAR_OK;
    }
    /* Splitting the reverse copy gives a buffer in the order of the shard. */
    far_nest to_gpu;
    far_nest reorder;
    far_nest_reverse(&nest);
    far_nest_split(&nest, (uintptr_t)slot->staging + piece->staging_bytes, &to_gpu, &reorder);
    far_nest_reverse(&to_gpu);
    far_nest_reverse(&reorder);
    far_nest_simplify(&reorder);
    far_nest_copy(&reorder);
    return upload(pull, slot, scatter->to, &to_gpu);
}

static void empty_slot(far_pull_slot *slot)
{
    /* The handles are good. */
    while (slot->count)
        (void)far_transfer_release(slot->transfers[--slot->count].transfer);
    if (slot->staging_region)
        (void)far_region_deregister(slot->staging_region);
    free(slot->staging);
    free(slot->transfers);
    *slot = (far_pull_slot){0};
}

static far_status add_to_receipt(far_transfer *transfer, far_pull_receipt *receipt)
{
    static const char *const within_a_host[] = {"mapped", "cma", "ring", "cuda"};
    far_transfer_info info = FAR_INIT(info);
    FAR_TRY(far_transfer_describe(transfer, &info));
    bool near = false;
    for (size_t i = 0; i < FAR_COUNT(within_a_host); i++)
        near |= strcmp(info.path, within_a_host[i]) == 0;
    receipt->bytes += info.bytes;
    receipt->over_network |= !near;
    return FAR_OK;
}

far_status far_pull_complete(far_pull *pull, far_pull_receipt *receipt)
{
    if (pull->landed == pull->started)
        return FAR_PENDING;
    const far_plan_piece *piece = &pull->plan->pieces[pull->landed];
    far_pull_slot *slot = &pull->slots[pull->landed % FAR_PULL_WINDOW];
    for (; slot->done < slot->count; slot->done++) {
        pull->failed_source = slot->transfers[slot->done].source;
        FAR_TRY(far_transfer_test(slot->transfers[slot->done].transfer));
    }
    *receipt = (far_pull_receipt){0};
    for (size_t i = 0; i < slot->count; i++)
        FAR_TRY(add_to_receipt(slot->transfers[i].transfer, receipt));
    for (size_t i = piece->first_scatter; i < piece->end_scatter; i++)
        FAR_TRY(scatter_staged(pull, slot, piece, &pull->plan->scatters[i]));
    empty_slot(slot);
    return FAR_OK;
}

void far_pull_stop(far_pull *pull)
{
    for (far_pull_slot *slot = pull->slots; slot < pull->slots + FAR_PULL_WINDOW; slot++)
        for (size_t i = slot->done; i < slot->count; i++)
            (void)far_transfer_cancel_async(slot->transfers[i].transfer); /* the release waits */
    for (size_t i = 0; i < FAR_PULL_WINDOW; i++)
        empty_slot(&pull->slots[i]);
    pull->started = pull->landed;
}

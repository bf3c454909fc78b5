#include "weights/origin.h"

#include <stdlib.h>

/* Reads where a document lies, and makes room for it. */
static far_status read_block(far_reader *offer, far_bytes *room, far_block *local,
                             far_block *remote)
{
    remote->address = far_read_word(offer);
    remote->length = far_read_word(offer);
    remote->file = far_read_word(offer);
    if (offer->failed || !remote->length || !remote->file)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the directory's offer is malformed");
    if (!(room->at = malloc(remote->length)))
        return FAR_FAIL_MEMORY("the directory's documents");
    room->length = remote->length;
    *local = (far_block){(uintptr_t)room->at, room->length, 0};
    return FAR_OK;
}

far_status far_origin_fetch(far_origin *origin, far_member *member, far_reader *offer)
{
    far_origin_end_version(origin);
    origin->fetched_generation = far_read_word(offer);
    uint64_t id = 0;
    far_peer *peer = NULL;
    FAR_TRY(far_member_add_peer(member, far_read_field(offer), &id));
    FAR_TRY(far_member_peer(member, id, &peer));

    far_block local[2];
    far_block remote[2];
    size_t count = origin->generation && origin->generation == origin->fetched_generation ? 1 : 2;
    for (size_t i = 0; i < count; i++)
        FAR_TRY(read_block(offer, i ? &origin->layouts : &origin->exports, &local[i], &remote[i]));
    far_transfer_options options = {
        .size = sizeof options, .remote_kind = FAR_KIND_KEYED, .queue = member->queue};
    FAR_TRY(far_transfer_create(member->agent, FAR_READ, local, peer, remote, count, &options,
                                &origin->fetch));
    return far_transfer_post(origin->fetch);
}

static void end_fetch(far_origin *origin)
{
    if (origin->fetch)
        (void)far_transfer_release(origin->fetch); /* the handle is good */
    origin->fetch = NULL;
}

static void forget_catalog(far_origin *origin)
{
    far_plan_clear(&origin->plan);
    far_catalog_clear(&origin->catalog);
    origin->generation = 0;
}

/* A layout that passes the check is a multiple of 8 bytes long, so the next one is aligned too. */
static far_status read_layouts(far_catalog *catalog, far_bytes document)
{
    far_reader reader = {document.at, document.length, false};
    uint64_t ranks = far_read_word(&reader);
    for (uint64_t i = 0; i < far_min(ranks, FAR_MAX_PUBLISHERS); i++) {
        far_bytes field = far_read_field(&reader);
        far_layout layout = {.bytes = (uint8_t *)field.at, .length = field.length};
        FAR_TRY(far_layout_check(&layout));
        FAR_TRY(far_catalog_add(catalog, &layout));
    }
    if (reader.failed || reader.left)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the directory's layouts are malformed");
    return far_catalog_finish(catalog);
}

static far_status make_sources(far_origin *origin)
{
    origin->sources = calloc(origin->catalog.source_count + 1, sizeof *origin->sources);
    return origin->sources ? FAR_OK : FAR_FAIL_MEMORY("the sources");
}

far_status far_origin_read(far_origin *origin, const uint8_t *key)
{
    end_fetch(origin);
    if (origin->layouts.at) {
        far_bytes layouts = origin->layouts;
        origin->layouts = (far_bytes){0};
        forget_catalog(origin);
        origin->catalog.storage = (void *)layouts.at;
        uint64_t began = far_now();
        far_status status = read_layouts(&origin->catalog, layouts);
        origin->catalog_time = far_now() - began;
        if (status != FAR_OK) {
            forget_catalog(origin);
            return status;
        }
        origin->generation = origin->fetched_generation;
    }
    far_reader reader;
    FAR_TRY(make_sources(origin));
    FAR_TRY(far_message_open((uint8_t *)origin->exports.at, origin->exports.length, key, &reader));
    for (uint32_t i = 0; i < origin->catalog.source_count; i++)
        origin->sources[i] = far_export_read(&reader);
    if (reader.failed || reader.left)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the directory's exports are malformed");
    return FAR_OK;
}

far_status far_origin_adopt(far_origin *origin, far_checkpoint *checkpoint)
{
    far_origin_close(origin);
    origin->catalog = checkpoint->catalog;
    checkpoint->catalog = (far_catalog){0};
    FAR_TRY(make_sources(origin));
    for (size_t i = 0; i < checkpoint->file_count; i++)
        origin->sources[i].keys =
            (far_bytes){(uint8_t *)&checkpoint->files[i].id, sizeof(uint64_t)};
    return FAR_OK;
}

far_status far_origin_plan(far_origin *origin, const far_slicing *slicing, size_t first)
{
    if (origin->plan.pieces)
        return FAR_OK;
    uint64_t began = far_now();
    FAR_TRY(
        far_plan_from_catalog(&origin->plan, slicing, first, &origin->catalog, origin->sources));
    origin->plan_time = origin->catalog_time + far_now() - began;
    origin->catalog_time = 0;
    origin->plans++;
    return FAR_OK;
}

void far_origin_fail(far_origin *origin, uint32_t source)
{
    origin->sources[source].failed = true;
    origin->plan_is_partial = true;
    far_plan_clear(&origin->plan);
}

void far_origin_end_version(far_origin *origin)
{
    end_fetch(origin);
    if (origin->plan_is_partial)
        far_plan_clear(&origin->plan);
    origin->plan_is_partial = false;
    far_bytes_free(&origin->layouts);
    far_bytes_free(&origin->exports);
    free(origin->sources);
    origin->sources = NULL;
}

void far_origin_close(far_origin *origin)
{
    far_origin_end_version(origin);
    forget_catalog(origin);
}

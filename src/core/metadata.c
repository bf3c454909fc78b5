#include "core/metadata.h"

#include "core/agent.h"
#include "util/crypto.h"

#include <farcopy/backend/bytes.h>

#include <stdlib.h>

#define MAGIC "farcopy" /* with its zero byte */
enum { VERSION = 2, FLAG_WHOLE = 1, HEADER_BYTES = 20 };

/* ---- Addresses: for each backend, its name and its bytes ---- */

struct addresses {
    struct address {
        const char *backend;
        const void *bytes;
        size_t length;
    } each[FAR_MAX_BACKENDS];
    size_t count;
};

static far_status gather_addresses(const far_agent *agent, struct addresses *addresses)
{
    for (unsigned i = 0; i < agent->backends.count; i++) {
        const far_backend_slot *slot = &agent->backends.slots[i];
        size_t length = 0;
        const void *bytes =
            slot->open && slot->table->address ? slot->table->address(slot->state, &length) : NULL;
        if (!bytes)
            continue;
        if (length > UINT16_MAX)
            return FAR_FAIL(FAR_ERR_LIMIT, "a backend's address is too long");
        addresses->each[addresses->count++] = (struct address){slot->table->name, bytes, length};
    }
    return FAR_OK;
}

static void write_addresses(far_writer *writer, const struct addresses *addresses)
{
    for (size_t i = 0; i < addresses->count; i++) {
        const struct address *address = &addresses->each[i];
        far_write_number(writer, strlen(address->backend), 1);
        far_write_bytes(writer, address->backend, strlen(address->backend));
        far_write_number(writer, address->length, 2);
        far_write_bytes(writer, address->bytes, address->length);
    }
}

/* Reads on to the address of `backend`, or if that is null to the end. */
static const void *read_addresses(far_reader *reader, const char *backend, size_t *length)
{
    while (reader->left && !reader->failed) {
        size_t name_length = far_read_number(reader, 1);
        const uint8_t *name = far_read_bytes(reader, name_length);
        *length = far_read_number(reader, 2);
        const uint8_t *address = far_read_bytes(reader, *length);
        if (name && address && backend && strlen(backend) == name_length &&
            memcmp(backend, name, name_length) == 0)
            return address;
    }
    *length = 0;
    return NULL;
}

const void *far_metadata_address(const far_interned *addresses, const char *backend, size_t *length)
{
    far_reader reader = {addresses ? addresses->bytes : NULL, addresses ? addresses->length : 0,
                         false};
    return read_addresses(&reader, backend, length);
}

/* ---- Regions ---- */

void far_region_write(far_writer *writer, const far_region_view *view)
{
    far_write_number(writer, view->key, 8);
    far_write_number(writer, view->address, 8);
    far_write_number(writer, view->length, 8);
    far_write_number(writer, view->kind == FAR_KIND_GPU ? view->span : view->allocation, 8);
    far_write_number(writer, view->allocation_offset, 8);
    far_write_number(writer, view->kind, 2);
    far_write_number(writer, view->flags, 2);
    far_write_number(writer, (uint32_t)view->device, 4);
    far_write_bytes(writer, view->uuid, sizeof view->uuid);
}

far_region_view far_region_read(const uint8_t *record)
{
    far_reader reader = {record, FAR_REGION_RECORD_BYTES, false};
    far_region_view view = {0};
    view.key = far_read_number(&reader, 8);
    view.address = far_read_number(&reader, 8);
    view.length = far_read_number(&reader, 8);
    uint64_t allocation_or_span = far_read_number(&reader, 8);
    view.allocation_offset = far_read_number(&reader, 8);
    view.kind = (far_kind)far_read_number(&reader, 2);
    view.flags = (uint32_t)far_read_number(&reader, 2);
    view.device = (int)(uint32_t)far_read_number(&reader, 4);
    memcpy(view.uuid, reader.at, sizeof view.uuid);
    *(view.kind == FAR_KIND_GPU ? &view.span : &view.allocation) = allocation_or_span;
    return view;
}

static far_region_view read_region(const far_metadata *metadata, size_t index)
{
    return far_region_read(metadata->regions + index * metadata->region_bytes);
}

bool far_region_view_is_valid(const far_region_view *view)
{
    return FAR_KEY_GENERATION(view->key) && view->address && view->length &&
           far_within(view->address, view->length, UINT64_MAX) &&
           far_within(view->allocation_offset, view->length, UINT64_MAX) &&
           (view->kind == FAR_KIND_HOST || view->kind == FAR_KIND_GPU);
}

/* ---- Making a blob ---- */

/* Under the lock of the agent's regions. Null `regions` means all of them. */
static void write_blob(far_writer *writer, far_agent *agent, const struct addresses *addresses,
                       far_region *const *regions, size_t count)
{
    const far_peer *self = agent->self;
    far_write_bytes(writer, MAGIC, sizeof MAGIC);
    far_write_number(writer, VERSION, 2);
    far_write_number(writer, regions ? 0 : FLAG_WHOLE, 2);
    far_write_number(writer, writer->capacity, 8);
    far_write_number(writer, self->identity.incarnation, 8);
    far_write_number(writer, atomic_load(&self->metadata_epoch), 8);
    /* A region that is being registered has its key, and is not in the map yet. */
    bool all_in_map =
        far_region_map_size(&self->regions) + agent->free_slot_count == agent->slots_used;
    far_write_number(writer, all_in_map ? agent->generation : 0, 8);
    far_write_bytes(writer, self->secret, sizeof self->secret);
    far_write_number(writer, strlen(self->name), 1);
    far_write_bytes(writer, self->name, strlen(self->name));
    far_writer counter = {0};
    write_addresses(&counter, addresses);
    far_write_number(writer, counter.used, 4);
    write_addresses(writer, addresses);
    far_write_number(writer, FAR_REGION_RECORD_BYTES, 2);

    size_t position = 0;
    for (size_t i = 0; i < (regions ? count : far_region_map_size(&self->regions)); i++) {
        const far_region *region =
            regions ? regions[i] : far_region_map_next(&self->regions, &position);
        if (!far_kind_is_storage(region->view.kind) && !region->hidden)
            far_region_write(writer, &region->view);
    }
}

static far_status check_listed(const far_agent *agent, far_region *const *regions, size_t count)
{
    if (count && !regions)
        return FAR_FAIL(FAR_ERR_INVALID,
                        "far_agent_metadata: `regions` is null, and `count` is not 0");
    for (size_t i = 0; i < count; i++) {
        if (!regions[i] || regions[i]->agent != agent)
            return FAR_FAIL(FAR_ERR_INVALID, "region %zu is not one of this agent's", i);
        if (far_kind_is_storage(regions[i]->view.kind))
            return FAR_FAIL(FAR_ERR_INVALID, "region %zu is %s, which peers cannot reach", i,
                            far_kind_name(regions[i]->view.kind));
    }
    return FAR_OK;
}

far_status far_agent_metadata(far_agent *agent, far_region *const *regions, size_t count,
                              void **blob, size_t *length)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(blob);
    FAR_REQUIRE(length);
    FAR_TRY(check_listed(agent, regions, count));

    struct addresses addresses = {0};
    FAR_TRY(gather_addresses(agent, &addresses));
    far_writer counter = {0};
    far_read_lock(&agent->self->regions.lock);
    write_blob(&counter, agent, &addresses, regions, count);
    far_writer writer = {.capacity = counter.used + FAR_CHECKSUM_BYTES};
    writer.buffer = malloc(writer.capacity);
    if (writer.buffer)
        write_blob(&writer, agent, &addresses, regions, count);
    far_read_unlock(&agent->self->regions.lock);
    if (!writer.buffer)
        return FAR_FAIL_MEMORY("the metadata");

    far_status status = far_checksum(writer.buffer, writer.used, writer.buffer + writer.used);
    if (status != FAR_OK) {
        free(writer.buffer);
        return status;
    }
    *blob = writer.buffer;
    *length = writer.capacity;
    return FAR_OK;
}

/* ---- Reading a blob ---- */

/* Checks the header and the checksum, and leaves `reader` on what lies between them. */
static far_status check_header(const uint8_t *blob, size_t length, far_reader *reader, bool *whole)
{
    *reader = (far_reader){blob, length, false};
    const uint8_t *magic = far_read_bytes(reader, sizeof MAGIC);
    if (!magic || memcmp(magic, MAGIC, sizeof MAGIC) != 0)
        return FAR_FAIL(FAR_ERR_METADATA, "these %zu bytes are not farcopy metadata", length);
    uint64_t version = far_read_number(reader, 2);
    *whole = far_read_number(reader, 2) & FLAG_WHOLE;
    uint64_t stated = far_read_number(reader, 8);
    if (length < HEADER_BYTES + FAR_CHECKSUM_BYTES || stated != length)
        return FAR_FAIL(FAR_ERR_METADATA,
                        "the metadata is damaged: it has %zu bytes, and says it has %" PRIu64,
                        length, stated);

    uint8_t checksum[FAR_CHECKSUM_BYTES];
    FAR_TRY(far_checksum(blob, length - sizeof checksum, checksum));
    if (memcmp(checksum, blob + length - sizeof checksum, sizeof checksum) != 0)
        return FAR_FAIL(FAR_ERR_METADATA, "the metadata is damaged: its checksum is wrong");
    if (version != VERSION)
        return FAR_FAIL(FAR_ERR_VERSION,
                        "the metadata has version %" PRIu64 ", and farcopy %s reads %d", version,
                        far_version(), VERSION);
    reader->left -= sizeof checksum;
    return FAR_OK;
}

far_status far_metadata_parse(const void *blob, size_t length, far_metadata *metadata)
{
    far_reader reader;
    FAR_TRY(check_header(blob, length, &reader, &metadata->whole));
    metadata->incarnation = far_read_number(&reader, 8);
    metadata->metadata_epoch = far_read_number(&reader, 8);
    metadata->generation = far_read_number(&reader, 8);
    metadata->secret = far_read_bytes(&reader, FAR_SECRET_BYTES);
    size_t name_length = far_read_number(&reader, 1);
    const uint8_t *name = far_read_bytes(&reader, name_length);
    metadata->addresses_length = far_read_number(&reader, 4);
    metadata->addresses = far_read_bytes(&reader, metadata->addresses_length);
    metadata->region_bytes = far_read_number(&reader, 2);
    if (reader.failed || !name || !name_length || memchr(name, 0, name_length) ||
        metadata->region_bytes < FAR_REGION_RECORD_BYTES || reader.left % metadata->region_bytes)
        return FAR_FAIL(FAR_ERR_METADATA, "the metadata is malformed");
    memcpy(metadata->name, name, name_length);
    metadata->name[name_length] = '\0';

    far_reader addresses = {metadata->addresses, metadata->addresses_length, false};
    size_t ignored;
    read_addresses(&addresses, NULL, &ignored);
    if (addresses.failed)
        return FAR_FAIL(FAR_ERR_METADATA, "the metadata's addresses are malformed");

    metadata->regions = reader.at;
    metadata->region_count = reader.left / metadata->region_bytes;
    for (size_t i = 0; i < metadata->region_count; i++) {
        far_region_view view = read_region(metadata, i);
        if (!far_region_view_is_valid(&view))
            return FAR_FAIL(FAR_ERR_METADATA, "the metadata's region %zu is malformed", i);
    }
    return FAR_OK;
}

/* ---- Loading a blob ---- */

/* Holds all that loading must allocate, so that loading cannot fail halfway. */
struct plan {
    far_table listed;  /* by slot: the blob's regions, either the map's or newly made */
    far_region **gone; /* room for all that the map has */
};

static far_status plan_region(struct plan *plan, const far_region_map *map,
                              const far_region_view *view)
{
    uint64_t slot = FAR_KEY_SLOT(view->key);
    if (far_table_get(&plan->listed, slot))
        return FAR_OK;
    far_region *region = far_region_map_at(map, slot);
    if (region && region->view.key >= view->key) {
        far_region_hold(region);
    } else {
        region = malloc(sizeof *region);
        if (!region)
            return FAR_FAIL_MEMORY("a peer's regions");
        *region = (far_region){.view = *view, .refs = 1};
    }
    return far_table_put(&plan->listed, slot, region); /* has room */
}

static far_status make_plan(struct plan *plan, const far_metadata *metadata, far_region_map *map)
{
    FAR_TRY(far_region_map_reserve(map, map->slots.count + metadata->region_count));
    FAR_TRY(far_table_reserve(&plan->listed, metadata->region_count));
    for (size_t i = 0; i < metadata->region_count; i++) {
        far_region_view view = read_region(metadata, i);
        FAR_TRY(plan_region(plan, map, &view));
    }
    if (metadata->whole && !(plan->gone = calloc(map->slots.count + 1, sizeof(void *))))
        return FAR_FAIL_MEMORY("a peer's regions");
    return FAR_OK;
}

static void forget(far_region_map *map, far_region *region)
{
    far_gate_close(&region->gate);
    far_region_map_remove(map, region);
    far_region_drop(region);
}

/* Loading is additive, but a region that the blob proves to be deregistered is forgotten: one whose
 * slot has a newer key, or an older one that a whole blob leaves out. */
static void apply_plan(const struct plan *plan, const far_metadata *metadata, far_region_map *map)
{
    far_region *region;
    size_t gone = 0;
    for (size_t position = 0; plan->gone && (region = far_table_next(&map->slots, &position));)
        if (FAR_KEY_GENERATION(region->view.key) <= metadata->generation &&
            !far_table_get(&plan->listed, FAR_KEY_SLOT(region->view.key)))
            plan->gone[gone++] = region;
    while (gone > 0)
        forget(map, plan->gone[--gone]);

    for (size_t position = 0; (region = far_table_next(&plan->listed, &position));) {
        far_region *old = far_region_map_at(map, FAR_KEY_SLOT(region->view.key));
        if (old == region)
            continue;
        if (old)
            forget(map, old);
        far_region_hold(region);
        far_region_map_insert(map, region);
    }
}

far_status far_metadata_load(const far_metadata *metadata, far_peer *peer)
{
    const far_interned *addresses =
        far_intern(&peer->addresses, metadata->addresses, metadata->addresses_length);
    if (!addresses)
        return FAR_FAIL_MEMORY("a peer's addresses");

    struct plan plan = {0};
    far_write_lock(&peer->regions.lock);
    far_status status = make_plan(&plan, metadata, &peer->regions);
    if (status == FAR_OK) {
        apply_plan(&plan, metadata, &peer->regions);
        if (!peer->first_addresses)
            peer->first_addresses = addresses;
        atomic_store(&peer->latest_addresses, addresses);
        if (metadata->metadata_epoch > atomic_load(&peer->metadata_epoch))
            atomic_store(&peer->metadata_epoch, metadata->metadata_epoch);
    }
    far_write_unlock(&peer->regions.lock);

    far_region *region;
    for (size_t position = 0; (region = far_table_next(&plan.listed, &position));)
        far_region_drop(region);
    far_table_clear(&plan.listed);
    free(plan.gone);
    return status;
}

#include "backends/shm/spool.h"

#include "backends/shm/endpoint.h"

#include <farcopy/backend/shared_memory.h>

#include <string.h>

/* Each file that the owner has not opened yet doubles the size of the next, because a socket holds
 * only some hundred packets. */
#define SMALLEST_FILE (128 * FAR_KIB)
enum { MAX_DOUBLINGS = 6 };

/* Each message is preceded by its 32-bit length, and is padded to a multiple of four bytes. */
struct far_spool_file {
    _Atomic uint64_t end;
    uint8_t bytes[];
};

static uint64_t room_for(uint64_t length)
{
    return sizeof(uint32_t) + far_round_up(length, sizeof(uint32_t));
}

static uint64_t capacity_of(const far_spool *spool)
{
    return spool->file ? spool->size - sizeof *spool->file : 0;
}

void far_spool_close(far_spool *spool)
{
    far_shared_unmap(spool->file, spool->size);
    *spool = (far_spool){0};
}

static void replace(far_spool *spool, void *file, uint64_t size)
{
    far_shared_unmap(spool->file, spool->size);
    *spool = (far_spool){.file = file, .size = size, .files = spool->files + 1};
}

/* The caller holds the endpoint's lock. */
static far_status begin_file(far_shm_endpoint *endpoint)
{
    uint32_t unopened = endpoint->spool.files - atomic_load(&endpoint->queue->spool_files);
    uint64_t size = SMALLEST_FILE << far_min(unopened, MAX_DOUBLINGS);
    far_shm_packet packet = {.message = {.type = FAR_MESSAGE_SPOOL, .attachment.length = size},
                             .descriptor_count = 1};
    void *file = NULL;
    FAR_TRY(far_shared_create("farcopy-spool", size, packet.descriptors, &file));
    far_status status = far_shm_endpoint_send(endpoint, &packet);
    far_shm_packet_close(&packet);
    if (status == FAR_OK)
        replace(&endpoint->spool, file, size);
    else
        far_shared_unmap(file, size);
    return status;
}

far_status far_spool_write(far_shm_endpoint *endpoint, const void *message, size_t length)
{
    FAR_TRY(far_shm_endpoint_check(endpoint));
    far_spool *spool = &endpoint->spool;
    far_lock(&endpoint->lock);
    bool fits = spool->file && far_within(spool->position, room_for(length), capacity_of(spool));
    far_status status = fits ? FAR_OK : begin_file(endpoint);
    if (status == FAR_OK) {
        uint32_t stated = (uint32_t)length;
        memcpy(mempcpy(spool->file->bytes + spool->position, &stated, sizeof stated), message,
               length);
        spool->position += room_for(length);
        atomic_store(&spool->file->end, spool->position);
    }
    far_unlock(&endpoint->lock);
    if (status == FAR_OK)
        far_shm_ring_doorbell(endpoint, &endpoint->queue->spool);
    return status;
}

far_status far_spool_read(far_shm_endpoint *endpoint, far_session *session)
{
    far_spool *spool = &endpoint->spool;
    if (atomic_load(&endpoint->queue->spool.rung))
        atomic_store(&endpoint->queue->spool.rung, 0);
    uint64_t written =
        spool->file ? far_min(atomic_load(&spool->file->end), capacity_of(spool)) : 0;
    while (spool->position < written) {
        const uint8_t *next = spool->file->bytes + spool->position;
        uint32_t length = *(const volatile uint32_t *)(const void *)next;
        if (!far_within(spool->position, room_for(length), written))
            return FAR_FAIL(FAR_ERR_PROTOCOL, "a message overruns its spool");
        spool->position += room_for(length);
        /* The initiator learns of a refusal from its next receipt. */
        (void)far_session_notify(session, 0, 0, next + sizeof length, length);
    }
    return FAR_OK;
}

far_status far_spool_switch(far_shm_endpoint *endpoint, far_session *session,
                            const far_shm_packet *packet)
{
    uint64_t size = packet->message.attachment.length;
    FAR_TRY(far_spool_read(endpoint, session));
    if (size < SMALLEST_FILE || size > SMALLEST_FILE << MAX_DOUBLINGS || size % SMALLEST_FILE)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a spool has an impossible size");
    void *file = NULL;
    FAR_TRY(far_attachment_map(packet, &file));
    replace(&endpoint->spool, file, size);
    atomic_store(&endpoint->queue->spool_files, endpoint->spool.files);
    return FAR_OK;
}

#include "backends/local/spool.h"

#include "backends/local/end.h"
#include "memory/shared.h"

#include <string.h>

/* Each file that the owner has not opened yet doubles the size of the next, because a socket holds
 * only some hundred packets. */
#define SMALLEST_FILE (128 * FAR_KIB)
enum { MOST_DOUBLINGS = 6 };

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
static far_status begin_file(far_end *end)
{
    uint32_t unopened = end->spool.files - atomic_load(&end->lane->spool_files);
    uint64_t size = SMALLEST_FILE << far_min(unopened, MOST_DOUBLINGS);
    far_parcel parcel = {.message = {.type = FAR_MESSAGE_SPOOL, .attachment.length = size},
                         .descriptor_count = 1};
    void *file = NULL;
    FAR_TRY(far_shared_create("farcopy-spool", size, parcel.descriptors, &file));
    far_status status = far_end_send(end, &parcel);
    far_parcel_close(&parcel);
    if (status == FAR_OK)
        replace(&end->spool, file, size);
    else
        far_shared_unmap(file, size);
    return status;
}

far_status far_spool_write(far_end *end, const void *message, size_t length)
{
    FAR_TRY(far_end_check(end));
    far_spool *spool = &end->spool;
    far_lock(&end->lock);
    bool fits = spool->file && far_within(spool->position, room_for(length), capacity_of(spool));
    far_status status = fits ? FAR_OK : begin_file(end);
    if (status == FAR_OK) {
        uint32_t stated = (uint32_t)length;
        memcpy(mempcpy(spool->file->bytes + spool->position, &stated, sizeof stated), message,
               length);
        spool->position += room_for(length);
        atomic_store(&spool->file->end, spool->position);
    }
    far_unlock(&end->lock);
    if (status == FAR_OK)
        far_end_ring(end, &end->lane->spool);
    return status;
}

far_status far_spool_read(far_end *end, far_session *session)
{
    far_spool *spool = &end->spool;
    if (atomic_load(&end->lane->spool.rung))
        atomic_store(&end->lane->spool.rung, 0);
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

far_status far_spool_switch(far_end *end, far_session *session, const far_parcel *parcel)
{
    uint64_t size = parcel->message.attachment.length;
    FAR_TRY(far_spool_read(end, session));
    if (size < SMALLEST_FILE || size > SMALLEST_FILE << MOST_DOUBLINGS || size % SMALLEST_FILE)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a spool has an impossible size");
    void *file = NULL;
    FAR_TRY(far_attachment_map(parcel, &file));
    replace(&end->spool, file, size);
    atomic_store(&end->lane->spool_files, end->spool.files);
    return FAR_OK;
}

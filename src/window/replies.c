#include "window/replies.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>

struct far_destination {
    far_piece_side side;
    uint64_t length;
    uint64_t count;
    far_type type;
};

far_status far_replies_add(far_replies **replies, const far_piece *piece, far_type type)
{
    if (!*replies && !(*replies = calloc(1, sizeof **replies)))
        return FAR_FAIL_MEMORY("an operation");
    far_replies *all = *replies;
    FAR_TRY(FAR_RESERVE(all->destinations, all->capacity, all->count + 1));
    all->destinations[all->count++] =
        (struct far_destination){piece->sides[FAR_RESULT], piece->length, piece->count, type};
    all->length += piece->length * piece->count;
    return FAR_OK;
}

static void copy_members(const struct far_destination *to, const uint8_t *from)
{
    size_t width = far_type_bytes(to->type);
    for (uint64_t block = 0; block < to->count; block++)
        for (uint64_t at = 0; at < to->length; at += width, from += width)
            far_types[to->type].combine(
                far_pointer(to->side.address + block * to->side.stride + at), from, FAR_REPLACE);
}

void far_replies_deliver(const far_replies *replies)
{
    for (size_t i = 0, done = 0; replies && i < replies->count; i++) {
        const struct far_destination *to = &replies->destinations[i];
        const uint8_t *from = replies->bytes + done;
        if (far_type_has_padding(to->type))
            copy_members(to, from);
        else
            far_copy_strided(to->side, (far_piece_side){(uintptr_t)from, to->length}, to->length,
                             to->count);
        done += to->length * to->count;
    }
}

void far_replies_free(far_replies *replies)
{
    if (!replies)
        return;
    free(replies->bytes);
    free(replies->destinations);
    free(replies);
}

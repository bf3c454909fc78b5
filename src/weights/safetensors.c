#include "weights/safetensors.h"

#include "weights/json.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>
#include <string.h>

static const struct item_type {
    const char *code;
    const char *name;
    uint32_t bytes;
} item_types[] = {
    {"BOOL", "bool", 1},
    {"U8", "uint8", 1},
    {"I8", "int8", 1},
    {"F8_E4M3", "float8_e4m3fn", 1},
    {"F8_E4M3FNUZ", "float8_e4m3fnuz", 1},
    {"F8_E5M2", "float8_e5m2", 1},
    {"F8_E5M2FNUZ", "float8_e5m2fnuz", 1},
    {"F8_E8M0", "float8_e8m0fnu", 1},
    {"U16", "uint16", 2},
    {"I16", "int16", 2},
    {"F16", "float16", 2},
    {"BF16", "bfloat16", 2},
    {"U32", "uint32", 4},
    {"I32", "int32", 4},
    {"F32", "float32", 4},
    {"U64", "uint64", 8},
    {"I64", "int64", 8},
    {"F64", "float64", 8},
    {"C64", "complex64", 8},
};

typedef struct entry {
    const char *code;
    uint64_t shape[FAR_MAX_DIMENSIONS];
    size_t dimensions; /* SIZE_MAX until it is read, like `offset_count` */
    uint64_t offsets[2];
    size_t offset_count;
} entry;

/* Returns how many numbers the array has, of which the first `capacity` are kept. */
static size_t read_counts(far_json *json, uint64_t *numbers, size_t capacity)
{
    size_t count = 0;
    for (far_json_open(json, '['); far_json_next_item(json); count++) {
        uint64_t number = far_json_count(json);
        if (count < capacity)
            numbers[count] = number;
    }
    return count;
}

static bool read_entry(far_json *json, entry *read)
{
    const char *key;
    bool repeats = false;
    read->code = NULL;
    read->dimensions = read->offset_count = SIZE_MAX;
    for (far_json_open(json, '{'); far_json_next_key(json, &key);) {
        if (strcmp(key, "dtype") == 0) {
            repeats |= read->code != NULL;
            read->code = far_json_string(json);
        } else if (strcmp(key, "shape") == 0) {
            repeats |= read->dimensions != SIZE_MAX;
            read->dimensions = read_counts(json, read->shape, FAR_COUNT(read->shape));
        } else if (strcmp(key, "data_offsets") == 0) {
            repeats |= read->offset_count != SIZE_MAX;
            read->offset_count = read_counts(json, read->offsets, FAR_COUNT(read->offsets));
        } else {
            far_json_skip(json);
        }
    }
    return !json->failed && !repeats && read->code && read->dimensions <= FAR_MAX_DIMENSIONS &&
           read->offset_count == 2;
}

/* A tensor of another type, such as one of 4-bit items, is listed as its bytes under that type's
 * code. No array matches it, and the file's other tensors stay usable. */
static far_status add_tensor(far_layout *layout, const char *name, entry *read, far_block data)
{
    uint64_t length = read->offsets[1] - read->offsets[0];
    if (read->offsets[0] > read->offsets[1] || read->offsets[1] > data.length)
        return FAR_FAIL(FAR_ERR_METADATA, "'%.200s' lies outside the file, which may be cut short",
                        name);
    far_shard shard = {.name = name,
                       .type = read->code,
                       .item_bytes = 1,
                       .dimensions = 1,
                       .address = far_pointer(data.address + read->offsets[0]),
                       .shape = &length};
    for (const struct item_type *type = item_types; type < item_types + FAR_COUNT(item_types);
         type++) {
        if (strcmp(type->code, read->code) == 0) {
            shard.type = type->name;
            shard.item_bytes = type->bytes;
            shard.dimensions = (uint32_t)read->dimensions;
            shard.shape = read->shape;
        }
    }
    size_t before = layout->length;
    far_status status = far_layout_add(layout, &shard);
    if (status != FAR_OK)
        return status == FAR_ERR_RANGE ? FAR_ERR_METADATA : status;
    if (layout->length > FAR_MAX_CHECKPOINT_LAYOUT)
        return FAR_FAIL(FAR_ERR_LIMIT, "the checkpoint's names and shapes take over %u bytes",
                        FAR_MAX_CHECKPOINT_LAYOUT);
    if (far_box_bytes((const far_box *)(const void *)(layout->bytes + before)) != length)
        return FAR_FAIL(FAR_ERR_METADATA,
                        "the shape and the type of '%.200s' do not give its %" PRIu64 " bytes",
                        name, length);
    return FAR_OK;
}

far_status far_safetensors_parse_header(char *text, size_t length, far_block data,
                                        far_layout *layout)
{
    far_json json = {.at = text, .end = text + length};
    const char *name;
    for (far_json_open(&json, '{'); far_json_next_key(&json, &name);) {
        entry read;
        if (strcmp(name, "__metadata__") == 0)
            far_json_skip(&json);
        else if (read_entry(&json, &read))
            FAR_TRY(add_tensor(layout, name, &read, data));
        else
            return FAR_FAIL(FAR_ERR_METADATA, "the header's entry for '%.200s' is malformed", name);
    }
    return far_json_finish(&json) ? FAR_OK
                                  : FAR_FAIL(FAR_ERR_METADATA, "the header is not a JSON object");
}

/* ---- The index ---- */

static bool stays_inside(const char *name)
{
    size_t length = strlen(name);
    return length && name[0] != '/' && strcmp(name, "..") != 0 && strncmp(name, "../", 3) != 0 &&
           !strstr(name, "/../") && (length < 3 || strcmp(name + length - 3, "/..") != 0);
}

static int by_text(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static far_status read_weight_map(far_json *json, const char ***names, size_t *count)
{
    size_t capacity = *count;
    const char *tensor;
    for (far_json_open(json, '{'); far_json_next_key(json, &tensor);) {
        const char *name = far_json_string(json);
        if (!json->failed && !stays_inside(name))
            return FAR_FAIL(FAR_ERR_METADATA, "the index names '%.200s', outside its folder", name);
        FAR_TRY(FAR_RESERVE(*names, capacity, *count + 1));
        (*names)[(*count)++] = name;
    }
    return FAR_OK;
}

far_status far_safetensors_parse_index(char *text, size_t length, const char ***names,
                                       size_t *count)
{
    far_json json = {.at = text, .end = text + length};
    const char *key;
    size_t listed = 0;
    *names = NULL;
    for (far_json_open(&json, '{'); far_json_next_key(&json, &key);) {
        if (strcmp(key, "weight_map") == 0 && !listed)
            FAR_TRY(read_weight_map(&json, names, &listed));
        else
            far_json_skip(&json);
    }
    if (!far_json_finish(&json) || !listed)
        return FAR_FAIL(FAR_ERR_METADATA, "the index is not a JSON object with a weight_map");
    qsort(*names, listed, sizeof **names, by_text);
    *count = 1;
    for (size_t i = 1; i < listed; i++)
        if (strcmp((*names)[i], (*names)[*count - 1]) != 0)
            (*names)[(*count)++] = (*names)[i];
    return FAR_OK;
}

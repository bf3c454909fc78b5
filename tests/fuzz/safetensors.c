/* A safetensors header, and a checkpoint's index. */
#include "weights/safetensors.h"
#include "fuzz/fuzz.h"

#include <stdlib.h>
#include <string.h>

static const far_block data = {.address = 4096, .length = 1000};

void fuzz_prepare(void)
{
    static const char *const seeds[] = {
        "{\"__metadata__\":{\"a\":[1.5e3,true,null]},\"w\\u00e9\\ud83d\\ude00\\n\":{\"dtype\":"
        "\"BF16\",\"shape\":[2,3],\"data_offsets\":[4,16]},\"q\":{\"dtype\":\"F4\",\"shape\":[],"
        "\"data_offsets\":[0,4]}}  ",
        "{\"metadata\":{},\"weight_map\":{\"a\":\"b.safetensors\",\"c\":\"d/../e\"}}",
    };
    for (size_t i = 0; i < FAR_COUNT(seeds); i++)
        fuzz_seed(seeds[i], strlen(seeds[i]));
}

static void parse_header(char *text, size_t length)
{
    far_layout layout = {0};
    if (far_safetensors_parse_header(text, length, data, &layout) == FAR_OK) {
        require(far_layout_check(&layout) == FAR_OK);
        FAR_LAYOUT_EACH (box, &layout) {
            far_block span = far_box_bytes(box) ? far_box_span(box) : data;
            require(far_within(span.address - data.address, span.length, data.length));
        }
    }
    free(layout.bytes);
}

static void parse_index(char *text, size_t length)
{
    const char **names = NULL;
    size_t count = 0;
    if (far_safetensors_parse_index(text, length, &names, &count) == FAR_OK)
        for (size_t i = 0; i < count; i++)
            require(names[i][0] != '/' && !strstr(names[i], "/../") &&
                    (!i || strcmp(names[i - 1], names[i]) < 0));
    free(names);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    char *text = malloc(far_max(length, 1));
    require(text);
    parse_header(memcpy(text, bytes, length), length);
    parse_index(memcpy(text, bytes, length), length);
    free(text);
    return 0;
}

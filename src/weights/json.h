/* Reads untrusted JSON, in one pass and without allocating. After the first fault `failed` is set,
 * and each call gives false, 0 or an empty text, so a parser checks once after a group of values.
 */
#ifndef FAR_WEIGHTS_JSON_H
#define FAR_WEIGHTS_JSON_H

#include <farcopy/backend/common.h>

typedef struct far_json {
    char *at; /* strings are decoded in place */
    char *end;
    bool failed;
    bool opened; /* the last token began an object or an array */
} far_json;

/* Takes '{' or '['. */
void far_json_open(far_json *json, char bracket);

/* Goes to an object's next value and gives its key, or takes the '}' and returns false. */
bool far_json_next_key(far_json *json, const char **key);

/* Goes to an array's next value, or takes the ']' and returns false. */
bool far_json_next_item(far_json *json);

/* Gives a string that ends in a zero byte. One that holds U+0000 is a fault. */
const char *far_json_string(far_json *json);

/* Takes a whole number from 0 to 2^64 - 1. */
uint64_t far_json_count(far_json *json);

/* Passes over any value that is nested no deeper than 64. */
void far_json_skip(far_json *json);

/* Returns whether all was well, and only blanks are left. */
bool far_json_finish(far_json *json);

#endif

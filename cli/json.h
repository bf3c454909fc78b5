/* Writes JSON objects, one member after another. */
#ifndef CLI_JSON_H
#define CLI_JSON_H

#include <stdbool.h>
#include <stdio.h>

struct json {
    FILE *stream;
    bool has_members;
};

struct json json_begin(FILE *stream);
void json_end(struct json *object);

void json_text(struct json *object, const char *key, const char *text);
void json_flag(struct json *object, const char *key, bool flag);

/* Whole numbers are exact, others have six digits, and one that is not finite becomes null. */
void json_number(struct json *object, const char *key, double number);

/* Writes a member whose `value` is already JSON. */
void json_raw(struct json *object, const char *key, const char *value);

#endif

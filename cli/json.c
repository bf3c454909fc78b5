#include "json.h"

#include <math.h>

/* Write errors are sticky: whoever owns the stream looks at ferror once. */

static void put_string(FILE *stream, const char *text)
{
    (void)fputc('"', stream);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at == '"' || *at == '\\')
            (void)fprintf(stream, "\\%c", *at);
        else if (*at < ' ')
            (void)fprintf(stream, "\\u%04x", *at);
        else
            (void)fputc(*at, stream);
    }
    (void)fputc('"', stream);
}

struct json json_begin(FILE *stream)
{
    (void)fputc('{', stream);
    return (struct json){.stream = stream};
}

void json_end(struct json *object)
{
    (void)fputc('}', object->stream);
}

void json_raw(struct json *object, const char *key, const char *value)
{
    if (object->has_members)
        (void)fputs(", ", object->stream);
    object->has_members = true;
    put_string(object->stream, key);
    (void)fprintf(object->stream, ": %s", value);
}

void json_text(struct json *object, const char *key, const char *text)
{
    json_raw(object, key, "");
    put_string(object->stream, text);
}

void json_flag(struct json *object, const char *key, bool flag)
{
    json_raw(object, key, flag ? "true" : "false");
}

void json_number(struct json *object, const char *key, double number)
{
    char text[32] = "null";
    if (fabs(number) < 0x1p53 && number == floor(number))
        (void)snprintf(text, sizeof text, "%.0f", number);
    else if (isfinite(number))
        (void)snprintf(text, sizeof text, "%.6g", number);
    json_raw(object, key, text);
}

#include "json.h"

#include "util/text.h"

#include <math.h>

/* Write errors are sticky: whoever owns the stream looks at ferror once. */

/* JSON is UTF-8, so a byte that is no part of a printable character becomes the text \xNN. */
static void put_string(FILE *stream, const char *text)
{
    (void)fputc('"', stream);
    for (size_t length; *text; text += far_max(length, 1)) {
        unsigned char byte = (unsigned char)*text;
        length = far_printable_length(text);
        if (byte == '"' || byte == '\\')
            (void)fprintf(stream, "\\%c", byte);
        else if (length)
            (void)fwrite(text, 1, length, stream);
        else if (byte < 0x80)
            (void)fprintf(stream, "\\u%04x", byte);
        else
            (void)fprintf(stream, "\\\\x%02x", byte);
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

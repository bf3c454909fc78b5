#include "weights/json.h"

#include <string.h>

enum { MOST_DEPTH = 64 };

static bool fault(far_json *json)
{
    json->failed = true;
    json->at = json->end;
    return false;
}

/* Returns 0 at the end. */
static char current(const far_json *json)
{
    return *(json->at < json->end ? json->at : "");
}

static bool is_among(char character, const char *set)
{
    return character && strchr(set, character);
}

static char peek(far_json *json)
{
    while (is_among(current(json), " \t\r\n"))
        json->at++;
    return current(json);
}

static bool take(far_json *json, char token)
{
    if (peek(json) != token)
        return false;
    json->at++;
    return true;
}

static bool expect(far_json *json, char token)
{
    return take(json, token) || fault(json);
}

void far_json_open(far_json *json, char bracket)
{
    json->opened = expect(json, bracket);
}

static bool next_value(far_json *json, char closing)
{
    bool first = json->opened;
    json->opened = false;
    return !json->failed && !take(json, closing) && (first || expect(json, ','));
}

bool far_json_next_key(far_json *json, const char **key)
{
    if (!next_value(json, '}'))
        return false;
    *key = far_json_string(json);
    return expect(json, ':');
}

bool far_json_next_item(far_json *json)
{
    return next_value(json, ']');
}

/* ---- Strings ---- */

static uint32_t read_hex(far_json *json)
{
    static const char digits[] = "0123456789abcdefABCDEF";
    uint32_t code = 0;
    for (int i = 0; i < 4; i++) {
        if (!is_among(current(json), digits))
            return fault(json);
        uint32_t place = (uint32_t)(strchr(digits, *json->at++) - digits);
        code = code << 4 | (place < 16 ? place : place - 6);
    }
    return code;
}

/* Reads what follows "\u". Returns 0 for a lone surrogate too. */
static uint32_t read_code_point(far_json *json)
{
    uint32_t code = read_hex(json);
    if (code < 0xd800 || code > 0xdfff)
        return code;
    if (code > 0xdbff || json->end - json->at < 2 || memcmp(json->at, "\\u", 2) != 0)
        return 0;
    json->at += 2;
    uint32_t low = read_hex(json);
    return low < 0xdc00 || low > 0xdfff ? 0 : 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
}

static char *write_utf8(char *out, uint32_t code)
{
    static const uint32_t leads[] = {0, 0xc0, 0xe0, 0xf0};
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *out++ = (char)(leads[more] | code >> 6 * more);
    while (more-- > 0)
        *out++ = (char)(0x80 | (code >> 6 * more & 0x3f));
    return out;
}

/* Reads what follows a backslash. Returns 0 for a fault. */
static uint32_t read_escape(far_json *json)
{
    static const char escapes[] = "\"\\/bfnrtu";
    static const char meanings[] = "\"\\/\b\f\n\r\t";
    if (!is_among(current(json), escapes))
        return 0;
    char escape = *json->at++;
    return escape == 'u' ? read_code_point(json)
                         : (uint32_t)meanings[strchr(escapes, escape) - escapes];
}

/* No escape is shorter than what it stands for, so the output never passes the input. */
const char *far_json_string(far_json *json)
{
    if (!expect(json, '"'))
        return "";
    char *text = json->at;
    for (char *out = text; (unsigned char)current(json) >= ' ';) {
        char character = *json->at++;
        if (character == '"') {
            *out = '\0';
            return text;
        }
        if (character != '\\') {
            *out++ = character;
            continue;
        }
        uint32_t code = read_escape(json);
        if (!code)
            break;
        out = write_utf8(out, code);
    }
    fault(json);
    return "";
}

/* ---- Other values ---- */

uint64_t far_json_count(far_json *json)
{
    bool begins_with_zero = peek(json) == '0';
    const char *start = json->at;
    uint64_t value = 0;
    while (is_among(current(json), "0123456789"))
        if (__builtin_mul_overflow(value, 10, &value) ||
            __builtin_add_overflow(value, *json->at++ - '0', &value))
            return fault(json);
    return json->at == start || (begins_with_zero && json->at > start + 1) ? fault(json) : value;
}

/* A number that is only passed over is not checked beyond its characters. */
static void skip_scalar(far_json *json)
{
    static const char *const words[] = {"true", "false", "null"};
    const char *start = json->at;
    for (size_t i = 0; i < FAR_COUNT(words); i++) {
        size_t length = strlen(words[i]);
        if ((size_t)(json->end - start) >= length && memcmp(start, words[i], length) == 0) {
            json->at += length;
            return;
        }
    }
    while (is_among(current(json), "0123456789+-.eE"))
        json->at++;
    if (json->at == start)
        fault(json);
}

static void skip_value(far_json *json, unsigned depth)
{
    const char *key;
    char first = peek(json);
    if (depth == MOST_DEPTH) {
        fault(json);
    } else if (first == '{' || first == '[') {
        far_json_open(json, first);
        while (first == '{' ? far_json_next_key(json, &key) : far_json_next_item(json))
            skip_value(json, depth + 1);
    } else if (first == '"') {
        (void)far_json_string(json);
    } else {
        skip_scalar(json);
    }
}

void far_json_skip(far_json *json)
{
    skip_value(json, 0);
}

bool far_json_finish(far_json *json)
{
    return !peek(json) && json->at == json->end && !json->failed;
}

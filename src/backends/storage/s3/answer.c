#include "backends/storage/s3/answer.h"

#include <stdio.h>
#include <string.h>

void far_s3_answer_clear(far_s3_answer *answer)
{
    answer->status = 0;
    answer->length = answer->first = answer->total = FAR_S3_UNKNOWN;
    answer->retry_after = 0;
    answer->modified = 0;
    answer->etag[0] = answer->mark[0] = answer->region[0] = answer->text[0] = '\0';
    answer->text_length = 0;
}

/* ---- Headers ---- */

/* Reads digits that are followed by `ending`, and moves `*text` past both. */
static bool read_number(const char **text, char ending, uint64_t *number)
{
    const char *at = *text;
    for (*number = 0; *at >= '0' && *at <= '9'; at++) {
        if (*number > INT64_MAX / 10)
            return false;
        *number = *number * 10 + (uint64_t)(*at - '0');
    }
    if (at == *text || *at != ending)
        return false;
    *text = at + 1;
    return true;
}

void far_s3_answer_set_range(far_s3_answer *answer, const char *value)
{
    static const char unit[] = "bytes ";
    uint64_t first;
    uint64_t last;
    uint64_t total = FAR_S3_UNKNOWN;
    if (strncmp(value, unit, sizeof unit - 1) != 0)
        return;
    value += sizeof unit - 1;
    if (read_number(&value, '-', &first) && read_number(&value, '/', &last) &&
        (strcmp(value, "*") == 0 || read_number(&value, '\0', &total)) && first <= last &&
        last < total) {
        answer->first = first;
        answer->total = total;
    }
}

void far_s3_copy_header(char *to, size_t size, const char *value)
{
    size_t length = 0;
    while (value[length] >= ' ' && value[length] <= '~' && !strchr("<>&", value[length]))
        length++;
    if (value[length] || length >= size)
        length = 0;
    memcpy(to, value, length);
    to[length] = '\0';
}

/* ---- XML ---- */

/* While it joins an upload's parts, a store may send any amount of white space between tags. */
void far_s3_answer_add_text(far_s3_answer *answer, const char *bytes, size_t length)
{
    size_t used = answer->text_length;
    for (size_t i = 0; i < length && used < sizeof answer->text - 1; i++) {
        bool blank = (unsigned char)bytes[i] <= ' ';
        if (!blank)
            answer->text[used++] = bytes[i];
        else if (used && answer->text[used - 1] != '>')
            answer->text[used++] = ' ';
    }
    answer->text[used] = '\0';
    answer->text_length = used;
}

/* Returns what follows the name in the element's first opening tag, or null. */
static const char *find_tag(const char *text, const char *element)
{
    size_t length = strlen(element);
    for (const char *at = strchr(text, '<'); at; at = strchr(at + 1, '<'))
        if (strncmp(at + 1, element, length) == 0 &&
            (at[1 + length] == '>' || at[1 + length] == ' '))
            return at + 1 + length;
    return NULL;
}

bool far_s3_answer_has(const far_s3_answer *answer, const char *element)
{
    return find_tag(answer->text, element);
}

/* Reads the entity at `*text` and moves past it. Returns 0 unless it is a character of ASCII. */
static char read_entity(const char **text)
{
    static const struct {
        const char *name;
        char character;
    } named[] = {{"&amp;", '&'}, {"&lt;", '<'}, {"&gt;", '>'}, {"&quot;", '"'}, {"&apos;", '\''}};
    for (size_t i = 0; i < FAR_COUNT(named); i++)
        if (strncmp(*text, named[i].name, strlen(named[i].name)) == 0) {
            *text += strlen(named[i].name);
            return named[i].character;
        }
    if ((*text)[1] != '#')
        return 0;
    static const char digits[] = "0123456789abcdef";
    size_t base = (*text)[2] == 'x' ? 16 : 10;
    size_t code = 0;
    const char *at = *text + (base == 16 ? 3 : 2);
    for (const char *digit; code < 128 && (digit = memchr(digits, *at | ' ', base)); at++)
        code = code * base + (size_t)(digit - digits);
    if (*at != ';' || code >= 128)
        return 0;
    *text = at + 1;
    return (char)code;
}

bool far_s3_answer_element(const far_s3_answer *answer, const char *element, char *to, size_t size)
{
    const char *at = find_tag(answer->text, element);
    size_t used = 0;
    to[0] = '\0';
    if (!at || *at++ != '>')
        return false;
    while (*at && *at != '<' && used < size - 1) {
        if (*at != '&')
            to[used] = *at++;
        else if (!(to[used] = read_entity(&at)))
            break;
        used++;
    }
    size_t length = strlen(element);
    bool closed = at[0] == '<' && at[1] == '/' && strncmp(at + 2, element, length) == 0 &&
                  at[2 + length] == '>';
    to[closed ? used : 0] = '\0';
    return closed;
}

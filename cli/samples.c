#include "samples.h"

#include "util/text.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>
#include <string.h>

/* Returns what follows `prefix` in the line, or null. */
static char *after(char *line, const char *prefix)
{
    return strncmp(line, prefix, strlen(prefix)) == 0 ? line + strlen(prefix) : NULL;
}

static far_status add_family(struct samples *samples, char *rest)
{
    const char *name = strsep(&rest, " ");
    FAR_TRY(FAR_RESERVE(samples->families, samples->family_capacity, samples->family_count + 1));
    samples->families[samples->family_count++] = (struct family){name, rest ? rest : "", "untyped"};
    return FAR_OK;
}

static far_status add_sample(struct samples *samples, const char *family, char *line)
{
    char *opening = strchr(line, '{');
    char *closing = strrchr(line, '}');
    if (!opening || !closing || closing < opening)
        return FAR_OK;
    *opening = *closing = '\0';
    FAR_TRY(FAR_RESERVE(samples->each, samples->capacity, samples->count + 1));
    samples->each[samples->count++] =
        (struct sample){family, line, opening + 1, closing + 1, strtod(closing + 1, NULL), 0};
    return FAR_OK;
}

far_status samples_parse(char *text, struct samples *samples)
{
    for (char *line; (line = strsep(&text, "\n"));) {
        struct family *family =
            samples->family_count ? &samples->families[samples->family_count - 1] : NULL;
        char *help = after(line, "# HELP ");
        if (help)
            FAR_TRY(add_family(samples, help));
        else if (family && after(line, "# TYPE "))
            family->type = strrchr(line, ' ') + 1;
        else if (family && *line != '#')
            FAR_TRY(add_sample(samples, family->name, line));
    }
    return FAR_OK;
}

void samples_free(struct samples *samples)
{
    free(samples->each);
    free(samples->families);
}

/* Two readings list their samples in nearly the same order, so each search begins behind the last
 * match. */
void samples_compare(struct samples *samples, const struct samples *earlier)
{
    size_t start = 0;
    for (size_t n = 0; n < samples->count; n++) {
        struct sample *now = &samples->each[n];
        now->growth = now->value;
        for (size_t i = 0; i < earlier->count; i++) {
            const struct sample *then = &earlier->each[(start + i) % earlier->count];
            if (strcmp(then->name, now->name) == 0 && strcmp(then->labels, now->labels) == 0) {
                /* A peer that was removed and added again counts from 0. */
                now->growth -= then->value <= now->value ? then->value : 0;
                start += i + 1;
                break;
            }
        }
    }
}

/* Undoes the escapes of a value, up to its closing quote, and returns what follows that. */
static const char *read_value(const char *at, char *value, size_t size)
{
    size_t used = 0;
    for (; *at && *at != '"'; at++) {
        bool escaped = *at == '\\' && at[1];
        at += escaped;
        if (used + 1 < size)
            value[used++] = (char)(escaped && *at == 'n' ? '\n' : *at);
    }
    value[used] = '\0';
    return at + (*at == '"');
}

void sample_label(const struct sample *sample, const char *label, char *value, size_t size)
{
    char raw[4 * FAR_MAX_NAME + 1];
    *value = '\0';
    for (const char *at = sample->labels, *equals; (equals = strstr(at, "=\""));) {
        bool wanted =
            strlen(label) == (size_t)(equals - at) && memcmp(at, label, strlen(label)) == 0;
        at = read_value(equals + 2, raw, sizeof raw);
        at += *at == ',';
        if (wanted) {
            (void)far_copy_printable(value, size, raw);
            return;
        }
    }
}

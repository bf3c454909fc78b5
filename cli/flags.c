#include "flags.h"

#include <farcopy/backend/parse.h>

#include <stdio.h>
#include <string.h>

enum { HELP_COLUMN = 26, LINE_WIDTH = 100 };

static const struct {
    const char *operand;
    const char *example;
    bool (*parse)(const char *text, uint64_t *value);
    void (*format)(uint64_t value, char *text, size_t size);
} types[] = {
    [FLAG_SWITCH] = {"", "", NULL, NULL},
    [FLAG_TEXT] = {"TEXT", "", NULL, NULL},
    [FLAG_COUNT] = {"N", "a whole number", far_parse_count, NULL},
    [FLAG_SIZE] = {"SIZE", "a size, such as 4096, 4k or 4KiB", far_parse_size, far_format_size},
    [FLAG_DURATION] = {"TIME", "a duration, such as 2s or 500ms", far_parse_duration,
                       far_format_duration},
    [FLAG_CHOICE] = {"NAME", "", NULL, NULL},
};

static void join_choices(const struct flag *flag, char *text, size_t size)
{
    size_t used = 0;
    for (size_t i = 0; flag->choices[i] && used < size; i++)
        used += (size_t)snprintf(text + used, size - used, "%s%s", i ? ", " : "", flag->choices[i]);
}

static far_status parse_choice(const struct flag *flag, const char *text, uint64_t *value)
{
    for (*value = 0; flag->choices[*value]; ++*value)
        if (strcmp(text, flag->choices[*value]) == 0)
            return FAR_OK;
    char choices[256] = "";
    join_choices(flag, choices, sizeof choices);
    return FAR_FAIL(FAR_ERR_INVALID, "--%s: '%s' is not one of %s", flag->name, text, choices);
}

static far_status parse_number(const struct flag *flag, const char *text, uint64_t *value)
{
    if (!types[flag->type].parse(text, value))
        return FAR_FAIL(FAR_ERR_INVALID, "--%s: '%s' is not %s", flag->name, text,
                        types[flag->type].example);
    bool low = *value < flag->min;
    if (!low && (!flag->max || *value <= flag->max))
        return FAR_OK;
    uint64_t bound = low ? flag->min : flag->max;
    char limit[32];
    if (types[flag->type].format)
        types[flag->type].format(bound, limit, sizeof limit);
    else
        (void)snprintf(limit, sizeof limit, "%" PRIu64, bound);
    return FAR_FAIL(FAR_ERR_INVALID, "--%s: %s is %s than %s", flag->name, text,
                    low ? "less" : "more", limit);
}

static far_status set(const struct flag *flag, const char *text)
{
    struct flag_value *value = flag->value;
    value->text = text;
    value->count = 0;
    if (flag->type == FLAG_TEXT && !*text)
        return FAR_FAIL(FAR_ERR_INVALID, "--%s needs a value", flag->name);
    if (flag->type == FLAG_TEXT)
        return flag->each ? flag->each(text) : FAR_OK;

    const char *item;
    size_t length;
    while (far_parse_item(&text, &item, &length)) {
        size_t max = flag->list ? FLAG_MAX_VALUES : 1;
        if (value->count == max)
            return FAR_FAIL(FAR_ERR_INVALID, "--%s takes at most %zu value%s", flag->name, max,
                            flag->list ? "s" : "");
        char word[64];
        if (length >= sizeof word)
            return FAR_FAIL(FAR_ERR_INVALID, "--%s: '%.20s...' is too long", flag->name, item);
        (void)snprintf(word, sizeof word, "%.*s", (int)length, item);
        uint64_t *slot = &value->at[value->count++];
        FAR_TRY(flag->type == FLAG_CHOICE ? parse_choice(flag, word, slot)
                                          : parse_number(flag, word, slot));
    }
    return FAR_OK;
}

static const struct flag *find(const struct flag *const *tables, const char *name, size_t length)
{
    for (; *tables; tables++)
        for (const struct flag *flag = *tables; flag->name; flag++)
            if (strlen(flag->name) == length && memcmp(flag->name, name, length) == 0)
                return flag;
    return NULL;
}

far_status flags_parse(const struct flag *const *tables, int count, char **arguments)
{
    for (size_t i = 0; tables[i]; i++)
        for (const struct flag *flag = tables[i]; flag->name; flag++)
            if (flag->preset)
                FAR_TRY(set(flag, flag->preset));

    for (int i = 0; i < count; i++) {
        if (strncmp(arguments[i], "--", 2) != 0)
            return FAR_FAIL(FAR_ERR_INVALID, "unexpected argument '%s'", arguments[i]);
        const char *name = arguments[i] + 2;
        size_t length = strcspn(name, "=");
        const struct flag *flag = find(tables, name, length);
        if (!flag)
            return FAR_FAIL(FAR_ERR_INVALID, "unknown flag --%.*s", (int)length, name);
        if (flag->value->given && !flag->each)
            return FAR_FAIL(FAR_ERR_INVALID, "--%s is given twice", flag->name);
        flag->value->given = true;

        if (flag->type == FLAG_SWITCH && name[length])
            return FAR_FAIL(FAR_ERR_INVALID, "--%s takes no value", flag->name);
        if (flag->type == FLAG_SWITCH)
            continue;
        if (!name[length] && (i + 1 == count || strncmp(arguments[i + 1], "--", 2) == 0))
            return FAR_FAIL(FAR_ERR_INVALID, "--%s needs a value", flag->name);
        FAR_TRY(set(flag, name[length] ? name + length + 1 : arguments[++i]));
    }
    return FAR_OK;
}

/* Prints `text` from HELP_COLUMN on, wrapped at spaces. The cursor starts at `column`. */
static void print_wrapped(const char *text, int column)
{
    while (*text) {
        int length = (int)strcspn(text, " ");
        if (column + 1 + length > LINE_WIDTH) {
            putchar('\n');
            column = 0;
        }
        column +=
            printf("%*s%.*s", column < HELP_COLUMN ? HELP_COLUMN - column : 1, "", length, text);
        text += length;
        text += strspn(text, " ");
    }
    putchar('\n');
}

void flags_print_help(const struct flag *table)
{
    for (const struct flag *flag = table; flag->name; flag++) {
        char choices[256] = "";
        if (flag->choices)
            join_choices(flag, choices, sizeof choices);
        char text[1024];
        (void)snprintf(text, sizeof text, "%s%s%s%s%s%s", flag->help, *choices ? ": " : "", choices,
                       flag->preset ? " (default " : "", flag->preset ? flag->preset : "",
                       flag->preset ? ")" : "");
        const char *operand = flag->operand ? flag->operand : types[flag->type].operand;
        print_wrapped(text, printf("  --%s %s%s", flag->name, operand, flag->list ? ",..." : ""));
    }
}

bool flags_ask_for_help(int count, char **arguments)
{
    for (int i = 0; i < count; i++)
        if (strcmp(arguments[i], "--help") == 0 || strcmp(arguments[i], "-h") == 0)
            return true;
    return false;
}

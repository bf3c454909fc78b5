/* Digits are read by hand because strtod follows the locale, and strtoull accepts a minus sign. */

#include <farcopy/backend/clock.h>
#include <farcopy/backend/parse.h>

#include <stdio.h>
#include <string.h>
#include <strings.h>

/* Quotes count as blanks, since an env file of Docker or systemd may pass them on. */
#define BLANKS " \t\r\n\"'"

#define MINUTE (60 * FAR_SECOND)

struct unit {
    const char *name;
    uint64_t scale;
};

/* Each table ends with a null name. Formatting takes the first unit that divides the value. */
static const struct unit size_units[] = {
    {"TiB", FAR_GIB << 10}, {"GiB", FAR_GIB}, {"MiB", FAR_MIB}, {"KiB", FAR_KIB}, {"", 1},
    {"TB", FAR_GIB << 10},  {"GB", FAR_GIB},  {"MB", FAR_MIB},  {"KB", FAR_KIB},  {"B", 1},
    {"Ti", FAR_GIB << 10},  {"Gi", FAR_GIB},  {"Mi", FAR_MIB},  {"Ki", FAR_KIB},  {"bytes", 1},
    {"T", FAR_GIB << 10},   {"G", FAR_GIB},   {"M", FAR_MIB},   {"K", FAR_KIB},   {NULL, 0},
};
static const struct unit duration_units[] = {
    {"s", FAR_SECOND},
    {"ms", FAR_MILLISECOND},
    {"us", FAR_MICROSECOND},
    {"ns", 1},
    {"sec", FAR_SECOND},
    {"secs", FAR_SECOND},
    {"second", FAR_SECOND},
    {"seconds", FAR_SECOND},
    {"msec", FAR_MILLISECOND},
    {"milliseconds", FAR_MILLISECOND},
    {"usec", FAR_MICROSECOND},
    {"\u00b5s", FAR_MICROSECOND},
    {"\u03bcs", FAR_MICROSECOND},
    {"microseconds", FAR_MICROSECOND},
    {"m", MINUTE},
    {"min", MINUTE},
    {"mins", MINUTE},
    {"minute", MINUTE},
    {"minutes", MINUTE},
    {"h", 60 * MINUTE},
    {"hr", 60 * MINUTE},
    {"hour", 60 * MINUTE},
    {"hours", 60 * MINUTE},
    {NULL, 0},
};
static const struct unit no_unit[] = {{"", 1}, {NULL, 0}};

/* Appends digits to `*value`, and returns how many there were, or 0 on overflow. */
static size_t read_digits(const char **text, uint64_t *value)
{
    size_t count = 0;
    for (; **text >= '0' && **text <= '9'; ++*text, count++)
        if (__builtin_mul_overflow(*value, 10, value) ||
            __builtin_add_overflow(*value, (uint64_t)(**text - '0'), value))
            return 0;
    return count;
}

/* Whether `text` is `word` in any case, with nothing but blanks around it. */
static bool is_word(const char *text, const char *word)
{
    text += strspn(text, BLANKS);
    size_t length = strlen(word);
    return strncasecmp(text, word, length) == 0 && !text[length + strspn(text + length, BLANKS)];
}

static bool parse_scaled(const char *text, const struct unit *units, uint64_t *value)
{
    uint64_t digits = 0;
    size_t decimals = 0;
    text += strspn(text, BLANKS);
    if (!read_digits(&text, &digits))
        return false;
    if (*text == '.') {
        text++;
        decimals = read_digits(&text, &digits);
        if (!decimals)
            return false;
    }
    while (units->name && !is_word(text, units->name))
        units++;
    if (!units->name)
        return false;

    /* 1.1GiB is rounded down to whole bytes, but 1.5 bytes are a mistake. */
    __uint128_t scaled = (__uint128_t)digits * units->scale;
    for (; decimals > 0; decimals--) {
        if (scaled % 10 && (units->scale == 1 || scaled < 10))
            return false;
        scaled /= 10;
    }
    *value = (uint64_t)scaled;
    return scaled < UINT64_MAX;
}

bool far_parse_count(const char *text, uint64_t *value)
{
    return parse_scaled(text, no_unit, value);
}

bool far_parse_size(const char *text, uint64_t *value)
{
    return parse_scaled(text, size_units, value);
}

bool far_parse_duration(const char *text, uint64_t *value)
{
    return parse_scaled(text, duration_units, value);
}

bool far_parse_switch(const char *text, bool *value)
{
    static const char *const words[] = {"off",     "on",     "0",        "1",      "no",
                                        "yes",     "n",      "y",        "false",  "true",
                                        "disable", "enable", "disabled", "enabled"};
    for (size_t i = 0; i < FAR_COUNT(words); i++)
        if (is_word(text, words[i])) {
            *value = i % 2;
            return true;
        }
    return false;
}

bool far_parse_port(const char *text, size_t length, uint16_t *port)
{
    char digits[8];
    uint64_t value;
    if (length >= sizeof digits)
        return false;
    memcpy(digits, text, length);
    digits[length] = '\0';
    if (!far_parse_count(digits, &value) || value > UINT16_MAX)
        return false;
    *port = (uint16_t)value;
    return true;
}

bool far_parse_host(const char *text, size_t length, char *host, size_t size, int *port)
{
    const char *end = text + length;
    const char *colon = memrchr(text, ':', length);
    bool bracketed = length > 0 && text[0] == '[';
    if (colon && (bracketed ? colon[-1] == ']' : colon == memchr(text, ':', length))) {
        uint16_t given;
        if (!far_parse_port(colon + 1, (size_t)(end - colon - 1), &given))
            return false;
        *port = given;
        end = colon;
    }
    if (bracketed && (text++, *--end != ']'))
        return false;
    if (end <= text || (size_t)(end - text) >= size)
        return false;
    (void)snprintf(host, size, "%.*s", (int)(end - text), text);
    return !strpbrk(host, "[]");
}

bool far_parse_item(const char **text, const char **item, size_t *length)
{
    if (!*text)
        return false;
    *item = *text + strspn(*text, BLANKS);
    *length = strcspn(*item, ",");
    *text = (*item)[*length] ? *item + *length + 1 : NULL;
    while (*length > 0 && strchr(BLANKS, (*item)[*length - 1]))
        --*length;
    return true;
}

bool far_parse_cpus(const char *text, cpu_set_t *cpus)
{
    const char *item;
    size_t length;
    CPU_ZERO(cpus);
    while (far_parse_item(&text, &item, &length)) {
        const char *end = item + length;
        uint64_t first = 0;
        if (!read_digits(&item, &first))
            return false;
        uint64_t last = first;
        if (*item == '-') {
            item++;
            last = 0;
            if (!read_digits(&item, &last))
                return false;
        }
        if (item != end || last < first || last >= CPU_SETSIZE)
            return false;
        for (uint64_t cpu = first; cpu <= last; cpu++)
            CPU_SET(cpu, cpus);
    }
    return true;
}

static void format_scaled(uint64_t value, const struct unit *units, char *text, size_t size)
{
    while (units->scale > 1 && (value == 0 || value % units->scale))
        units++;
    (void)snprintf(text, size, "%" PRIu64 "%s", value / units->scale, units->name);
}

void far_format_size(uint64_t value, char *text, size_t size)
{
    format_scaled(value, size_units, text, size);
}

void far_format_duration(uint64_t value, char *text, size_t size)
{
    format_scaled(value, duration_units, text, size);
}

void far_format_cpus(const cpu_set_t *cpus, char *text, size_t size)
{
    size_t used = 0;
    text[0] = '\0';
    for (size_t first = 0; first < CPU_SETSIZE && used < size; first++) {
        if (!CPU_ISSET(first, cpus))
            continue;
        size_t last = first;
        while (last + 1 < CPU_SETSIZE && CPU_ISSET(last + 1, cpus))
            last++;
        used += (size_t)snprintf(text + used, size - used, last > first ? "%s%zu-%zu" : "%s%zu",
                                 used ? "," : "", first, last);
        first = last;
    }
}

#include "units.h"

#include <math.h>
#include <stdio.h>

/* `units` rise by factors of 1,000, and end with null. A whole number of the first has no decimals.
 */
static struct figure scale(double value, const char *const *units)
{
    struct figure figure;
    int decimals = value < 999.5 && value == floor(value) ? 0 : 2;
    for (; value >= 999.5 && units[1]; units++)
        value /= 1000;
    if (decimals)
        decimals -= (value >= 9.995) + (value >= 99.95);
    (void)snprintf(figure.text, sizeof figure.text, "%.*f%s", decimals, value, *units);
    return figure;
}

struct figure figure_of_count(double count)
{
    return scale(count, (const char *const[]){"", "k", "M", "G", "T", "P", "E", NULL});
}

struct figure figure_of_seconds(double seconds)
{
    return scale(round(seconds * 1e9) / 1e3, (const char *const[]){"us", "ms", "s", NULL});
}

/* Showing text that came from a peer or a user. The command uses this header too. */
#ifndef FAR_UTIL_TEXT_H
#define FAR_UTIL_TEXT_H

#include <farcopy/backend/common.h>

/* The length of the UTF-8 character that `text` begins with. It is 0 at the end of the text, for
 * bytes that are not UTF-8, for a control character, and for a line or paragraph separator. */
static inline size_t far_printable_length(const char *text)
{
    static const uint32_t least[] = {[2] = 0xa0, [3] = 0x800, [4] = 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    if (*bytes < 0xc0 || *bytes >= 0xf8)
        return *bytes >= ' ' && *bytes < 0x7f;
    size_t length = 2U + (*bytes >= 0xe0) + (*bytes >= 0xf0);
    uint32_t code = *bytes & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (bytes[i] & 0x3fU);
    }
    bool surrogate = code >= 0xd800 && code <= 0xdfff;
    bool separator = code == 0x2028 || code == 0x2029;
    return code < least[length] || code > 0x10ffff || surrogate || separator ? 0 : length;
}

/* Copies as many whole characters as fit, and writes each byte that is not printable as \xNN. The
 * result is one line of UTF-8, which a second copy leaves as it is. Returns its length. */
static inline size_t far_copy_printable(char *to, size_t size, const char *text)
{
    static const char digits[] = "0123456789abcdef";
    size_t used = 0;
    while (*text) {
        unsigned char byte = (unsigned char)*text;
        const char escape[] = {'\\', 'x', digits[byte >> 4], digits[byte & 15]};
        size_t printable = far_printable_length(text);
        size_t length = printable ? printable : sizeof escape;
        if (length >= size - used)
            break;
        for (size_t i = 0; i < length; i++)
            to[used++] = (printable ? text : escape)[i];
        text += printable ? printable : 1;
    }
    to[used] = '\0';
    return used;
}

#endif

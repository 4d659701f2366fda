/* The floor: only read each row's weights, with the ids already known. floor.py compiles it. */
#include <stdint.h>

typedef uint64_t chunk __attribute__((vector_size(VECTOR_BYTES)));

/* Rows are whole cache lines. `ahead` is how many rows early each is prefetched, or 0. */
uint64_t read_rows(const char *weights, int64_t stride, const int64_t *ids, int64_t count, int64_t ahead) {
    chunk seen[64 / VECTOR_BYTES] = {0};
    for (int64_t i = 0; i < count; i++) {
        const char *row = weights + ids[i] * stride;
        const char *later = weights + ids[i + ahead < count ? i + ahead : i] * stride;
        for (int64_t at = 0; at < stride; at += 64) {
            if (ahead) __builtin_prefetch(later + at);
            for (int part = 0; part < 64 / VECTOR_BYTES; part++) seen[part] |= ((const chunk *)(row + at))[part];
        }
    }
    uint64_t all = 0;
    for (int word = 0; word < 8; word++) all |= seen[word * 8 / VECTOR_BYTES][word % (VECTOR_BYTES / 8)];
    return all;
}

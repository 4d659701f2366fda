/* The floor: only move each row's weights, with the ids already known. floor.py compiles it. */
#include <stdint.h>

typedef uint64_t chunk __attribute__((vector_size(VECTOR_BYTES)));

/* Reads, or reads and writes, the cache lines that each row lies on. `ahead` is how many rows early each is
 * prefetched, or 0. */
uint64_t move_rows(char *weights, int64_t stride, const int64_t *ids, int64_t count, int64_t ahead, int64_t writes) {
    chunk seen[64 / VECTOR_BYTES] = {0};
    for (int64_t i = 0; i < count; i++) {
        int64_t start = ids[i] * stride, later = ids[i + ahead < count ? i + ahead : i] * stride;
        for (int64_t at = later & -64; ahead && at < later + stride; at += 64) __builtin_prefetch(weights + at);
        for (int64_t at = start & -64; at < start + stride; at += 64) {
            chunk *line = (chunk *)(weights + at);
            for (int part = 0; part < 64 / VECTOR_BYTES; part++) {
                seen[part] |= line[part];
                if (writes) line[part] += 1;
            }
        }
    }
    uint64_t all = 0;
    for (int word = 0; word < 8; word++) all |= seen[word * 8 / VECTOR_BYTES][word % (VECTOR_BYTES / 8)];
    return all;
}

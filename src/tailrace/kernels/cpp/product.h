// Matrix products, summed in float32.
//
// Only the right factor has to be rearranged, a block at a time. A linear layer is computed as weight @ x.T, so that is
// the small one: weights are read where they lie, and new ones are in use as soon as they are written.
#pragma once
#include "tile.h"

constexpr long PACKED_WORDS = 112 * 1024;  // of the right factor at once, to stay in the second-level cache

// `lines` of `depth` numbers. One of the two strides is 1.
template <class T>
struct Factor {
    const T* start;
    long line, step;
    Factor from(long first, long depth) const { return {start + first * line + depth * step, line, step}; }
};

// One vector's worth of lines, side by side: to[step] has each line's word at that step. The rest is 0.
template <class T>
void pack(Factor<T> from, long lines, long depth, Block to) {
    constexpr long WORD = PER_WORD<T>;
    if (from.step != 1) {
        auto steps = [&](long count) __attribute__((always_inline)) {
            for (long k = 0; k < depth; k += WORD) {
                Words words = (Words)load(from.start + k * from.step, count);
                if (WORD == 2)
                    words =
                        words >> 16 | (k + 1 < depth ? (Words)load(from.start + (k + 1) * from.step, count) : Words{});
                store(to[k / WORD], (Floats)words);
            }
        };
        return lines == LANES ? steps(LANES) : steps(lines);
    }
    for (long k = 0; k < depth; k += LANES * WORD) {
        Floats square[LANES];
        if (lines == LANES && k + LANES * WORD <= depth) {
            for (long i = 0; i < LANES; i++) square[i] = load_words(from.start + i * from.line + k, LANES * WORD);
        } else {
            for (long i = 0; i < LANES; i++)
                square[i] = i < lines ? load_words(from.start + i * from.line + k, std::min(depth - k, LANES * WORD))
                                      : Floats{};
        }
        transpose(square);
        for (long i = 0; i < LANES; i++) store(to[k / WORD + i], square[i]);
    }
}

template <class Out>
struct Result {
    Out* start;
    long row, column;  // one of the two strides is 1
    bool add;

    INLINE void put(Out* to, Floats x, long count) const { store(to, add ? x + load(to, count) : x, count); }

    void write(Block sums, long first_row, long first_column, long rows, long columns) const {
        Out* corner = start + first_row * row + first_column * column;
        if (column == 1) {
            for (long i = 0; i < rows; i++)
                each(columns, [&](long j, long count) { put(corner + i * row + j, load(sums[i] + j), count); });
            return;
        }
        for (long j = 0; j < columns; j += LANES)
            each(rows, [&](long i, long count) {
                Floats square[LANES];
                for (long k = 0; k < LANES; k++) square[k] = load(sums[i + k] + j);
                transpose(square);
                for (long k = 0; k < std::min(LANES, columns - j); k++)
                    put(corner + (j + k) * column + i, square[k], count);
            });
    }
};

// The fewest equal parts of at most about `limit`, each a multiple of `unit` -> their size.
INLINE long even_part(long size, long limit, long unit) {
    return round_up(ceil_div(size, ceil_div(size, limit)), unit);
}

// c[i, j] = the sum over k of a[i, k] b[j, k]
template <class T, class Out>
void product(Factor<T> a, Factor<T> b, Result<Out> c, long rows, long columns, long depth) {
    constexpr long WORD = PER_WORD<T>;
    const long steps = even_part(ceil_div(depth, WORD), PACKED_WORDS / std::min(round_up(columns, PANEL), 128L), LANES);
    const long width = even_part(columns, PACKED_WORDS / steps / PANEL * PANEL, PANEL);
    // A thread packs a block of b once for all its tasks if that has the whole depth, and otherwise once for each.
    const long tallest = steps * WORD >= depth ? 96 : 512, wide = ceil_div(columns, width);
    const long height =
        even_part(rows, std::min(tallest, ceil_div(rows, ceil_div(omp_get_max_threads(), wide))), LANES);
    const long high = ceil_div(rows, height);
    const bool in_place = a.step == 1 && depth % WORD == 0;
#pragma omp parallel
    {
        Scratch scratch(steps * (width + LANES) + height * (width + LANES));
        float* panels = scratch.take(steps * width);
        const Block strip{scratch.take(steps * LANES), LANES},
            sums{scratch.take(height * (width + LANES)), width + LANES};
        auto panel = [&](long j) { return Block{panels + j / PANEL * PANEL * steps + j % PANEL, PANEL}; };
        const T* packed = nullptr;
#pragma omp for schedule(dynamic) nowait
        for (long task = 0; task < wide * high; task++) {
            const long top = task % high * height, left = task / high * width;
            const long own_rows = std::min(height, rows - top), own_columns = std::min(width, columns - left);
            for (long k = 0; k < depth; k += steps * WORD) {
                const long own_depth = std::min(steps * WORD, depth - k);
                if (packed != b.from(left, k).start)
                    for (long j = 0; j < own_columns; j += LANES)
                        pack(b.from(left + j, k), std::min(LANES, own_columns - j), own_depth, panel(j));
                packed = b.from(left, k).start;
                for (long i = 0; i < own_rows; i += LANES) {
                    const long count = std::min(LANES, own_rows - i);
                    Left factor{a.from(top + i, k).start, a.line * long(sizeof(T)), 4};
                    if (!in_place) pack(a.from(top + i, k), count, own_depth, strip), factor = strip.transposed();
                    for (long j = 0; j < own_columns; j += PANEL)
                        multiply<T>(factor, panel(j), sums.from(i, j), count, std::min(PANEL, own_columns - j),
                                    ceil_div(own_depth, WORD), k > 0);
                }
            }
            c.write(sums, top, left, own_rows, own_columns);
        }
    }
}

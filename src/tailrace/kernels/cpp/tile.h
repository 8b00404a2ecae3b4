// The innermost loop of every product: a few rows of the result, held in registers.
#pragma once
#include "vectors.h"

constexpr long TILE_ROWS = REGISTERS / 4, PANEL = 2 * LANES;

// The left factor is read one 32-bit word at a time, so it may lie in any order. Both strides are in bytes.
struct Left {
    const void* start;
    long row, step;
    Left from(long first) const { return {(const char*)start + first * row, row, step}; }
};

// Rows of whole vectors.
struct Block {
    float* start;
    long row;
    float* operator[](long index) const { return start + index * row; }
    Block from(long first, long column = 0) const { return {start + first * row + column, row}; }
    Left as_left() const { return {start, 4 * row, 4}; }
    Left transposed() const { return {start, 4, 4 * row}; }
};

template <class T, int ROWS, int VECTORS>
void tile(Left a, Block b, Block c, long steps, bool add) {
    Floats sums[ROWS][VECTORS];
#pragma GCC unroll 16
    for (int i = 0; i < ROWS * VECTORS; i++)
        sums[i / VECTORS][i % VECTORS] = add ? load(c[i / VECTORS] + i % VECTORS * LANES) : Floats{};
    // In decoding, `a` is a weight on its way from main memory, and the rows after these are the next to be needed.
    const char *words = (const char*)a.start, *ahead = words + ROWS * a.row;
    for (long step = 0; step < steps; step++, words += a.step, ahead += 4 * ROWS) {
        __builtin_prefetch(ahead);
#pragma GCC unroll 8
        for (int row = 0; row < ROWS; row++) {
            uint32_t word;
            memcpy(&word, words + row * a.row, 4);
#pragma GCC unroll 2
            for (int v = 0; v < VECTORS; v++)
                sums[row][v] = add_products<T>(sums[row][v], (Floats)(Words{} + word), load(b[step] + v * LANES));
        }
    }
#pragma GCC unroll 16
    for (int i = 0; i < ROWS * VECTORS; i++)
        store(c[i / VECTORS] + i % VECTORS * LANES, sums[i / VECTORS][i % VECTORS]);
}

// c = a b, or with `add` c += a b. Each sum is taken in order, so it does not depend on what is computed beside it.
template <class T = float, int ROWS = TILE_ROWS>
void multiply(Left a, Block b, Block c, long rows, long columns, long steps, bool add) {
    long row = 0;
    for (; row + ROWS <= rows; row += ROWS)
        for (long column = 0; column < columns; column += PANEL) {
            auto kernel = columns - column > LANES ? tile<T, ROWS, 2> : tile<T, ROWS, 1>;
            kernel(a.from(row), b.from(0, column), c.from(row, column), steps, add);
        }
    if constexpr (ROWS > 1)
        if (row < rows) multiply<T, ROWS - 1>(a.from(row), b, c.from(row), rows - row, columns, steps, add);
}

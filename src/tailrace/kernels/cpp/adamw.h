// An update is bound by memory. So clipping, AdamW, rounding the weights and clearing the gradient share one pass.
#pragma once
#include "vectors.h"

// adamw.py computes these factors, and has the same steps for a machine with no compiler. Both give the same bits.
struct AdamW {
    float clipping, new_mean, old_square, new_square, unbias, eps, stride, kept;

    // Returns the sum of the new weights' squares. `rounded` may be null.
    double update(float* weights, float* grad, float* means, float* squares, bf16* rounded, long size) const {
        constexpr long PIECE = 16384;
        double total = 0;
#pragma omp parallel for schedule(static) reduction(+ : total) if (size > PIECE)
        for (long start = 0; start < size; start += PIECE) {
            Floats sum{};
            // A copy of the factors stays in registers. For all that the compiler knows, a store could change these.
            each(std::min(PIECE, size - start), [&, *this](long i, long count) {
                const long at = start + i;
                const Floats g = unfused(load(grad + at, count) * clipping), old_mean = load(means + at, count);
                const Floats mean = old_mean + unfused((g - old_mean) * new_mean);
                const Floats square = unfused(load(squares + at, count) * old_square) + unfused(g * g * new_square);
                const Floats change = stride * mean / (unfused(sqrt(square) * unbias) + eps);
                const Floats weight = unfused(load(weights + at, count) * kept) - change;
                store(means + at, mean, count), store(squares + at, square, count), store(weights + at, weight, count);
                store(grad + at, Floats{}, count);
                if (rounded) store(rounded + at, weight, count);
                sum += weight * weight;
            });
            total += sum_of(sum);
        }
        return total;
    }
};

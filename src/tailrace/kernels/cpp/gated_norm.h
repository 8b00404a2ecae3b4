// The norm that follows a gated delta rule: x / sqrt(mean(x^2) + eps) * weight * silu(gate), for each row.
#pragma once
#include "rows.h"

template <class T>
void gated_norm(const T* x, const T* gate, const float* weight, T* out, long rows, long size, float eps) {
    constexpr Activation silu{1, 0};
    each_row(rows, size, [&](long row) {
        const long at = row * size;
        const float inverse = inverse_rms(x + at, size, eps);
        each(size, [&](long i, long count) {
            const Floats z = load(gate + at + i, count), normed = load(x + at + i, count) * inverse;
            store(out + at + i, normed * load(weight + i, count) * z * silu.share(z), count);
        });
    });
}

// The weight's gradient is added up in `parts` rows, whatever the number of threads.
template <class T>
void gated_norm_backward(const T* x, const T* gate, const float* weight, const T* grad, T* d_x, T* d_gate,
                         float* d_weight, long parts, long rows, long size, float eps) {
    constexpr Activation silu{1, 0};
    each_row(parts, rows * size / parts, [&](long part) {
        float *sums = d_weight + part * size, *d_normed = Scratch(size).take(size);
        for (long at = rows * part / parts * size; at < rows * (part + 1) / parts * size; at += size) {
            const float inverse = inverse_rms(x + at, size, eps);
            Floats products{};
            each(size, [&](long i, long count) {
                const Floats z = load(gate + at + i, count), share = silu.share(z), d = load(grad + at + i, count);
                const Floats normed = load(x + at + i, count) * inverse, scale = load(weight + i, count);
                store(d_gate + at + i, d * normed * scale * silu.slope(z, share), count);
                store(sums + i, load(sums + i, count) + d * z * share * normed, count);
                store(d_normed + i, d * z * share * scale);
                products += load(d_normed + i) * normed;
            });
            const float along = sum_of(products) / size * inverse;
            each(size, [&](long i, long count) {
                store(d_x + at + i, (load(d_normed + i) - load(x + at + i, count) * along) * inverse, count);
            });
        }
    });
}

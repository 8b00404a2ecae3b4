// A short causal convolution of each channel, along the paths of a tree.
#pragma once
#include "rows.h"
#include "tile.h"

// A run of rows, which begins from state `source` (-1 is zeros) and leaves state `target` (-1 if none reads it).
struct Link {
    long start, stop, source, target;
};

// Channels do not meet, so a thread takes a band of them through all the runs, in order.
template <class T>
struct Convolution {
    const T* x;
    long x_row;
    const float *weight, *bias;  // [channels, width], and [channels] or null
    T* states;                   // [slots, width - 1, channels]
    const Link* links;
    long link_count, channels, width;
    bool silu;

    static constexpr Activation SILU{1, 0};

    struct Band {
        long first, size;
        Block weights;  // a row for each tap, and then the bias
        const T* zeros;
        std::vector<const T*> taps;  // the inputs of one token, oldest first
        Block spare;

        INLINE Floats sum(long i, long count) const {
            Floats total = load(weights[taps.size()] + i);
            for (size_t tap = 0; tap < taps.size(); tap++) total += load(taps[tap] + i, count) * load(weights[tap] + i);
            return total;
        }
    };

    template <class Body>
    void each_band(long spare_rows, Body body) const {
        const long size = std::min(round_up(ceil_div(channels, omp_get_max_threads()), PANEL), 512L),
                   row = size + LANES;
#pragma omp parallel for schedule(dynamic)
        for (long first = 0; first < channels; first += size) {
            const long floats = (width + 2 + spare_rows) * row;
            const Block room{Scratch(floats).take(floats), row};
            memset(room.start, 0, 4 * floats);
            Band band{first, std::min(size, channels - first), room, (T*)room[width + 1], {}, room.from(width + 2)};
            band.taps.resize(width);
            for (long i = 0; i < band.size; i++) {
                for (long tap = 0; tap < width; tap++) room[tap][i] = weight[(first + i) * width + tap];
                if (bias) room[width][i] = bias[first + i];
            }
            body(band);
        }
    }

    long state_row(const Band& band, long slot, long tap) const {
        return (slot * (width - 1) + tap) * channels + band.first;
    }

    const T* input(const Band& band, const Link& link, long row, long tap) const {
        const long earlier = row - (width - 1) + tap;
        if (earlier >= link.start) return x + earlier * x_row + band.first;
        return link.source < 0 ? band.zeros : states + state_row(band, link.source, row - link.start + tap);
    }

    void forward(T* out) const {
        each_band(0, [&](Band& band) {
            for (const Link* link = links; link < links + link_count; link++) {
                for (long row = link->start; row < link->stop; row++) {
                    for (long tap = 0; tap < width; tap++) band.taps[tap] = input(band, *link, row, tap);
                    T* to = out + row * channels + band.first;
                    each(band.size, [&](long i, long count) {
                        __builtin_prefetch(band.taps.back() + 2 * x_row + i);
                        const Floats sum = band.sum(i, count);
                        store(to + i, silu ? sum * SILU.share(sum) : sum, count);
                    });
                }
                // Oldest first, so a state that is shifted in place loses nothing that is still to be moved.
                for (long tap = 0; tap < width - 1 && link->target >= 0; tap++)
                    memcpy(states + state_row(band, link->target, tap), input(band, *link, link->stop, tap),
                           band.size * sizeof(T));
            }
        });
    }

    // `states` is as `forward` left it, and `d_states` is zeros. d_weights: [width + 1, channels], with the bias last.
    void backward(const T* d_out, T* d_x, float* d_weights, float* d_states) const {
        each_band(2 * width, [&](Band& band) {
            // `owed` has the gradients so far of the width - 1 inputs that come before the last row to be done.
            const Block sums = band.spare, owed = band.spare.from(width + 1);
            for (const Link* link = links + link_count; link-- > links;) {
                for (long tap = 0; tap < width - 1; tap++)
                    each(band.size, [&](long i, long count) {
                        const bool leaf = link->target < 0;
                        store(owed[tap] + i,
                              leaf ? Floats{} : load(d_states + state_row(band, link->target, tap) + i, count));
                    });
                for (long row = link->stop - 1; row >= link->start; row--) {
                    for (long tap = 0; tap < width; tap++) band.taps[tap] = input(band, *link, row, tap);
                    const long at = row * channels + band.first;
                    each(band.size, [&](long i, long count) {
                        __builtin_prefetch(band.taps[0] - 2 * x_row + i);
                        __builtin_prefetch(d_out + at - 2 * channels + i);
                        Floats d = load(d_out + at + i, count), carried{};
                        if (silu) {
                            const Floats sum = band.sum(i, count);
                            d *= SILU.slope(sum, SILU.share(sum));
                        }
                        store(sums[width] + i, load(sums[width] + i) + d);
                        for (long tap = 0; tap < width; tap++) {
                            store(sums[tap] + i, load(sums[tap] + i) + d * load(band.taps[tap] + i, count));
                            const Floats total = carried + d * load(band.weights[tap] + i);
                            if (tap == width - 1) return store(d_x + at + i, total, count);
                            carried = load(owed[tap] + i);
                            store(owed[tap] + i, total);
                        }
                    });
                }
                for (long tap = 0; tap < width - 1 && link->source >= 0; tap++) {
                    float* total = d_states + state_row(band, link->source, tap);
                    for (long i = 0; i < band.size; i++) total[i] += owed[tap][i];
                }
            }
            for (long tap = 0; tap <= width; tap++)
                memcpy(d_weights + tap * channels + band.first, sums[tap], 4 * band.size);
        });
    }
};

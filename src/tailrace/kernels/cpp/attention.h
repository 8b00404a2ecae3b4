// Attention by spans (see cpu.py), a block of keys at a time, so that no mask and no matrix of scores is ever whole.
// A block is fetched once for all the queries that see it: a run's descendants, and the heads that share a KV head.
#pragma once
#include "tile.h"

constexpr long KEYS = 64, QUERIES = 32;  // at a time

struct Span {
    long query_start, query_stop, key_start, key_stop, first_position;
};

// [rows, heads, dim], with any distance between the rows.
template <class T>
struct Heads {
    T* start;
    long row, dim;
    T* at(long index, long head) const { return start + index * row + head * dim; }

    void read(long index, long head, float* to, float factor = 1) const {
        each(dim, [=, from = at(index, head)](long d, long count) { store(to + d, load(from + d, count) * factor); });
    }
    void write(long index, long head, const float* from, float factor = 1) const {
        each(dim, [=, to = at(index, head)](long d, long count) { store(to + d, load(from + d) * factor, count); });
    }
    void read_rows(const long* indices, long size, long head, Block to) const {
        for (long i = 0; i < size; i++) read(indices[i], head, to[i]);
    }
    // As they are, in words, for a product with other numbers of their kind.
    void copy(long index, long head, float* to) const {
        each_word(
            [&](long word, long count) { store(to + word, load_words(at(index, head) + word * PER_WORD<T>, count)); });
    }
    void copy_columns(const long* indices, long size, long head, Block to) const {
        for (long first = 0; first < size; first += LANES)
            each_word([&](long word, long count) {
                Floats square[LANES];
#pragma GCC unroll 16
                for (long i = 0; i < LANES; i++)
                    square[i] =
                        load_words(at(indices[std::min(first + i, size - 1)], head) + word * PER_WORD<T>, count);
                transpose(square);
#pragma GCC unroll 16
                for (long i = 0; i < LANES; i++) store(to[word + i] + first, square[i]);
            });
    }
    template <class Body>
    void each_word(Body body) const {
        each<LANES * PER_WORD<T>>(dim, [&](long d, long count) { body(d / PER_WORD<T>, count); });
    }
    long words() const { return ceil_div(dim, PER_WORD<T>); }
    void prefetch(const long* indices, long size, long head) const {
        for (long i = 0; i < size; i++)
            for (long d = 0; d < dim; d += 64 / sizeof(T)) __builtin_prefetch(at(indices[i], head) + d, 0, 2);
    }
};

template <class T>
struct Attention {
    Heads<T> query, key, value, out;
    float* log_mass;     // [tokens, heads]: log(sum(exp(scores))), of which the sink is one
    const float* sinks;  // [heads], or null
    const long *positions, *reach, *slots;
    const Span* spans;
    long span_count, tokens, heads, sharing, window;
    float scale, cap;  // a cap of 0 is none

    // Of `size` keys from this position on, how many come before the first that is ahead of all these tokens. It is 0
    // if they see none.
    long needed(long start, long stop, long position, long size) const {
        long count = 0;
        for (long token = stop - 1; token >= start && count < size; token--)
            if (positions[token] - window < position + size - 1) count = std::max(count, reach[token] - position + 1);
        return std::min(count, size);
    }

    // Changes products of queries and keys so that, once scaled, each s has become cap * tanh(s / cap).
    __attribute__((noinline)) void soft_cap(Block products, long rows, long size) const {
        const float inward = scale / cap, outward = cap / scale;
        for (long i = 0; i < rows; i++)
            for (long j = 0; j < size; j += LANES) {
                const Floats x = load(products[i] + j) * inward, square = x * x;
                // Near 0 the closed form is a difference of like numbers, so Taylor's series serves there.
                Floats series = all(62.f / 2835);
                for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = series * square + term;
                store(products[i] + j, (square < 0.09f ? x * series : 1.f - 2.f / (exp(x + x) + 1.f)) * outward);
            }
    }

    // The stretch of a block of keys that one token sees.
    struct View {
        int start, count;
        // One vector of its scores, with -inf for the keys that it does not see.
        INLINE Floats masked(const float* products, long first, float scale) const {
            const Ints index = lane_numbers() + int(first);
            return (Words)(index - start) < unsigned(count) ? load(products + first) * scale : all(-INFINITY);
        }
    };

    INLINE View view_of(long token, long position, long size) const {
        const int start = std::max(positions[token] - position + 1 - window, 0L);
        const int stop = std::min(reach[token] - position + 1, size);
        return {start, std::max(stop - start, 0)};
    }

    // Slots lie anywhere. Later ones are asked for meanwhile, and a few at a time, since the CPU drops a long burst.
    void fetch(long start, long size, long head, Block keys, Block values) const {
        const long end = spans[span_count - 1].key_stop;
        for (long i = 0; i < size; i += LANES) {
            const long count = std::min(LANES, size - i), later = std::min(start + i + 32, end);
            key.prefetch(slots + later, std::min(LANES, end - later), head);
            key.copy_columns(slots + start + i, count, head, keys.from(0, i));
            value.prefetch(slots + later, std::min(LANES, end - later), head);
            value.read_rows(slots + start + i, count, head, values.from(i));
        }
    }

    void forward() const {
        const long kv_heads = heads / sharing;
        const long run = std::clamp(round_up(tokens * kv_heads / (2 * omp_get_max_threads()), 8), 8L, 128L);
#pragma omp parallel for schedule(dynamic) collapse(2)
        for (long start = 0; start < tokens; start += run)
            for (long head = 0; head < kv_heads; head++) forward(start, std::min(start + run, tokens), head);
    }

    // Each row, a token's head, carries its highest score so far, and its sums relative to that.
    //
    // The engine and the trainer cut one sequence into different spans, and must still get the same bits. So scores are
    // in base 2 and the highest is rounded to an integer, which makes every rescaling exact. The sums then depend only
    // on the order of the keys, and a key's mass goes to the lane of its position, wherever its block begins.
    void forward(long start, long stop, long kv_head) const {
        const long rows = (stop - start) * sharing, dim = query.dim, width = round_up(dim, LANES);
        Scratch scratch(rows * (2 * width + LANES + 1) + 2 * KEYS * width + QUERIES * KEYS);
        const Block queries{scratch.take(rows * width), width}, sums{scratch.take(rows * width), width};
        const Block masses{scratch.take(rows * LANES), LANES}, scores{scratch.take(QUERIES * KEYS), KEYS};
        const Block keys{scratch.take(width * KEYS), KEYS}, values{scratch.take(KEYS * width), width};
        float* tops = scratch.take(rows);
        std::fill_n(sums.start, rows * width, 0), std::fill_n(masses.start, rows * LANES, 0);
        std::fill_n(tops, rows, -1e30f);
        if (sinks)  // each is a first key, whose value is 0
            for (long r = 0; r < rows; r++) {
                const Floats sink = all(sinks[kv_head * sharing + r % sharing] * LOG2_E);
                tops[r] = std::max(nearest_integer(sink)[0], tops[r]);
                masses[r][0] = exp2_below(sink, tops[r])[0];
            }
        for (long r = 0; r < rows; r++) query.copy(start + r / sharing, kv_head * sharing + r % sharing, queries[r]);

        for (const Span* span = spans; span < spans + span_count; span++) {
            const long first = std::max(start, span->query_start), last = std::min(stop, span->query_stop);
            for (long k = span->key_start; first < last && k < span->key_stop; k += KEYS) {
                const long size = std::min(KEYS, span->key_stop - k),
                           position = span->first_position + k - span->key_start;
                if (!needed(first, last, position, size)) continue;
                fetch(k, size, kv_head, keys, values);
                const Ints by_block = lane_numbers() + int(position), by_position = lane_numbers() - int(position);
                for (long r = (first - start) * sharing, end = (last - start) * sharing; r < end; r += QUERIES) {
                    const long count = std::min(QUERIES, end - r);
                    const long used = needed(start + r / sharing, start + ceil_div(r + count, sharing), position, size);
                    if (!used) continue;
                    multiply<T>(queries.from(r).as_left(), keys, scores, count, used, query.words(), false);
                    if (cap) soft_cap(scores, count, used);
                    for (long i = 0; i < count; i++) {
                        const View view = view_of(start + int(r + i) / int(sharing), position, size);
                        Floats seen[KEYS / LANES], highest = all(tops[r + i]);
                        for (long j = 0; j < KEYS / LANES; j++)
                            highest = max(highest, seen[j] = view.masked(scores[i], j * LANES, scale * LOG2_E));
                        const float top = max_of(nearest_integer(highest));
                        const Floats shrink = exp2_below(all(tops[r + i]), top);
                        Floats mass = __builtin_shuffle(load(masses[r + i]), by_block) * shrink;
                        for (long j = 0; j < KEYS / LANES; j++)
                            mass += seen[j] = exp2_below(seen[j], top), store(scores[i] + j * LANES, seen[j]);
                        for (long d = 0; d < width; d += LANES) store(sums[r + i] + d, load(sums[r + i] + d) * shrink);
                        tops[r + i] = top, store(masses[r + i], __builtin_shuffle(mass, by_position));
                    }
                    multiply(scores.as_left(), values, sums.from(r), count, width, used, true);
                }
            }
        }
        for (long r = 0; r < rows; r++) {
            const long token = start + r / sharing, head = kv_head * sharing + r % sharing;
            const float mass = sum_of(load(masses[r]));
            out.write(token, head, sums[r], 1 / mass);
            log_mass[token * heads + head] = tops[r] * LN_2 + std::log(mass);
        }
    }

    // Each key must be in one span. Its gradients come for each query head apart, so that no two tasks write one place.
    struct Gradients {
        Heads<T> out, query, key, value;
    };

    void backward(Gradients grad) const {
        std::vector<const Span*> trees;  // a root's span comes first, and has its descendants' queries too
        for (const Span* span = spans; span < spans + span_count; span++)
            if (trees.empty() || span->query_start >= trees.back()->query_stop) trees.push_back(span);
        trees.push_back(spans + span_count);
#pragma omp parallel for schedule(dynamic) collapse(2)
        for (size_t tree = 1; tree < trees.size(); tree++)
            for (long head = 0; head < heads; head++) backward(grad, trees[tree - 1], trees[tree], head);
    }

    // With weights P = softmax(S): dV = P' dO, dS = P (dO V' - dO . O), dQ = dS K and dK = dS' Q.
    void backward(Gradients grad, const Span* span, const Span* end, long head) const {
        const long start = span->query_start, rows = span->query_stop - start, kv_head = head / sharing;
        const long dim = query.dim, width = round_up(dim, LANES);
        Scratch scratch(rows * (5 * width + 1) + 5 * KEYS * width + 2 * QUERIES * KEYS);
        auto block = [&](long height, long row) { return Block{scratch.take(height * row), row}; };
        const Block queries = block(rows, width), d_out = block(rows, width), d_queries = block(rows, width);
        const Block query_words = block(rows, width), d_out_words = block(rows, width);
        const Block keys = block(KEYS, width), d_keys = block(KEYS, width), d_values = block(KEYS, width);
        const Block key_columns = block(width, KEYS), value_columns = block(width, KEYS);
        const Block weights = block(QUERIES, KEYS), d_scores = block(QUERIES, KEYS);
        float* along = scratch.take(rows);
        std::fill_n(d_queries.start, rows * width, 0);
        for (long r = 0; r < rows; r++) {
            query.read(start + r, head, queries[r], scale), grad.out.read(start + r, head, d_out[r]);
            query.copy(start + r, head, query_words[r]), grad.out.copy(start + r, head, d_out_words[r]);
            Floats sum{};
            each(dim,
                 [&](long d, long count) { sum += load(out.at(start + r, head) + d, count) * load(d_out[r] + d); });
            along[r] = sum_of(sum);
        }

        for (; span < end; span++)
            for (long k = span->key_start; k < span->key_stop; k += KEYS) {
                const long size = std::min(KEYS, span->key_stop - k),
                           position = span->first_position + k - span->key_start;
                key.read_rows(slots + k, size, kv_head, keys), key.copy_columns(slots + k, size, kv_head, key_columns);
                value.copy_columns(slots + k, size, kv_head, value_columns);
                std::fill_n(d_keys.start, size * width, 0), std::fill_n(d_values.start, size * width, 0);
                for (long token = span->query_start; token < span->query_stop; token += QUERIES) {
                    const long r = token - start, count = std::min(QUERIES, span->query_stop - token);
                    const long used = needed(token, token + count, position, size);
                    if (!used) continue;
                    multiply<T>(query_words.from(r).as_left(), key_columns, weights, count, used, query.words(), false);
                    multiply<T>(d_out_words.from(r).as_left(), value_columns, d_scores, count, used, query.words(),
                                false);
                    if (cap) soft_cap(weights, count, used);
                    for (long i = 0; i < count; i++) {
                        const View view = view_of(token + i, position, used);
                        const float total = log_mass[(token + i) * heads + head];
                        for (long j = 0; j < used; j += LANES) {
                            const Floats weight = exp(view.masked(weights[i], j, scale) - total);
                            Floats d_score = weight * (load(d_scores[i] + j) - along[r + i]);
                            if (cap) {
                                const Floats tanh = load(weights[i] + j) * (scale / cap);
                                d_score *= 1.f - tanh * tanh;
                            }
                            store(weights[i] + j, weight), store(d_scores[i] + j, d_score);
                        }
                    }
                    multiply(weights.transposed(), d_out.from(r), d_values, used, width, count, true);
                    multiply(d_scores.transposed(), queries.from(r), d_keys, used, width, count, true);
                    multiply(d_scores.as_left(), keys, d_queries.from(r), count, width, used, true);
                }
                for (long i = 0; i < size; i++)
                    grad.key.write(slots[k + i], head, d_keys[i]), grad.value.write(slots[k + i], head, d_values[i]);
            }
        for (long r = 0; r < rows; r++) grad.query.write(start + r, head, d_queries[r], scale);
    }
};

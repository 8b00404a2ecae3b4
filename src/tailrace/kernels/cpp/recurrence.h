// The gated delta rule and Mamba-2 along the paths of a tree, in float32. recurrence.py defines them.
//
// A task is one head of one run, whose state stays in the cache while it goes through the run a chunk at a time. If the
// chunk starts from S, a[i] is the decay up to token i, and D[i, j] that from token j to i, then
//
//     e[i]   = v[i] - a[i] k[i] S - sum over j < i of D[i, j] (k[i] . k[j]) w[j]     the error
//     w[i]   = beta[i] e[i]                                                          what is written; in Mamba-2, v[i]
//     out[i] = a[i] q[i] S + sum over j <= i of D[i, j] (q[i] . k[j]) w[j]
//     S'     = a[last] S + sum over j of D[last, j] k[j]' w[j]
//
// Keys and queries read alike, so they are the rows of one matrix, the `readers`.
#pragma once
#include "convolution.h"

#define ONE_COPY inline __attribute__((noinline, noclone))  // for what has many callers, to compile in less time

constexpr long CHUNK = 16;
// A weaker decay counts as 0. It could not be seen in a sum, and would lead to subnormal numbers, which are slow.
constexpr float FAINTEST = 1e-14f;

// c = a b, or c += a b. A panel of b stays in the first-level cache while all of a goes by.
ONE_COPY void multiply_panels(Left a, Block b, Block c, long rows, long columns, long steps, bool add) {
    for (long j = 0; j < columns; j += PANEL)
        multiply(a, b.from(0, j), c.from(0, j), rows, std::min(PANEL, columns - j), steps, add);
}

// Rows past the last are read as 0.
ONE_COPY void transpose(Block from, long rows, long columns, Block to) {
    for (long i = 0; i < rows; i += LANES)
        for (long j = 0; j < columns; j += LANES) {
            Floats square[LANES];
            for (long k = 0; k < LANES; k++) square[k] = i + k < rows ? load(from[i + k] + j) : Floats{};
            transpose(square);
            for (long k = 0; k < LANES; k++) store(to[j + k] + i, square[k]);
        }
}

// A task's own rows are floats, filled up with zeros to whole vectors.
template <class T>
ONE_COPY void read_row(float* to, const T* from, long size, long ahead = 0) {
    each(size, [&](long i, long count) {
        __builtin_prefetch(from + ahead + i, 0, 2);
        store(to + i, load(from + i, count));
    });
}

template <class T>
ONE_COPY void write_row(T* to, const float* from, long size, long ahead = 0) {
    each(size, [&](long i, long count) {
        __builtin_prefetch(to + ahead + i, 1, 2);
        store(to + i, load(from + i), count);
    });
}

// [tokens, heads, size] of either type, so that the rest is compiled only once. A head's rows lie too far apart for the
// CPU to guess the next, so each access also fetches the row that is `ahead` tokens on.
struct TokenRows {
    void* start;
    long row, size;
    bool half;

    void read(float* to, long token, long head, long ahead) const {
        const long at = token * row + head * size;
        half ? read_row(to, (bf16*)start + at, size, ahead * row) : read_row(to, (float*)start + at, size, ahead * row);
    }
    void write(const float* from, long token, long head, long ahead) const {
        const long at = token * row + head * size;
        half ? write_row((bf16*)start + at, from, size, ahead * row)
             : write_row((float*)start + at, from, size, ahead * row);
    }
};

ONE_COPY void scale_row(float* to, const float* from, float factor, long size) {
    for (long i = 0; i < size; i += LANES) store(to + i, load(from + i) * factor);
}

ONE_COPY float dot(const float* a, const float* b, long size) {
    Floats sums{};
    for (long i = 0; i < size; i += LANES) sums += load(a + i) * load(b + i);
    return sum_of(sums);
}

struct Recurrence {
    TokenRows query, key, value;
    const float *log_decay, *beta;  // [tokens, heads]. Mamba-2 has no beta.
    float* states;                  // [slots, heads, key_size, value_size]
    const Link* links;
    const long* waves;  // where each set of runs that do not depend on each other starts, and where the last stops
    long wave_count, heads, key_heads, key_size, value_size;

    // Those of queries and keys have a head for each of the values'.
    struct Gradients {
        TokenRows out, query, key, value;
        float *log_decay, *beta, *states;
    };

    void forward(TokenRows out) const;
    // `states` is as `forward` left it, and `d.states` is zeros.
    void backward(const Gradients& d) const;
};

struct HeadRun : Recurrence {
    const Link link;
    const long head, chunks;
    const long state_rows = round_up(key_size, LANES), kept_rows = state_rows + CHUNK;

    // Of the chunk in hand. A matrix of 2 n rows has those of the keys and then those of the queries.
    long first = 0, n = 0, ahead = CHUNK;
    float decay[CHUNK], between[CHUNK][CHUNK];  // a and D
    float inverse_lengths[2 * CHUNK];
    Block readers, keys_across, scores, reads, written, scaled;
    // A state and then the errors of the chunk that starts from it. The backward pass has one for each chunk.
    Block kept;
    Block d_state, across, d_readers, d_scores, d_keys;

    HeadRun(const Recurrence& all, Link link, long head, bool backward)
        : Recurrence(all), link(link), head(head), chunks(ceil_div(link.stop - link.start, CHUNK)) {
        const long value_rows = round_up(value_size, LANES);
        const struct {
            Block* block;
            long rows, columns;
        } shapes[] = {{&readers, 2 * CHUNK, key_size},   {&keys_across, state_rows, CHUNK},
                      {&scores, 2 * CHUNK, CHUNK},       {&reads, 2 * CHUNK, value_size},
                      {&written, CHUNK, value_size},     {&scaled, CHUNK, value_size},
                      {&d_state, key_size, value_size},  {&across, value_rows, std::max(key_size, CHUNK)},
                      {&d_readers, 2 * CHUNK, key_size}, {&d_scores, 2 * CHUNK, CHUNK},
                      {&d_keys, CHUNK, key_size},        {&kept, kept_rows * (backward ? chunks : 1), value_size}};
        // Rows a power of two apart would compete for the same few places in the cache.
        auto row_for = [](long columns) { return round_up(columns, LANES) + 16; };
        long floats = 0;
        for (auto& shape : shapes) floats += shape.rows * row_for(shape.columns);
        Scratch scratch(floats);
        for (auto& shape : shapes)
            *shape.block = {scratch.take(shape.rows * row_for(shape.columns)), row_for(shape.columns)};
    }

    float* slot(float* store, long number) const { return store + (number * heads + head) * key_size * value_size; }
    long at(long i) const { return (first + i) * heads + head; }
    float length_of(long reader) const { return reader < n ? 1 : 1 / std::sqrt(float(key_size)); }
    // Mamba-2's keys read nothing.
    long first_reader() const { return beta ? 0 : n; }

    void read_state(Block to, float* store, long number) const {
        for (long i = 0; i < key_size; i++)
            if (number < 0)
                memset(to[i], 0, 4 * round_up(value_size, LANES));
            else
                read_row(to[i], slot(store, number) + i * value_size, value_size);
    }

    void read_chunk(long chunk) {
        first = link.start + chunk * CHUNK, n = std::min(CHUNK, link.stop - first);
        for (long r = 0; r < 2 * n; r++)
            (r < n ? key : query).read(readers[r], first + r % n, head / (heads / key_heads), ahead);
        for (long r = 0; r < 2 * n && beta; r++) {
            inverse_lengths[r] = 1 / std::sqrt(dot(readers[r], readers[r], key_size) + 1e-6f);
            scale_row(readers[r], readers[r], inverse_lengths[r] * length_of(r), key_size);
        }
        auto visible = [](float x) { return x < FAINTEST ? 0 : x; };
        for (long i = 0; i < n; i++) {
            const float own = visible(std::exp(log_decay[at(i)]));
            decay[i] = visible(i ? decay[i - 1] * own : own);
            for (long j = 0; j < CHUNK; j++) between[i][j] = j < i ? visible(between[i - 1][j] * own) : j == i;
        }
    }

    // A query sees its own token's write, and a key does not.
    void apply_decay(Block square, long start, long stop) const {
        for (long r = start; r < stop; r++) {
            const long i = r < n ? r : r - n, seen = r < n ? i : i + 1;
            for (long j = 0; j < n; j++) square[r][j] = j < seen ? square[r][j] * between[i][j] : 0;
        }
    }

    // For the readers up to `stop`: scores[r, j] = D[r, j] (reader[r] . k[j]).
    void score(long stop) {
        const long start = first_reader();
        transpose(readers, n, key_size, keys_across);
        multiply_panels(readers.from(start).as_left(), keys_across, scores.from(start), stop - start, n, key_size,
                        false);
        apply_decay(scores, start, stop);
    }

    // Fills `written`, the errors that follow the state, and reads[r] = reader[r] S for the readers up to `stop`.
    void solve(Block state, long stop) {
        const long start = first_reader();
        const Block errors = state.from(state_rows);
        score(stop);
        multiply_panels(readers.from(start).as_left(), state, reads.from(start), stop - start, value_size, key_size,
                        false);
        for (long i = 0; i < n; i++) {
            value.read(errors[i], first + i, head, ahead);
            if (beta) {
                scale_row(reads[i], reads[i], decay[i], value_size);
                multiply_panels(scores.from(i).as_left(), written, reads.from(i), 1, value_size, i, true);
                for (long j = 0; j < value_size; j += LANES)
                    store(errors[i] + j, load(errors[i] + j) - load(reads[i] + j));
            }
            scale_row(written[i], errors[i], beta ? beta[at(i)] : 1, value_size);
        }
    }

    void advance(Block state, Block next) {
        for (long j = 0; j < n; j++) scale_row(scaled[j], written[j], between[n - 1][j], value_size);
        for (long i = 0; i < key_size; i++) scale_row(next[i], state[i], decay[n - 1], value_size);
        multiply_panels(readers.transposed(), scaled, next, key_size, value_size, n, true);
    }

    void forward(TokenRows out) {
        if (link.stop - link.start == 1 && link.source >= 0 && link.target >= 0) return step(out);
        read_state(kept, states, link.source);
        for (long chunk = 0; chunk < chunks; chunk++) {
            read_chunk(chunk);
            solve(kept, 2 * n);
            for (long i = 0; i < n; i++) scale_row(reads[n + i], reads[n + i], decay[i], value_size);
            multiply_panels(scores.from(n).as_left(), written, reads.from(n), n, value_size, n, true);
            for (long i = 0; i < n; i++) out.write(reads[n + i], first + i, head, ahead);
            advance(kept, kept);
        }
        for (long i = 0; i < key_size && link.target >= 0; i++)
            write_row(slot(states, link.target) + i * value_size, kept[i], value_size);
    }

    // Calls body(i, rows) for each few rows of a state, where `rows` is a constant that the compiler can unroll.
    template <class Body>
    INLINE void each_few_rows(Body body) const {
        long i = 0;
        for (; i + 4 <= key_size; i += 4) body(i, std::integral_constant<long, 4>());
        for (; i < key_size; i++) body(i, std::integral_constant<long, 1>());
    }

    // One token, in the store itself. All that takes time is to bring the state from main memory and to take it back.
    void step(TokenRows out) {
        ahead = 0;
        read_chunk(0);
        const long size = value_size;
        const float *from = slot(states, link.source), *next_head = from + key_size * size;
        const float *k = readers[0], *q = readers[1], a = decay[0];
        float *to = slot(states, link.target), *known = reads[0], *result = reads[1], *w = written[0];
        for (long j = 0; j < size; j += LANES) store(known + j, Floats{}), store(result + j, Floats{});
        value.read(w, first, head, 0);
        if (beta) {
            each_few_rows([&](long i, auto rows) {
                Floats keys[rows];
                for (long r = 0; r < rows; r++) keys[r] = all(k[i + r]);
                each(size, [&](long j, long count) {
                    __builtin_prefetch(next_head, 0, 2);
                    next_head += rows * LANES / 2;
                    Floats sum = load(known + j);
                    for (long r = 0; r < rows; r++) sum += keys[r] * load(from + (i + r) * size + j, count);
                    store(known + j, sum);
                });
            });
            for (long j = 0; j < size; j += LANES) store(w + j, beta[at(0)] * (load(w + j) - a * load(known + j)));
        }
        each_few_rows([&](long i, auto rows) {
            Floats keys[rows], queries[rows];
            for (long r = 0; r < rows; r++) keys[r] = all(k[i + r]), queries[r] = all(q[i + r]);
            each(size, [&](long j, long count) {
                __builtin_prefetch(next_head, 0, 2);
                next_head += rows * LANES / 2;
                Floats sum = load(result + j), own = load(w + j);
                for (long r = 0; r < rows; r++) {
                    const Floats state = a * load(from + (i + r) * size + j, count) + keys[r] * own;
                    store(to + (i + r) * size + j, state, count);
                    sum += queries[r] * state;
                }
                store(result + j, sum);
            });
        });
        out.write(result, first, head, 0);
    }

    // Goes through the run again to find each chunk's state, and then back. It leaves `d_state` for `pass_back`.
    void backward(const Gradients& d) {
        read_state(kept, states, link.source);
        for (long chunk = 0; chunk < chunks; chunk++) {
            read_chunk(chunk);
            solve(kept.from(chunk * kept_rows), n);
            if (chunk + 1 < chunks) advance(kept.from(chunk * kept_rows), kept.from((chunk + 1) * kept_rows));
        }
        read_state(d_state, d.states, link.target);
        ahead = -CHUNK;
        for (long chunk = chunks - 1; chunk >= 0; chunk--) {
            read_chunk(chunk);
            score(2 * n);
            back_to_values(d, kept.from(chunk * kept_rows + state_rows));
            back_to_readers(d, kept.from(chunk * kept_rows));
        }
    }

    // Fills `written`, and `reads` with the gradient of all that each reader reads: -d_error for a key, d_out for a
    // query.
    void back_to_values(const Gradients& d, Block errors) {
        const Block d_written = scaled;
        for (long i = 0; i < n; i++) d.out.read(reads[n + i], first + i, head, ahead);
        multiply_panels(readers.as_left(), d_state, d_written, n, value_size, key_size, false);
        for (long i = 0; i < n; i++) scale_row(d_written[i], d_written[i], between[n - 1][i], value_size);
        multiply_panels(scores.from(n).transposed(), reads.from(n), d_written, n, value_size, n, true);
        for (long i = n - 1; i >= 0; i--) {
            scale_row(written[i], errors[i], beta ? beta[at(i)] : 1, value_size);
            if (beta) {
                const Left later = scores.from(i + 1, i).transposed();
                multiply_panels(later, reads.from(i + 1), d_written.from(i), 1, value_size, n - 1 - i, true);
                d.beta[at(i)] = dot(d_written[i], errors[i], value_size);
                scale_row(d_written[i], d_written[i], beta[at(i)], value_size);
                scale_row(reads[i], d_written[i], -1, value_size);
            }
            d.value.write(d_written[i], first + i, head, ahead);
        }
    }

    // Also finds the decays' gradients, and takes `d_state` back to the start of the chunk. A term of any sum is
    // proportional to the decay of each token that it spans, so it adds its value times its gradient to each of those.
    void back_to_readers(const Gradients& d, Block state) {
        const long start = first_reader(), rows = 2 * n - start;
        const Block d_reads = reads.from(start), own_d_scores = d_scores.from(start);
        float d_logs[CHUNK] = {};
        auto spans = [&](long low, long high, float term) {
            for (long i = low; i <= high; i++) d_logs[i] += term;
        };

        // What the chunk's tokens read from each other.
        transpose(written, n, value_size, across);
        multiply_panels(d_reads.as_left(), across, own_d_scores, rows, n, value_size, false);
        for (long r = start; r < 2 * n; r++) {
            float before = 0;
            for (long j = 0; j < r % n; j++) d_logs[j + 1] += before += d_scores[r][j] * scores[r][j];
        }
        apply_decay(d_scores, start, 2 * n);

        // What they read from the state.
        for (long r = start; r < 2 * n; r++) scale_row(reads[r], reads[r], decay[r % n], value_size);
        for (long r = 0; r < start; r++) memset(d_readers[r], 0, 4 * round_up(key_size, LANES));
        transpose(state, key_size, value_size, across);
        multiply_panels(d_reads.as_left(), across, d_readers.from(start), rows, key_size, value_size, false);
        for (long r = start; r < 2 * n; r++) spans(0, r % n, dot(d_readers[r], readers[r], key_size));

        // What they write to the next state.
        transpose(d_state, key_size, value_size, across);
        multiply_panels(written.as_left(), across, d_keys, n, key_size, value_size, false);
        for (long j = 0; j < n; j++) {
            spans(j + 1, n - 1, between[n - 1][j] * dot(d_keys[j], readers[j], key_size));
            for (long i = 0; i < key_size; i += LANES)
                store(d_readers[j] + i, load(d_readers[j] + i) + between[n - 1][j] * load(d_keys[j] + i));
        }

        // What is left there of this state.
        float left = 0;
        for (long i = 0; i < key_size; i++) {
            scale_row(d_state[i], d_state[i], decay[n - 1], value_size);
            left += dot(d_state[i], state[i], value_size);
        }
        multiply_panels(readers.from(start).transposed(), d_reads, d_state, key_size, value_size, rows, true);
        for (long i = 0; i < n; i++) d.log_decay[at(i)] = d_logs[i] + left;

        multiply_panels(own_d_scores.as_left(), readers, d_readers.from(start), rows, key_size, n, true);
        multiply_panels(own_d_scores.transposed(), readers.from(start), d_readers, n, key_size, rows, true);
        for (long r = 0; r < 2 * n; r++) {
            if (beta) {  // through the scaling to a fixed length
                const float length = length_of(r), factor = inverse_lengths[r] * length;
                const float along = dot(d_readers[r], readers[r], key_size) / (length * length);
                for (long i = 0; i < key_size; i += LANES)
                    store(d_readers[r] + i, (load(d_readers[r] + i) - along * load(readers[r] + i)) * factor);
            }
            (r < n ? d.key : d.query).write(d_readers[r], first + r % n, head, ahead);
        }
    }

    void pass_back(const Gradients& d) const {
        for (long i = 0; i < key_size; i++) {
            float* total = slot(d.states, link.source) + i * value_size;
            each(value_size,
                 [&](long j, long count) { store(total + j, load(total + j, count) + load(d_state[i] + j), count); });
        }
    }
};

inline void Recurrence::forward(TokenRows out) const {
#pragma omp parallel
    for (long wave = 0; wave < wave_count; wave++) {
        // A step fetches the next head's state ahead of time, so a thread takes several heads together.
        const long tasks = (waves[wave + 1] - waves[wave]) * heads;
        const long together = links[waves[wave]].stop - links[waves[wave]].start > 1
                                  ? 1
                                  : std::clamp(tasks / (4 * omp_get_num_threads()), 1L, heads);
#pragma omp for schedule(dynamic, together)
        for (long task = waves[wave] * heads; task < waves[wave + 1] * heads; task++)
            HeadRun(*this, links[task / heads], task % heads, false).forward(out);
    }
}

inline void Recurrence::backward(const Gradients& d) const {
#pragma omp parallel
    for (long wave = wave_count - 1; wave >= 0; wave--) {
#pragma omp for schedule(dynamic) ordered
        for (long task = waves[wave] * heads; task < waves[wave + 1] * heads; task++) {
            HeadRun own(*this, links[task / heads], task % heads, true);
            own.backward(d);
            if (own.link.source >= 0) {
#pragma omp ordered  // siblings add to their parent in the same order, whatever the number of threads
                own.pass_back(d);
            }
        }
    }
}

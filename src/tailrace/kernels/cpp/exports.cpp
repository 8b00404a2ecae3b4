// What Python calls. `half` says whether the tensors are bfloat16, and otherwise they are float32.
#include "adamw.h"
#include "attention.h"
#include "gated_norm.h"
#include "layers.h"
#include "product.h"
#include "recurrence.h"
#include "rows.h"
#include "softmax.h"

#define EXPORT extern "C" __attribute__((visibility("default"))) void
#define TYPED(...)       \
    if (half) {          \
        using T = bf16;  \
        __VA_ARGS__;     \
    } else {             \
        using T = float; \
        __VA_ARGS__;     \
    }

EXPORT product(long half, void* a, long a_line, long a_step, void* b, long b_line, long b_step, void* c, long c_row,
               long c_column, long c_half, long add, long rows, long columns, long depth) {
    auto into = [&](auto result, auto* like) {
        using T = std::remove_pointer_t<decltype(like)>;
        product<T>({(T*)a, a_line, a_step}, {(T*)b, b_line, b_step}, result, rows, columns, depth);
    };
    if (c_half) return into(Result<bf16>{(bf16*)c, c_row, c_column, bool(add)}, (bf16*)a);
    TYPED(into(Result<float>{(float*)c, c_row, c_column, bool(add)}, (T*)a))
}

// Here `half` says whether there are `rounded` weights to write. All else is float32.
EXPORT adamw(long half, float* weights, float* grad, float* means, float* squares, bf16* rounded, double* norm,
             long size, double clipping, double new_mean, double old_square, double new_square, double unbias,
             double eps, double stride, double kept) {
    const AdamW own{float(clipping), float(new_mean), float(old_square), float(new_square),
                    float(unbias),   float(eps),      float(stride),     float(kept)};
    *norm = std::sqrt(own.update(weights, grad, means, squares, half ? rounded : nullptr, size));
}

// With `d_out` it goes backward, from the `out` and `log_mass` that it wrote before.
EXPORT attend(long half, void* query, long query_row, void* key, long key_row, void* value, long value_row, void* out,
              float* log_mass, float* sinks, long* positions, long* reach, long* slots, Span* spans, long span_count,
              long tokens, long heads, long kv_heads, long dim, long window, double scale, double cap, void* d_out,
              void* d_query, void* d_key, void* d_value){
    TYPED({
        auto whole = [&](void* start) { return Heads<T>{(T*)start, heads * dim, dim}; };
        const Attention<T> attention{{(T*)query, query_row, dim}, {(T*)key, key_row, dim}, {(T*)value, value_row, dim},
                                     whole(out), log_mass, sinks, positions, reach, slots, spans, span_count, tokens,
                                     heads, heads / kv_heads, window, float(scale), float(cap)};
        d_out ? attention.backward({whole(d_out), whole(d_query), whole(d_key), whole(d_value)}) : attention.forward();
    })}

EXPORT rms_norm(long half, void* x, void* weight, void* out, long rows, long size, double eps,
                double offset){TYPED(rms_norm<T>((T*)x, (T*)weight, (T*)out, rows, size, eps, offset))}

EXPORT rms_norm_backward(long half, void* x, void* weight, void* grad, void* d_x, float* d_weight, long parts,
                         long rows, long size, double eps, double offset){
    TYPED(rms_norm_backward<T>((T*)x, (T*)weight, (T*)grad, (T*)d_x, d_weight, parts, rows, size, eps, offset))}

EXPORT rotate(long half, void* x, void* cos, void* sin, long rows, long size, long heads, long dim,
              double direction){TYPED(rotate<T>((T*)x, (T*)cos, (T*)sin, rows, size, heads, dim, direction))}

EXPORT gated(long half, void* both, void* out, long rows, long size, double linear,
             double cubic){TYPED(gated<T>((T*)both, (T*)out, rows, size, {float(linear), float(cubic)}))}

EXPORT
    gated_backward(long half, void* both, void* grad, void* d_both, long rows, long size, double linear, double cubic){
        TYPED(gated_backward<T>((T*)both, (T*)grad, (T*)d_both, rows, size, {float(linear), float(cubic)}))}

EXPORT layers(long half, void* layers, long count, Pool* pools, void* x, void* cos, void* sin, long* positions,
              long* reach, long rows, long width, long dim, double scale, double eps, double offset, double linear,
              double cubic){TYPED({
    const Step<T> step{(T*)x, (T*)cos, (T*)sin, positions, reach, rows, width, dim,
                       float(scale), float(eps), float(offset), {float(linear), float(cubic)}};
    step.through((Layer<T>*)layers, count, pools);
})}

EXPORT softmax_error(long half, void* logits, long* targets, float* logprobs, float* entropies, long rows, long size,
                     float* temperatures){
    TYPED(softmax_error<T>((T*)logits, targets, logprobs, entropies, rows, size, temperatures))}

EXPORT softmax(long half, void* logits, float* totals, float* entropies, long rows, long size,
               float* temperatures){TYPED(softmax<T>((T*)logits, totals, entropies, rows, size, temperatures))}

EXPORT likeliest(long half, void* logits, long* ids, float* logprobs, long rows, long size, long k,
                 double temperature){TYPED(likeliest<T>((T*)logits, ids, logprobs, rows, size, k, temperature))}

EXPORT sample(long half, void* logits, float* uniforms, long* tokens, float* logprobs, long rows, long size,
              double temperature){TYPED(sample<T>((T*)logits, uniforms, tokens, logprobs, rows, size, temperature))}

// With `d_x` it goes backward, and `out` is the gradient of what it wrote before.
EXPORT convolve(long half, void* x, long x_row, float* weight, float* bias, void* states, Link* links, long link_count,
                long channels, long width, long silu, void* out, void* d_x, float* d_weights, float* d_states){TYPED({
    const Convolution<T> own{(T*)x, x_row, weight, bias, (T*)states, links, link_count, channels, width, bool(silu)};
    d_x ? own.backward((T*)out, (T*)d_x, d_weights, d_states) : own.forward((T*)out);
})}

// With `d_query` it goes backward, and `out` is the gradient of what it wrote before.
EXPORT recur(long half, void* query, void* key, void* value, long query_row, long key_row, long value_row,
             float* log_decay, float* beta, float* states, Link* links, long* waves, long wave_count, long key_heads,
             long heads, long key_size, long value_size, void* out, void* d_query, void* d_key, void* d_value,
             float* d_log_decay, float* d_beta, float* d_states) {
    auto rows = [&](void* start, long size, long row) { return TokenRows{start, row, size, bool(half)}; };
    auto whole = [&](void* start, long size) { return rows(start, size, heads * size); };
    const Recurrence own{rows(query, key_size, query_row),
                         rows(key, key_size, key_row),
                         rows(value, value_size, value_row),
                         log_decay,
                         beta,
                         states,
                         links,
                         waves,
                         wave_count,
                         heads,
                         key_heads,
                         key_size,
                         value_size};
    if (!d_query) return own.forward(whole(out, value_size));
    own.backward({whole(out, value_size), whole(d_query, key_size), whole(d_key, key_size), whole(d_value, value_size),
                  d_log_decay, d_beta, d_states});
}

EXPORT gated_norm(long half, void* x, void* gate, float* weight, void* out, long rows, long size,
                  double eps){TYPED(gated_norm<T>((T*)x, (T*)gate, weight, (T*)out, rows, size, eps))}

EXPORT gated_norm_backward(long half, void* x, void* gate, float* weight, void* grad, void* d_x, void* d_gate,
                           float* d_weight, long parts, long rows, long size, double eps) {
    TYPED(gated_norm_backward<T>((T*)x, (T*)gate, weight, (T*)grad, (T*)d_x, (T*)d_gate, d_weight, parts, rows, size,
                                 eps))
}

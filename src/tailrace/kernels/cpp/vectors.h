// Arithmetic on vectors of floats, as wide as the CPU has them. All that depends on the instruction set is here.
#pragma once
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#define INLINE inline __attribute__((always_inline))

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr long LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr long LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr long LANES = 4, REGISTERS = 32;
#else
constexpr long LANES = 4, REGISTERS = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
enum class bf16 : uint16_t {};  // the upper half of a float

template <class T>
constexpr long PER_WORD = 4 / sizeof(T);

INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }
INLINE long round_up(long a, long b) { return ceil_div(a, b) * b; }
INLINE Floats all(float x) { return x - Floats{}; }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

INLINE Floats sqrt(Floats x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = std::sqrt(x[lane]);  // the compiler makes it one instruction
    return x;
}

// A product that is rounded by itself. Else the compiler fuses it with the sum that follows, on the CPUs that can.
INLINE Floats unfused(Floats product) {
#ifdef __x86_64__
    asm("" : "+v"(product));
#else
    asm("" : "+m"(product));
#endif
    return product;
}

INLINE Ints lane_numbers() {
    static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Ints lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes;
}

// Calls body(start, count) for each vector of a row. Only the last may be short, and the rest compile to plain loads.
template <long SIZE = LANES, class Body>
__attribute__((flatten)) inline void each(long size, Body body) {
    long start = 0;
    for (; start + SIZE <= size; start += SIZE) body(start, SIZE);
    if (start < size) body(start, size - start);
}

// Numbers past `count` are read as 0, and are not written.
template <class T>
INLINE Floats load_words(const T* from, long count) {
    Floats x{};
    memcpy(&x, from, sizeof(T) * count);
    return x;
}

INLINE Floats load(const float* from, long count = LANES) { return load_words(from, count); }

INLINE Floats load(const bf16* from, long count = LANES) {
    Halves x{};
    memcpy(&x, from, 2 * count);
#ifdef __AVX512F__
    return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)x) << 16);
#else
    return (Floats)(__builtin_convertvector(x, Words) << 16);
#endif
}

// After a memcpy the compiler reads every pointer and size again, lest it has changed. So whole vectors are assigned.
INLINE void store(float* to, Floats x, long count = LANES) {
    typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));
    count == LANES ? void(*(Unaligned*)to = x) : void(memcpy(to, &x, 4 * count));
}

INLINE void store(bf16* to, Floats x, long count = LANES) {
#ifdef __AVX512BF16__
    Halves rounded = (Halves)_mm512_cvtneps_pbh(x);
#else
    Words bits = (Words)x, to_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    Halves rounded = __builtin_convertvector(x == x ? to_even : Words{} + 0x7fc0, Halves);
#endif
    typedef uint16_t Unaligned __attribute__((vector_size(2 * LANES), aligned(2)));
    count == LANES ? void(*(Unaligned*)to = rounded) : void(memcpy(to, &rounded, 2 * count));
}

// sum + a * b. A lane of 32 bits holds one float, or two bfloat16 whose two products are both added.
template <class T>
INLINE Floats add_products(Floats sum, Floats a, Floats b) {
    if constexpr (sizeof(T) == 4) return sum + a * b;
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    sum += (Floats)((Words)a << 16) * (Floats)((Words)b << 16);
    return sum + (Floats)((Words)a & 0xffff0000) * (Floats)((Words)b & 0xffff0000);
#endif
}

// Zen 4 multiplies half a vector in half the time. That pays in bfloat16, where decoding waits for the multipliers.
typedef float HalfVector __attribute__((vector_size(2 * LANES)));
typedef uint32_t HalfWords __attribute__((vector_size(2 * LANES)));
#ifdef __AVX512BF16__
template <class T>
constexpr bool MULTIPLIES_HALVES = sizeof(T) == 2;
template <class T>
INLINE HalfVector add_products(HalfVector sum, HalfVector a, const float* b) {
    return _mm256_dpbf16_ps(sum, (__m256bh)a, (__m256bh)_mm256_loadu_ps(b));
}
template <class T>
INLINE HalfVector add_products(HalfVector sum, Floats a, const float* b) {
    return add_products<T>(sum, _mm512_castps512_ps256(a), b);
}
#else
template <class T>
constexpr bool MULTIPLIES_HALVES = false;
#endif

template <class Combine>
INLINE float fold(Floats x, Combine combine) {
#pragma GCC unroll 4
    for (int distance = LANES / 2; distance; distance /= 2)
        x = combine(x, __builtin_shuffle(x, lane_numbers() ^ distance));
    return x[0];
}

INLINE float sum_of(Floats x) { return fold(x, [](Floats a, Floats b) { return a + b; }); }
INLINE float max_of(Floats x) { return fold(x, [](Floats a, Floats b) { return max(a, b); }); }

// Of a square. Riffling its upper half into its lower, once for each bit of an index, swaps row and column.
INLINE void transpose(Floats (&rows)[LANES]) {
    const Ints first = (lane_numbers() >> 1) + (lane_numbers() & 1) * int(LANES), second = first + int(LANES / 2);
#pragma GCC unroll 4
    for (int bit = 1; bit < LANES; bit *= 2) {
        Floats riffled[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
            riffled[2 * i] = __builtin_shuffle(rows[i], rows[i + LANES / 2], first);
            riffled[2 * i + 1] = __builtin_shuffle(rows[i], rows[i + LANES / 2], second);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) rows[i] = riffled[i];
    }
}

constexpr float LN_2 = 0.693147181f, LOG2_E = 1.44269504f;
constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits

// From 2^22 on, where that trick fails, a float is its own answer to within a half.
INLINE Floats nearest_integer(Floats x) { return x * x < 0x1p44f ? x + ROUNDER - ROUNDER : x; }

// e^r 2^n by Taylor's series, for |r| <= ln(2) / 2. The integer n comes with ROUNDER added.
INLINE Floats exp_in_parts(Floats r, Floats shifted_n) {
    Floats series = all(1.f / 5040);
    for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
    return series * (Floats)(((Words)shifted_n + 127) << 23);
}

// It is exactly 0 below -87, and a NaN stays one.
INLINE Floats exp(Floats x) {
    x = x > 88.f ? all(88.f) : x;
    Floats shifted = x * LOG2_E + ROUNDER, n = shifted - ROUNDER;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, of which the first multiplies exactly
    return x < -87.f ? Floats{} : exp_in_parts(r, shifted);
}

// 2^x / 2^top, for an integer `top` that x does not round above. It changes the result's exponent and no other bit.
INLINE Floats exp2_below(Floats x, float top) {
    const Floats n = nearest_integer(x), exponent = n - top;
    return exponent < -125.f ? Floats{} : exp_in_parts((x - n) * LN_2, exponent + ROUNDER);
}

// Aligned room for one call in one thread. The memory is kept for the next.
class Scratch {
    float* next;

   public:
    explicit Scratch(long floats) {
        static thread_local std::vector<Floats> memory;
        memory.resize(std::max<size_t>(memory.size(), floats / LANES + 16));
        next = (float*)memory.data();
    }
    float* take(long floats) { return (next += round_up(floats, LANES)) - round_up(floats, LANES); }
};

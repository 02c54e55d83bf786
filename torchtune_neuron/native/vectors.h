// What all kernels share: SIMD vectors, tensors as Python passes them, and torch's thread pool.
//
// The vectors are those built into GCC and Clang. ATen's would tie the library to one version of torch, and their
// headers take longer to compile than all of these kernels.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))

#ifndef LANES  // floats in a vector. The tests set it, to try every width on one machine.
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

typedef int64_t Index;
typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef float Four __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

constexpr float INF = __builtin_inff();

INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }
INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

INLINE Ints lane_numbers() {
    Ints numbers;
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// Reads the first `count` lanes from memory of any alignment. The others are zero.
template <class V = Vec, class T>
INLINE V load(const T* from, int count = LANES) {
    V values{};
    memcpy(&values, from, count * sizeof(T));
    return values;
}

template <class V, class T>
INLINE void store(T* to, V values, int count = LANES) {
    memcpy(to, &values, count * sizeof(T));
}

INLINE float sum_of(Vec x) {
    Four parts[LANES / 4], total{};
    memcpy(parts, &x, sizeof x);
    for (Four part : parts) total += part;
    return (total[0] + total[2]) + (total[1] + total[3]);
}

INLINE float max_of(Vec x) {
    float most = x[0];
    for (int lane = 1; lane < LANES; lane++) most = x[lane] > most ? x[lane] : most;
    return most;
}

// e^x to about one unit in the last place. It is 0 below -87, so that no denormal slows a later matmul. NaN stays NaN.
INLINE Vec exp_of(Vec x) {
    constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    Vec bounded = x > 88.0f ? splat(88.0f) : x;
    Vec shifted = bounded * 1.44269504f + ROUNDER, octaves = shifted - ROUNDER;
    Vec r = bounded - octaves * 0x1.62e4p-1f - octaves * 0x1.7f7d1cp-20f;  // ln 2, in two parts
    Vec series = splat(1.0f / 5040);
    series = series * r + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    return x < -87.0f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

INLINE Vec sigmoid_of(Vec x) { return 1.0f / (1.0f + exp_of(-x)); }

// Contiguous numbers in fp32 or bf16. They are read and written as fp32.
struct Row {
    char* data;
    bool is_bf16;

    INLINE Vec read(Index at, int count = LANES) const {
        if (!is_bf16) return load((float*)data + at, count);
        return (Vec)(__builtin_convertvector(load<Halves>((uint16_t*)data + at, count), Bits) << 16);
    }

    // To bf16, this rounds to the nearest value, and to the even one in a tie.
    INLINE void write(Index at, Vec x, int count = LANES) const {
        if (!is_bf16) return store((float*)data + at, x, count);
        Bits bits = (Bits)x;
        write_high_halves(at, x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000, count);
    }

    INLINE void write_high_halves(Index at, Bits bits, int count) const {
        store((uint16_t*)data + at, __builtin_convertvector(bits >> 16, Halves), count);
    }
};

// A tensor whose last dimension is contiguous. library.py packs this struct, with `data` null for None.
struct Array {
    char* data;
    Index item_size, size[4], stride[4];

    INLINE char* at(Index i, Index j, Index k) const {
        return data + item_size * (i * stride[0] + j * stride[1] + k * stride[2]);
    }
    INLINE Row row(Index i = 0, Index j = 0, Index k = 0) const { return {at(i, j, k), item_size == 2}; }
    template <class T>
    INLINE T* as(Index i = 0, Index j = 0, Index k = 0) const { return (T*)at(i, j, k); }
};

// Calls `body(offset, lanes)` for each vector of `size` numbers. Only the last can be short.
template <class Body>
INLINE void for_vectors(Index size, Body body) {
    Index at = 0;
    for (; at + LANES <= size; at += LANES) body(at, LANES);
    if (at < size) body(at, int(size - at));
}

// Zeroed floats that are freed with their scope.
struct Scratch {
    char* block;
    float* data;

    explicit Scratch(Index count) : block((char*)calloc(4 * count + 64, 1)) {
        if (!block) abort();
        data = (float*)(block + (-(uintptr_t)block & 63));
    }
    Scratch(const Scratch&) = delete;
    ~Scratch() { free(block); }
    operator float*() const { return data; }
};

// `torch_parallel_for` of torch's stable C interface. With it, the kernels need no OpenMP, and use torch's threads.
typedef int32_t (*ParallelFor)(Index begin, Index end, Index grain, void (*body)(Index, Index, void*), void* context);
static ParallelFor torch_parallel_for;
extern "C" void use_threads(ParallelFor function) { torch_parallel_for = function; }

// Hands out numbers below `count` to whichever thread is free. No result may depend on which thread gets which.
struct Tasks {
    Index count, taken = 0;

    bool next(Index& task) { return (task = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED)) < count; }
};

// Calls `worker(tasks)` once on each thread.
template <class Worker>
void on_threads(Index count, Worker worker) {
    struct Shared { Tasks tasks; Worker& worker; } shared{{count}, worker};
    torch_parallel_for(0, count, 1, [](Index, Index, void* context) {
        ((Shared*)context)->worker(((Shared*)context)->tasks);
    }, &shared);
}

// Calls `body(first, end, block)` for each block of `size` items, in parallel.
template <class Body>
void for_blocks(Index count, Index size, Body body) {
    on_threads(ceil_div(count, size), [&](Tasks& tasks) {
        for (Index block; tasks.next(block);) body(block * size, smaller(count, (block + 1) * size), block);
    });
}

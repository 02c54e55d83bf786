// AdamW on bf16 weights and moments, in one sweep, with stochastic rounding.
#pragma once

#include "vectors.h"

// `numbers` is the tensor that optim/adamw.py builds for each step, and `noise` has uniform int32 values below 2^16.
struct AdamW { Array weight, gradient, mean, square, noise, numbers; double beta1, beta2; };

extern "C" void adamw(const AdamW& a) {
    const float* numbers = a.numbers.as<float>();
    float decay = numbers[0], step_size = numbers[1], eps = numbers[2], gradient_factor = numbers[4];
    float mean_share = 1 - a.beta1, beta2 = a.beta2, square_share = 1 - a.beta2;
    for_blocks(a.weight.size[0], 1 << 15, [&](Index first, Index end, Index) {
        Row weights = a.weight.row(first), gradients = a.gradient.row(first);
        Row means = a.mean.row(first), squares = a.square.row(first);
        const uint32_t* noises = a.noise.as<uint32_t>(first);
        for_vectors(end - first, [=](Index at, int n) LAMBDA {
            Vec gradient = gradients.read(at, n) * gradient_factor, mean = means.read(at, n), root;
            mean += (gradient - mean) * mean_share;
            Vec square = squares.read(at, n) * beta2 + gradient * gradient * square_share;
            for (int lane = 0; lane < LANES; lane++) root[lane] = __builtin_sqrtf(square[lane]);
            Vec weight = weights.read(at, n) * decay + mean * step_size / (root + eps);
            Bits noise = load<Bits>(noises + at, n);
            weights.write_high_halves(at, (Bits)weight + noise, n);
            means.write_high_halves(at, (Bits)mean + noise, n);
            squares.write_high_halves(at, (Bits)square + noise, n);
        });
    });
}

// RMSNorm, RoPE, the MLP's gate and the cross-entropy. Each reads its input once, computes in fp32 and rounds once.
#pragma once

#include "vectors.h"

constexpr Index NUMBERS_PER_TASK = 1 << 14;

INLINE Index rows_per_task(Index width) { return ceil_div(NUMBERS_PER_TASK, width); }

struct NormForward { Array x, gain, y, scale; double eps; };  // x and y are [rows, width]

extern "C" void norm_forward(const NormForward& a) {
    Index width = a.x.size[1];
    for_blocks(a.x.size[0], rows_per_task(width), [&](Index first, Index end, Index) {
        for (Index i = first; i < end; i++) {
            Row x = a.x.row(i), y = a.y.row(i);
            const float* gain = a.gain.as<float>();
            Vec squares{};
            for_vectors(width, [&](Index at, int n) LAMBDA { squares += x.read(at, n) * x.read(at, n); });
            float scale = *a.scale.as<float>(i) = 1 / __builtin_sqrtf(sum_of(squares) / width + float(a.eps));
            for_vectors(width, [&](Index at, int n) LAMBDA { y.write(at, x.read(at, n) * scale * load(gain + at, n), n); });
        }
    });
}

// Each block of rows adds to a row of its own in `grad_gain`, so their sum is the same on any number of threads.
struct NormBackward { Array grad, x, gain, scale, grad_x, grad_gain; double rows_per_block; };

extern "C" void norm_backward(const NormBackward& a) {
    Index width = a.x.size[1];
    for_blocks(a.x.size[0], a.rows_per_block, [&](Index first, Index end, Index block) {
        float *gain = a.gain.as<float>(), *grad_gain = a.grad_gain.data ? a.grad_gain.as<float>(block) : nullptr;
        for (Index i = first; i < end; i++) {
            Row x = a.x.row(i), grad = a.grad.row(i), grad_x = a.grad_x.row(i);
            float scale = *a.scale.as<float>(i);
            Vec along_x{};
            for_vectors(width, [&](Index at, int n) LAMBDA {
                Vec by_gain = grad.read(at, n) * (x.read(at, n) * scale);
                along_x += by_gain * load(gain + at, n);
                if (grad_gain) store(grad_gain + at, load(grad_gain + at, n) + by_gain, n);
            });
            float shrink = sum_of(along_x) / width * scale;
            for_vectors(width, [&](Index at, int n) LAMBDA {
                grad_x.write(at, (grad.read(at, n) * load(gain + at, n) - x.read(at, n) * shrink) * scale, n);
            });
        }
    });
}

// x and y are [tokens, heads, head_dim], and cos and sin [tokens, head_dim]. The first half of sin is negated.
struct Rotate { Array x, cos, sin, y; double direction; };

extern "C" void rotate(const Rotate& a) {
    Index heads = a.x.size[1], half = a.x.size[2] / 2;
    float direction = a.direction;
    for_blocks(a.x.size[0], rows_per_task(2 * half * heads), [&](Index first, Index end, Index) {
        for (Index token = first; token < end; token++)
            for (Index head = 0; head < heads; head++) {
                Row x = a.x.row(token, head), y = a.y.row(token, head), cos = a.cos.row(token), sin = a.sin.row(token);
                for_vectors(half, [&](Index at, int n) LAMBDA {
                    Vec low = x.read(at, n), high = x.read(half + at, n);
                    Vec c = cos.read(at, n), s = sin.read(half + at, n) * direction;
                    y.write(at, low * c - high * s, n);
                    y.write(half + at, high * c + low * s, n);
                });
            }
    });
}

// The activation is x * sigmoid(x * (linear + cubic * x^2)). That covers SiLU, and GELU with the tanh approximation.
struct GateForward { Array gate, up, y; double linear, cubic; };

extern "C" void gate_forward(const GateForward& a) {
    Index width = a.gate.size[1];
    float linear = a.linear, cubic = a.cubic;
    for_blocks(a.gate.size[0], rows_per_task(width), [&](Index first, Index end, Index) {
        for (Index i = first; i < end; i++) {
            Row gate = a.gate.row(i), up = a.up.row(i), y = a.y.row(i);
            for_vectors(width, [=](Index at, int n) LAMBDA {
                Vec x = gate.read(at, n);
                y.write(at, x * sigmoid_of(x * (linear + cubic * x * x)) * up.read(at, n), n);
            });
        }
    });
}

struct GateBackward { Array grad, gate, up, grad_gate, grad_up; double linear, cubic; };

extern "C" void gate_backward(const GateBackward& a) {
    Index width = a.gate.size[1];
    float linear = a.linear, cubic = a.cubic;
    for_blocks(a.gate.size[0], rows_per_task(width), [&](Index first, Index end, Index) {
        for (Index i = first; i < end; i++) {
            Row grad = a.grad.row(i), gate = a.gate.row(i), up = a.up.row(i);
            Row grad_gate = a.grad_gate.row(i), grad_up = a.grad_up.row(i);
            for_vectors(width, [=](Index at, int n) LAMBDA {
                Vec x = gate.read(at, n), g = grad.read(at, n), open = sigmoid_of(x * (linear + cubic * x * x));
                Vec slope = open * (1.0f + x * (1.0f - open) * (linear + 3 * cubic * x * x));
                grad_gate.write(at, g * up.read(at, n) * slope, n);
                grad_up.write(at, g * x * open, n);
            });
        }
    });
}

// Writes each row's loss, and replaces its logits with their gradient. Python has checked the range of the tokens.
struct CrossEntropy { Array logits, tokens, losses; };

extern "C" void cross_entropy(const CrossEntropy& a) {
    Index width = a.logits.size[1];
    on_threads(a.logits.size[0], [&](Tasks& tasks) {
        Scratch scratch(width + LANES);
        float* weights = scratch;
        for (Index i; tasks.next(i);) {
            Row logits = a.logits.row(i);
            auto read = [=](Index at, int n) LAMBDA {
                return n == LANES ? logits.read(at) : lane_numbers() < n ? logits.read(at, n) : splat(-INF);
            };
            Vec tops = splat(-INF);
            for_vectors(width, [&](Index at, int n) LAMBDA { tops = larger(tops, read(at, n)); });
            float top = max_of(tops);
            double total = 0;  // of short fp32 sums, or the many small terms would be lost beside the largest
            for (Index start = 0; start < width; start += 32 * LANES) {
                Vec sums{};
                for_vectors(smaller(32 * LANES, width - start), [&](Index at, int n) LAMBDA {
                    Vec weight = exp_of(read(start + at, n) - top);
                    store(weights + start + at, weight);
                    sums += weight;
                });
                total += sum_of(sums);
            }
            Index token = *a.tokens.as<int64_t>(i);
            double log_prob = double(logits.read(token, 1)[0]) - top - __builtin_log(total);
            float share = 1 / total;
            *a.losses.as<float>(i) = -log_prob;
            for_vectors(width, [=](Index at, int n) LAMBDA { logits.write(at, load(weights + at) * share, n); });
            logits.write(token, splat(__builtin_expm1(log_prob)), 1);
        }
    });
}

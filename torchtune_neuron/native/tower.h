// The forward pass of a frozen vision tower: attention in which every patch sees its whole group, and the activation.
#pragma once

#include "layers.h"
#include "matmul.h"

// Scores are laid out as in attention.h. With no mask, many tiles of queries can share each copy of a chunk of keys.
constexpr Index TILES_PER_TASK = 16, PATCHES_PER_CHUNK = 96;

struct FullAttention { Array q, k, v, out; double scale; };  // [groups, patches, heads, head_dim]

// Turns a chunk's scores into weights, and rescales the sums so far, [dim, TILE], where a query has a new top score.
INLINE void weigh_scores(float* scores, Index keys, float* tops, float* totals, float* sums, Index dim) {
    constexpr int VECTORS = TILE / LANES;
    Vec top[VECTORS], total[VECTORS], shrink[VECTORS];
    auto each = [](auto body) LAMBDA {
#pragma GCC unroll 8
        for (int i = 0; i < VECTORS; i++) body(i, i * LANES);
    };
    each([&](int i, int lane) LAMBDA { top[i] = load(tops + lane); });
    for (Index j = 0; j < keys; j++)
        each([&](int i, int lane) LAMBDA { top[i] = larger(top[i], load(scores + j * TILE + lane)); });
    each([&](int i, int lane) LAMBDA {
        shrink[i] = exp_of(load(tops + lane) - top[i]), total[i] = load(totals + lane) * shrink[i];
        store(tops + lane, top[i]);
    });
    for (Index j = 0; j < keys; j++)
        each([&](int i, int lane) LAMBDA {
            Vec weight = exp_of(load(scores + j * TILE + lane) - top[i]);
            store(scores + j * TILE + lane, weight);
            total[i] += weight;
        });
    each([&](int i, int lane) LAMBDA { store(totals + lane, total[i]); });
    for (Index d = 0; d < dim; d++)
        each([&](int i, int lane) LAMBDA { store(sums + d * TILE + lane, load(sums + d * TILE + lane) * shrink[i]); });
}

extern "C" void full_attention(const FullAttention& a) {
    Index patches = a.q.size[1], heads = a.q.size[2], dim = a.q.size[3], padded_dim = ceil_div(dim, 4) * 4;
    Index parts = ceil_div(patches, TILES_PER_TASK * TILE), size = padded_dim * TILE;
    on_threads(a.q.size[0] * heads * parts, [&](Tasks& tasks) {
        Scratch queries(TILES_PER_TASK * size), sums(TILES_PER_TASK * size), rows(size);
        Scratch keys(PATCHES_PER_CHUNK * dim), values(PATCHES_PER_CHUNK * dim), scores(PATCHES_PER_CHUNK * TILE);
        float tops[TILES_PER_TASK * TILE], totals[TILES_PER_TASK * TILE];
        for (Index task; tasks.next(task);) {
            Index group = task / parts / heads, head = task / parts % heads, kv_head = head / (heads / a.k.size[2]);
            Index first = task % parts * TILES_PER_TASK * TILE, count = smaller(TILES_PER_TASK * TILE, patches - first);
            for (Index at = 0; at < count; at += TILE) {
                for (Index i = 0; i < TILE; i++) {  // the last query also fills the rest of a short tile
                    copy_row(a.q.row(group, first + smaller(at + i, count - 1), head), rows + i * padded_dim, dim, a.scale);
                    tops[at + i] = -0x1p126f, totals[at + i] = 0;
                }
                transpose(rows, TILE, dim, padded_dim, queries + at * padded_dim, TILE);
                memset(sums + at * padded_dim, 0, 4 * size);
            }
            for (Index start = 0; start < patches; start += PATCHES_PER_CHUNK) {
                Index chunk = smaller(PATCHES_PER_CHUNK, patches - start);
                for (Index j = 0; j < chunk; j++) {
                    copy_row(a.k.row(group, start + j, kv_head), keys + j * dim, dim);
                    copy_row(a.v.row(group, start + j, kv_head), values + j * dim, dim);
                }
                for (Index at = 0; at < count; at += TILE) {
                    matmul({keys, dim, 1}, queries + at * padded_dim, scores, chunk, TILE, dim, false);
                    weigh_scores(scores, chunk, tops + at, totals + at, sums + at * padded_dim, dim);
                    matmul({values, 1, dim}, scores, sums + at * padded_dim, dim, TILE, chunk, true);
                }
            }
            for (Index at = 0; at < count; at += TILE) {
                transpose(sums + at * padded_dim, dim, TILE, TILE, rows, padded_dim);
                for (Index i = 0; i < smaller(TILE, count - at); i++) {
                    Row out = a.out.row(group, first + at + i, head);
                    const float *row = rows + i * padded_dim, factor = 1 / totals[at + i];
                    for_vectors(dim, [=](Index d, int n) LAMBDA { out.write(d, load(row + d, n) * factor, n); });
                }
            }
        }
    });
}

// Replaces x, [rows, width], by its activation, which is that of `gate_forward`.
struct Activate { Array x; double linear, cubic; };

extern "C" void activate(const Activate& a) {
    Index width = a.x.size[1];
    float linear = a.linear, cubic = a.cubic;
    for_blocks(a.x.size[0], rows_per_task(width), [&](Index first, Index end, Index) {
        for (Index i = first; i < end; i++) {
            Row row = a.x.row(i);
            for_vectors(width, [=](Index at, int n) LAMBDA {
                Vec x = row.read(at, n);
                row.write(at, x * sigmoid_of(x * (linear + cubic * x * x)), n);
            });
        }
    });
}

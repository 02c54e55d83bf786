// Small fp32 matmuls: of tiles that are already in the cache, and of a weight with a few rows of input.
#pragma once

#include "vectors.h"

constexpr int TILE = 32;  // the columns of a tile are a multiple of this
constexpr int ROWS_IN_REGISTERS = LANES == 16 ? 12 : 6;

static void copy_row(Row from, float* to, Index size, float factor = 1) {
    for_vectors(size, [=](Index at, int n) LAMBDA { store(to + at, from.read(at, n) * factor, n); });
}

// Both sides must have room for whole squares of four rows and columns.
static void transpose(const float* from, Index rows, Index columns, Index from_stride, float* to, Index to_stride) {
    for (Index i = 0; i < rows; i += 4)
        for (Index j = 0; j < columns; j += 4) {
            auto row = [=](int offset) LAMBDA { return load<Four>(from + (i + offset) * from_stride + j, 4); };
            Four a = row(0), b = row(1), c = row(2), d = row(3);
            Four low_ab{a[0], b[0], a[1], b[1]}, high_ab{a[2], b[2], a[3], b[3]};
            Four low_cd{c[0], d[0], c[1], d[1]}, high_cd{c[2], d[2], c[3], d[3]};
            store(to + j * to_stride + i, Four{low_ab[0], low_ab[1], low_cd[0], low_cd[1]}, 4);
            store(to + (j + 1) * to_stride + i, Four{low_ab[2], low_ab[3], low_cd[2], low_cd[3]}, 4);
            store(to + (j + 2) * to_stride + i, Four{high_ab[0], high_ab[1], high_cd[0], high_cd[1]}, 4);
            store(to + (j + 3) * to_stride + i, Four{high_ab[2], high_ab[3], high_cd[2], high_cd[3]}, 4);
        }
}

// The left operand is read one number at a time, so it may be transposed for free.
struct Left { const float* data; Index row_stride, column_stride; };

// Memory to fetch while a tile is computed: `step` bytes further for each term of its sums.
struct Ahead { const char* data; Index step; };

template <int ROWS, bool FETCHES = false>
INLINE void register_tile(Left a, const float* b, float* c, Index columns, Index depth, bool accumulates, Ahead ahead = {}) {
    Vec sums[ROWS][2];
#pragma GCC unroll 12
    for (int i = 0; i < ROWS; i++) sums[i][0] = sums[i][1] = Vec{};
    for (Index k = 0; k < depth; k++, b += columns, a.data += a.column_stride) {
        Vec low = load(b), high = load(b + LANES);
        if (FETCHES) __builtin_prefetch(ahead.data += ahead.step, 0, 2);
#pragma GCC unroll 12
        for (int i = 0; i < ROWS; i++) {
            Vec factor = splat(a.data[i * a.row_stride]);
            sums[i][0] += factor * low;
            sums[i][1] += factor * high;
        }
    }
#pragma GCC unroll 12
    for (int i = 0; i < ROWS; i++, c += columns) {
        store(c, accumulates ? load(c) + sums[i][0] : sums[i][0]);
        store(c + LANES, accumulates ? load(c + LANES) + sums[i][1] : sums[i][1]);
    }
}

// c = a @ b, or c += a @ b. `b`, [depth, columns], and `c`, [rows, columns], are contiguous.
static void matmul(Left a, const float* b, float* c, Index rows, Index columns, Index depth, bool accumulates) {
    for (Index j = 0; j < columns; j += 2 * LANES) {
        Index i = 0;
        auto left = [&] { return Left{a.data + i * a.row_stride, a.row_stride, a.column_stride}; };
        for (; i + ROWS_IN_REGISTERS <= rows; i += ROWS_IN_REGISTERS)
            register_tile<ROWS_IN_REGISTERS>(left(), b + j, c + i * columns + j, columns, depth, accumulates);
        for (; i + 4 <= rows; i += 4) register_tile<4>(left(), b + j, c + i * columns + j, columns, depth, accumulates);
        for (; i < rows; i++) register_tile<1>(left(), b + j, c + i * columns + j, columns, depth, accumulates);
    }
}

// y = x @ weight.T in fp32, for the few rows of a decoding step. A matmul library would first copy the weight into its
// own layout, at every token. This reads the weight once, where it lies, and fetches it while it computes.
struct FewRows { Array x, weight, y; };

extern "C" void few_rows(const FewRows& a) {
    constexpr Index PANEL = 2 * LANES, ROWS = ROWS_IN_REGISTERS, BLOCK = 48;
    Index rows = a.x.size[0], depth = a.x.size[1], outputs = a.weight.size[0], stride = a.weight.stride[0];
    Index panels = ceil_div(rows, PANEL), padded_depth = ceil_div(depth, 4) * 4;
    on_threads(ceil_div(outputs, BLOCK), [&](Tasks& tasks) {
        Scratch inputs(panels * padded_depth * PANEL), padded(PANEL * padded_depth);
        Scratch sums(panels * BLOCK * PANEL), results(PANEL * BLOCK);
        for (Index panel = 0; panel < panels; panel++) {
            Index count = smaller(PANEL, rows - panel * PANEL);
            for (Index i = 0; i < count; i++) copy_row(a.x.row(panel * PANEL + i), padded + i * padded_depth, depth);
            transpose(padded, count, depth, padded_depth, inputs + panel * padded_depth * PANEL, PANEL);
        }
        // A thread takes its next block early, so that it knows what to fetch.
        Index block, next;
        for (bool has_next = tasks.next(next); has_next;) {
            block = next, has_next = tasks.next(next);
            Index first = block * BLOCK, width = smaller(BLOCK, outputs - first);
            for (Index j = 0; j < width;) {
                bool is_whole = j + ROWS <= width;
                Left weights{a.weight.as<float>(first + j), stride, 1};
                const char* later = a.weight.at(j + ROWS < width ? first + j + ROWS : next * BLOCK, 0, 0);
                Index step = ceil_div(4 * ROWS, panels);
                for (Index panel = 0; panel < panels; panel++) {
                    float *x = inputs + panel * padded_depth * PANEL, *y = sums + (panel * BLOCK + j) * PANEL;
                    if (is_whole) register_tile<ROWS, true>(weights, x, y, PANEL, depth, false, {later + panel * step * depth, step});
                    else register_tile<1>(weights, x, y, PANEL, depth, false);
                }
                j += is_whole ? ROWS : 1;
            }
            for (Index panel = 0; panel < panels; panel++) {
                Index count = smaller(PANEL, rows - panel * PANEL);
                transpose(sums + panel * BLOCK * PANEL, width, count, PANEL, results, BLOCK);
                for (Index i = 0; i < count; i++)
                    copy_row({(char*)(results + i * BLOCK), false}, a.y.as<float>(panel * PANEL + i, first), width);
            }
        }
    });
}

// Batched matrix products, with either operand transposed, and a bias and ReLU on the way out.
#pragma once

#include "call.h"
#include "tiles.h"

namespace meshlm {

#if MESHLM_PAIRS
// A copy of [rows, terms] in pairs of bfloat16, lying as the original does. It lasts until the next call.
inline Matrix Paired(Matrix x, Index rows, Index terms) {
  thread_local Scratch<> scratch;
  Index pairs = CeilDiv(terms, 2);
  if (x.column_step == 1) {
    Index step = RoundUp(pairs, kLanes) | kLanes;  // An odd number of cache lines.
    float* to = scratch.Get(rows * step);
    for (Index i = 0; i < rows; ++i) {
      if (i + 2 < rows) Prefetch(x.From(i + 2, 0).data, terms);
      PairNeighbours(x.From(i, 0).data, terms, to + i * step);
    }
    return {to, step, 1};
  }
  Index step = RoundUp(rows, kLanes) | kLanes;
  float* to = scratch.Get(pairs * step);
  for (Index k = 0; k < terms; k += 2) {
    for (Index next = k + 4; next < std::min(k + 6, terms); ++next) Prefetch(x.From(0, next).data, rows);
    PairRows(x.From(0, k).data, k + 1 < terms ? x.From(0, k + 1).data : nullptr, rows, to + k / 2 * step);
  }
  return {to, 1, step};
}
#endif

// One task's part of the result. Its share of B stays in the L2 cache.
template <bool kPairs = false>
inline void ProductBlock(Matrix a, Matrix b, Output c, Index rows, Index columns, Index depth) {
  constexpr Index kTerms = kPairs ? 2 : 1;
  auto operand = [](Matrix x, Index rows, Index terms) {
#if MESHLM_PAIRS
    if constexpr (kPairs) return Paired(x, rows, terms);
#endif
    return x;
  };
  thread_local Scratch<> packed;
  for (Index first = 0; first < depth; first += kTerms * kDepth) {
    Index terms = std::min(kTerms * kDepth, depth - first), steps = CeilDiv(terms, kTerms);
    float* panels = packed.Get(steps * RoundUp(columns, kTileColumns));
    Matrix right = operand(b.From(first, 0).Transposed(), columns, terms).Transposed();
    Pack<kTileColumns>(right, panels, steps, columns);
    bool last = first + terms == depth;
    Output out{c.data, c.row_step, first > 0, last ? c.bias : nullptr, last && c.relu};
    Multiply<kTileColumns, kPairs>(operand(a.From(0, first), rows, terms), panels, out, rows, columns, steps);
  }
}

// Operands: left [batch, rows, depth], right [batch, depth, columns] and an optional bias [columns].
// With the option `narrow`, the first two may be rounded to bfloat16.
inline void Product(const Call& call) {
  auto left = call.Operand(0), right = call.Operand(1);
  auto result = call.Result(0);
  bool left_transposed = call.Option("left_transposed"), right_transposed = call.Option("right_transposed");
  Index batch = result.shape[0], rows = result.shape[1], columns = result.shape[2];
  Index depth = left.shape[left_transposed ? 1 : 2], work = batch * rows * RoundUp(columns, kLanes) * depth;
  Output out{result.data, columns, false, call.Operand(2).data, call.Option("relu") != 0};

  // Blocks are as large as the cache allows, and then halved until each thread has an equal number or many.
  Index down = CeilDiv(rows, left_transposed ? 264 : 528), across = CeilDiv(columns, 4 * kPanel);
  for (Index threads = call.Threads(work);
       batch * down * across % threads && batch * down * across < 4 * threads;) {
    if (rows / down >= columns / across && rows / down >= 2 * kTileRows) {
      ++down;
    } else if (columns / across >= 2 * kPanel) {
      ++across;
    } else {
      break;
    }
  }
  Index panels = CeilDiv(columns, kPanel);
  auto block = call.Option("narrow") ? ProductBlock<MESHLM_PAIRS> : ProductBlock<false>;
  call.Parallel(batch * down * across, work, [&](Index task) {
    Index item = task / (down * across), i = task / across % down, j = task % across;
    Index row = rows * i / down, column = panels * j / across * kPanel;
    Index height = rows * (i + 1) / down - row,
          width = std::min(columns, panels * (j + 1) / across * kPanel) - column;
    Matrix a{left.data + item * rows * depth, depth, 1}, b{right.data + item * depth * columns, columns, 1};
    if (left_transposed) a = {a.data, 1, rows};
    if (right_transposed) b = {b.data, 1, depth};
    block(a.From(row, 0), b.From(0, column), out.From(item * rows + row, column), height, width, depth);
  });
}

// Operands: x [1, rows, columns], and optionally a ReLU's output, where x counts as zero unless that is
// positive. Results: with a ReLU, what is left of x, which may overwrite it. Then the sum of each column.
inline void ColumnSums(const Call& call) {
  constexpr Index kRowsAtOnce = 64;
  auto x = call.Operand(0);
  const float* activated = call.Operand(1).data;
  float *masked = call.Result(0).data, *sums = call.Result(1).data;
  Index rows = x.shape[1], columns = x.shape[2], work = 16 * rows * columns;
  Index width = RoundUp(CeilDiv(columns, call.Threads(work)), kPanel);
  call.Parallel(CeilDiv(columns, width), work, [&](Index task) {
    Index first = task * width, count = std::min(width, columns - first);
    thread_local Scratch<> scratch;
    float* part = scratch.Get(count);
    std::fill_n(sums + first, count, 0.f);
    for (Index top = 0; top < rows; top += kRowsAtOnce) {
      std::fill_n(part, count, 0.f);
      for (Index row = top; row < std::min(rows, top + kRowsAtOnce); ++row) {
        EachVector(count, [&, at = row * columns + first](Lanes lanes) {
          __builtin_prefetch(x.data + at + 2 * columns + lanes.at);
          Floats values = lanes.Read(x.data + at);
          if (activated) {
            __builtin_prefetch(activated + at + 2 * columns + lanes.at);
            values = lanes.Read(activated + at) > 0.f ? values : Floats{};
            lanes.Write(masked + at, values);
          }
          lanes.Write(part, lanes.Read(part) + values);
        });
      }
      for (Index j = 0; j < count; ++j) sums[first + j] += part[j];
    }
  });
}

}  // namespace meshlm

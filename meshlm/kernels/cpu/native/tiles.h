// The core of every product: C = A B on one thread, a tile of registers at a time.
//
// B is packed in panels of columns, [panel][depth][width]. A is read an element at a time, where it lies
// unless it is transposed. Each element of C is one running sum in order of depth, so the tiling does not
// change it.
#pragma once

#include <type_traits>

#include "call.h"
#include "pairs.h"

namespace meshlm {

constexpr Index kPanel = 64;
constexpr Index kDepth = 256;   // Longer sums are taken in blocks of this many terms.
constexpr Index kStripGap = 8;  // Strips a power of two apart would compete for a few lines of the cache.
constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileVectors = 4;  // 24 sums in 32 registers.
#else
constexpr int kTileVectors = 2;  // 12 sums in 16 registers.
#endif
constexpr Index kTileColumns = kTileVectors * kLanes;

// A view in which one of the two steps is 1.
struct Matrix {
  const float* data;
  Index row_step, column_step;

  Matrix From(Index row, Index column) const {
    return {data + row * row_step + column * column_step, row_step, column_step};
  }
  Matrix Transposed() const { return {data, column_step, row_step}; }
};

// Where a product goes, and what is done to it on the way: relu(bias + old value + product).
struct Output {
  float* data;
  Index row_step;
  bool add = false;
  const float* bias = nullptr;
  bool relu = false;

  Output From(Index row, Index column) const {
    return {data + row * row_step + column, row_step, add, bias ? bias + column : nullptr, relu};
  }
  void Put(Index row, Lanes lanes, Floats x) const {
    if (add) x += lanes.Read(data + row * row_step);
    if (bias) x += lanes.Read(bias);
    lanes.Write(data + row * row_step, relu ? (x < 0.f ? Floats{} : x) : x);
  }
};

// Memory that is needed next. Tiles fetch it a little at each step, so that they never wait for it.
struct Ahead {
  const char *next = nullptr, *end = nullptr;

  // Where a tile that fetches this many bytes should begin. With none left, it fetches what it has.
  const char* Take(Index bytes, const void* cached) {
    return next < end ? std::exchange(next, next + bytes) : static_cast<const char*>(cached);
  }
};

// A tile of few rows uses up its weights sooner, and so fetches more cache lines at each step.
template <int kRows>
constexpr int kLinesAhead = kRows == kTileRows ? 1 : CeilDiv(kTileColumns, kRows > 2 ? 32 : 16);

template <int kLines>
inline void Fetch(const char*& from) {
  for (int line = 0; line < kLines; ++line, from += 64) __builtin_prefetch(from, 0, 2);
}

// Calls function(size) with a size from 1 to kMost as a constant.
template <int kMost, class Function>
inline void WithConstant(Index size, Function function) {
  if constexpr (kMost > 1) {
    if (size < kMost) return WithConstant<kMost - 1>(size, function);
  }
  function(std::integral_constant<int, kMost>());
}

// Calls function(first row, rows as a constant) for strips of nearly equal height.
template <class Function>
inline void EachStrip(Index rows, Function function) {
  for (Index row = 0, strips = CeilDiv(rows, kTileRows); strips > 0; --strips) {
    Index height = CeilDiv(rows - row, strips);
    WithConstant<kTileRows>(height, [&](auto constant) { function(row, constant); });
    row += height;
  }
}

template <int kRows, int kVectors, Index kWidth, bool kPairs>
__attribute__((noinline)) void Tile(Matrix a, const float* b, const Output& out, Index columns, Index depth,
                                    Ahead& ahead) {
  const Output c = out;
  Floats sums[kRows][kVectors] = {};
  const char* next = ahead.Take(64 * kLinesAhead<kRows> * depth, b);
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kVectors * kLanes; j += 16) __builtin_prefetch(c.data + i * c.row_step + j, 1, 2);
  }
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k, a.data += a.column_step, b += kWidth) {
    Fetch<kLinesAhead<kRows>>(next);
    Floats row[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) row[j] = Load(b + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = MultiplyAdd<kPairs>(sums[i][j], a.data + i * a.row_step, row[j]);
      }
    }
  }
  Floats edge[kRows];  // The last vector of each row, if it is not whole.
  int rest = columns - (kVectors - 1) * kLanes;
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
    edge[i] = sums[i][kVectors - 1];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      if (j < kVectors - 1 || rest == kLanes) c.Put(i, {j * kLanes, kLanes}, sums[i][j]);
    }
  }
#pragma GCC unroll 1
  for (int i = 0; rest < kLanes && i < kRows; ++i) c.Put(i, {(kVectors - 1) * kLanes, rest}, edge[i]);
}

// Copies a transposed A into strips, [strip][depth][height]. In place, each term would take a line of the
// cache.
inline const float* PackStrips(Matrix a, Index rows, Index depth) {
  constexpr Index kTerms = 8;
  thread_local Scratch<> scratch;
  float* strips = scratch.Get(rows * (depth + kStripGap));
  for (Index first = 0; first < depth; first += kTerms) {
    Index last = std::min(first + kTerms, depth);
    for (Index k = last; k < std::min(last + kTerms, depth); ++k) Prefetch(a.From(0, k).data, rows);
    EachStrip(rows, [&](Index row, auto height) {
      float* strip = strips + row * (depth + kStripGap);
      for (Index k = first; k < last; ++k) {
        std::memcpy(strip + k * height, a.data + k * a.column_step + row, height * sizeof(float));
      }
    });
  }
  return strips;
}

template <Index kWidth = kPanel, bool kPairs = false>
inline void Multiply(Matrix a, const float* panels, Output c, Index rows, Index columns, Index depth,
                     Ahead ahead = {}) {
  const float* strips = a.column_step == 1 ? nullptr : PackStrips(a, rows, depth);
  EachStrip(rows, [&](Index row, auto height) {
    Matrix strip = strips ? Matrix{strips + row * (depth + kStripGap), 1, height} : a.From(row, 0);
    // Each tile fetches a row's worth of the next strip.
    Index next = row + height, end = columns > kPanel ? std::min(rows, next + kTileRows) : 0;
    for (Index column = 0; column < columns; column += kTileColumns) {
      for (Index last = std::min(end, next + (kTileColumns > 16 ? 2 : 1)); next < last; ++next) {
        Prefetch(strips ? strips + next * (depth + kStripGap) : a.From(next, 0).data, depth);
      }
      Index width = std::min(kTileColumns, columns - column);
      const float* b = panels + (column - column % kWidth) * depth + column % kWidth;
      WithConstant<kTileVectors>(CeilDiv(width, kLanes), [&](auto vectors) {
        Tile<decltype(height)::value, decltype(vectors)::value, kWidth, kPairs>(strip, b, c.From(row, column),
                                                                                width, depth, ahead);
      });
    }
  });
}

// Copies B into panels. Lanes past its last column are zero.
template <Index kWidth = kPanel>
inline void Pack(Matrix b, float* panels, Index depth, Index columns) {
  constexpr Index kTerms = 4;
  for (Index first = 0; b.column_step == 1 && first < depth; first += kTerms) {
    Index last = std::min(first + kTerms, depth);
    for (Index k = last; k < std::min(last + kTerms, depth); ++k) Prefetch(b.From(k, 0).data, columns);
    EachVector(columns, [&](Lanes lanes) {
      Index lane = lanes.at % kWidth;
      for (Index k = first; k < last; ++k) {
        Store(panels + (lanes.at - lane) * depth + k * kWidth + lane, lanes.Read(b.data + k * b.row_step));
      }
    });
  }
  for (Index column = 0; b.column_step != 1 && column < columns; column += kWidth, panels += depth * kWidth) {
    Index width = std::min(kWidth, columns - column);
    for (Index j = column + width; j < std::min(column + 2 * width, columns); ++j)
      Prefetch(b.From(0, j).data, depth);
    for (Index k = 0; width % kLanes && k < depth; ++k) {
      Store(panels + k * kWidth + width - width % kLanes, Floats{});
    }
    Transpose(b.From(0, column).data, b.column_step, panels, kWidth, width, depth);
  }
}

}  // namespace meshlm

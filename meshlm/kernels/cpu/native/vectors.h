// Arithmetic on the compiler's vector types, which are as wide as this processor's registers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

namespace meshlm {

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

// The score of what is masked. It is finite so that differences stay finite.
constexpr float kHidden = -1e30f;

constexpr Index CeilDiv(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index RoundUp(Index a, Index b) { return CeilDiv(a, b) * b; }

inline Floats Splat(float x) { return x - Floats{}; }
inline Floats Max(Floats a, Floats b) { return a > b ? a : b; }

template <class Vector = Floats>
inline Vector Load(const void* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

inline void Store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }

inline void Prefetch(const float* from, Index count) {
  for (Index i = 0; i < count; i += 16) __builtin_prefetch(from + i, 0, 2);
}

// Some lanes of a row: all of them, or the first `count` at the row's end.
struct Lanes {
  Index at;
  int count;

  Floats Read(const float* row, float fill = 0) const {
    if (count == kLanes) return Load(row + at);
    Floats x = Splat(fill);
    std::memcpy(&x, row + at, count * sizeof(float));
    return x;
  }
  void Write(float* row, Floats x) const {
    if (count == kLanes) return Store(row + at, x);
    std::memcpy(row + at, &x, count * sizeof(float));
  }
};

template <class Function>
__attribute__((always_inline, flatten)) inline void EachVector(Index length, Function function) {
  Index at = 0;
  for (; at + kLanes <= length; at += kLanes) function(Lanes{at, kLanes});
  if (at < length) function(Lanes{at, static_cast<int>(length - at)});
}

// Lanes of `a` and `b` in turn, from the low or the high half of each.
template <int kHalf, int... kLane>
inline Floats Interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

template <int kHalf>
inline Floats Interleave(Floats a, Floats b) {
  return Interleave<kHalf>(a, b, std::make_integer_sequence<int, kLanes>());
}

// Each round combines lanes half a vector apart, and leaves every result twice.
template <class Combine>
inline float Reduce(Floats x, Combine combine) {
#pragma GCC unroll 4
  for (int n = 1; n < kLanes; n *= 2) x = combine(Interleave<0>(x, x), Interleave<1>(x, x));
  return x[0];
}

inline float Sum(Floats x) {
  return Reduce(x, [](Floats a, Floats b) { return a + b; });
}
inline float Largest(Floats x) { return Reduce(x, Max); }

inline float Dot(const float* a, const float* b, Index length) {
  Floats sum{};
  EachVector(length, [&](Lanes lanes) { sum += lanes.Read(a) * lanes.Read(b); });
  return Sum(sum);
}

// For x up to 88, as 2^n e^r with |r| at most ln(2) / 2. The relative error is below 3e-7, and NaN stays NaN.
inline Floats Exp(Floats x) {
  constexpr float kRounder = 12582912.f;  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, of which the first is exact.
  Floats series = Splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  Floats power = reinterpret_cast<Floats>((reinterpret_cast<Bits>(shifted) + 127) << 23);
  return x < -87.f ? Floats{} : series * power;
}

inline Floats Tanh(Floats x) {
  Floats size = Max(x, -x), e = Exp(-2.f * size), far = (1.f - e) / (1.f + e);
  // Near zero 1 - e cancels, so the series takes over.
  Floats s = x * x, near = x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
  return size < 0.25f ? near : x < 0.f ? -far : far;
}

// to[j][i] = from[i][j], where a `step` is the distance between rows.
inline void Transpose(const float* from, Index from_step, float* to, Index to_step, Index rows,
                      Index columns) {
  Index whole_rows = rows - rows % kLanes, whole_columns = columns - columns % kLanes;
  for (Index i = 0; i < whole_rows; i += kLanes) {
    for (Index j = 0; j < whole_columns; j += kLanes) {
      Floats x[kLanes], y[kLanes];
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) x[k] = Load(from + (i + k) * from_step + j);
#pragma GCC unroll 4
      for (int round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 8
        for (int k = 0; k < kLanes / 2; ++k) {
          y[2 * k] = Interleave<0>(x[k], x[k + kLanes / 2]);
          y[2 * k + 1] = Interleave<1>(x[k], x[k + kLanes / 2]);
        }
#pragma GCC unroll 16
        for (int k = 0; k < kLanes; ++k) x[k] = y[k];
      }
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) Store(to + (j + k) * to_step + i, x[k]);
    }
  }
  for (Index i = 0; i < rows; ++i) {
    for (Index j = i < whole_rows ? whole_columns : 0; j < columns; ++j)
      to[j * to_step + i] = from[i * from_step + j];
  }
}

}  // namespace meshlm

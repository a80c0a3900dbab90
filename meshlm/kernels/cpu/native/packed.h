// Products with weights that were packed once, in float32 or int8. Rows that are not live cost nothing.
#pragma once

#include <cmath>
#include <vector>

#include "call.h"
#include "tiles.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

namespace meshlm {

// Only ARM's instruction takes both operands signed. There, activations are stored less 128.
#if defined(__ARM_FEATURE_DOTPROD)
constexpr int kLowestCode = -128;
#else
constexpr int kLowestCode = 0;
#endif

// Adds to each lane the dot product of its four activations and four weights. Without VNNI, two products are
// first added in 16 bits. Weights are scaled so that this cannot overflow.
inline Ints DotOfFour(Ints sum, Ints activations, Ints weights) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(activations), __m512i(weights)));
#elif defined(__AVX512BW__)
  return sum + Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(activations), __m512i(weights)),
                                      _mm512_set1_epi16(1)));
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(activations), __m256i(weights)));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return sum + Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(activations), __m256i(weights)),
                                      _mm256_set1_epi16(1)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(activations), int8x16_t(weights)));
#else
  for (int bit = 0; bit < 32; bit += 8)
    sum += (activations >> bit & 255) * (Ints(Bits(weights) << (24 - bit)) >> 24);
  return sum;
#endif
}

// Up to 256 activations of one row, each `offset + scale * code`.
struct Quantized {
  uint8_t codes[kDepth];
  float offset, scale;

  void Set(const float* x, Index length) {
    Floats high = Splat(x[0]), low = -high, poison{};
    EachVector(length, [&](Lanes lanes) {
      Floats values = lanes.Read(x, x[0]);
      high = Max(high, values), low = Max(low, -values), poison += values * 0.f;
    });
    float lowest = -Largest(low), range = Largest(high) - lowest, inverse = range > 1e-30f ? 255 / range : 0;
    scale = range / 255, offset = lowest - kLowestCode * scale + Sum(poison);  // NaN stays NaN.
    int32_t wide[kDepth] = {};
    EachVector(length, [&](Lanes lanes) {
      Ints rounded = __builtin_convertvector((lanes.Read(x, lowest) - lowest) * inverse + 0.5f, Ints);
      std::memcpy(wide + lanes.at, &rounded, sizeof rounded);
    });
    for (Index k = 0; k < kDepth; ++k) codes[k] = wide[k] + kLowestCode;
  }
};

// `b` is [depth / 4][width][4]. `totals` has the sum of each of its columns.
template <int kRows>
__attribute__((noinline)) void Int8Tile(const Quantized* a, const int8_t* b, const float* totals,
                                        const Output& out, Index depth, Ahead& ahead) {
  const Output c = out;
  Ints sums[kRows][kTileVectors] = {};
  const char* next = ahead.Take(16 * kLinesAhead<kRows> * depth, b);
  for (Index k = 0; k < depth; k += 4, b += 4 * kTileColumns) {
    Fetch<kLinesAhead<kRows>>(next);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      Ints four = Load<int32_t>(a[i].codes + k) + Ints{};
#pragma GCC unroll 4
      for (int j = 0; j < kTileVectors; ++j)
        sums[i][j] = DotOfFour(sums[i][j], four, Load<Ints>(b + 4 * j * kLanes));
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kTileVectors; ++j) {
      Floats products = __builtin_convertvector(sums[i][j], Floats);
      c.Put(i, {j * kLanes, kLanes}, products * a[i].scale + Load(totals + j * kLanes) * a[i].offset);
    }
  }
}

// Operands: x [rows, depth], weights [panels, padded depth, width], and optionally a bias [columns] and which
// rows are live. int8 weights also have scales [panels * width] and totals [panels, blocks of depth, width].
inline void PackedProduct(const Call& call) {
  constexpr Index kRowsAtOnce = 132, kPanelsAtOnce = 256 / kTileColumns, kStep = kDepth + 16;
  auto x = call.Operand(0);
  auto weights = call.Operand<int8_t>(1);
  auto result = call.Result(0);
  const float *bias = call.Operand(2).data, *scales = call.Operand(4).data, *totals = call.Operand(5).data;
  const bool *is_live = call.Operand<bool>(3).data, relu = call.Option("relu");
  Index depth = x.shape[1], columns = result.shape[1], panels = weights.shape[0],
        blocks = CeilDiv(depth, kDepth);
  Index row_bytes = kTileColumns * (scales ? 1 : sizeof(float)), panel_bytes = RoundUp(depth, 4) * row_bytes;
  const Output output{result.data, columns, false, bias, relu};

  std::vector<Index> live;
  for (Index row = 0; row < x.shape[0]; ++row) {
    if (!is_live || is_live[row]) live.push_back(row);
  }
  Index rows = live.size();

  // Live rows are gathered by block of depth, and for int8 quantized. The others count as zeros.
  thread_local Scratch<> gathered;
  thread_local Scratch<Quantized> quantized;
  float* floats = scales ? nullptr : gathered.Get(blocks * rows * kStep);
  Quantized* codes = scales ? quantized.Get(blocks * rows) : nullptr;
  call.Parallel(CeilDiv(x.shape[0], 16), 32 * (rows * depth + (x.shape[0] - rows) * columns),
                [&](Index task) {
                  Index i = std::lower_bound(live.begin(), live.end(), 16 * task) - live.begin();
                  for (Index row = 16 * task; row < std::min(16 * task + 16, x.shape[0]); ++row) {
                    if (is_live && !is_live[row]) {
                      EachVector(columns, [&](Lanes lanes) { output.Put(row, lanes, Floats{}); });
                      continue;
                    }
                    for (Index block = 0; block < blocks; ++block) {
                      const float* from = x.data + row * depth + block * kDepth;
                      Index terms = std::min(kDepth, depth - block * kDepth);
                      if (codes) codes[block * rows + i].Set(from, terms);
                      if (floats) std::copy_n(from, terms, floats + (block * rows + i) * kStep);
                    }
                    ++i;
                  }
                });
  if (rows == 0) return;

  // With few rows, the time goes on reading the weights.
  Index work = std::max<Index>(rows, 16) * depth * columns, threads = call.Threads(work),
        down = CeilDiv(rows, kRowsAtOnce);
  Index across = std::min(panels, threads * std::clamp<Index>(columns / (128 * threads), 1, 32));
  call.Parallel(down * across, work, [&](Index task) {
    Index top = rows * (task / across) / down, height = rows * (task / across + 1) / down - top;
    Index begin = panels * (task % across) / across, end = panels * (task % across + 1) / across;
    // Several panels share each block of many rows while it is in the cache. Few rows read weights in order.
    Index group = height * depth > 6 * 1024 ? kPanelsAtOnce : 1;
    thread_local Scratch<> scratch;
    float* sums = scratch.Get(group * height * kTileColumns);
    auto at = [&](Index panel, Index block) {
      return weights.data + panel * panel_bytes + block * kDepth * row_bytes;
    };
    for (Index first = begin; first < end; first += group) {
      Index last = std::min(first + group, end);
      for (Index block = 0; block < blocks; ++block) {
        for (Index panel = first; panel < last; ++panel) {
          auto next = panel + 1 < last     ? at(panel + 1, block)
                      : block + 1 < blocks ? at(first, block + 1)
                                           : at(last, 0);
          Ahead ahead{reinterpret_cast<const char*>(next),
                      reinterpret_cast<const char*>(next) + kDepth * row_bytes};
          Output c{sums + (panel - first) * height * kTileColumns, kTileColumns, block > 0};
          Index terms = std::min(kDepth, depth - block * kDepth);
          if (floats) {
            Matrix a{floats + (block * rows + top) * kStep, kStep, 1};
            Multiply<kTileColumns>(a, reinterpret_cast<const float*>(at(panel, block)), c, height,
                                   kTileColumns, terms, ahead);
            continue;
          }
          EachStrip(height, [&](Index row, auto strip) {
            Int8Tile<decltype(strip)::value>(codes + block * rows + top + row, at(panel, block),
                                             totals + (panel * blocks + block) * kTileColumns, c.From(row, 0),
                                             terms, ahead);
          });
        }
      }
      for (Index i = 0; i < height; ++i) {
        for (Index panel = first; panel < last; ++panel) {
          Output out = output.From(live[top + i], panel * kTileColumns);
          EachVector(std::min(kTileColumns, columns - panel * kTileColumns), [&](Lanes lanes) {
            Floats sum = Load(sums + ((panel - first) * height + i) * kTileColumns + lanes.at);
            out.Put(0, lanes, scales ? sum * Load(scales + panel * kTileColumns + lanes.at) : sum);
          });
        }
      }
    }
  });
}

}  // namespace meshlm

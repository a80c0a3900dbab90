// Products in bfloat16, where one instruction multiplies two terms and adds them to a float32 sum.
//
// Two terms that follow each other along the depth take the place of one float, so the tiles and their
// packing are those of float32, at half the depth.
#pragma once

#include "vectors.h"

// Intel's processors, which have AMX beside this instruction, are not known to gain from it.
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#define MESHLM_PAIRS 1
#include <immintrin.h>
#else
#define MESHLM_PAIRS 0
#endif

namespace meshlm {

#if MESHLM_PAIRS

inline Floats AddPairs(Floats sums, const float* pair, Floats pairs) {
  return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(_mm512_set1_epi32(Load<int32_t>(pair))),
                          reinterpret_cast<__m512bh>(pairs));
}

// The first `count` values, and zeros after them.
inline Floats LoadFirst(const float* from, Index count) {
  return _mm512_maskz_loadu_ps((1u << std::clamp<Index>(count, 0, kLanes)) - 1, from);
}

// Rounds terms that lie side by side. `to` is written in whole vectors.
inline void PairNeighbours(const float* from, Index terms, float* to) {
  for (Index k = 0; k < terms; k += 2 * kLanes) {
    Floats low = LoadFirst(from + k, terms - k), high = LoadFirst(from + k + kLanes, terms - k - kLanes);
    Store(to + k / 2, reinterpret_cast<Floats>(_mm512_cvtne2ps_pbh(high, low)));
  }
}

// Rounds a term of each of `count` sums from each of two rows. The second may be absent.
inline void PairRows(const float* first, const float* second, Index count, float* to) {
  const __m512i order = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7,
                                         22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  for (Index i = 0; i < count; i += kLanes) {
    Floats low = LoadFirst(first + i, count - i), high = second ? LoadFirst(second + i, count - i) : Floats{};
    __m512i halves = reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(high, low));
    Store(to + i, reinterpret_cast<Floats>(_mm512_permutexvar_epi16(order, halves)));
  }
}

#endif

// sums + a b, or with kPairs the sum of both products of each pair.
template <bool kPairs>
inline Floats MultiplyAdd(Floats sums, const float* a, Floats b) {
#if MESHLM_PAIRS
  if constexpr (kPairs) return AddPairs(sums, a, b);
#endif
  return sums + *a * b;
}

}  // namespace meshlm

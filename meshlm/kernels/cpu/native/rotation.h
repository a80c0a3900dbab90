// Rotary positions.
#pragma once

#include "call.h"

namespace meshlm {

// Operands: x [tokens, heads, size], and the cosine and sine [tokens, size / 2]. `sign` is -1 to turn back.
inline void Rotate(const Call& call) {
  constexpr Index kTokens = 64;
  auto input = call.Operand(0);
  const float *cosines = call.Operand(1).data, *sines = call.Operand(2).data;
  float *output = call.Result(0).data, sign = call.Option("sign");
  Index tokens = input.shape[0], heads = input.shape[1], half = input.shape[2] / 2;
  call.Parallel(CeilDiv(tokens, kTokens), 8 * tokens * heads * half, [&](Index task) {
    for (Index token = task * kTokens; token < std::min(tokens, (task + 1) * kTokens); ++token) {
      EachVector(half, [&](Lanes lanes) {
        Floats cosine = lanes.Read(cosines + token * half), sine = sign * lanes.Read(sines + token * half);
        for (Index head = 0, at = token * heads * 2 * half; head < heads; ++head, at += 2 * half) {
          Floats first = lanes.Read(input.data + at), second = lanes.Read(input.data + at + half);
          lanes.Write(output + at, first * cosine - second * sine);
          lanes.Write(output + at + half, second * cosine + first * sine);
        }
      });
    }
  });
}

}  // namespace meshlm

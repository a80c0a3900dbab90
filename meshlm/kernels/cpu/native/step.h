// Attention in a decoding step: a few queries a row, which read only the slots that their mask allows.
#pragma once

#include <vector>

#include "call.h"

namespace meshlm {

// Operands: query, key and value [batch, length, heads, size], the mask [batch, queries, keys], and an
// optional bias [batch, queries, heads, keys], whose first two sizes may be 1.
inline void AttentionStep(const Call& call) {
  auto query = call.Operand(0), key = call.Operand(1), value = call.Operand(2), bias = call.Operand(4);
  const bool* mask = call.Operand<bool>(3).data;
  float *output = call.Result(0).data, scale = call.Option("scale"), cap = call.Option("score_cap");
  Index batch = query.shape[0], queries = query.shape[1], heads = query.shape[2], size = query.shape[3];
  Index keys = key.shape[1], key_heads = key.shape[2], value_size = value.shape[3], group = heads / key_heads;
  Index work = 8 * batch * queries * heads * keys * (size + value_size);
  // A slot's heads lie together, so they are shared out only if there are too few rows for the threads.
  Index parts = std::min(key_heads, CeilDiv(call.Threads(work), batch));
  call.Parallel(batch * parts, work, [&](Index task) {
    Index row = task / parts, begin = key_heads * (task % parts) / parts,
          end = key_heads * (task % parts + 1) / parts;
    thread_local std::vector<Index> slots;
    thread_local Scratch<> scratch;
    for (Index i = row * queries; i < (row + 1) * queries; ++i) {
      slots.clear();
      for (Index slot = 0; slot < keys; ++slot) {
        if (mask[i * keys + slot]) slots.push_back(slot);
      }
      Index count = slots.size(), step = RoundUp(count, kLanes);
      float *weights = scratch.Get(heads * step), *attended = output + i * heads * value_size;
      // Calls function(n, head, that head's key or value) for each visible slot n.
      auto each_pair = [&](const Array<const float>& array, auto function) {
        for (Index n = 0, width = array.shape[3]; n < count; ++n) {
          const float* slot = array.data + (row * keys + slots[n]) * key_heads * width;
          const float* ahead =
              array.data + (row * keys + slots[std::min(n + 2, count - 1)]) * key_heads * width;
          for (Index k = begin, head = begin * group; k < end; ++k) {
            for (Index j = 0; j < width; j += 16) __builtin_prefetch(ahead + k * width + j, 0, 2);
            for (; head < (k + 1) * group; ++head) function(n, head, slot + k * width);
          }
        }
      };
      each_pair(key, [&](Index n, Index head, const float* x) {
        weights[head * step + n] = Dot(query.data + (i * heads + head) * size, x, size) * scale;
      });
      for (Index head = begin * group; head < end * group; ++head) {
        float* scores = weights + head * step;
        std::fill(scores + count, scores + step, 0.f);
        for (Index n = 0; cap && n < step; n += kLanes) Store(scores + n, Tanh(Load(scores + n) / cap) * cap);
        if (bias.data) {
          Index at = row % bias.shape[0] * bias.shape[1] + i % bias.shape[1];
          for (Index n = 0; n < count; ++n) scores[n] += bias.data[(at * heads + head) * keys + slots[n]];
        }
        std::fill(scores + count, scores + step, kHidden);
        Floats highest = Splat(kHidden), sum{};
        for (Index n = 0; n < step; n += kLanes) highest = Max(highest, Load(scores + n));
        float top = Largest(highest);
        for (Index n = 0; n < step; n += kLanes) {
          Store(scores + n, Exp(Load(scores + n) - top));
          sum += Load(scores + n);
        }
        float total = Sum(sum);
        for (Index n = 0; n < step; n += kLanes) Store(scores + n, Load(scores + n) / total);
        std::fill_n(attended + head * value_size, value_size, 0.f);
      }
      each_pair(value, [&](Index n, Index head, const float* x) {
        float *to = attended + head * value_size, weight = weights[head * step + n];
        EachVector(value_size,
                   [&](Lanes lanes) { lanes.Write(to, lanes.Read(to) + weight * lanes.Read(x)); });
      });
    }
  });
}

}  // namespace meshlm

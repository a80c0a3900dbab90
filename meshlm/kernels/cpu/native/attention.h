// Flash attention over whole rows (Dao et al. 2022), forward and backward.
//
// Scores are held as [key][query], for 64 of each. With queries along the lanes of a vector, the softmax
// needs no sum across lanes, and keys and values are read where they lie.
#pragma once

#include <cmath>

#include "call.h"
#include "tiles.h"

namespace meshlm {

constexpr Index kBlock = kPanel;

// Operands: query, key and value [batch, length, heads, size], the groups of the queries and of the keys, and
// the place of the first of each in its row. Then, optionally, the keys that are open, the dropout counters
// of queries [batch, length, heads] and keys [length], and the bias [heads, offsets] by query less key, with
// 64 spare entries after it.
struct Attention {
  explicit Attention(const Call& call)
      : query(call.Operand(0)),
        key(call.Operand(1)),
        value(call.Operand(2)),
        bias(call.Operand(9)),
        query_group(call.Operand<int32_t>(3).data),
        key_group(call.Operand<int32_t>(4).data),
        lead(call.Operand<int32_t>(5).data[0] - call.Operand<int32_t>(5).data[1]),
        is_open(call.Operand<bool>(6).data),
        query_counter(call.Operand<uint32_t>(7).data),
        key_counter(call.Operand<uint32_t>(8).data),
        causal(call.Option("causal")),
        window(call.Option("window")),
        scale(call.Option("scale")),
        cap(call.Option("score_cap")),
        kept_scale(1 / (1 - call.Option("dropout_rate"))),
        threshold(call.Option("dropout_rate") * 4294967296.0) {}

  Array<const float> query, key, value, bias;
  const int32_t *query_group, *key_group;
  Index lead;  // How many places the first query stands after the first key.
  const bool* is_open;
  const uint32_t *query_counter, *key_counter;
  bool causal;
  Index window;
  float scale, cap, kept_scale;
  uint32_t threshold;

  Index batch = query.shape[0], queries = query.shape[1], heads = query.shape[2], size = query.shape[3];
  Index keys = key.shape[1], key_heads = key.shape[2], value_size = value.shape[3];
  Index work = batch * heads * queries * keys * (size + value_size);
};

// Up to 64 queries of one head.
class QueryBlock {
 public:
  QueryBlock(const Attention& all, Index row, Index head, Index first)
      : count(std::min(kBlock, all.queries - first)),
        index((row * all.queries + first) * all.heads + head),
        all_(all),
        row_(row),
        head_(head),
        lead_(all.lead + first) {
    const int32_t* groups = all.query_group + row * all.queries + first;
    lowest_ = *std::min_element(groups, groups + count), highest_ = *std::max_element(groups, groups + count);
    for (Index i = 0; i < count; ++i) {
      group_[i] = groups[i], lane_[i] = i, exists_[i] = -1;
      if (all.query_counter) counter_[i] = all.query_counter[index + i * all.heads];
    }
  }

  const Index count, index;  // `index` is that of the first query in [batch, length, heads].

  // These queries' part of an array [batch, length, heads, size].
  Matrix Of(const float* array, Index size) const { return {array + index * size, all_.heads * size, 1}; }

  // The index of a key in [batch, length, key heads].
  Index KeyIndex(Index key) const {
    return (row_ * all_.keys + key) * all_.key_heads + head_ / (all_.heads / all_.key_heads);
  }
  Matrix Keys(const Array<const float>& array, Index first) const {
    return {array.data + KeyIndex(first) * array.shape[3], all_.key_heads * array.shape[3], 1};
  }

  // A head's rows are short and far apart, so the processor would not fetch them unasked.
  static void Fetch(Matrix rows, Index count, Index size) {
    for (Index i = 0; i < count; ++i) Prefetch(rows.From(i, 0).data, size);
  }

  // Calls function(first key, keys) for blocks that hold every key that one of these queries might see.
  template <class Function>
  void EachKeyBlock(Function function) const {
    for (Index first = 0; first < all_.keys; ++first) {
      if (!MightSee(first)) continue;
      Index last = std::min(first + kBlock, all_.keys) - 1;
      while (!MightSee(last)) --last;
      Fetch(Keys(all_.key, first), last - first + 1, all_.size);
      Fetch(Keys(all_.value, first), last - first + 1, all_.value_size);
      function(first, last - first + 1);
      first = last;
    }
  }

  Floats Capped(Floats product) const {
    return all_.cap ? Tanh(product * (all_.scale / all_.cap)) * all_.cap : product * all_.scale;
  }

  // The scores of a key, for the queries from `lane` on.
  Floats Masked(Floats capped, Index key, Index lane) const {
    Index token = row_ * all_.keys + key;
    Ints after = Load<Ints>(lane_ + lane) + static_cast<int32_t>(lead_ - key);
    Ints visible = Load<Ints>(exists_ + lane) & (Load<Ints>(group_ + lane) == all_.key_group[token]);
    if (all_.causal && !(all_.is_open && all_.is_open[token])) visible &= after >= 0;
    if (int32_t window = all_.window) visible &= (after < window) & (after > -window);
    if (all_.bias.data) capped += Load(all_.bias.data + BiasIndex(key, lane));
    return visible ? capped : Splat(kHidden);
  }

  Index BiasIndex(Index key, Index lane) const {
    return head_ * all_.bias.shape[1] + (all_.bias.shape[1] - kBlock) / 2 + lead_ + lane - key;
  }

  // What dropout multiplies a probability by. The hash is that of meshlm/kernels/dropout.py.
  Floats Kept(Index key, Index lane) const {
    if (!all_.query_counter) return Splat(1);
    Bits x = Load<Bits>(counter_ + lane) + all_.key_counter[key];
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return (x ^ x >> 16) >= all_.threshold ? Splat(all_.kept_scale) : Floats{};
  }

 private:
  bool MightSee(Index key) const {
    Index token = row_ * all_.keys + key, least = lead_ - key, most = least + count - 1;
    if (all_.key_group[token] < lowest_ || all_.key_group[token] > highest_) return false;
    if (all_.causal && most < 0 && !(all_.is_open && all_.is_open[token])) return false;
    return !all_.window || (least < all_.window && most > -all_.window);
  }

  const Attention all_;
  const Index row_, head_, lead_;
  int32_t lowest_, highest_, group_[kBlock] = {}, lane_[kBlock] = {}, exists_[kBlock] = {};
  uint32_t counter_[kBlock] = {};
};

// Results: the output, and the log of each query's softmax denominator [batch, length, heads].
inline void AttentionForward(const Call& call) {
  const Attention all(call);
  float *output = call.Result(0).data, *log_totals = call.Result(1).data;
  Index parts = CeilDiv(all.queries, 4 * kBlock);
  call.Parallel(all.batch * all.heads * parts, all.work, [&](Index task) {
    thread_local Scratch<> scratch;
    float* scores = scratch.Get((kBlock + all.size + all.value_size) * kBlock);
    float *query = scores + kBlock * kBlock, *attended = query + all.size * kBlock;
    for (Index first = task % parts * kBlock; first < all.queries; first += parts * kBlock) {
      const QueryBlock block(all, task / parts / all.heads, task / parts % all.heads, first);
      Index lanes = RoundUp(block.count, kLanes);
      block.Fetch(block.Of(all.query.data, all.size), block.count, all.size);
      block.Fetch(block.Of(output, all.value_size), block.count, all.value_size);
      Pack(block.Of(all.query.data, all.size).Transposed(), query, all.size, block.count);
      std::fill_n(attended, all.value_size * kBlock, 0.f);
      // Starting well above kHidden, the maximum gives masked pairs no weight even before a visible one is
      // met.
      float top[kBlock], total[kBlock] = {};
      std::fill_n(top, kBlock, kHidden / 2);
      block.EachKeyBlock([&](Index key, Index keys) {
        Multiply(block.Keys(all.key, key), query, {scores, kBlock}, keys, lanes, all.size);
        for (Index lane = 0; lane < lanes; lane += kLanes) {
          Floats highest = Load(top + lane), sum{};
          for (Index j = 0; j < keys; ++j) {
            Floats score = block.Masked(block.Capped(Load(scores + j * kBlock + lane)), key + j, lane);
            Store(scores + j * kBlock + lane, score);
            highest = Max(highest, score);
          }
          for (Index j = 0; j < keys; ++j) {
            Floats weight = Exp(Load(scores + j * kBlock + lane) - highest);
            sum += weight;
            Store(scores + j * kBlock + lane, weight * block.Kept(key + j, lane));
          }
          Floats fade = Exp(Load(top + lane) - highest);
          Store(top + lane, highest);
          Store(total + lane, Load(total + lane) * fade + sum);
          for (float* x = attended + lane; x < attended + all.value_size * kBlock; x += kBlock)
            Store(x, Load(x) * fade);
        }
        Multiply(block.Keys(all.value, key).Transposed(), scores, {attended, kBlock, true}, all.value_size,
                 lanes, keys);
      });
      for (Index i = 0; i < lanes; ++i) total[i] = total[i] == 0 ? 1 : total[i];
      for (Index i = 0; i < block.count; ++i)
        log_totals[block.index + i * all.heads] = top[i] + std::log(total[i]);
      for (Index lane = 0; lane < lanes; lane += kLanes) {
        Floats share = 1.f / Load(total + lane);
        for (float* x = attended + lane; x < attended + all.value_size * kBlock; x += kBlock)
          Store(x, Load(x) * share);
      }
      Transpose(attended, kBlock, output + block.index * all.value_size, all.heads * all.value_size,
                all.value_size, block.count);
    }
  });
}

// Further operands: the forward pass's two results, and the output's cotangent.
// Results: the gradients of the query, the key and the value, and each row's of the bias.
inline void AttentionBackward(const Call& call) {
  const Attention all(call);
  const float *output = call.Operand(10).data, *log_totals = call.Operand(11).data,
              *cotangent = call.Operand(12).data;
  float *of_query = call.Result(0).data, *of_key = call.Result(1).data, *of_value = call.Result(2).data,
        *of_bias = call.Result(3).data;
  Index size = all.size, value_size = all.value_size, group = all.heads / all.key_heads,
        offsets = of_bias ? all.bias.shape[1] : 0;
  // A task owns a head of keys and values, so that their gradients are added up in one order.
  call.Parallel(all.batch * all.key_heads, 2 * all.work, [&](Index task) {
    Index row = task / all.key_heads, key_head = task % all.key_heads;
    thread_local Scratch<> scratch;
    float* weights = scratch.Get(
        (2 * kBlock + 2 * size + value_size + RoundUp(size, kPanel) + RoundUp(value_size, kPanel)) * kBlock);
    float *of_scores = weights + kBlock * kBlock, *query_t = of_scores + kBlock * kBlock,
          *of_query_t = query_t + size * kBlock;
    float *cotangent_t = of_query_t + size * kBlock, *query = cotangent_t + value_size * kBlock,
          *given = query + RoundUp(size, kPanel) * kBlock;
    for (Index key = 0; key < all.keys; ++key) {
      Index index = (row * all.keys + key) * all.key_heads + key_head;
      std::fill_n(of_key + index * size, size, 0.f);
      std::fill_n(of_value + index * value_size, value_size, 0.f);
    }
    float* of_row_bias = of_bias + row * all.heads * offsets;
    std::fill_n(of_row_bias + key_head * group * offsets, group * offsets, 0.f);

    for (Index head = key_head * group; head < (key_head + 1) * group; ++head) {
      for (Index first = 0; first < all.queries; first += kBlock) {
        const QueryBlock block(all, row, head, first);
        Index count = block.count, lanes = RoundUp(count, kLanes);
        block.Fetch(block.Of(all.query.data, size), count, size);
        for (auto array : {cotangent, output}) block.Fetch(block.Of(array, value_size), count, value_size);
        Pack(block.Of(all.query.data, size), query, count, size);
        Pack(block.Of(all.query.data, size).Transposed(), query_t, size, count);
        Pack(block.Of(cotangent, value_size), given, count, value_size);
        Pack(block.Of(cotangent, value_size).Transposed(), cotangent_t, value_size, count);
        std::fill_n(of_query_t, size * kBlock, 0.f);
        // `correction` is what the softmax's denominator passes back to each of a query's probabilities.
        float log_total[kBlock] = {}, correction[kBlock] = {};
        for (Index i = 0, index = block.index; i < count; ++i, index += all.heads) {
          log_total[i] = log_totals[index];
          correction[i] = Dot(cotangent + index * value_size, output + index * value_size, value_size);
        }
        block.EachKeyBlock([&](Index key, Index keys) {
          Multiply(block.Keys(all.key, key), query_t, {weights, kBlock}, keys, lanes, size);
          Multiply(block.Keys(all.value, key), cotangent_t, {of_scores, kBlock}, keys, lanes, value_size);
          for (Index lane = 0; lane < lanes; lane += kLanes) {
            for (Index j = 0, at = lane; j < keys; ++j, at += kBlock) {
              Floats capped = block.Capped(Load(weights + at)), kept = block.Kept(key + j, lane);
              Floats probability = Exp(block.Masked(capped, key + j, lane) - Load(log_total + lane));
              Floats gradient = probability * (Load(of_scores + at) * kept - Load(correction + lane));
              if (of_bias) {
                float* to = of_row_bias + block.BiasIndex(key + j, lane);
                Store(to, Load(to) + gradient);
              }
              if (all.cap) gradient *= 1.f - capped * capped * (1 / (all.cap * all.cap));
              Store(weights + at, probability * kept);
              Store(of_scores + at, gradient * all.scale);
            }
          }
          Index index = block.KeyIndex(key);
          Multiply({weights, kBlock, 1}, given,
                   {of_value + index * value_size, all.key_heads * value_size, true}, keys, value_size,
                   count);
          Multiply({of_scores, kBlock, 1}, query, {of_key + index * size, all.key_heads * size, true}, keys,
                   size, count);
          Multiply(block.Keys(all.key, key).Transposed(), of_scores, {of_query_t, kBlock, true}, size, lanes,
                   keys);
        });
        Transpose(of_query_t, kBlock, of_query + block.index * size, all.heads * size, size, count);
      }
    }
  });
}

}  // namespace meshlm

// Layer norm, and without centring the RMS norm, over the last axis.
#pragma once

#include <cmath>

#include "call.h"

namespace meshlm {

constexpr Index kNormRows = 64;

// The mean of a row, and 1 over its deviation.
inline std::pair<float, float> Statistics(const float* x, Index width, bool centred, float epsilon) {
  Floats sum{}, squares{};
  if (centred) EachVector(width, [&](Lanes lanes) { sum += lanes.Read(x); });
  float mean = Sum(sum) / width;
  EachVector(width, [&](Lanes lanes) {
    __builtin_prefetch(x + 2 * width + lanes.at);
    Floats deviation = lanes.Read(x, mean) - mean;
    squares += deviation * deviation;
  });
  return {mean, 1 / std::sqrt(Sum(squares) / width + epsilon)};
}

// Operands: x [rows, width], the scale, and an optional bias.
inline void NormForward(const Call& call) {
  auto input = call.Operand(0);
  const float *scale = call.Operand(1).data, *bias = call.Operand(2).data;
  float *output = call.Result(0).data, epsilon = call.Option("epsilon");
  bool centred = call.Option("centred");
  Index rows = input.shape[0], width = input.shape[1];
  call.Parallel(CeilDiv(rows, kNormRows), 8 * rows * width, [&](Index task) {
    for (Index row = task * kNormRows; row < std::min(rows, (task + 1) * kNormRows); ++row) {
      const float* x = input.data + row * width;
      float mean, factor;
      std::tie(mean, factor) = Statistics(x, width, centred, epsilon);
      EachVector(width, [&](Lanes lanes) {
        Floats y = (lanes.Read(x) - mean) * factor * lanes.Read(scale);
        lanes.Write(output + row * width, bias ? y + lanes.Read(bias) : y);
      });
    }
  });
}

// Operands: x, the scale and the cotangent.
// Results: the gradient of x, and [blocks of 64 rows, 2, width], each block's of the scale and the bias.
inline void NormBackward(const Call& call) {
  auto input = call.Operand(0);
  const float *scale = call.Operand(1).data, *cotangent = call.Operand(2).data;
  float *of_input = call.Result(0).data, *of_weights = call.Result(1).data, epsilon = call.Option("epsilon");
  bool centred = call.Option("centred");
  Index rows = input.shape[0], width = input.shape[1];
  call.Parallel(CeilDiv(rows, kNormRows), 16 * rows * width, [&](Index task) {
    float *of_scale = of_weights + 2 * task * width, *of_bias = of_scale + width;
    std::fill_n(of_scale, 2 * width, 0.f);
    for (Index row = task * kNormRows; row < std::min(rows, (task + 1) * kNormRows); ++row) {
      const float *x = input.data + row * width, *given = cotangent + row * width;
      float mean, factor;
      std::tie(mean, factor) = Statistics(x, width, centred, epsilon);
      Floats sum{}, along{};
      EachVector(width, [&](Lanes lanes) {
        __builtin_prefetch(given + 2 * width + lanes.at);
        Floats normal = (lanes.Read(x) - mean) * factor, g = lanes.Read(given);
        lanes.Write(of_scale, lanes.Read(of_scale) + g * normal);
        lanes.Write(of_bias, lanes.Read(of_bias) + g);
        g *= lanes.Read(scale);
        sum += g, along += g * normal;
      });
      float shift = centred ? Sum(sum) / width : 0, stretch = Sum(along) / width;
      EachVector(width, [&](Lanes lanes) {
        Floats normal = (lanes.Read(x) - mean) * factor;
        lanes.Write(of_input + row * width,
                    (lanes.Read(given) * lanes.Read(scale) - shift - normal * stretch) * factor);
      });
    }
  });
}

}  // namespace meshlm

// A short causal convolution, with a filter for each channel.
#pragma once

#include "call.h"

namespace meshlm {

// Operands: x [rows, length, channels], taps [size, channels], and starts [rows, length].
inline void ConvolutionForward(const Call& call) {
  auto input = call.Operand(0), taps = call.Operand(1);
  const bool* starts = call.Operand<bool>(2).data;
  float* output = call.Result(0).data;
  Index rows = input.shape[0], length = input.shape[1], width = input.shape[2], size = taps.shape[0];
  call.Parallel(rows, 4 * size * rows * length * width, [&](Index row) {
    for (Index token = row * length, reach = 0; token < (row + 1) * length; ++token) {
      reach = starts[token] ? 1 : std::min(reach + 1, size);
      EachVector(width, [&](Lanes lanes) {
        Floats sum{};
        for (Index k = 0; k < reach; ++k) {
          sum += lanes.Read(input.data + (token - k) * width) * lanes.Read(taps.data + k * width);
        }
        lanes.Write(output + token * width, sum);
      });
    }
  });
}

// Operands: those, and the cotangent. Results: the gradient of x, and each row's of the taps.
inline void ConvolutionBackward(const Call& call) {
  auto input = call.Operand(0), taps = call.Operand(1);
  const bool* starts = call.Operand<bool>(2).data;
  const float* cotangent = call.Operand(3).data;
  float *of_input = call.Result(0).data, *parts = call.Result(1).data;
  Index rows = input.shape[0], length = input.shape[1], width = input.shape[2], size = taps.shape[0];
  call.Parallel(rows, 8 * size * rows * length * width, [&](Index row) {
    float* of_taps = parts + row * size * width;
    std::fill_n(of_taps, size * width, 0.f);
    // From the end, where `reach` counts the tokens that read this one.
    for (Index token = (row + 1) * length - 1, reach = 1; token >= row * length; --token) {
      EachVector(width, [&](Lanes lanes) {
        Floats sum{}, x = lanes.Read(input.data + token * width);
        for (Index k = 0; k < reach; ++k) {
          Floats given = lanes.Read(cotangent + (token + k) * width);
          sum += given * lanes.Read(taps.data + k * width);
          lanes.Write(of_taps + k * width, lanes.Read(of_taps + k * width) + given * x);
        }
        lanes.Write(of_input + token * width, sum);
      });
      reach = starts[token] ? 1 : std::min(reach + 1, size);
    }
  });
}

}  // namespace meshlm

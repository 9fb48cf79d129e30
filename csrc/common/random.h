// Counter-based random numbers (SplitMix64). PyTorch's generator supplies the seed, and each draw is a
// function of the seed and its position, so results do not depend on the number of threads.
#pragma once

#include "common/scalar.h"

namespace torch_ops {

HOST_DEVICE uint64_t random_bits(uint64_t seed, uint64_t position) {
  uint64_t bits = seed + position * 0x9E3779B97F4A7C15u;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
  return bits ^ bits >> 31;
}

// Uniform on [0, 1), in steps of 2^-53.
HOST_DEVICE double random_uniform(uint64_t seed, uint64_t position) {
  return double(int64_t(random_bits(seed, position) >> 11)) * 0x1p-53;
}

}  // namespace torch_ops

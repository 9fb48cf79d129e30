// What sorting a gradient's terms leaves on the device for summing them.
//
// One row may have a term for every example, so threads take equal chunks of the sorted terms, not rows.
#pragma once

#include "common/rows.h"
#include "cuda/launch.cuh"

namespace torch_ops {

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;

// The parts of SortedTerms::workspace, each aligned to 16 bytes.
struct Workspace {
  int64_t tiles;  // the blocks that sort
  int64_t chunk_size, chunks;

  int64_t* touched;
  int64_t* count;               // of the terms that have a row
  uint64_t *keys, *spare_keys;  // (terms,)
  unsigned* digit_counts;       // (tiles, kDigits)
  // The rows that begin before a chunk: in earlier blocks of kBlock chunks, and in its own block.
  unsigned *block_rows, *chunk_rows;
  void* partial_sums;  // (chunks, 2, features + padding), where a row crosses the border of a chunk
  int64_t words = 0;   // before `partial_sums`

  Workspace(const GradientTerms& terms, int64_t* start) {
    constexpr int64_t kThreadsToFill = 1 << 15, kTermsPerTile = 4 * kBlock, kMostTiles = 256;
    const int64_t total = terms.count();
    if (total > UINT32_MAX) raise_value_error("a batch must have fewer than 2**32 ids");
    tiles = std::clamp<int64_t>(ceil_div(total, kTermsPerTile), 1, kMostTiles);
    chunk_size = 8;
    while (chunk_size < 64 && total / (2 * chunk_size) * (terms.features / 4 + 1) >= kThreadsToFill)
      chunk_size *= 2;
    chunks = ceil_div(total, chunk_size);

    const auto take = [&](int64_t bytes) {
      void* const part = start ? start + words : nullptr;
      words += 2 * ceil_div(bytes, 16);
      return part;
    };
    touched = static_cast<int64_t*>(take(8));
    count = static_cast<int64_t*>(take(8));
    keys = static_cast<uint64_t*>(take(8 * total));
    spare_keys = static_cast<uint64_t*>(take(8 * total));
    digit_counts = static_cast<unsigned*>(take(4 * tiles * kDigits));
    block_rows = static_cast<unsigned*>(take(4 * ceil_div(chunks, kBlock)));
    chunk_rows = static_cast<unsigned*>(take(4 * chunks));
    partial_sums = take(0);
  }

  __device__ int64_t rows_before(int64_t chunk) const {
    return block_rows[chunk / kBlock] + chunk_rows[chunk];
  }
};

}  // namespace torch_ops

#include "common/kept_negatives.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

constexpr int kExamplesPerThread = 16;

// A thread per negative and run of examples. Those of one sequence share the search through `exclude`.
__global__ void kept_negatives_kernel(DropRules rules, uint8_t* kept) {
  const int64_t count = rules.negatives.width, k = global_thread() % count;
  const int64_t first = global_thread() / count * kExamplesPerThread;
  const int64_t* exclude = nullptr;
  int64_t id = -1;
  bool is_excluded = false;
  for (int64_t n = first; n < first + kExamplesPerThread && n < rules.examples; ++n) {
    if (rules.negatives.row<int64_t>(n)[k] != id || rules.exclude.row<int64_t>(n) != exclude) {
      id = rules.negatives.row<int64_t>(n)[k];
      exclude = rules.exclude.row<int64_t>(n);
      is_excluded = false;
      for (int64_t e = 0; e < rules.exclude.width; ++e) {
        is_excluded |= rules.is_class(exclude[e]) && exclude[e] == id;
      }
    }
    bool is_hit = false;
    for (int64_t t = 0; t < rules.targets && id != rules.ignore_index; ++t) {
      is_hit |= rules.target_ids[n * rules.targets + t] == id;
    }
    const uint8_t* mask = rules.mask.row<uint8_t>(n);
    kept[n * count + k] = (!mask || mask[k]) && !(is_hit ? rules.removes_hits : is_excluded);
  }
}

}  // namespace

void kept_negatives(DropRules rules, uint8_t* kept) {
  const int64_t threads = ceil_div(rules.examples, kExamplesPerThread) * rules.negatives.width;
  launch(kept_negatives_kernel, thread_each(threads), rules, kept);
}

}  // namespace torch_ops

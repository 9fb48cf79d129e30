// Draws from a sampler's table. torch_ops/sampling/tables.py builds the tables and describes their layout.
#pragma once

#include <cmath>

#include "common/random.h"
#include "common/runtime.h"

namespace torch_ops {

enum class Distribution { uniform, log_uniform, unigram };

constexpr int kClassesPerBlock = 64;

struct SamplerTable {
  Distribution distribution;
  int64_t classes, rows;
  const int64_t* table;  // (rows, 2)

  // What all calls with one table share, worked out once per thread.
  struct Scales {
    double span, log_total;
  };
  HOST_DEVICE Scales scales() const {
    if (distribution == Distribution::unigram) return {double(classes), 0};
    return {distribution == Distribution::uniform ? classes : std::log1p(double(classes)),
            std::log(real_at(rows - 1))};
  }

  // A draw has two steps: it proposes a class without reading the table, and then keeps or replaces that.
  HOST_DEVICE int64_t propose(Scales scales, uint64_t seed, int64_t position) const {
    const double point = random_uniform(seed, 2 * position) * scales.span;
    const int64_t whole = int64_t(distribution == Distribution::log_uniform ? std::exp(point) - 1 : point);
    return whole < classes ? whole : classes - 1;
  }

  HOST_DEVICE int64_t settle(int64_t id, uint64_t seed, int64_t position) const {
    if (distribution != Distribution::unigram) {
      return is_allowed(id) ? id : draw_allowed(random_uniform(seed, 2 * position + 1));
    }
    const int64_t entry = table[2 * id], alias = entry & 0xFFFFFFFF;
    check_value(alias < classes, "the sampler's table is damaged");
    const int64_t keeps = int64_t(random_bits(seed, 2 * position + 1) >> 33) < entry >> 32;
    return alias + keeps * (id - alias);  // A branch on a random bit would be mispredicted.
  }

  HOST_DEVICE double log_prob(Scales scales, int64_t id) const {
    if (distribution == Distribution::unigram) return real_at(id);
    if (!is_allowed(id)) return -INFINITY;
    return (distribution == Distribution::uniform ? 0 : std::log(weight(id))) - scales.log_total;
  }

 private:
  HOST_DEVICE double real_at(int64_t row) const {
    double value;
    memcpy(&value, table + 2 * row + 1, sizeof(value));
    return value;
  }
  HOST_DEVICE bool is_allowed(int64_t id) const {
    return table[2 * (id / kClassesPerBlock)] >> id % kClassesPerBlock & 1;
  }
  HOST_DEVICE double weight(int64_t id) const {
    return distribution == Distribution::uniform ? 1 : std::log1p(1 / (id + 1.0));
  }

  // An exact draw among the allowed classes, in bounded time however few they are.
  HOST_DEVICE int64_t draw_allowed(double uniform) const {
    const double point = uniform * real_at(rows - 1);
    int64_t block = 0;
    for (int64_t last = rows - 1; block < last;) {
      const int64_t middle = (block + last) / 2;
      if (real_at(middle) > point) {
        last = middle;
      } else {
        block = middle + 1;
      }
    }
    double reached = block ? real_at(block - 1) : 0;
    int64_t chosen = -1;
    for (int64_t id = block * kClassesPerBlock; id < (block + 1) * kClassesPerBlock && id < classes; ++id) {
      if (!is_allowed(id) || reached > point) continue;
      chosen = id;
      reached += weight(id);
    }
    check_value(chosen >= 0, "the sampler's table is damaged");
    return chosen;
  }
};

struct DrawRequest {
  const int64_t* seed;  // one value on the device
  int64_t count;
  int64_t* ids;
  float* log_counts;  // log q + offset, or null
  double offset;
};

struct LogProbRequest {
  const int64_t* ids;
  float* results;  // log q + offset
  int64_t count;
  double offset;
  bool are_targets;  // Then `ignore_index` gives 0.
  int64_t ignore_index;
  bool must_be_drawable;

  HOST_DEVICE void answer(const SamplerTable& sampler, SamplerTable::Scales scales, int64_t i) const {
    if (are_targets && ids[i] == ignore_index) {
      results[i] = 0;
      return;
    }
    check_id(are_targets ? "target" : "ids", ids[i], sampler.classes);
    const double log_prob = sampler.log_prob(scales, ids[i]);
    if (must_be_drawable && log_prob == -INFINITY) refuse_target(ids[i]);
    results[i] = float(log_prob + offset);
  }

  HOST_DEVICE static void refuse_target([[maybe_unused]] int64_t id) {
#ifdef __CUDA_ARCH__
    assert(!"torch_ops: a target is a class that the sampler never draws; add 1 to the counts, or ignore it");
#else
    raise_never_drawn(id);
#endif
  }
  [[noreturn]] static void raise_never_drawn(int64_t id);
};

void draw_classes(SamplerTable sampler, DrawRequest request);
void class_log_probs(SamplerTable sampler, LogProbRequest request);

}  // namespace torch_ops

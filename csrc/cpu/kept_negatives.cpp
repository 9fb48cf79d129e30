#include "common/kept_negatives.h"

#include <bit>
#include <utility>
#include <vector>

#include "cpu/parallel.h"

namespace torch_ops {
namespace {

// Where an id stands in one list of negatives: a hash table whose buckets are chains of positions.
class IdPositions {
 public:
  // Without `is_hashed` a search reads the whole list, which is faster if there will be few.
  IdPositions(int64_t count, bool is_hashed)
      : count_(count), bits_(is_hashed ? std::bit_width(uint64_t(2 * count)) : 0), next_(count) {}

  void index(const int64_t* ids) {
    ids_ = ids;
    if (!bits_) return;
    first_.assign(size_t(1) << bits_, -1);
    for (int64_t k = 0; k < count_; ++k) next_[k] = std::exchange(first_[bucket(ids[k])], k);
  }

  // Stops once body(position) gives false.
  template <class Body>
  void for_each(int64_t id, Body body) const {
    for (int64_t k = bits_ ? first_[bucket(id)] : count_ - 1; k >= 0; k = bits_ ? next_[k] : k - 1) {
      if (ids_[k] == id && !body(k)) return;
    }
  }

 private:
  uint64_t bucket(int64_t id) const { return uint64_t(id) * 0x9E3779B97F4A7C15 >> (64 - bits_); }

  const int64_t count_;
  const int bits_;
  const int64_t* ids_ = nullptr;
  std::vector<int64_t> next_, first_;
};

void keep_for_examples(const DropRules& rules, uint8_t* kept, int64_t begin, int64_t end) {
  const int64_t count = rules.negatives.width;
  const bool are_shared = rules.negatives.strides[0] == 0;
  IdPositions positions(count, (rules.targets + rules.exclude.width) * (are_shared ? end - begin : 1) > 4);
  std::vector<int64_t> excluded;                  // positions; the examples of a sequence often share them
  std::vector<int64_t> last_excluded(count, -1);  // for each position, by which example
  const int64_t *negatives = nullptr, *exclude = nullptr;
  for (int64_t n = begin; n < end; ++n) {
    const bool has_new_negatives = rules.negatives.row<int64_t>(n) != negatives;
    if (has_new_negatives) {
      negatives = rules.negatives.row<int64_t>(n);
      positions.index(negatives);
    }
    if (has_new_negatives || rules.exclude.row<int64_t>(n) != exclude) {
      exclude = rules.exclude.row<int64_t>(n);
      excluded.clear();
      for (int64_t e = 0; e < rules.exclude.width; ++e) {
        if (!rules.is_class(exclude[e])) continue;
        positions.for_each(exclude[e], [&](int64_t k) {
          if (std::exchange(last_excluded[k], n) == n) return false;  // The id is listed again.
          excluded.push_back(k);
          return true;
        });
      }
    }

    const uint8_t* mask = rules.mask.row<uint8_t>(n);
    uint8_t* row = kept + n * count;
    if (mask) {
      std::copy_n(mask, count, row);
    } else {
      std::fill_n(row, count, 1);
    }
    for (const int64_t k : excluded) row[k] = 0;
    for (int64_t t = 0; t < rules.targets; ++t) {
      const int64_t id = rules.target_ids[n * rules.targets + t];
      if (id == rules.ignore_index) continue;
      positions.for_each(id, [&](int64_t k) {
        row[k] = !rules.removes_hits && (!mask || mask[k]);
        return true;
      });
    }
  }
}

}  // namespace

void kept_negatives(DropRules rules, uint8_t* kept) {
  const int64_t cost = rules.negatives.width / 4 + rules.exclude.width + 16 * rules.targets;
  parallel_for(rules.examples, grain_for(cost),
               [&](int64_t begin, int64_t end) { keep_for_examples(rules, kept, begin, end); });
}

}  // namespace torch_ops

// A table's gradient: sort the terms by row, then sum each row's in order. No atomics, so it repeats exactly.
#include "cpu/rows.h"

#include <bit>

namespace torch_ops {
namespace {

int bits_for(int64_t count) { return std::bit_width(uint64_t(std::max<int64_t>(count, 1) - 1)); }

// A stable radix sort on `bits` bits from `low_bit` up.
void radix_sort(std::vector<uint64_t>& keys, int low_bit, int bits) {
  const int widest_digit = std::clamp(bits_for(keys.size()) - 1, 4, 11);
  const int passes = ceil_div(bits, widest_digit);
  if (passes == 0) return;
  const int digit_bits = ceil_div(bits, passes);
  const uint64_t mask = (1 << digit_bits) - 1;
  std::vector<uint64_t> sorted(keys.size());
  std::vector<int64_t> positions(mask + 1);
  for (int shift = low_bit; shift < low_bit + bits; shift += digit_bits) {
    std::fill(positions.begin(), positions.end(), 0);
    for (const uint64_t key : keys) ++positions[key >> shift & mask];
    int64_t total = 0;
    for (int64_t& position : positions) total += std::exchange(position, total);
    for (const uint64_t key : keys) sorted[positions[key >> shift & mask]++] = key;
    keys.swap(sorted);
  }
}

}  // namespace

SortedTerms sort_terms(const GradientTerms& terms, int64_t table_rows) {
  const auto [ids, examples, width] = terms.rows;
  const int column_bits = bits_for(width), term_bits = column_bits + bits_for(examples + terms.whole_count);
  check_value(term_bits + bits_for(table_rows) < 64, "the batch is too large for a table of so many rows");

  std::vector<uint64_t> keys(examples * width + terms.whole_count);
  int64_t count = 0;
  const auto add = [&](int64_t id, uint64_t term) SIMD_LAMBDA {
    if (uint64_t(id) + 1 > uint64_t(table_rows)) raise_index_error("ids", id, table_rows);
    keys[count] = uint64_t(id) << term_bits | term;
    count += id >= 0;
  };
  for (int64_t n = 0; n < examples; ++n) {
    for (int64_t j = 0; j < width; ++j) add(ids[n * width + j], n << column_bits | j);
  }
  for (int64_t k = 0; k < terms.whole_count; ++k) add(terms.whole_ids[k], (examples + k) << column_bits);
  keys.resize(count);
  radix_sort(keys, term_bits, bits_for(table_rows));

  std::vector<int64_t> starts(std::min(count, table_rows) + 1);
  int64_t touched = count > 0;
  for (int64_t i = 1; i < count; ++i) {
    starts[touched] = i;
    touched += (keys[i] ^ keys[i - 1]) >> term_bits != 0;
  }
  starts[touched] = count;
  starts.resize(touched + 1);
  return {std::move(keys), std::move(starts), column_bits, term_bits};
}

void sum_terms(const GradientTerms& terms, const SortedTerms& sorted, GradientRows result) {
  const auto& starts = sorted.starts;
  const int64_t touched = starts.size() - 1, features = terms.features;
  const auto row_of = [&](int64_t slot) { return int64_t(sorted.keys[starts[slot]] >> sorted.term_bits); };

  // Threads get equal work, not equal numbers of rows: a tree's root has a term for every example.
  // Writing a row costs about as much as adding four, and zeroing one as much as adding two.
  const auto work_before = [&](int64_t slot) {
    const int64_t zeroed = result.ids || slot == 0 ? 0 : row_of(slot - 1);
    return starts[slot] + 4 * slot + 2 * zeroed;
  };
  const auto slot_at = [&](int64_t work) {
    int64_t low = 0, high = touched;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      work_before(middle) < work ? low = middle + 1 : high = middle;
    }
    return low;
  };
  const int64_t work = work_before(touched) + 1;

  dispatch(result.dtype, [&]<class T> {
    using A = Acc<T>;
    T *const weight = static_cast<T*>(result.weight), *const bias = static_cast<T*>(result.bias);
    const auto zero_rows = [&](int64_t from, int64_t to) {
      if (to <= from) return;
      if (features)
        std::memset(static_cast<void*>(weight + from * features), 0, (to - from) * features * sizeof(T));
      if (bias) std::memset(static_cast<void*>(bias + from), 0, (to - from) * sizeof(T));
    };
    parallel_for(work, grain_for(features + 16), [&](int64_t begin, int64_t end) {
      std::vector<const A*> sources;
      std::vector<A> weights;
      for (int64_t slot = slot_at(begin), last = slot_at(end); slot < last; ++slot) {
        const int64_t count = starts[slot + 1] - starts[slot], row = row_of(slot);
        if (count > int64_t(sources.size())) sources.resize(count), weights.resize(count);
        A bias_sum = 0;
        for (int64_t i = 0; i < count; ++i) {
          const uint64_t name = sorted.keys[starts[slot] + i] & ((uint64_t(1) << sorted.term_bits) - 1);
          const auto term =
              terms.term<A>(name >> sorted.column_bits, name & ((uint64_t(1) << sorted.column_bits) - 1));
          sources[i] = term.source, weights[i] = term.weight, bias_sum += term.bias;
        }
        if (result.ids) {
          result.ids[slot] = row;
        } else {
          zero_rows(slot ? row_of(slot - 1) + 1 : 0, row);
        }
        const int64_t at = result.ids ? slot : row;
        combine_rows(sources.data(), weights.data(), count, features, weight + at * features);
        if (bias) bias[at] = T(bias_sum);
      }
    });
    if (result.ids) return;
    const int64_t first = touched ? row_of(touched - 1) + 1 : 0;
    parallel_for(result.table_rows - first, grain_for(features / 4),
                 [&](int64_t begin, int64_t end) { zero_rows(first + begin, first + end); });
  });
}

}  // namespace torch_ops

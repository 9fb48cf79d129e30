// A table's gradient: sort the terms by row, then sum each row's in order. No atomics, so it repeats exactly.
#include "cpu/rows.h"

#include <bit>

#include "common/random.h"

namespace torch_ops {
namespace {

int bits_for(int64_t count) { return std::bit_width(uint64_t(std::max<int64_t>(count, 1) - 1)); }

// A stable radix sort of `keys` into `sorted`, on `bits` bits from `low_bit` up. It overwrites `keys`.
void radix_sort(uint64_t* keys, uint64_t* sorted, int64_t count, int low_bit, int bits) {
  const int passes = ceil_div(bits, std::clamp(bits_for(count) - 1, 4, 11));
  const int digit_bits = ceil_div(bits, std::max(passes, 1));
  const uint64_t mask = (1 << digit_bits) - 1;
  std::vector<int64_t> positions(mask + 1);
  uint64_t *from = keys, *to = sorted;
  for (int shift = low_bit; shift < low_bit + bits; shift += digit_bits, std::swap(from, to)) {
    std::fill(positions.begin(), positions.end(), 0);
    for (int64_t i = 0; i < count; ++i) ++positions[from[i] >> shift & mask];
    int64_t total = 0;
    for (int64_t& position : positions) total += std::exchange(position, total);
    for (int64_t i = 0; i < count; ++i) to[positions[from[i] >> shift & mask]++] = from[i];
  }
  if (from != sorted) std::copy_n(from, count, sorted);
}

// Rows at which to cut the table into parts that have about equally many terms, judged by a sample.
std::vector<int64_t> part_bounds(RowIds rows, int64_t table_rows) {
  // Every part reads all the ids, so more than a few gain nothing.
  const int64_t count = rows.examples * rows.width,
                parts = std::min({count / 4096, thread_count(), int64_t(8)});
  std::vector<int64_t> sample, bounds{0};
  for (int64_t i = 0; parts > 1 && i < 64 * parts; ++i) {
    const int64_t id = rows.ids[random_bits(0, i + 1) % count];
    if (id >= 0 && id < table_rows) sample.push_back(id);
  }
  std::sort(sample.begin(), sample.end());
  for (int64_t part = 1; part < parts && !sample.empty(); ++part)
    bounds.push_back(sample[sample.size() * part / parts]);
  bounds.push_back(table_rows);
  return bounds;
}

// Sorts the terms of rows [low, high) into their place in `sorted.keys`. Returns where each touched row
// begins, and then where the last one ends.
std::vector<int64_t> sort_part(const GradientTerms& terms, int64_t table_rows, int64_t low, int64_t high,
                               const SortedTerms& sorted) {
  const auto [ids, examples, width] = terms.rows;
  const int column_bits = sorted.column_bits, term_bits = sorted.term_bits;
  const std::unique_ptr<uint64_t[]> keys(new uint64_t[examples * width + terms.whole_count + 1]);
  int64_t count = 0, before = 0;
  const auto add = [&](int64_t id, uint64_t term) SIMD_LAMBDA {
    if (uint64_t(id) + 1 > uint64_t(table_rows)) raise_index_error("ids", id, table_rows);
    keys[count] = uint64_t(id) << term_bits | term;
    count += uint64_t(id - low) < uint64_t(high - low), before += uint64_t(id) < uint64_t(low);
  };
  for (int64_t n = 0; n < examples; ++n) {
    for (int64_t j = 0; j < width; ++j) add(ids[n * width + j], n << column_bits | j);
  }
  for (int64_t k = 0; k < terms.whole_count; ++k) add(terms.whole_ids[k], (examples + k) << column_bits);
  uint64_t* const place = sorted.keys.get() + before;
  radix_sort(keys.get(), place, count, term_bits, bits_for(high));

  int64_t touched = count > 0;  // `keys` is free again, and collects the starts.
  keys[0] = before;
  for (int64_t i = 1; i < count; ++i)
    keys[touched] = before + i, touched += (place[i] ^ place[i - 1]) >> term_bits != 0;
  keys[touched] = before + count;
  return {keys.get(), keys.get() + touched + 1};
}

}  // namespace

SortedTerms sort_terms(const GradientTerms& terms, int64_t table_rows) {
  const int column_bits = bits_for(terms.rows.width);
  const int term_bits = column_bits + bits_for(terms.rows.examples + terms.whole_count);
  check_value(term_bits + bits_for(table_rows) < 64, "the batch is too large for a table of so many rows");
  SortedTerms sorted{{}, {}, column_bits, term_bits};
  sorted.keys.reset(new uint64_t[terms.rows.examples * terms.rows.width + terms.whole_count]);

  const std::vector<int64_t> bounds = part_bounds(terms.rows, table_rows);
  std::vector<std::vector<int64_t>> starts(bounds.size() - 1);
  parallel_for(starts.size(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      starts[i] = sort_part(terms, table_rows, bounds[i], bounds[i + 1], sorted);
  });
  sorted.starts = std::move(starts[0]);
  for (size_t i = 1; i < starts.size(); ++i)
    sorted.starts.insert(sorted.starts.end(), starts[i].begin() + 1, starts[i].end());
  return sorted;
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

  dispatch(result.dtype, [&]<class T>() {
    using A = Acc<T>;
    T *const weight = static_cast<T*>(result.weight), *const bias = static_cast<T*>(result.bias);
    const auto zero_rows = [&](int64_t from, int64_t to) {
      if (to <= from) return;
      if (features)
        std::memset(static_cast<void*>(weight + from * features), 0, (to - from) * features * sizeof(T));
      if (bias) std::memset(static_cast<void*>(bias + from), 0, (to - from) * sizeof(T));
    };
    parallel_for(work, 4 * grain_for(features + 16), [&](int64_t begin, int64_t end) {
      std::vector<const A*> sources;
      std::vector<A> weights, biases;
      for (int64_t slot = slot_at(begin), last = slot_at(end); slot < last;) {
        // The terms of many rows are fetched in one loop, where their cache misses overlap.
        const int64_t batch_end = std::min(slot + 64, last), first = starts[slot],
                      count = starts[batch_end] - first;
        if (count > int64_t(sources.size()))
          sources.resize(2 * count), weights.resize(2 * count), biases.resize(2 * count);
        const GradientTerms local = terms;
        const int column_bits = sorted.column_bits;
        const uint64_t name_mask = (uint64_t(1) << sorted.term_bits) - 1,
                       column_mask = (uint64_t(1) << column_bits) - 1;
        for (int64_t i = 0; i < count; ++i) {
          const uint64_t name = sorted.keys[first + i] & name_mask;
          const auto term = local.term<A>(name >> column_bits, name & column_mask);
          sources[i] = term.source, weights[i] = term.weight, biases[i] = term.bias;
        }
        for (; slot < batch_end; ++slot) {
          const int64_t from = starts[slot] - first, size = starts[slot + 1] - starts[slot],
                        row = row_of(slot);
          if (result.ids) {
            result.name_slot(slot, row);
          } else {
            zero_rows(slot ? row_of(slot - 1) + 1 : 0, row);
          }
          const int64_t at = result.ids ? slot : row;
          if (result.ids && slot + 4 < touched)
            simd::prefetch_for_writing(weight + (slot + 4) * features, features);
          if (bias) bias[at] = T(sum_of(&biases[from], size));
          combine_rows(&sources[from], &weights[from], size, features, weight + at * features);
        }
      }
    });
    if (result.ids) return;
    const int64_t first = touched ? row_of(touched - 1) + 1 : 0;
    parallel_for(result.table_rows - first, grain_for(features / 4),
                 [&](int64_t begin, int64_t end) { zero_rows(first + begin, first + end); });
  });
}

}  // namespace torch_ops

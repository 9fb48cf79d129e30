// A table's gradient: sort the terms by row, then sum each row's in order. No atomics, so it repeats exactly.
#include "cpu/rows.h"

#include <bit>
#include <memory>
#include <numeric>
#include <span>

#include "common/random.h"

namespace torch_ops {
namespace {

// The parts of SortedTerms::workspace.
struct Workspace {
  int64_t& touched;
  uint64_t* keys;   // (terms,)
  int64_t* starts;  // (terms + 1,): where each touched row begins in `keys`, and where the last one ends

  Workspace(const GradientTerms& terms, const SortedTerms& sorted)
      : touched(*sorted.workspace),
        keys(reinterpret_cast<uint64_t*>(sorted.workspace + 1)),
        starts(sorted.workspace + 1 + terms.count()) {}
};

// A stable radix sort of `keys` into `sorted`, on `bits` bits from `low_bit` up. It overwrites `keys`.
void radix_sort(uint64_t* keys, uint64_t* sorted, int64_t count, int low_bit, int bits) {
  const int passes = ceil_div(bits, std::clamp(bits_for(count) - 1, 4, 11));
  const int digit_bits = ceil_div(bits, std::max(passes, 1));
  const uint64_t mask = (1 << digit_bits) - 1;
  // Each pass counts the digits of the next.
  std::vector<int64_t> counts(2 * (mask + 1));
  int64_t *positions = counts.data(), *next_counts = positions + mask + 1;
  for (int64_t i = 0; i < count; ++i) ++positions[keys[i] >> low_bit & mask];
  uint64_t *from = keys, *to = sorted;
  for (int pass = 0; pass < passes; ++pass) {
    const int shift = low_bit + pass * digit_bits;
    std::exclusive_scan(positions, positions + mask + 1, positions, int64_t(0));
    std::fill_n(next_counts, mask + 1, 0);
    const bool is_last = pass + 1 == passes;
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t key = from[i];
      uint64_t* const target = to + positions[key >> shift & mask]++;
      *target = key;
      __builtin_prefetch(target + 8, 1);  // The hardware follows only a few streams.
      if (!is_last) ++next_counts[key >> shift >> digit_bits & mask];
    }
    std::swap(from, to);
    std::swap(positions, next_counts);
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

// The keys of a range of rows, once they are sorted into their place.
struct Part {
  int64_t begin, end, touched;
};

Part sort_part(const GradientTerms terms, const SortedTerms sorted, int64_t low, int64_t high) {
  const auto [ids, examples, width] = terms.rows;
  // Only the pages that this part's keys fill are ever touched.
  const std::unique_ptr<uint64_t[]> keys(new uint64_t[terms.count() + 1]);
  int64_t count = 0, before = 0;
  const auto add = [&](int64_t id, int64_t n, int64_t j) SIMD_LAMBDA {
    if (uint64_t(id) + 1 > uint64_t(sorted.table_rows)) raise_index_error("ids", id, sorted.table_rows);
    keys[count] = sorted.key(id, n, j);
    count += uint64_t(id - low) < uint64_t(high - low);
    before += uint64_t(id) < uint64_t(low);
  };
  if (width == 1 && !terms.run_keys) {
    for (int64_t n = 0; n < examples; ++n) add(ids[n], terms.name_of(n), 0);
  } else {
    for (int64_t n = 0; n < examples; ++n) {
      // The hardware does not follow a walk that skips.
      if (terms.run_keys && n + 32 < examples && !terms.continues_run(n + 32))
        simd::prefetch(ids + (n + 32) * width, width);
      if (terms.continues_run(n)) continue;
      for (int64_t j = 0; j < width; ++j) add(ids[n * width + j], terms.name_of(n), j);
    }
  }
  for (int64_t k = 0; k < terms.whole_count; ++k) add(terms.whole_ids[k], examples + k, 0);
  uint64_t* const place = Workspace(terms, sorted).keys + before;
  radix_sort(keys.get(), place, count, sorted.term_bits, bits_for(high));

  int64_t touched = count > 0;
  for (int64_t i = 1; i < count; ++i) touched += sorted.row_of(place[i] ^ place[i - 1]) != 0;
  return {before, before + count, touched};
}

void find_starts(const uint64_t* keys, const SortedTerms sorted, Part part, int64_t* starts) {
  if (part.touched) starts[0] = part.begin;
  for (int64_t i = part.begin + 1, found = 1; found < part.touched; ++i) {
    starts[found] = i;
    found += sorted.row_of(keys[i] ^ keys[i - 1]) != 0;
  }
}

// Sums a run of sorted terms that begins and ends with a row.
//
// Most rows have one term or two, so a loop over each row's would be mispredicted at its end. This one goes
// over the terms, clears the sums by a mask where a row begins, and stores them after every term. Only where
// rows are long, as near a tree's root, does it look for their ends.
template <class T>
class TermSummer {
 public:
  using A = Acc<T>;

  TermSummer(const GradientTerms& terms, const SortedTerms& sorted, const GradientRows& result,
             int64_t first_slot)
      : terms_(terms),
        sorted_(sorted),
        result_(result),
        slot_(first_slot - 1),
        carried_(terms.features + kLanes) {}

  void sum(const uint64_t* keys, int64_t count) {
    for (const uint64_t* const end = keys + count; keys < end;) {
      const int64_t slot_before = slot_;
      const int size = fetch(keys, end);
      const bool rows_are_short = slot_ - slot_before > size / 8;
      for_each_column_block<A>(terms_.features, [&]<int Vectors>(int64_t offset, int lanes) SIMD_LAMBDA {
        sum_columns<Vectors>(size, offset, lanes, rows_are_short);
      });
    }
  }

 private:
  static constexpr int kLanes = simd::kLanes<A>, kBatch = 64, kRowsAhead = 8, kKeysAhead = 12;
  using Mask = simd::Bits<A>;

  // Takes the next batch of terms from `keys`, and returns their number. It is a loop of its own, where their
  // cache misses overlap. It sums the bias too.
  int fetch(const uint64_t*& keys, const uint64_t* end) {
    const GradientTerms terms = terms_;
    const SortedTerms sorted = sorted_;
    const GradientRows result = result_;
    int64_t row = row_, slot = slot_;
    A bias = bias_;
    int size = 0;
    const uint64_t* key = keys;
    for (; key < end && size < kBatch; ++key) {
      if (terms.run_keys && key + kKeysAhead < end) prefetch_weights(terms, sorted, key[kKeysAhead]);
      const bool goes_on = sorted.row_of(*key) == row;
      row = sorted.row_of(*key);
      slot += !goes_on;
      const int64_t at = sorted.is_sparse ? slot : row, column = sorted.column_of(*key);
      int64_t name = sorted.name_of(*key);
      if (sorted.is_sparse) result.name_slot(slot, row);
      Mask keep = -Mask(goes_on);
      bias = std::bit_cast<A>(std::bit_cast<Mask>(bias) & keep);
      do {
        const auto term = terms.term<A>(name, column);
        simd::prefetch(term.source, std::min<int64_t>(terms.features, 2 * kLanes));
        keeps_[size] = std::exchange(keep, -1);
        sources_[size] = term.source;
        weights_[size] = term.weight;
        targets_[size++] = static_cast<T*>(result.weight) + at * terms.features;
        bias += term.bias;
      } while (terms.continues_run(++name));
      if (result.bias) static_cast<T*>(result.bias)[at] = T(bias);
    }
    keeps_[size] = 0;
    keys = key;
    row_ = row;
    slot_ = slot;
    bias_ = bias;
    return size;
  }

  static SIMD_INLINE void prefetch_weights(const GradientTerms& terms, const SortedTerms& sorted,
                                           uint64_t key) {
    int64_t name = sorted.name_of(key);
    do {
      __builtin_prefetch(static_cast<const A*>(terms.weights) + name * terms.rows.width +
                         sorted.column_of(key));
    } while (terms.continues_run(++name));
  }

  template <int Vectors>
  SIMD_INLINE void sum_columns(int size, int64_t offset, int lanes, bool rows_are_short) {
    const bool is_store_cheap = !simd::kIsHalf<T> && (simd::kBytes == 64 || lanes == kLanes);
    const bool stores_always = is_store_cheap && rows_are_short;
    const int64_t ahead = sorted_.is_sparse ? kRowsAhead * terms_.features : 0;
    simd::Vec<A> sums[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) sums[v] = simd::load(&carried_[offset + v * kLanes]);
    for (int i = 0; i < size; ++i) {
      const A *const source = sources_[i] + offset, weight = weights_[i];
      T* const target = targets_[i] + offset;
      const Mask keep = keeps_[i];
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        sums[v] = simd::Vec<A>(simd::Vec<Mask>(sums[v]) & keep) +
                  weight * simd::load(source + v * kLanes, v + 1 < Vectors ? kLanes : lanes);
      }
      if (!stores_always && keeps_[i + 1]) continue;
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        __builtin_prefetch(target + ahead + v * kLanes, 1);
        simd::store(target + v * kLanes, sums[v], v + 1 < Vectors ? kLanes : lanes);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) simd::store(&carried_[offset + v * kLanes], sums[v]);
  }

  const GradientTerms& terms_;
  const SortedTerms& sorted_;
  const GradientRows& result_;
  // Of the last term so far.
  int64_t row_ = -1, slot_;
  A bias_ = 0;
  std::vector<A> carried_;
  // Of each term in the batch.
  static constexpr int kMostTerms = kBatch + GradientTerms::kLongestRun;
  const A* sources_[kMostTerms];
  A weights_[kMostTerms];
  T* targets_[kMostTerms];
  Mask keeps_[kMostTerms + 1];  // all ones if the term has the row of the one before
};

}  // namespace

int64_t sorting_workspace(const GradientTerms& terms, Dtype) { return 2 * terms.count() + 2; }

void sort_terms(const GradientTerms& terms, const SortedTerms& sorted) {
  const Workspace space(terms, sorted);
  const std::vector<int64_t> bounds = part_bounds(terms.rows, sorted.table_rows);
  parallel_for(terms.source_rows ? terms.rows.examples : 0, grain_for(1), [&](int64_t begin, int64_t end) {
    const int64_t limit = terms.source_count;
    for (const int64_t row : std::span(terms.source_rows + begin, end - begin))
      check_id("source_rows", row, limit);
  });
  std::vector<Part> parts(bounds.size() - 1);
  parallel_for(parts.size(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) parts[i] = sort_part(terms, sorted, bounds[i], bounds[i + 1]);
  });
  std::vector<int64_t> slots{0};
  for (const Part& part : parts) slots.push_back(slots.back() + part.touched);
  parallel_for(parts.size(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) find_starts(space.keys, sorted, parts[i], space.starts + slots[i]);
  });
  space.touched = slots.back();
  space.starts[space.touched] = parts.back().end;
}

int64_t touched_rows_if_known(const SortedTerms& sorted) { return *sorted.workspace; }

bool ascend_strictly(const int64_t* ids, int64_t count, int64_t table_rows, bool) {
  bool ascends = true;
  for (int64_t i = 0; i < count; ++i) {
    check_id("a sparse gradient's indices", ids[i], table_rows);
    ascends &= i == 0 || ids[i - 1] < ids[i];
  }
  return ascends;
}

void sum_terms(const GradientTerms& terms, const SortedTerms& sorted, GradientRows result) {
  const Workspace space(terms, sorted);
  const int64_t *const starts = space.starts, touched = space.touched, features = terms.features;
  if (sorted.is_sparse && !touched) return;
  const auto row_of = [&](int64_t slot) { return sorted.row_of(space.keys[starts[slot]]); };

  int64_t runs = terms.rows.examples;
  for (int64_t n = 0; terms.run_keys && n < terms.rows.examples; ++n) runs -= terms.continues_run(n);
  const int64_t terms_per_key = runs ? (terms.rows.examples + runs / 2) / runs : 1;

  // Threads get equal work, not equal numbers of rows: a tree's root has a term for every example.
  // Writing a row costs about as much as adding four, and zeroing one as much as adding two.
  const auto work_before = [&](int64_t slot) {
    const int64_t zeroed = sorted.is_sparse || slot == 0 ? 0 : row_of(slot - 1);
    return terms_per_key * starts[slot] + 4 * slot + 2 * zeroed;
  };
  const auto slot_at = [&](int64_t work) {
    const int64_t* const found = std::partition_point(
        starts, starts + touched, [&](const int64_t& start) { return work_before(&start - starts) < work; });
    return found - starts;
  };
  const int64_t work = work_before(touched) + 1;

  dispatch(result.dtype, [&]<class T>() {
    T *const weight = static_cast<T*>(result.weight), *const bias = static_cast<T*>(result.bias);
    const auto zero_rows = [&](int64_t from, int64_t to) {
      if (to <= from) return;
      if (features)
        std::memset(static_cast<void*>(weight + from * features), 0, (to - from) * features * sizeof(T));
      if (bias) std::memset(static_cast<void*>(bias + from), 0, (to - from) * sizeof(T));
    };
    parallel_for(work, 4 * grain_for(features + 16), [&](int64_t begin, int64_t end) {
      const int64_t first = slot_at(begin), last = slot_at(end);
      for (int64_t slot = first; slot < last && !sorted.is_sparse; ++slot)
        zero_rows(slot ? row_of(slot - 1) + 1 : 0, row_of(slot));
      TermSummer<T>(terms, sorted, result, first)
          .sum(space.keys + starts[first], starts[last] - starts[first]);
    });
    if (sorted.is_sparse) return;
    const int64_t first = touched ? row_of(touched - 1) + 1 : 0;
    parallel_for(result.table_rows - first, grain_for(features / 4),
                 [&](int64_t begin, int64_t end) { zero_rows(first + begin, first + end); });
  });
}

}  // namespace torch_ops

// An exact search that reads a quarter of the table. See torch_ops/ops/topk_index.py for the bound.
#include "cpu/topk_index.h"

#include <array>

namespace torch_ops {
namespace {

using Floats = simd::Vec<float>;
using Ints = simd::Vec<int32_t>;
constexpr int kLanes = simd::kLanes<float>;
constexpr int kVectors = gemm::kTileVectors, kQueries = simd::kRegisters == 32 ? 6 : 4;

bool has_byte_products() {
#ifdef __AVX512F__
  return __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

// In each lane, sums += the products of four unsigned bytes of `codes` and four signed ones of `query`.
// Without an instruction for that, two products are first added in 16 bits, so the query's must lie within
// +-63.
template <bool HasInstruction>
SIMD_INLINE Ints add_products(Ints sums, Ints codes, Ints query) {
#if defined(__AVX512F__)
  if constexpr (HasInstruction) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(query));
    return sums;
  }
  return sums +
         Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(codes), __m512i(query)), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
  return sums +
         Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(codes), __m256i(query)), _mm256_set1_epi16(1)));
#else
  using Shorts = simd::Vec<int16_t>;
  using Unsigned = simd::Vec<uint16_t>;
  const Shorts even = Shorts(Unsigned(query) << 8) >> 8, odd = Shorts(query) >> 8;
  const Ints pairs = Ints(Shorts(Unsigned(codes) & 255) * even + Shorts(Unsigned(codes) >> 8) * odd);
  return sums + (Ints(simd::Vec<uint32_t>(pairs) << 16) >> 16) + (pairs >> 16);
#endif
}

// An example's input, times the columns' scales, is step * its codes, within `error`.
struct Query {
  const int32_t* words;
  int32_t start;  // takes the 128 that the table's codes carry out of the sum
  float step, length, error, offset, floor;
};

// `error` and `offset` also cover the rounding of the logits themselves, and of the bound.
Query encode(const float* input, const TableCodes& table, int64_t features, int32_t* words) {
  const double limit = has_byte_products() ? 127 : 63, rounding = (features + 16) * 0x1p-23;
  double largest = 0, squares = 0, errors = 0, offset = 0;
  for (int64_t d = 0; d < features; ++d) {
    const double value = double(input[d]) * table.column_scales[d],
                 shift = double(input[d]) * table.centre[d];
    largest = std::max(largest, std::abs(value));
    squares += value * value;
    offset += shift + rounding * std::abs(shift);
  }
  const float step = std::max(largest / limit, 1e-30);
  int32_t total = 0;
  for (int64_t d = 0; d < features && std::isfinite(squares * step); ++d) {
    const double value = double(input[d]) * table.column_scales[d];
    const int8_t code = std::rint(value / step);
    reinterpret_cast<int8_t*>(words)[d] = code;
    errors += (value - double(step) * code) * (value - double(step) * code);
    total += code;
  }
  const double length = std::sqrt(squares) * (1 + rounding);
  return {
      words, -128 * total, step, float(length), float(std::sqrt(errors) + rounding * length), float(offset),
      0};
}

struct Candidate {
  int64_t example, id;
};

// Appends the classes from `first` on, kVectors vectors of them, whose bound is above one of the queries'
// floors.
template <bool HasInstruction, int Queries>
Candidate* bound_block(const Logits& logits, const TableCodes& table, int64_t first, const Query* queries,
                       int64_t example, gemm::Prefetch::Run ahead, Candidate* found) {
  const int32_t* codes = table.codes + first / kCodePanel * kCodePanel * table.words + first % kCodePanel;
  Ints sums[Queries][kVectors];
  SIMD_UNROLLED for (int i = 0; i < Queries; ++i) {
    SIMD_UNROLLED for (int v = 0; v < kVectors; ++v) sums[i][v] = simd::broadcast(queries[i].start);
  }
  const int32_t* query = queries[0].words;
  const int64_t words = table.words;
  for (const int32_t* end = query + words; query < end; ++query, codes += kCodePanel) {
    Ints row[kVectors];
    SIMD_UNROLLED for (int v = 0; v < kVectors; ++v) row[v] = simd::load(codes + v * kLanes);
    SIMD_UNROLLED for (int i = 0; i < Queries; ++i) {
      const Ints factor = simd::broadcast(query[i * words]);
      SIMD_UNROLLED for (int v = 0; v < kVectors; ++v) sums[i][v] =
          add_products<HasInstruction>(sums[i][v], row[v], factor);
    }
    SIMD_UNROLLED for (int line = 0; line < kVectors; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.start + line * ahead.stride), 0, 2);
    }
    ahead.start += kVectors * ahead.stride;
  }
  const float* bias = static_cast<const float*>(logits.bias);
  const int64_t padded = ceil_div(logits.classes, kCodePanel) * kCodePanel;
  SIMD_UNROLLED for (int v = 0; v < kVectors; ++v) {
    const int64_t id = first + v * kLanes;
    const int lanes = std::clamp<int64_t>(logits.classes - id, 0, kLanes);
    const Floats steps = simd::load(table.bounds + id), errors = simd::load(table.bounds + padded + id);
    const Floats lengths = simd::load(table.bounds + 2 * padded + id);
    const Floats biases = bias && lanes ? simd::load(bias + id, lanes) : Floats{};
    SIMD_UNROLLED for (int i = 0; i < Queries; ++i) {
      const Query& own = queries[i];
      const Floats in_steps =
          __builtin_convertvector(sums[i][v], Floats) * own.step + errors * own.length + lengths * own.error;
      const Floats bounds = in_steps * steps + own.offset + biases;
      for (uint32_t bits = simd::lanes_not_at_most(bounds, own.floor) & ((1u << lanes) - 1); bits;
           bits &= bits - 1) [[unlikely]] {
        *found++ = {example + i, id + __builtin_ctz(bits)};
      }
    }
  }
  return found;
}

template <bool HasInstruction>
constexpr auto kBlocks = []<int... I>(std::integer_sequence<int, I...>) {
  return std::array{&bound_block<HasInstruction, I + 1>...};
}(std::make_integer_sequence<int, kQueries>{});

class Search {
 public:
  Search(const Logits& logits, const TableCodes& table, const Part& part, BestClasses<float>* best)
      : logits_(logits),
        table_(table),
        part_(part),
        best_(best),
        tiles_(logits),
        words_(part.examples * table.words),
        waiting_(part.examples),
        // Scoring a candidate costs about as much as 32 logits of a tile, and reading a tile as 24 examples.
        most_candidates_(tiles_.width() * (part.examples + 24) / 64),
        candidates_(most_candidates_ + kQueries * kVectors * kLanes) {
    for (int64_t i = 0; i < part.examples; ++i) {
      const float* input =
          static_cast<const float*>(logits.input) + (part.first_example + i) * logits.features;
      queries_.push_back(encode(input, table, logits.features, words_.data() + i * table.words));
    }
  }

  // Where the bound lets too much through, ever longer runs of tiles are scored in full without trying it.
  void run() {
    for (int64_t tile = part_.first_tile, run = 1; tile < part_.end_tile;) {
      if (try_bound(tile)) {
        run = std::max<int64_t>(run / 2, 1);
        ++tile;
        continue;
      }
      const int64_t end = std::min(tile + run, part_.end_tile);
      tiles_.for_each_row({part_.first_example, part_.examples, tile, end, part_.slot},
                          [&](int64_t i, const LogitRow<float>& row) { offer_row(row, best_[i]); });
      tile = end;
      run = std::min<int64_t>(2 * run, 64);
    }
    for (int64_t i = 0; i < part_.examples; ++i) score(i);
  }

 private:
  // An example's candidates wait until their rows have arrived from memory, and until they are worth a
  // product.
  struct Waiting {
    int64_t ids[8], count = 0;
  };

  bool try_bound(int64_t tile) {
    check_interrupt();
    for (int64_t i = 0; i < part_.examples; ++i) queries_[i].floor = best_[i].floor();
    const auto& blocks = has_byte_products_ ? kBlocks<simd::kBytes == 64> : kBlocks<false>;
    const int64_t end = std::min((tile + 1) * tiles_.width(), logits_.classes),
                  groups = ceil_div(part_.examples, kQueries);
    const uintptr_t class_bytes = table_.words * sizeof(int32_t), stride = ceil_div(simd::kBytes, groups);
    Candidate* found = candidates_.data();
    for (int64_t first = tile * tiles_.width(); first < end; first += kVectors * kLanes) {
      uintptr_t ahead = uintptr_t(table_.codes) + (first + kCodePanel) * class_bytes;
      for (int64_t i = 0; i < part_.examples; i += kQueries, ahead += kVectors * stride * table_.words) {
        const auto block = blocks[std::min<int64_t>(part_.examples - i, kQueries) - 1];
        found = block(logits_, table_, first, queries_.data() + i, i, {ahead, stride}, found);
        if (found - candidates_.data() > most_candidates_) return false;
      }
    }
    for (const Candidate* candidate = candidates_.data(); candidate < found; ++candidate) {
      Waiting& waiting = waiting_[candidate->example];
      if (waiting.count == std::ssize(waiting.ids)) score(candidate->example);
      waiting.ids[waiting.count++] = candidate->id;
      const float* row =
          static_cast<const float*>(logits_.weight.data) + candidate->id * logits_.weight.row_stride;
      for (int64_t d = 0; d < logits_.features; d += 16) __builtin_prefetch(row + d, 0, 1);
    }
    return true;
  }

  // By the arithmetic of a whole tile, so the logits do not depend on the route.
  void score(int64_t i) {
    Waiting& waiting = waiting_[i];
    if (waiting.count == 0) return;
    tiles_.load(waiting.ids, waiting.count);
    tiles_.multiply(part_.first_example + i, 1);
    offer_row(tiles_.row(0), best_[i], [&](int64_t j) { return waiting.ids[j]; });
    waiting.count = 0;
  }

  const Logits& logits_;
  const TableCodes& table_;
  const Part& part_;
  BestClasses<float>* const best_;
  const bool has_byte_products_ = has_byte_products();
  Tiles<float> tiles_;
  std::vector<int32_t> words_;
  std::vector<Query> queries_;
  std::vector<Waiting> waiting_;
  const int64_t most_candidates_;
  std::vector<Candidate> candidates_;
};

}  // namespace

bool codes_are_faster(int64_t examples) { return gemm::kHasWideVectors || examples <= 2; }

void search_codes(const Logits& logits, const TableCodes& codes, const Part& part, BestClasses<float>* best) {
  Search(logits, codes, part, best).run();
}

}  // namespace torch_ops

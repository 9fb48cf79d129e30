#include "vectors/gemm.h"

#include "common/gru_time_loop.h"
#include "cpu/parallel.h"
#include "vectors/thin_product.h"

namespace torch_ops::gru {
namespace {

template <class T>
struct VectorOfUnits {
  using Value = simd::Vec<T>;
  int64_t first;
  int count;

  SIMD_INLINE Value load(const T* values) const { return simd::load(values + first, count); }
  SIMD_INLINE void store(T* values, Value x) const { simd::store(values + first, x, count); }
};

// `workspaces` starts with that of the first of `sequences`. The pass is a copy, which no store can change.
template <Phase P, class AnyPass, class T>
__attribute__((noinline)) void apply(const AnyPass pass, int64_t t, Range sequences, Range units,
                                     T* workspaces, int64_t pitch) {
  if constexpr (P == Phase::gates_and_update) {
    // Two short loops overlap their iterations better than a long one.
    constexpr bool kIsForward = AnyPass::kIsForward;
    apply<kIsForward ? Phase::gates : Phase::update>(pass, t, sequences, units, workspaces, pitch);
    apply<kIsForward ? Phase::update : Phase::gates>(pass, t, sequences, units, workspaces, pitch);
  } else {
    for (int64_t j = sequences.begin; j < sequences.end; ++j, workspaces += kSlots * pitch) {
      if (P == Phase::restart && !pass.steps.restarts(t, j)) continue;
      const Site<T> at = pass.site(t, j, workspaces, pitch);
      simd::for_each_vector<T>(units.size(), [&](int64_t offset, int count) SIMD_LAMBDA {
        pass.template apply<P>(at, VectorOfUnits<T>{units.begin + offset, count});
      });
    }
  }
}

// The three H x H recurrent matrices, transposed for a backward pass, and packed if they are used often.
template <class W, class T = Acc<W>>
class Weights {
 public:
  Weights(const Pass<T>& pass, bool transposed, bool packs) : size_(pass.cell.size), packs_(packs) {
    for (int block = 0; block < 3; ++block) {
      const Layout layout = pass.cell.weight_block(block);
      const gemm::Matrix<W> matrix{static_cast<const W*>(pass.weight) + layout.offset, layout.row_stride,
                                   layout.column_stride};
      matrices_[block] = transposed ? matrix.transposed() : matrix;
    }
    parallel_for(packs ? 3 : 0, grain_for(size_ * size_ / 4), [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) packed_[block].pack(matrices_[block], size_, size_);
    });
  }

  void multiply(int block, int64_t rows, gemm::Matrix<W> source, T* target, int64_t stride, Range units,
                bool add) const {
    if (packs_) {
      packed_[block].multiply_columns(rows, source, units.begin, units.end, target + units.begin, stride,
                                      add);
    } else {
      gemm::multiply<W>(rows, units.size(), size_, source, matrices_[block].from(0, units.begin),
                        target + units.begin, stride, add);
    }
  }

 private:
  int64_t size_;
  bool packs_;
  gemm::Matrix<W> matrices_[3];
  gemm::Packed<W> packed_[3];
};

// The time loop's engine for groups of sequences whose workspaces stay in cache. W is the weights' type.
template <class AnyPass, class W, class T = Acc<W>>
class InCache {
 public:
  // With `shares_units`, all threads work on each step, on a part of the units each.
  InCache(const AnyPass& pass, const Weights<W>& weights, bool shares_units)
      : pass_(pass),
        weights_(weights),
        shares_units_(shares_units),
        pitch_(ceil_div(pass.cell.size, simd::kLanes<T>) * simd::kLanes<T>) {}

  void run(Range group) {
    workspaces_ = buffer_.reserve(group.size() * kSlots * pitch_);
    run_time_loop(pass_, group, *this);
  }

  const Steps& steps() const { return pass_.steps; }

  template <class Body>
  void stage(const Body& body) {
    constexpr int64_t kPanel = gemm::kTileColumns<W>;
    const int64_t size = pass_.cell.size;
    if (++stages_ % 8 == 0) check_interrupt();
    if (!shares_units_) return body({0, size});
    parallel_for(ceil_div(size, kPanel), 1,
                 [&](int64_t begin, int64_t end) { body({begin * kPanel, std::min(end * kPanel, size)}); });
  }

  template <Phase P>
  void phase(Moment now, Range units) const {
    apply<P>(pass_, now.t, now.sequences, units, workspaces_, pitch_);
  }

  void spread(Moment now, int slot, Range blocks, Range units) const {
    const gemm::Matrix<W> source = as_operand(now, slot);
    for_each_block(now, blocks,
                   [&](int block) { multiply(now, source, block, block, units, /*add=*/false); });
  }

  void gather(Moment now, Range blocks, int slot, bool add, Range units) const {
    for_each_block(now, blocks,
                   [&](int block) { multiply(now, as_operand(now, block), block, slot, units, add); });
  }

 private:
  // Forwards and backwards in turn, so that each step starts on the weights that are still in cache.
  template <class Body>
  static void for_each_block(Moment now, Range blocks, const Body& body) {
    for (int i = 0; i < blocks.size(); ++i) body(now.t % 2 ? blocks.end - 1 - i : blocks.begin + i);
  }

  // A slot of all running sequences: in place, or rounded into this thread's memory.
  gemm::Matrix<W> as_operand(Moment now, int slot) const {
    const T* source = workspaces_ + slot * pitch_;
    if constexpr (std::is_same_v<W, T>) {
      return {source, kSlots * pitch_};
    } else {
      static thread_local gemm::Buffer<W> buffer;
      W* rounded = buffer.reserve(now.sequences.size() * pitch_);
      for (int64_t j = 0; j < now.sequences.size(); ++j) {
        gemm::convert(kAccumulator<T>, source + j * kSlots * pitch_, 1, pass_.cell.size, pass_.operands,
                      rounded + j * pitch_);
      }
      return {rounded, pitch_};
    }
  }

  void multiply(Moment now, gemm::Matrix<W> source, int block, int target_slot, Range units, bool add) const {
    weights_.multiply(block, now.sequences.size(), source, workspaces_ + target_slot * pitch_,
                      kSlots * pitch_, units, add);
  }

  const AnyPass& pass_;
  const Weights<W>& weights_;
  const bool shares_units_;
  const int64_t pitch_;
  gemm::Buffer<T> buffer_;
  T* workspaces_;
  int64_t stages_ = 0;
};

// The first sequence of one of `parts` that have about equally many rows.
int64_t first_of_part(const Steps& steps, int64_t part, int64_t parts) {
  if (!steps.starts || part == 0 || part == parts) return steps.sequences * part / parts;
  const int64_t wanted = steps.start(steps.count) * part / parts;
  int64_t j = 0;
  for (int64_t rows = 0, length = steps.count;; rows += length, ++j) {
    while (length > 0 && steps.active(length - 1) <= j) --length;
    if (rows + length / 2 >= wanted) return j;
  }
}

template <class W, class AnyPass>
void run_whole_pass(const AnyPass& pass, int64_t rows) {
  constexpr int64_t kGroup = 16 * gemm::kTileRows;  // sequences whose workspaces stay in cache together
  constexpr double kCachedBytes = 1 << 20, kWorthAThread = 1 << 18;
  const Steps& steps = pass.steps;
  const double weight_count = 3.0 * pass.cell.size * pass.cell.size;
  const int64_t threads = thread_count();
  const bool packs = steps.count > 2 || steps.sequences > 2 * kGroup;
  const Weights<W> weights(pass, /*transposed=*/!AnyPass::kIsForward, packs);
  // Threads that take whole sequences never wait for each other, but each reads all the weights at every
  // step.
  const bool shares_units = weight_count * sizeof(W) > (packs ? kCachedBytes : kCachedBytes / 2) &&
                            steps.sequences <= (packs ? 16 * threads : 2 * kGroup);
  const double work = rows * (weight_count + 64.0 * pass.cell.size);
  const int64_t parts =
      shares_units ? 1 : std::clamp<double>(work / kWorthAThread, 1, std::min(threads, steps.sequences));
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    const Range mine{first_of_part(steps, begin, parts), first_of_part(steps, end, parts)};
    const int64_t groups = shares_units ? 1 : ceil_div(mine.size(), kGroup);
    InCache<AnyPass, W> engine(pass, weights, shares_units);
    for (int64_t group = 0; group < groups; ++group) {
      engine.run(
          {mine.begin + mine.size() * group / groups, mine.begin + mine.size() * (group + 1) / groups});
    }
  });
}

}  // namespace

template <class AnyPass>
bool try_whole_pass(const AnyPass& pass, int64_t rows) {
  using T = typename AnyPass::Value;
  const double step_work = 3.0 * pass.steps.sequences * pass.cell.size * pass.cell.size;
  if (!gemm::kHasWideVectors && step_work > 8 * gemm::kSmallProduct) return false;
  if (pass.operands != kAccumulator<T> && pass.steps.count == 1) return false;  // See thin_product.h.
  gemm::dispatch_operands(pass.operands, [&]<class W>() {
    if constexpr (std::is_same_v<Acc<W>, T>) run_whole_pass<W>(pass, rows);
  });
  return true;
}

template <class AnyPass>
void run_phase(const AnyPass& pass, Phase phase, int64_t t, int64_t sequences,
               typename AnyPass::Value* workspaces) {
  const int64_t size = pass.cell.size;
  check_interrupt();
  parallel_for(sequences, grain_for(16 * size), [&](int64_t begin, int64_t end) {
    dispatch_phase(phase, [&]<Phase P>() {
      apply<P>(pass, t, {begin, end}, {0, size}, workspaces + begin * kSlots * size, size);
    });
  });
}

// As a product with a row of ones, which is one value with strides of zero.
bool try_sum_rows(Operand matrix, int64_t rows, int64_t columns, void* sums) {
  dispatch_accumulator(matrix.dtype, [&]<class T>() {
    static constexpr T kOne = 1;
    const gemm::Matrix<T> terms{static_cast<const T*>(matrix.data), matrix.row_stride};
    gemm::parallel_multiply<T>(1, columns, rows, {&kOne, 0, 0}, terms, static_cast<T*>(sums), columns);
  });
  return true;
}

bool prefers_half_products(Dtype half, bool is_stored_so, int64_t size, int64_t steps, int64_t rows) {
  constexpr int64_t kNarrowest = 128, kRowsToRepayRounding = 64;
  if (size < kNarrowest) return false;
  if (steps == 1 && rows <= kThinRows) return is_stored_so;  // Its time is that of reading the weights.
  return product_dtype(half) == half && (is_stored_so || rows >= kRowsToRepayRounding);
}

void copy_from_host(const int64_t* ids, int64_t count, int64_t* on_device) {
  std::copy_n(ids, count, on_device);
}

void move_rows(Move move, Dtype dtype, const Steps& steps, int64_t width, void* padded, Strides strides,
               void* rows) {
  dispatch(dtype, [&]<class T>() {
    parallel_for(steps.count, grain_for(steps.sequences * width / 4), [&](int64_t begin, int64_t end) {
      for (int64_t t = begin; t < end; ++t) {
        const int64_t active = steps.active(t), bytes = width * sizeof(T);
        const auto place = [&](int64_t j) { return static_cast<T*>(padded) + strides.offset(steps, t, j); };
        for (int64_t j = 0; move != Move::clear_padding && j < active; ++j) {
          T* row = static_cast<T*>(rows) + (steps.start(t) + j) * width;
          if (move == Move::pad) std::memcpy(place(j), row, bytes);
          if (move == Move::unpad) std::memcpy(row, place(j), bytes);
        }
        for (int64_t j = active; move != Move::unpad && j < steps.sequences; ++j)
          std::fill_n(place(j), width, T(0));
      }
    });
  });
}

TORCH_OPS_GRU_LAUNCHERS(float)
TORCH_OPS_GRU_LAUNCHERS(double)

}  // namespace torch_ops::gru

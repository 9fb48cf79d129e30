#include "vectors/gemm.h"
//
#include "common/gru.h"
#include "cpu/parallel.h"

namespace torch_ops::gru {
namespace {

// Without wide vectors, the platform's BLAS is faster at any product that is worth its overhead.
constexpr bool kHasWideVectors = simd::kBytes >= 32;
constexpr double kSmallProduct = 1 << 16;  // multiplications

template <class T>
struct VectorOfUnits {
  using Value = simd::Vec<T>;
  int64_t first;
  int count;

  SIMD_INLINE Value load(const T* values) const { return simd::load(values + first, count); }
  SIMD_INLINE void store(T* values, Value x) const { simd::store(values + first, x, count); }
};

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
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
template <class T>
class Weights {
 public:
  Weights(const Pass<T>& pass, bool transposed, bool packs) : size_(pass.cell.size), packs_(packs) {
    for (int block = 0; block < 3; ++block) {
      const Layout layout = pass.cell.weight_block(block);
      const gemm::Matrix<T> matrix{pass.weight + layout.offset, layout.row_stride, layout.column_stride};
      matrices_[block] = transposed ? matrix.transposed() : matrix;
    }
    parallel_for(packs ? 3 : 0, grain_for(size_ * size_ / 4), [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) packed_[block].pack(matrices_[block], size_, size_);
    });
  }

  void multiply(int block, int64_t rows, const T* source, T* target, int64_t stride, Range units,
                bool add) const {
    if (packs_) {
      packed_[block].multiply_columns(rows, {source, stride}, units.begin, units.end, target + units.begin,
                                      stride, add);
    } else {
      gemm::multiply<T>(rows, units.size(), size_, {source, stride}, matrices_[block].from(0, units.begin),
                        target + units.begin, stride, add);
    }
  }

 private:
  int64_t size_;
  bool packs_;
  gemm::Matrix<T> matrices_[3];
  gemm::Packed<T> packed_[3];
};

// Takes a group of sequences through all their steps.
template <class AnyPass, class T = typename AnyPass::Value>
class TimeLoop {
 public:
  // With `shares_units`, all threads work on each step, on a part of the units each.
  TimeLoop(const AnyPass& pass, const Weights<T>& weights, bool shares_units)
      : pass_(pass),
        weights_(weights),
        shares_units_(shares_units),
        pitch_(ceil_div(pass.cell.size, simd::kLanes<T>) * simd::kLanes<T>) {}

  void run(Range group) {
    const Steps& steps = pass_.steps;
    const Range all{0, pass_.cell.size};
    workspaces_ = buffer_.reserve(group.size() * kSlots * pitch_);
    t_ = 0, running_ = group;
    phase<Phase::begin>(all);
    for (int64_t step = 0; step < steps.count; ++step) {
      t_ = steps.time(AnyPass::kIsForward ? step : steps.count - 1 - step);
      running_.end = std::min(group.end, steps.active(t_));
      if (running_.size() <= 0) continue;
      if (AnyPass::kIsForward && steps.reset) phase<Phase::restart>(all);
      AnyPass::kIsForward ? step_forward() : step_backward();
      if (!AnyPass::kIsForward && steps.reset) phase<Phase::restart>(all);
    }
    t_ = 0, running_ = group;
    phase<Phase::end>(all);
  }

 private:
  // A product reads all units of its source, so whatever writes them belongs to another stage.
  void step_forward() const {
    const bool after = pass_.cell.resets_after();
    stage([&](Range units) {
      for_each_block(2 + after, [&](int block) { product(block, kStateSlot, block, units, false); });
      phase<Phase::gates>(units);
    });
    stage([&](Range units) {
      if (!after) product(2, kCarriedSlot, 2, units, false);
      phase<Phase::update>(units);
    });
  }

  void step_backward() const {
    const bool after = pass_.cell.resets_after();
    stage([&](Range units) { after ? phase<Phase::gates_and_update>(units) : phase<Phase::update>(units); });
    if (!after) {
      stage([&](Range units) {
        product(2, 2, kCarriedSlot, units, false);
        phase<Phase::gates>(units);
      });
    }
    stage([&](Range units) {
      for_each_block(2 + after, [&](int block) { product(block, block, kStateSlot, units, true); });
    });
  }

  // Forwards and backwards in turn, so that each step starts on the weights that are still in cache.
  template <class Body>
  void for_each_block(int count, const Body& body) const {
    for (int i = 0; i < count; ++i) body(t_ % 2 ? count - 1 - i : i);
  }

  template <class Body>
  void stage(const Body& body) const {
    constexpr int64_t kPanel = gemm::kTileColumns<T>;
    const int64_t size = pass_.cell.size;
    if (!shares_units_) return body({0, size});
    parallel_for(ceil_div(size, kPanel), 1,
                 [&](int64_t begin, int64_t end) { body({begin * kPanel, std::min(end * kPanel, size)}); });
  }

  template <Phase P>
  void phase(Range units) const {
    apply<P>(pass_, t_, running_, units, workspaces_, pitch_);
  }

  void product(int block, int source_slot, int target_slot, Range units, bool add) const {
    weights_.multiply(block, running_.size(), workspaces_ + source_slot * pitch_,
                      workspaces_ + target_slot * pitch_, kSlots * pitch_, units, add);
  }

  const AnyPass& pass_;
  const Weights<T>& weights_;
  const bool shares_units_;
  const int64_t pitch_;
  gemm::Buffer<T> buffer_;
  T* workspaces_;
  int64_t t_;
  Range running_;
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

}  // namespace

template <class AnyPass>
bool try_whole_pass(const AnyPass& pass) {
  using T = typename AnyPass::Value;
  constexpr int64_t kGroup = 16 * gemm::kTileRows;  // sequences whose workspaces stay in cache together
  constexpr double kCachedBytes = 1 << 20, kWorthAThread = 1 << 18;
  const Steps& steps = pass.steps;
  const double weight_count = 3.0 * pass.cell.size * pass.cell.size, rows = steps.start(steps.count);
  if (!kHasWideVectors && steps.sequences * weight_count > 8 * kSmallProduct) return false;

  const int64_t threads = thread_count();
  const bool packs = steps.count > 2 || steps.sequences > 2 * kGroup;
  const Weights<T> weights(pass, !AnyPass::kIsForward, packs);
  // Threads that take whole sequences never wait for each other, but each reads all the weights at every
  // step.
  const bool shares_units = weight_count * sizeof(T) > (packs ? kCachedBytes : kCachedBytes / 2) &&
                            steps.sequences <= (packs ? 16 * threads : 2 * kGroup);
  const double work = rows * (weight_count + 64.0 * pass.cell.size);
  const int64_t parts =
      shares_units ? 1 : std::clamp<double>(work / kWorthAThread, 1, std::min(threads, steps.sequences));
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    const Range mine{first_of_part(steps, begin, parts), first_of_part(steps, end, parts)};
    const int64_t groups = shares_units ? 1 : ceil_div(mine.size(), kGroup);
    TimeLoop<AnyPass> loop(pass, weights, shares_units);
    for (int64_t group = 0; group < groups; ++group) {
      loop.run({mine.begin + mine.size() * group / groups, mine.begin + mine.size() * (group + 1) / groups});
    }
  });
  return true;
}

template <class AnyPass>
void run_phase(const AnyPass& pass, Phase phase, int64_t t, int64_t sequences,
               typename AnyPass::Value* workspaces) {
  const int64_t size = pass.cell.size;
  parallel_for(sequences, grain_for(16 * size), [&](int64_t begin, int64_t end) {
    dispatch_phase(phase, [&]<Phase P>() {
      apply<P>(pass, t, {begin, end}, {0, size}, workspaces + begin * kSlots * size, size);
    });
  });
}

template <class T>
bool try_product(int64_t m, int64_t n, int64_t k, const T* a, Layout a_layout, const T* b, Layout b_layout,
                 T* c, int64_t c_stride) {
  if (!kHasWideVectors && double(m) * n * k > kSmallProduct) return false;
  gemm::parallel_multiply<T>(m, n, k, {a, a_layout.row_stride, a_layout.column_stride},
                             {b, b_layout.row_stride, b_layout.column_stride}, c, c_stride);
  return true;
}

bool prefers_half_products([[maybe_unused]] Dtype half, int64_t size, int64_t steps, int64_t rows) {
#ifdef __AVX512F__
  if (half == Dtype::bfloat16 && __builtin_cpu_supports("avx512bf16")) return size >= (steps > 1 ? 384 : 256);
#endif
  return size >= 256 && steps == 1 && rows <= 2;  // Widening the weights would take longer than using them.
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
          move == Move::pad ? std::memcpy(place(j), row, bytes) : std::memcpy(row, place(j), bytes);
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

#include "vectors/simd.h"

#include "common/update_rows.h"
#include "cpu/parallel.h"

namespace torch_ops {
namespace {

struct VectorAccess {
  int lanes;

  template <class T>
  SIMD_INLINE auto load(const T* source) const {
    return simd::load(source, lanes);
  }
  template <class T>
  SIMD_INLINE void store(T* target, simd::Vec<simd::Wide<T>> values) const {
    simd::store(target, values, lanes);
  }
  template <class T>
  SIMD_INLINE auto rounded(simd::Vec<simd::Wide<T>> values) const {
    if constexpr (std::is_same_v<T, BFloat16>) {  // A NaN may come out as anything, but is compared with one.
      const auto bits = simd::Vec<uint32_t>(values);
      return simd::Vec<float>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
    }
    T narrow[simd::kLanes<simd::Wide<T>>];
    simd::store(narrow, values);
    return simd::load(narrow);
  }
};

// Calls body(access, d) over a row: by vectors, unless it is a bias or has gaps.
template <class T, class Body>
SIMD_INLINE void for_each_column(const RowUpdate& update, Body&& body) {
  if (update.features > 1 && update.column_stride == 1) {
    simd::for_each_vector<T>(update.features,
                             [&](int64_t d, int lanes) SIMD_LAMBDA { body(VectorAccess{lanes}, d); });
  } else {
    for (int64_t d = 0; d < update.features; ++d) body(ScalarAccess<Acc<T>>{}, d);
  }
}

template <class T, Rule kRule>
SIMD_INLINE void prefetch(const RowStepper<T, kRule>& stepper, int64_t id) {
  const RowUpdate& update = stepper.update;
  if (uint64_t(id) >= uint64_t(update.rows)) return;
  const int64_t features = update.features, at = id * features;
  simd::prefetch_for_writing(stepper.weight_at(id, 0), features);
  if (stepper.kIsRounded) simd::prefetch_for_writing(update.remainder + at, features);
  if (stepper.kHasMean) simd::prefetch_for_writing(stepper.mean() + at, features);
  if (stepper.kHasSquares) simd::prefetch_for_writing(stepper.squares() + at, features);
  if (kRule == Rule::adamw) simd::prefetch_for_writing(update.row_step + id, 1);
  if (kRule == Rule::rowwise_adagrad) simd::prefetch_for_writing(stepper.squares() + id, 1);
}

template <class T, Rule kRule>
SIMD_INLINE Acc<T> squared_gradient(const RowStepper<T, kRule>& stepper, int64_t slot, int64_t id) {
  simd::Vec<Acc<T>> sums{};
  for_each_column<T>(stepper.update, [&](auto access, int64_t d) SIMD_LAMBDA {
    const auto g = stepper.gradient(access, stepper.load(access, slot, id, d));
    if constexpr (math::Scalar<std::remove_const_t<decltype(g)>>) {
      sums[0] += g * g;
    } else {
      sums += g * g;
    }
  });
  return simd::sum(sums);
}

// Takes the stepper by value, so that the compiler knows that no store changes it.
template <class T, Rule kRule>
void update_slots(const RowStepper<T, kRule> stepper, int64_t begin, int64_t end) {
  using A = Acc<T>;
  constexpr int kLanes = simd::kLanes<A>;
  const RowUpdate& update = stepper.update;
  const int64_t ahead = std::clamp<int64_t>(512 / (update.features + 1), 2, 32);
  for (int64_t first = begin; first < end; first += kLanes) {
    // A lane for each row, so that AdamW's bias corrections are computed a vector at a time.
    const int count = std::min<int64_t>(kLanes, end - first);
    int64_t ids[kLanes];
    simd::Vec<A> steps{};
    for (int i = 0; i < count; ++i) {
      ids[i] = update.id(first + i);
      check_id("ids", ids[i], update.rows);
      if constexpr (kRule == Rule::adamw) {
        steps[i] = stepper.steps_of(ids[i]);
        stepper.count_step(ids[i]);
      }
    }
    RowFactors<simd::Vec<A>> adam{};
    if constexpr (kRule == Rule::adamw) adam = stepper.adam_factors(steps);

    for (int i = 0; i < count; ++i) {
      const int64_t slot = first + i, id = ids[i];
      if (update.ids && slot + ahead < end) prefetch(stepper, update.ids[slot + ahead]);
      RowFactors<A> row = stepper.plain_factors();
      if constexpr (kRule == Rule::adamw) row = {adam.rate[i], adam.root_scale[i]};
      if constexpr (kRule == Rule::rowwise_adagrad) {
        stepper.squares()[id] = stepper.accumulated(id, squared_gradient(stepper, slot, id));
        row = stepper.rowwise_factors(stepper.squares()[id]);
      }
      for_each_column<T>(update, [&](auto access, int64_t d) SIMD_LAMBDA {
        stepper.store(access, id, d, stepper.step(access, stepper.load(access, slot, id, d), row));
      });
    }
  }
}

}  // namespace

void update_rows(const RowUpdate& update) {
  dispatch(update, [&]<class T, Rule kRule>() {
    RowStepper<T, kRule> stepper(update);
    stepper.read_lr();
    parallel_for(update.count, grain_for(2 * update.features + 32),
                 [&](int64_t begin, int64_t end) { update_slots(stepper, begin, end); });
  });
}

}  // namespace torch_ops

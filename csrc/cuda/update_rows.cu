#include "common/update_rows.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

template <int N>
struct PackAccess {
  template <class T>
  HOST_DEVICE Pack<Acc<T>, N> load(const T* source) const {
    return load_pack<N>(source);
  }
  template <class T>
  HOST_DEVICE void store(T* target, const Pack<Acc<T>, N>& pack) const {
    store_pack(target, pack);
  }
};

template <class A, int N>
__device__ __forceinline__ Elements<A> element(const Elements<Pack<A, N>>& packs, int i) {
  return {packs.weight[i], packs.remainder[i], packs.gradient[i], packs.mean[i], packs.squares[i]};
}

// The row of a slot, or -1 for a spare one.
__device__ __forceinline__ int64_t row_of_slot(const RowUpdate& update, int64_t slot) {
  if (slot >= update.count) return -1;
  const int64_t id = update.id(slot), before = slot ? update.id(slot - 1) : -1;
  check_id("ids", id, update.rows);
  check_value(before <= id, "a gradient that passes for coalesced must have ascending indices");
  return id == before ? -1 : id;
}

// `lanes` neighbours share a row: up to a warp for a table, and one lane for a bias.
template <class T, Rule kRule, int N>
__global__ void update_rows_kernel(RowStepper<T, kRule> stepper, int lanes) {
  using A = Acc<T>;
  stepper.read_lr();
  const int64_t slot = global_thread() / lanes, id = row_of_slot(stepper.update, slot);
  // A lane without a row stays, for the sake of the shuffles and barriers.
  const bool has_row = id != -1;
  const int64_t first = lane() % lanes * N, features = has_row ? stepper.update.features : 0;
  const PackAccess<N> packs;
  const ScalarAccess<A> scalars;

  RowFactors<A> row = stepper.plain_factors();
  if constexpr (kRule == Rule::adamw) {
    if (has_row) row = stepper.adam_factors(A(stepper.steps_of(id)));
    __syncwarp();
    if (has_row && first == 0) stepper.count_step(id);
  } else if constexpr (kRule == Rule::rowwise_adagrad) {
    A sum = 0;
    for (int64_t d = first; d < features; d += lanes * N) {
      const auto old = stepper.load(packs, slot, id, d);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const A g = stepper.gradient(scalars, element(old, i));
        sum += g * g;
      }
    }
    sum = group_sum(sum, lanes);
    const A total = has_row ? stepper.accumulated(id, sum) : A(0);
    __syncwarp();
    if (has_row && first == 0) stepper.squares()[id] = total;
    row = stepper.rowwise_factors(total);
  }
#pragma unroll 1
  for (int64_t d = first; d < features; d += lanes * N) {
    auto values = stepper.load(packs, slot, id, d);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Elements<A> next = stepper.step(scalars, element(values, i), row);
      values.weight[i] = next.weight;
      values.remainder[i] = next.remainder;
      values.mean[i] = next.mean;
      values.squares[i] = next.squares;
    }
    stepper.store(packs, id, d, values);
  }
}

template <class T>
bool has_packs(const RowUpdate& update) {
  return update.column_stride == 1 && update.features % kPack<T> == 0 && update.row_stride % kPack<T> == 0 &&
         is_aligned(update.weight) && is_aligned(update.gradient) && is_aligned(update.mean) &&
         is_aligned(update.squares) && is_aligned(update.remainder);
}

}  // namespace

void update_rows(const RowUpdate& update) {
  dispatch(update, [&]<class T, Rule kRule>() {
    const bool is_wide = has_packs<T>(update);
    const int lanes = lanes_for(update.features / (is_wide ? kPack<T> : 1));
    launch(is_wide ? update_rows_kernel<T, kRule, kPack<T>> : update_rows_kernel<T, kRule, 1>,
           thread_each(update.count * lanes), RowStepper<T, kRule>(update), lanes);
  });
}

}  // namespace torch_ops

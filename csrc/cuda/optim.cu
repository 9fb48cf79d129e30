#include "common/optim.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

// `width` neighbouring lanes, a power of two, share a row: a warp for a table, and one lane for a bias.
template <class T, Rule kRule>
__global__ void update_rows_kernel(RowStepper<T, kRule> stepper, int width) {
  using A = Acc<T>;
  const RowUpdate& update = stepper.update;
  const int64_t slot = global_thread() / width, id = slot < update.count ? update.id(slot) : -1;
  if (id != -1) check_id("ids", id, update.rows);
  // A lane without a row stays, for the sake of the shuffles and barriers.
  const bool has_row = id != -1;
  const int64_t first = lane() % width, features = has_row ? update.features : 0;
  const ScalarAccess<A> access;

  RowFactors<A> row = stepper.plain_factors();
  if constexpr (kRule == Rule::adamw) {
    if (has_row) row = stepper.adam_factors(A(stepper.steps_of(id)));
    __syncwarp();
    if (has_row && first == 0) stepper.count_step(id);
  } else if constexpr (kRule == Rule::rowwise_adagrad) {
    A sum = 0;
    for (int64_t d = first; d < features; d += width) {
      const A g = stepper.gradient(access, slot, id, d);
      sum += g * g;
    }
    for (int distance = width / 2; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    const A total = has_row ? stepper.accumulated(id, sum) : A(0);
    __syncwarp();
    if (has_row && first == 0) stepper.squares()[id] = total;
    row = stepper.rowwise_factors(total);
  }
  for (int64_t d = first; d < features; d += width) stepper.step(access, slot, id, d, row);
}

}  // namespace

void update_rows(const RowUpdate& update) {
  int width = 1;
  while (width < kWarp && width < update.features) width *= 2;
  dispatch(update, [&]<class T, Rule kRule>() {
    launch(update_rows_kernel<T, kRule>, thread_each(update.count * width), RowStepper<T, kRule>(update),
           width);
  });
}

}  // namespace torch_ops

#include <cfloat>

#include "common/sampled_loss.h"
#include "cuda/rows.cuh"

namespace torch_ops {
namespace {

// `operands` hold `dtype`, which is a half type or A.
template <class A, int N>
__device__ void store_operands(Dtype dtype, void* operands, int64_t at, const Pack<A, N>& values) {
  if constexpr (std::is_same_v<A, float>) {
    if (dtype == Dtype::bfloat16) return store_pack(static_cast<BFloat16*>(operands) + at, values);
    if (dtype == Dtype::float16) return store_pack(static_cast<Half*>(operands) + at, values);
  }
  store_pack(static_cast<A*>(operands) + at, values);
}

__device__ bool keeps(const SampledBatch& batch, int64_t n, int64_t k) {
  return !batch.mask.data || batch.mask.row<uint8_t>(n)[k];
}

// A warp per group and negative.
template <class T, int N>
__global__ void gather_negatives_kernel(Table table, SampledBatch batch, SharedNegatives shared) {
  using A = Acc<T>;
  const int64_t slot = global_warp(), group = slot / batch.negatives, k = slot % batch.negatives;
  if (group >= batch.groups) return;
  const int64_t begin = group * batch.group_size(), end = begin + batch.group_size();
  bool is_used = false;
  for (int64_t first = begin; first < end && !is_used; first += kWarp) {
    const int64_t n = first + lane();
    is_used = __ballot_sync(kAllLanes, n < end && batch.is_counted(n) && keeps(batch, n, k));
  }
  const int64_t id = is_used ? batch.negative_ids.row<int64_t>(begin)[k] : -1;
  if (is_used) check_id("negatives", id, table.rows);
#pragma unroll 4
  for (int64_t d = lane() * N; d < table.features; d += kWarp * N) {
    const Pack<A, N> values = is_used ? load_columns<N>(table, table.row<T>(id), d) : Pack<A, N>{};
    store_operands(shared.operand_dtype, shared.rows, slot * table.features + d, values);
  }
  if (lane() > 0) return;
  shared.ids[slot] = id;
  static_cast<A*>(shared.biases)[slot] = is_used ? table.bias_of<T>(id) : A(0);
}

// Logits of one example, as objectives.h describes them. A lane always visits the same ones.
template <class A, class Loss>
struct WarpLogits {
  using Real = A;

  Loss loss;
  A* values;
  const A* log_counts;  // or null
  const int64_t* rows;  // those at -1 are passed over; null if there are none such
  int64_t count;

  __device__ A size() const {
    return sum([](A, A) { return A(1); });
  }
  template <class Body>
  __device__ A sum(const Body& body) const {
    A total = 0;
    for_each(body, [&](A term) { total += term; });
    return warp_sum(total);
  }
  template <class Body>
  __device__ A max(const Body& body) const {
    A peak = sizeof(A) == sizeof(float) ? -FLT_MAX : -DBL_MAX;
    for_each(body, [&](A term) { peak = term > peak ? term : peak; });
    return warp_max(peak);
  }

  template <class Body, class Collect>
  __device__ void for_each(const Body& body, const Collect& collect) const {
    for (int64_t j = lane(); j < count; j += kWarp) {
      if (rows && rows[j] < 0) continue;
      const A coefficient = coefficient_of(loss, log_counts ? log_counts[j] : A(0));
      collect(body(values[j], values[j] == -INFINITY ? A(0) : coefficient));
    }
  }
};

// The j-th of example n's own rows, or -1 if its loss does not use it.
__device__ int64_t own_row(const SampledBatch& batch, int64_t n, int64_t j, int64_t table_rows) {
  if (j < batch.targets) return batch.target_row(n, j, table_rows);
  if (!keeps(batch, n, j - batch.targets)) return -1;
  const int64_t id = batch.negative_ids.row<int64_t>(n)[j - batch.targets];
  check_id("negatives", id, table_rows);
  return id;
}

// A warp per example. Its logits stand in the buffers where their gradients will.
template <class T>
__global__ void sampled_loss_kernel(Table table, SampledBatch batch, Objective objective, const Acc<T>* input,
                                    SharedNegatives shared, LossOutputs out) {
  using A = Acc<T>;
  const int64_t n = global_warp(), shared_count = batch.groups ? batch.negatives : 0;
  if (n >= batch.examples) return;
  const bool is_counted = batch.is_counted(n);
  int64_t* const rows = out.rows + n * out.width;
  A* const own_logits = static_cast<A*>(out.grad_logits) + n * out.width;
  A* const shared_logits = static_cast<A*>(shared.logits) + n * shared_count;
  for (int64_t first = 0; first < out.width; first += kWarp) {
    const int64_t j = first + lane();
    const int64_t id = j < out.width && is_counted ? own_row(batch, n, j, table.rows) : -1;
    const A logit = lane_logit<T>(table, id, input + n * table.features);
    if (j >= out.width) continue;
    rows[j] = id;
    own_logits[j] = logit;
  }
  const A* biases =
      static_cast<const A*>(shared.biases) + (batch.groups ? n / batch.group_size() * shared_count : 0);
  const uint8_t* mask = batch.mask.row<uint8_t>(n);
  for (int64_t k = lane(); k < shared_count; k += kWarp) {
    const A logit = !mask || mask[k] ? shared_logits[k] + biases[k] : A(-INFINITY);
    shared_logits[k] = is_counted ? logit : A(0);
  }

  __syncwarp();  // The negatives follow the targets, so other lanes visit them than those that wrote them.
  const auto example_loss = [&]<class Loss>(const Loss& loss) -> A {
    const WarpLogits<A, Loss> targets{loss, own_logits, batch.target_log_counts<A>(n), rows, batch.targets};
    const WarpLogits<A, Loss> negatives{loss, batch.groups ? shared_logits : own_logits + batch.targets,
                                        batch.negative_log_count.row<A>(n),
                                        batch.groups ? nullptr : rows + batch.targets, batch.negatives};
    if constexpr (SumOfTerms<Loss>) {
      return sum_of_terms(loss, targets, /*sign=*/-1) + sum_of_terms(loss, negatives, /*sign=*/1);
    } else {
      return loss(targets, negatives);
    }
  };
  const A loss = is_counted ? objective.visit(example_loss) : A(0);
  __syncwarp();

  if (lane() == 0) out.set_loss(n, loss, is_counted);
  for (int64_t first = 0; shared.are_halves() && first < shared_count; first += kWarp) {
    const int64_t k = first + lane();
    const A grad_logit = k < shared_count ? shared_logits[k] : A(0);
    __syncwarp();  // The halves overwrite what other lanes have just read.
    if (k < shared_count) store_operands(shared.operand_dtype, shared_logits, k, Pack<A, 1>{grad_logit});
  }
  for (int64_t first = 0; out.grad_input && (first == 0 || first < out.width); first += kWarp) {
    const int64_t j = first + lane();
    add_lane_rows<T>(table, j < out.width ? rows[j] : -1, j < out.width ? own_logits[j] : A(0), first == 0,
                     static_cast<A*>(out.grad_input) + n * table.features);
  }
}

constexpr int kBiasWarps = 16;

// A block per group and 32 negatives. Its warps take turns at the examples.
template <class P>
__global__ void sum_bias_gradients_kernel(int64_t group_size, int64_t negatives, const P* grad_logits,
                                          const Acc<P>* scales, Acc<P>* sums) {
  using A = Acc<P>;
  const int64_t tiles = ceil_div(negatives, kWarp), group = blockIdx.x / tiles;
  const int64_t k = blockIdx.x % tiles * kWarp + lane(), end = (group + 1) * group_size;
  const int64_t stride = negatives * sizeof(A) / sizeof(P);
  A sum = 0;
  if (k < negatives) {
#pragma unroll 8
    for (int64_t n = group * group_size + threadIdx.x / kWarp; n < end; n += kBiasWarps) {
      sum += scales[n] * A(grad_logits[n * stride + k]);
    }
  }
  A* partial = shared_memory<A>();  // (kBiasWarps, kWarp)
  partial[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarp || k >= negatives) return;
  for (int warp = 1; warp < kBiasWarps; ++warp) sum += partial[warp * kWarp + lane()];
  sums[group * negatives + k] = sum;
}

}  // namespace

void gather_negatives(Table table, SampledBatch batch, SharedNegatives shared) {
  dispatch(table.dtype, [&]<class T>() {
    dispatch_pack<T>(has_packs<T>(table, shared.rows), [&]<int N>() {
      launch(gather_negatives_kernel<T, N>, warp_each(batch.groups * batch.negatives), table, batch, shared);
    });
  });
}

void sampled_loss(Table table, SampledBatch batch, Objective objective, const void* input,
                  SharedNegatives shared, LossOutputs out) {
  dispatch(table.dtype, [&]<class T>() {
    launch(sampled_loss_kernel<T>, row_grid(batch.examples), table, batch, objective,
           static_cast<const Acc<T>*>(input), shared, out);
  });
}

void sum_bias_gradients(Dtype operand_dtype, int64_t groups, int64_t group_size, int64_t negatives,
                        const void* grad_logits, const void* scales, void* sums) {
  dispatch(operand_dtype, [&]<class P>() {
    using A = Acc<P>;
    const Grid grid{groups * ceil_div(negatives, kWarp), kBiasWarps * kWarp, kBiasWarps * kWarp * sizeof(A)};
    launch(sum_bias_gradients_kernel<P>, grid, group_size, negatives, static_cast<const P*>(grad_logits),
           static_cast<const A*>(scales), static_cast<A*>(sums));
  });
}

// cuBLAS needs whole matrices to reach its rate.
bool try_fused_sampled_loss(Table, SampledBatch, Objective, const void*, FusedCall, LossOutputs) {
  return false;
}

}  // namespace torch_ops

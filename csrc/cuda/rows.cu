#include "cuda/rows.cuh"

namespace torch_ops {
namespace {

__device__ int64_t lane_id(const Table& table, RowIds rows, int64_t n, int64_t j, bool may_be_absent) {
  if (j >= rows.width) return -1;
  const int64_t id = rows.ids[n * rows.width + j];
  if (id != -1 || !may_be_absent) check_id("ids", id, table.rows);
  return id;
}

// A warp per example and 32 rows.
template <class T>
__global__ void row_logits_kernel(Table table, RowIds rows, bool may_be_absent, const Acc<T>* input,
                                  Acc<T>* logits) {
  const int64_t groups = ceil_div(rows.width, kWarp);
  const int64_t n = global_warp() / groups, j = global_warp() % groups * kWarp + lane();
  if (n >= rows.examples) return;
  const Acc<T> logit =
      lane_logit<T>(table, lane_id(table, rows, n, j, may_be_absent), input + n * table.features);
  if (j < rows.width) logits[n * rows.width + j] = logit;
}

template <class T>
__global__ void weighted_row_sums_kernel(Table table, RowIds rows, const Acc<T>* weights, Acc<T>* sums) {
  const int64_t n = global_warp();
  if (n >= rows.examples) return;
  for (int64_t first = 0; first == 0 || first < rows.width; first += kWarp) {
    const int64_t j = first + lane(), id = lane_id(table, rows, n, j, true);
    add_lane_rows<T>(table, id, id < 0 ? 0 : weights[n * rows.width + j], first == 0,
                     sums + n * table.features);
  }
}

}  // namespace

void row_logits(Table table, RowIds rows, bool may_be_absent, const void* input, void* logits) {
  dispatch(table.dtype, [&]<class T>() {
    launch(row_logits_kernel<T>, warp_each(rows.examples * ceil_div(rows.width, kWarp)), table, rows,
           may_be_absent, static_cast<const Acc<T>*>(input), static_cast<Acc<T>*>(logits));
  });
}

void weighted_row_sums(Table table, RowIds rows, const void* weights, void* sums) {
  dispatch(table.dtype, [&]<class T>() {
    launch(weighted_row_sums_kernel<T>, row_grid(rows.examples), table, rows,
           static_cast<const Acc<T>*>(weights), static_cast<Acc<T>*>(sums));
  });
}

}  // namespace torch_ops

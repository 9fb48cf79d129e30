// A table's gradient from terms sorted by row. No atomics, so it repeats exactly.
//
// A thread sums one pack of columns over one chunk of terms. A row that lies within a chunk is written at
// once. One that crosses a border leaves a partial sum in each of its chunks, and a second kernel adds those
// in order.
#include "cuda/table_gradient.cuh"

namespace torch_ops {
namespace {

constexpr int kTermsInFlight = 4;

// The length of a partial sum: the columns, and then the bias, padded to keep the next one aligned.
HOST_DEVICE int64_t partial_size(int64_t features) { return features + 4; }

// Every thread sums the bias beside its columns, and the one that has the first columns writes it.
template <class T, int N>
struct ColumnSums {
  using A = Acc<T>;
  struct Sum {
    Pack<A, N> columns;
    A bias;
  };

  GradientTerms terms;
  SortedTerms sorted;
  Workspace space;
  GradientRows result;

  HOST_DEVICE int64_t packs() const { return std::max<int64_t>(terms.features / N, 1); }
  __device__ int64_t chunk() const { return global_thread() / packs(); }
  __device__ int64_t column() const { return global_thread() % packs() * N; }
  __device__ int64_t row_at(int64_t position) const { return sorted.row_of(space.keys[position]); }
  __device__ Pack<A, N> load(const A* row, int64_t d) const {
    return N > 1 || terms.features ? load_pack<N>(row + d) : Pack<A, N>{};
  }

  // A chunk's sum of the row that it continues (side 0) or that it leaves unfinished (side 1).
  __device__ A* partial(int64_t chunk, int side) const {
    return static_cast<A*>(space.partial_sums) + (2 * chunk + side) * partial_size(terms.features);
  }
  __device__ void write_partial(A* target, int64_t d, const Sum& sum) const {
    if (terms.features) store_pack(target + d, sum.columns);
    if (d == 0) target[terms.features] = sum.bias;
  }

  __device__ void write_row(int64_t slot, int64_t row, int64_t d, const Sum& sum) const {
    const int64_t at = sorted.is_sparse ? slot : row;
    if (terms.features) store_pack(static_cast<T*>(result.weight) + at * terms.features + d, sum.columns);
    if (d == 0 && result.bias) static_cast<T*>(result.bias)[at] = T(sum.bias);
    if (d == 0 && sorted.is_sparse) result.name_slot(slot, row);
  }
};

template <class T, int N>
__global__ void sum_chunks_kernel(ColumnSums<T, N> job) {
  using A = Acc<T>;
  const Workspace& space = job.space;
  const int64_t chunk = job.chunk(), d = job.column(), first = chunk * space.chunk_size, count = *space.count;
  if (job.sorted.is_sparse) {
    const int64_t last_slot = std::min(first + space.chunk_size, job.result.slots);
    for (int64_t spare = std::max(first, *space.touched); spare < last_slot; ++spare)
      job.write_row(spare, job.row_at(count - 1), d, {});
  }
  if (first >= count) return;
  const int64_t end = std::min(first + space.chunk_size, count);
  const int64_t row_before = first ? job.row_at(first - 1) : -1,
                row_after = end < count ? job.row_at(end) : -1;
  int64_t row = job.row_at(first),
          slot = job.sorted.is_sparse ? space.rows_before(chunk) - (row == row_before) : 0;
  typename ColumnSums<T, N>::Sum sum{};
  const auto finish_row = [&] {
    if (row == row_before || row == row_after) {
      job.write_partial(job.partial(chunk, row != row_before), d, sum);
    } else {
      job.write_row(slot, row, d, sum);
    }
  };
#pragma unroll 1
  for (int64_t next = first; next < end; next += kTermsInFlight) {
    uint64_t keys[kTermsInFlight];
    GradientTerms::Term<A> terms[kTermsInFlight];
    Pack<A, N> values[kTermsInFlight];
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) keys[i] = space.keys[std::min(next + i, end - 1)];
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) terms[i] = job.sorted.template term_of<A>(job.terms, keys[i]);
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) values[i] = job.load(terms[i].source, d);
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      if (next + i >= end) break;
      if (job.sorted.row_of(keys[i]) != row) {
        finish_row();
        row = job.sorted.row_of(keys[i]);
        slot += 1;
        sum = {};
      }
      add_scaled(sum.columns, terms[i].weight, values[i]);
      sum.bias += terms[i].bias;
    }
  }
  finish_row();
}

// Finishes the row that begins in the thread's chunk and goes on past it.
template <class T, int N>
__global__ void join_chunks_kernel(ColumnSums<T, N> job) {
  using A = Acc<T>;
  const int64_t chunk = job.chunk(), d = job.column(), size = job.space.chunk_size, count = *job.space.count;
  const int64_t next = (chunk + 1) * size;
  if (next >= count) return;
  const int64_t row = job.row_at(next);
  if (row != job.row_at(next - 1) || (chunk > 0 && row == job.row_at(chunk * size - 1))) return;
  // Finding the last chunk first leaves a loop whose loads can all be in flight together.
  int64_t last = chunk + 1, end = ceil_div(count, size);
  for (int64_t stride = 1; end - last > 1; stride = std::min(2 * stride, end)) {
    const int64_t probe = std::min(last + stride, (last + end) / 2);
    if (job.row_at(probe * size) == row) {
      last = probe;
    } else {
      end = probe;
    }
  }
  const A* const begun = job.partial(chunk, 1);
  typename ColumnSums<T, N>::Sum sum{job.load(begun, d), begun[job.terms.features]};
#pragma unroll 8
  for (int64_t other = chunk + 1; other <= last; ++other) {
    add_scaled(sum.columns, A(1), job.load(job.partial(other, 0), d));
    sum.bias += job.partial(other, 0)[job.terms.features];
  }
  job.write_row(job.sorted.is_sparse ? job.space.rows_before(chunk + 1) - 1 : 0, row, d, sum);
}

template <class T, int N>
void launch_sums(const ColumnSums<T, N>& job) {
  const Grid grid = thread_each(job.space.chunks * job.packs());
  launch(sum_chunks_kernel<T, N>, grid, job);
  launch(join_chunks_kernel<T, N>, grid, job);
}

}  // namespace

int64_t sorting_workspace(const GradientTerms& terms, Dtype dtype) {
  const Workspace space(terms, nullptr);
  return space.words + space.chunks * partial_size(terms.features) * (dtype == Dtype::float64 ? 2 : 1);
}

void sum_terms(const GradientTerms& terms, const SortedTerms& sorted, GradientRows result) {
  const Workspace space(terms, sorted.workspace);
  dispatch(result.dtype, [&]<class T>() {
    if (!sorted.is_sparse) {
      zero_bytes(result.weight, result.table_rows * terms.features * sizeof(T));
      if (result.bias) zero_bytes(result.bias, result.table_rows * sizeof(T));
    }
    if (terms.features > 0 && terms.features % kPack<T> == 0 && is_aligned(terms.sources) &&
        is_aligned(terms.whole_weight)) {
      launch_sums<T, kPack<T>>({terms, sorted, space, result});
    } else {
      launch_sums<T, 1>({terms, sorted, space, result});
    }
  });
}

}  // namespace torch_ops

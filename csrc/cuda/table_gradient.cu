// A table's gradient from terms sorted by row. No atomics, so it repeats exactly.
//
// One row may have a term for every example, so warps take equal chunks of terms, not rows. A row that lies
// within a chunk is written at once. One that crosses a border leaves a partial sum in each of its chunks,
// and a second kernel adds those in order. The bias is treated as one more column.
#include "common/rows.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

static_assert(kTermsPerWarp == kWarp, "each lane fetches one term");

template <class A>
struct SortedTerm {
  GradientTerms::Term<A> term;
  int64_t id;
};

// A chunk's partial sum of the row that it continues (side 0) or that it leaves unfinished (side 1).
template <class A>
__device__ A& partial_sum(DeviceSortedTerms sorted, int64_t features, int64_t chunk, int side,
                          int64_t column) {
  return static_cast<A*>(sorted.scratch)[(2 * chunk + side) * (features + 1) + column];
}

// Writes one column of the row to which the term at `position` belongs.
template <class T>
__device__ void write_sum(DeviceSortedTerms sorted, GradientRows result, int64_t features, int64_t position,
                          int64_t column, Acc<T> sum) {
  const int64_t slot = result.ids ? sorted.ranks[position] - 1 : sorted.ids[position];
  if (column < features) {
    static_cast<T*>(result.weight)[slot * features + column] = T(sum);
    return;
  }
  if (result.bias) static_cast<T*>(result.bias)[slot] = T(sum);
  if (result.ids) result.name_slot(slot, sorted.ids[position]);
}

template <class T>
__global__ void sum_chunks_kernel(GradientTerms terms, DeviceSortedTerms sorted, GradientRows result) {
  using A = Acc<T>;
  const int64_t chunk = global_warp(), first = chunk * kWarp, features = terms.features;
  if (first >= sorted.count) return;
  const int count = std::min(int64_t(kWarp), sorted.count - first);
  SortedTerm<A>* staged = shared_memory<SortedTerm<A>>() + (threadIdx.x - lane());
  if (lane() < count) {
    const int64_t id = sorted.ids[first + lane()], number = sorted.terms[first + lane()];
    if (id != -1) check_id("ids", id, result.table_rows);
    const int64_t whole = number - terms.rows.examples * terms.rows.width;
    staged[lane()] = {whole >= 0 ? terms.term<A>(terms.rows.examples + whole, 0)
                                 : terms.term<A>(number / terms.rows.width, number % terms.rows.width),
                      id};
  }
  __syncwarp();
  const int64_t id_before = first ? sorted.ids[first - 1] : -1;
  const int64_t id_after = first + count < sorted.count ? sorted.ids[first + count] : -1;
  for (int64_t column = lane(); column <= features; column += kWarp) {
    A sum = 0;
    for (int i = 0; i < count; ++i) {
      const SortedTerm<A> item = staged[i];
      if (item.id < 0) continue;
      sum += column < features ? item.term.weight * item.term.source[column] : item.term.bias;
      if (i + 1 < count && staged[i + 1].id == item.id) continue;
      if (item.id == id_before || item.id == id_after) {
        partial_sum<A>(sorted, features, chunk, item.id != id_before, column) = sum;
      } else {
        write_sum<T>(sorted, result, features, first + i, column, sum);
      }
      sum = 0;
    }
  }
}

// A thread per chunk and column finishes the row that begins in that chunk and goes on past it.
template <class T>
__global__ void join_chunks_kernel(int64_t features, DeviceSortedTerms sorted, GradientRows result) {
  const int64_t chunk = global_thread() / (features + 1), column = global_thread() % (features + 1);
  const int64_t next = (chunk + 1) * kWarp;
  if (next >= sorted.count) return;
  const int64_t id = sorted.ids[next];
  if (id < 0 || id != sorted.ids[next - 1] || (chunk > 0 && id == sorted.ids[chunk * kWarp - 1])) return;
  // Finding the last chunk first leaves a loop whose loads can all be in flight together.
  int64_t last = chunk + 1;
  for (int64_t end = ceil_div(sorted.count, kWarp); end - last > 1;) {
    const int64_t middle = (last + end) / 2;
    (sorted.ids[middle * kWarp] == id ? last : end) = middle;
  }
  Acc<T> sum = partial_sum<Acc<T>>(sorted, features, chunk, 1, column);
#pragma unroll 8
  for (int64_t other = chunk + 1; other <= last; ++other)
    sum += partial_sum<Acc<T>>(sorted, features, other, 0, column);
  write_sum<T>(sorted, result, features, next, column, sum);
}

}  // namespace

void sum_terms(const GradientTerms& terms, DeviceSortedTerms sorted, GradientRows result) {
  dispatch(result.dtype, [&]<class T>() {
    const int64_t chunks = ceil_div(sorted.count, kWarp);
    launch(sum_chunks_kernel<T>, {warp_each(chunks).blocks, kBlock, kBlock * sizeof(SortedTerm<Acc<T>>)},
           terms, sorted, result);
    launch(join_chunks_kernel<T>, thread_each(chunks * (terms.features + 1)), terms.features, sorted, result);
  });
}

}  // namespace torch_ops

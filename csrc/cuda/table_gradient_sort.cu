// A stable radix sort of a gradient's terms by row, a digit at a time.
//
// ATen's sort would take all 64 bits of every id, padding included, and its index beside it. This one takes
// only the bits that the table's rows need. Its first pass drops the padding, and the host never learns how
// much.
#include "cuda/table_gradient.cuh"

namespace torch_ops {
namespace {

static_assert(kDigits == kBlock, "each thread sums one digit's counts");
constexpr int kWarps = kBlock / kWarp;
constexpr uint64_t kNoKey = ~uint64_t(0);

struct SortPass {
  GradientTerms terms;
  SortedTerms sorted;
  Workspace space;
  const uint64_t* from;  // null in the first pass, which makes the keys
  uint64_t* to;
  int shift;

  __device__ unsigned digit(uint64_t key) const { return key >> shift & (kDigits - 1); }

  __device__ uint64_t make_key(unsigned position) const {
    const int64_t whole = position - terms.rows.examples * terms.rows.width;
    const int64_t id = whole >= 0 ? terms.whole_ids[whole] : terms.rows.ids[position];
    terms.check(id, sorted.table_rows);
    if (terms.source_rows) check_id("source_rows", terms.source_rows[position], terms.source_count);
    if (id < 0) return kNoKey;
    if (whole >= 0) return sorted.key(id, terms.rows.examples + whole, 0);
    const unsigned width = terms.rows.width;
    return sorted.key(id, terms.name_of(position / width), position % width);
  }

  // All lanes call body(key) together, over their warp's equal share of the keys, in order.
  template <class Body>
  __device__ void for_each_key(Body body) const {
    const int64_t count = from ? *space.count : terms.count();
    const int64_t share = ceil_div(count, space.tiles * kBlock) * kWarp;
    const int64_t begin = global_warp() * share, end = std::min(begin + share, count);
    for (int64_t first = begin; first < end; first += kWarp) {
      const int64_t position = first + lane();
      body(position >= end ? kNoKey : from ? from[position] : make_key(position));
    }
  }

  // Fills `counts`, (kWarps, kDigits), and returns the block's count of this thread's digit.
  __device__ unsigned count_digits(unsigned* counts) const {
    for (int warp = 0; warp < kWarps; ++warp) counts[warp * kDigits + threadIdx.x] = 0;
    __syncthreads();
    for_each_key([&](uint64_t key) {
      if (key != kNoKey) atomicAdd(&counts[threadIdx.x / kWarp * kDigits + digit(key)], 1u);
    });
    __syncthreads();
    unsigned sum = 0;
    for (int warp = 0; warp < kWarps; ++warp) sum += counts[warp * kDigits + threadIdx.x];
    return sum;
  }
};

struct PrefixSum {
  unsigned before, total;
};

// Sums `value` over the block's earlier threads, and over all. `warp_sums` is kWarps of shared memory.
__device__ PrefixSum block_prefix_sum(unsigned value, unsigned* warp_sums) {
  unsigned running = value;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const unsigned earlier = __shfl_up_sync(kAllLanes, running, distance);
    if (lane() >= distance) running += earlier;
  }
  if (lane() == kWarp - 1) warp_sums[threadIdx.x / kWarp] = running;
  __syncthreads();
  PrefixSum sum{running - value, 0};
  for (unsigned warp = 0; warp < kWarps; ++warp) {
    if (warp < threadIdx.x / kWarp) sum.before += warp_sums[warp];
    sum.total += warp_sums[warp];
  }
  __syncthreads();
  return sum;
}

__global__ void count_digits_kernel(SortPass pass) {
  pass.space.digit_counts[global_thread()] = pass.count_digits(shared_memory<unsigned>());
}

// A key goes after those of lower digits, and those of its own digit in earlier blocks, warps and lanes.
__global__ void scatter_keys_kernel(SortPass pass) {
  unsigned* const counts = shared_memory<unsigned>();
  unsigned in_all_blocks = pass.count_digits(counts), in_earlier_blocks = 0;
#pragma unroll 8
  for (unsigned block = 0; block < gridDim.x; ++block) {
    const unsigned count = block == blockIdx.x ? 0 : pass.space.digit_counts[block * kDigits + threadIdx.x];
    in_all_blocks += count;
    if (block < blockIdx.x) in_earlier_blocks += count;
  }
  const PrefixSum digits = block_prefix_sum(in_all_blocks, counts + kWarps * kDigits);
  if (!pass.from && global_thread() == 0) *pass.space.count = digits.total;
  unsigned position = digits.before + in_earlier_blocks;
  for (int warp = 0; warp < kWarps; ++warp) {
    const unsigned count = counts[warp * kDigits + threadIdx.x];
    counts[warp * kDigits + threadIdx.x] = position;
    position += count;
  }
  __syncthreads();

  unsigned* const positions = counts + threadIdx.x / kWarp * kDigits;
  pass.for_each_key([&](uint64_t key) {
    const unsigned digit = key == kNoKey ? kDigits : pass.digit(key);
    const unsigned peers = __match_any_sync(kAllLanes, digit), earlier = __popc(peers & ((1u << lane()) - 1));
    if (key != kNoKey) pass.to[positions[digit] + earlier] = key;
    __syncwarp();
    if (key != kNoKey && earlier == 0) positions[digit] += __popc(peers);
    __syncwarp();
  });
}

// A thread per chunk counts the rows that begin in it.
__global__ void count_rows_kernel(SortedTerms sorted, Workspace space) {
  const int64_t chunk = global_thread(), end = std::min((chunk + 1) * space.chunk_size, *space.count);
  unsigned rows = 0;
#pragma unroll 8
  for (int64_t i = chunk * space.chunk_size; i < end; ++i)
    rows += i == 0 || sorted.row_of(space.keys[i] ^ space.keys[i - 1]) != 0;
  const PrefixSum sum = block_prefix_sum(rows, shared_memory<unsigned>());
  if (chunk < space.chunks) space.chunk_rows[chunk] = sum.before;
  if (threadIdx.x == 0) space.block_rows[blockIdx.x] = sum.total;
}

// One block turns the blocks' counts into the sums of those before them.
__global__ void number_rows_kernel(Workspace space) {
  const int64_t blocks = ceil_div(space.chunks, kBlock);
  unsigned touched = 0;
  for (int64_t first = 0; first < blocks; first += kBlock) {
    const int64_t block = first + threadIdx.x;
    const PrefixSum sum =
        block_prefix_sum(block < blocks ? space.block_rows[block] : 0, shared_memory<unsigned>());
    if (block < blocks) space.block_rows[block] = touched + sum.before;
    touched += sum.total;
  }
  if (threadIdx.x == 0) *space.touched = touched;
}

}  // namespace

void sort_terms(const GradientTerms& terms, const SortedTerms& sorted) {
  const Workspace space(terms, sorted.workspace);
  const Grid tiles{space.tiles, kBlock, kWarps * (kDigits + 1) * sizeof(unsigned)};
  const int passes = std::max<int>(ceil_div(bits_for(sorted.table_rows), kDigitBits), 1);
  SortPass pass{terms, sorted, space, nullptr, nullptr, sorted.term_bits};
  for (int left = passes; left > 0; --left) {
    pass.from = pass.to;
    pass.to = left % 2 ? space.keys : space.spare_keys;
    if (space.tiles > 1) launch(count_digits_kernel, tiles, pass);
    launch(scatter_keys_kernel, tiles, pass);
    pass.shift += kDigitBits;
  }
  if (!sorted.is_sparse) return;
  launch(count_rows_kernel, {ceil_div(space.chunks, kBlock), kBlock, kWarps * sizeof(unsigned)}, sorted,
         space);
  launch(number_rows_kernel, {1, kBlock, kWarps * sizeof(unsigned)}, space);
}

int64_t touched_rows_if_known(const SortedTerms&) { return -1; }

bool ascend_strictly(const int64_t*, int64_t, int64_t, bool is_promised) { return is_promised; }

}  // namespace torch_ops

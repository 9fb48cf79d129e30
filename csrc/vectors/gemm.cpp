#include "vectors/gemm.h"

#include <array>

#include "cpu/parallel.h"

#define UNROLLED _Pragma("GCC unroll 16")

namespace torch_ops::gemm {
namespace {

using simd::kLanes;
using simd::Vec;

// A block of A and one of B stay in the second-level cache together. Summing by blocks also limits rounding.
constexpr int64_t kBlockRows = 16 * kTileRows, kBlockDepth = 256;
template <class T>
constexpr int64_t kBlockColumns = 2048 / sizeof(T);
// Up to this many rows of A, packing B costs more than it saves.
constexpr int64_t kFewRows = 2 * kTileRows;

// Threads share the depth of a product that has no more results than this.
constexpr int64_t kSmallResult = 1 << 14;

// The size of equal parts of `count` that are at most `limit`.
int64_t even_part(int64_t count, int64_t limit) {
  return count <= limit ? count : ceil_div(count, ceil_div(count, limit));
}

// Rows x Vectors of C, whose last vector has `last_lanes` columns. B is readable in whole vectors.
template <class T, int Rows, int Vectors>
void tile(int64_t k, const Matrix<T>& a, const T* b, int64_t b_stride, T* c, int64_t c_stride, int last_lanes,
          bool add) {
  Vec<T> sums[Rows][Vectors];
  UNROLLED for (int i = 0; i < Rows; ++i) {
    UNROLLED for (int v = 0; v < Vectors; ++v) sums[i][v] = Vec<T>{};
  }
  const T* column = a.data;
  const int64_t row_stride = a.row_stride, column_stride = a.column_stride;
  const auto add_product = [&](Vec<T>(&sums)[Rows][Vectors]) SIMD_LAMBDA {
    Vec<T> row[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) row[v] = simd::load(b + v * kLanes<T>);
    UNROLLED for (int i = 0; i < Rows; ++i) {
      const Vec<T> factor = simd::broadcast(column[i * row_stride]);
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[i][v] += factor * row[v];
    }
    column += column_stride, b += b_stride;
  };
  if constexpr (Rows == 1) {
    // So few sums would wait for their own additions, so every other term goes to a second set.
    Vec<T> others[Rows][Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) others[0][v] = Vec<T>{};
    for (; k > 2; k -= 2) add_product(sums), add_product(others);
    UNROLLED for (int v = 0; v < Vectors; ++v) sums[0][v] += others[0][v];
  }
  do add_product(sums);
  while (--k);
  UNROLLED for (int i = 0; i < Rows; ++i) {
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      T* target = c + i * c_stride + v * kLanes<T>;
      const int lanes = v + 1 < Vectors ? kLanes<T> : last_lanes;
      simd::store(target, add ? sums[i][v] + simd::load(target, lanes) : sums[i][v], lanes);
    }
  }
}

template <class T>
constexpr auto kTiles = []<size_t... I>(std::index_sequence<I...>) {
  return std::array{&tile<T, I / kTileVectors + 1, I % kTileVectors + 1>...};
}(std::make_index_sequence<kTileRows * kTileVectors>{});

// B as strips of kTileColumns columns, packed or in place.
template <class T>
struct Panels {
  const T* data;
  int64_t row_stride, panel_stride;
};

template <class T>
void multiply_block(int64_t m, int64_t n, int64_t k, Matrix<T> a, Panels<T> b, T* c, int64_t c_stride,
                    bool add) {
  for (int64_t column = 0; column < n; column += kTileColumns<T>, b.data += b.panel_stride) {
    const int width = std::min(n - column, kTileColumns<T>), vectors = ceil_div(width, kLanes<T>);
    for (int64_t row = 0, rows; row < m; row += rows) {
      // The last two tiles share their rows evenly, since one of a row or two would wait on its own sums.
      rows = m - row <= kTileRows ? m - row : std::min<int64_t>((m - row + 1) / 2, kTileRows);
      kTiles<T>[(rows - 1) * kTileVectors + vectors - 1](k, a.from(row, 0), b.data, b.row_stride,
                                                         c + row* c_stride + column, c_stride,
                                                         width - (vectors - 1)* kLanes<T>, add);
    }
  }
}

template <class T>
void multiply_panels(int64_t m, int64_t n, int64_t k, Matrix<T> a, Panels<T> b, T* c, int64_t c_stride,
                     bool add) {
  if (k == 0 && !add) {
    for (int64_t row = 0; row < m; ++row) std::fill_n(c + row * c_stride, n, T(0));
  }
  // The columns of a wide transposed A would each need a page of their own, and share few cache sets.
  const bool gathers = a.row_stride == 1 && a.column_stride > kBlockRows && n > kTileColumns<T>;

  const int64_t depth_step = even_part(k, kBlockDepth);
  for (int64_t row = 0; row < m; row += kBlockRows) {
    const int64_t rows = std::min(m - row, kBlockRows);
    for (int64_t first = 0; first < k; first += depth_step) {
      const int64_t depth = std::min(k - first, depth_step);
      Matrix<T> block = a.from(row, first);
      if (gathers) {
        static thread_local Buffer<T> gathered;
        T* copy = gathered.reserve(kBlockRows * kBlockDepth);
        for (int64_t p = 0; p < depth; ++p) {
          simd::for_each_vector<T>(rows, [&](int64_t i, int lanes) SIMD_LAMBDA {
            simd::store(copy + p * kBlockRows + i, simd::load(block.from(0, p).data + i, lanes));
          });
        }
        block = {copy, 1, kBlockRows};
      }
      multiply_block<T>(rows, n, depth, block, {b.data + first * b.row_stride, b.row_stride, b.panel_stride},
                        c + row * c_stride, c_stride, add || first > 0);
    }
  }
}

// The lanes of one half of `a` and of `b`, in turn.
template <int Half, class V, size_t... I>
SIMD_INLINE V interleave(V a, V b, std::index_sequence<I...>) {
  constexpr int kCount = sizeof...(I);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Half * kCount / 2 + I / 2 + I % 2 * kCount)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(Half * kCount / 2 + I / 2 + I % 2 * kCount)...});
#endif
}

template <class T>
SIMD_INLINE void transpose(Vec<T> (&square)[kLanes<T>]) {
  constexpr int kHalf = kLanes<T> / 2;
  constexpr auto kIndices = std::make_index_sequence<kLanes<T>>{};
  UNROLLED for (int round = 1; round < kLanes<T>; round *= 2) {
    Vec<T> mixed[kLanes<T>];
    UNROLLED for (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = interleave<0>(square[i], square[i + kHalf], kIndices);
      mixed[2 * i + 1] = interleave<1>(square[i], square[i + kHalf], kIndices);
    }
    UNROLLED for (int i = 0; i < kLanes<T>; ++i) square[i] = mixed[i];
  }
}

// One vector's width of a panel, from the first `columns` columns of a B whose rows are not contiguous.
template <class T>
void pack_strided(Matrix<T> b, int64_t k, int columns, T* target) {
  int64_t p = 0;
  for (; b.row_stride == 1 && p + kLanes<T> <= k; p += kLanes<T>) {
    Vec<T> square[kLanes<T>];
    UNROLLED for (int j = 0; j < kLanes<T>; ++j) {
      square[j] = j < columns ? simd::load(b.from(p, j).data) : Vec<T>{};
    }
    transpose<T>(square);
    UNROLLED for (int i = 0; i < kLanes<T>; ++i) simd::store(target + (p + i) * kTileColumns<T>, square[i]);
  }
  for (; p < k; ++p) {
    simd::store(target + p * kTileColumns<T>, Vec<T>{});
    for (int j = 0; j < columns; ++j) target[p * kTileColumns<T> + j] = *b.from(p, j).data;
  }
}

// For contiguous rows of A and contiguous columns of B. Each column is fetched once for all rows.
template <class T>
void multiply_by_dots(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, T* c, int64_t c_stride,
                      bool add) {
  for (int64_t column = 0; column < n; column += kLanes<T>) {
    const int columns = std::min<int64_t>(n - column, kLanes<T>);
    for (int64_t row = 0; row < m; ++row) {
      Vec<T> sums[kLanes<T>];
      UNROLLED for (int j = 0; j < kLanes<T>; ++j) sums[j] = Vec<T>{};
      simd::for_each_vector<T>(k, [&](int64_t p, int lanes) SIMD_LAMBDA {
        const Vec<T> factors = simd::load(a.from(row, p).data, lanes);
        UNROLLED for (int j = 0; j < kLanes<T>; ++j) {
          sums[j] += factors * simd::load(b.from(p, column + std::min(j, columns - 1)).data, lanes);
        }
      });
      // Each round halves the vectors, and the last leaves the total of sums[j] in lane j.
      constexpr auto kIndices = std::make_index_sequence<kLanes<T>>{};
      UNROLLED for (int half = kLanes<T> / 2; half > 0; half /= 2) {
        UNROLLED for (int j = 0; j < half; ++j) {
          sums[j] = interleave<0>(sums[j], sums[j + half], kIndices) +
                    interleave<1>(sums[j], sums[j + half], kIndices);
        }
      }
      T* target = c + row * c_stride + column;
      simd::store(target, add ? sums[0] + simd::load(target, columns) : sums[0], columns);
    }
  }
}

template <class T>
void sum_of_parts(int64_t parts, int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, T* c,
                  int64_t c_stride, bool add) {
  Buffer<T> buffer;
  const int64_t size = ceil_div(m * n, kLanes<T>) * kLanes<T>;
  T* others = buffer.reserve((parts - 1) * size);
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t first = k * part / parts, depth = k * (part + 1) / parts - first;
      multiply(m, n, depth, a.from(0, first), b.from(first, 0), part ? others + (part - 1) * size : c,
               part ? n : c_stride, add && !part);
    }
  });
  for (int64_t row = 0; row < m; ++row) {
    simd::for_each_vector<T>(n, [&](int64_t column, int lanes) SIMD_LAMBDA {
      Vec<T> sum = simd::load(c + row * c_stride + column, lanes);
      for (int64_t i = 0; i < parts - 1; ++i) sum += simd::load(others + i * size + row * n + column, lanes);
      simd::store(c + row * c_stride + column, sum, lanes);
    });
  }
}

}  // namespace

template <class T>
void Packed<T>::pack(Matrix<T> b, int64_t k, int64_t n) {
  constexpr int64_t kWidth = kTileColumns<T>;
  T* panels = panels_.reserve(ceil_div(n, kWidth) * kWidth * k);
  k_ = k, n_ = n;
  const auto top = [&](int64_t column) { return panels + column / kWidth * kWidth * k + column % kWidth; };
  if (b.column_stride == 1) {
    for (int64_t p = 0; p < k; ++p) {
      simd::for_each_vector<T>(n, [&](int64_t column, int lanes) SIMD_LAMBDA {
        simd::store(top(column) + p * kWidth, simd::load(b.from(p, column).data, lanes));
      });
    }
  } else {
    for (int64_t column = 0; column < n; column += kLanes<T>) {
      pack_strided(b.from(0, column), k, std::min<int64_t>(n - column, kLanes<T>), top(column));
    }
  }
}

template <class T>
void Packed<T>::multiply_columns(int64_t m, Matrix<T> a, int64_t begin, int64_t end, T* c, int64_t c_stride,
                                 bool add) const {
  multiply_panels<T>(m, end - begin, k_, a,
                     {panels_.data() + begin * k_, kTileColumns<T>, kTileColumns<T> * k_}, c, c_stride, add);
}

template <class T>
void multiply(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, T* c, int64_t c_stride, bool add) {
  if (m == 0) return;
  if (m <= kTileRows && a.column_stride == 1 && b.row_stride == 1 && b.column_stride != 1) {
    return multiply_by_dots(m, n, k, a, b, c, c_stride, add);
  }
  const int64_t in_place = k == 0 ? n : m <= kFewRows && b.column_stride == 1 ? n - n % kLanes<T> : 0;
  if (in_place)
    multiply_panels<T>(m, in_place, k, a, {b.data, b.row_stride, kTileColumns<T>}, c, c_stride, add);

  static thread_local Packed<T> block;
  const int64_t depth_step = even_part(k, kBlockDepth);
  for (int64_t column = in_place; column < n; column += kBlockColumns<T>) {
    for (int64_t first = 0; first < k; first += depth_step) {
      block.pack(b.from(first, column), std::min(k - first, depth_step),
                 std::min(n - column, kBlockColumns<T>));
      block.multiply(m, a.from(0, first), c + column, c_stride, add || first > 0);
    }
  }
}

template <class T>
void parallel_multiply(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, T* c, int64_t c_stride,
                       bool add) {
  constexpr double kWorthAThread = 1 << 19;  // multiplications; fetching B counts as a few more rows
  const double work = (m + 4.0) * std::max<int64_t>(n, kLanes<T>) * k;
  const int64_t parts = std::clamp<double>(work / kWorthAThread, 1, thread_count());
  if (parts == 1 || m == 0 || n == 0) return multiply(m, n, k, a, b, c, c_stride, add);
  if (m * n <= kSmallResult && k >= parts * kBlockDepth)
    return sum_of_parts(parts, m, n, k, a, b, c, c_stride, add);
  // A grid of blocks of C. Each thread packs its own columns of B, which costs about as much as 16 rows.
  int64_t rows = m, columns = n;
  for (int64_t across = 1; across <= parts; ++across) {
    const int64_t height = ceil_div(m, parts / across);
    const int64_t width = std::min(n, ceil_div(n, across * kLanes<T>) * kLanes<T>);
    if ((height + 16) * (width + 16) < (rows + 16) * (columns + 16)) rows = height, columns = width;
  }
  const int64_t across = ceil_div(n, columns);
  parallel_for(ceil_div(m, rows) * across, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t row = part / across * rows, column = part % across * columns;
      multiply(std::min(m - row, rows), std::min(n - column, columns), k, a.from(row, 0), b.from(0, column),
               c + row * c_stride + column, c_stride, add);
    }
  });
}

#define INSTANTIATE(T)                                                                        \
  template class Packed<T>;                                                                   \
  template void multiply(int64_t, int64_t, int64_t, Matrix<T>, Matrix<T>, T*, int64_t, bool); \
  template void parallel_multiply(int64_t, int64_t, int64_t, Matrix<T>, Matrix<T>, T*, int64_t, bool);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace torch_ops::gemm

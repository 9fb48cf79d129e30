#include "vectors/gemm.h"

#include <array>

#include "cpu/parallel.h"
#include "vectors/transpose.h"

namespace torch_ops::gemm {
namespace {

// The kernels work in words, which fill one lane each: a float, a double, or two BFloat16 that are neighbours
// along k. A word of the last kind is carried as a float, but no float arithmetic touches it.
template <class T>
using Word = Acc<T>;
template <class T>
using Words = simd::Vec<Word<T>>;
template <class T>
constexpr int kLanes = simd::kLanes<Word<T>>;
template <class T>
constexpr int kPerWord = sizeof(Word<T>) / sizeof(T);

// A block of A and one of B stay in the second-level cache together. Summing by blocks also limits rounding.
constexpr int64_t kBlockRows = 16 * kTileRows, kBlockWords = 256;
template <class T>
constexpr int64_t kBlockColumns = 2048 / sizeof(Word<T>);
// Up to this many rows of A, packing B costs more than it saves.
constexpr int64_t kFewRows = 2 * kTileRows;

// Threads share the depth of a product that has no more results than this.
constexpr int64_t kSmallResult = 1 << 14;

// The depth of equal blocks of k, in whole words.
template <class T>
int64_t block_depth(int64_t k) {
  const int64_t words = ceil_div(k, kPerWord<T>);
  return kPerWord<T> * (words <= kBlockWords ? words : ceil_div(words, ceil_div(words, kBlockWords)));
}

// sums += a b, word by word.
template <class T>
SIMD_INLINE void accumulate(Words<T>& sums, Words<T> a, Words<T> b) {
  if constexpr (kPerWord<T> == 1) {
    sums = simd::multiply_add(a, b, sums);
  } else {
#ifdef __AVX512F__
    Words<T> total = sums;  // With an array's element as its operand, g++ keeps the array in memory.
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    sums = total;
#endif
  }
}

template <class T>
SIMD_INLINE Words<T> broadcast_word(const T* source) {
  simd::Bits<Word<T>> bits;
  std::memcpy(&bits, source, sizeof(bits));
  return Words<T>(simd::broadcast(bits));
}

// `count` elements that are neighbours along k, and then zeros.
template <class T>
SIMD_INLINE Words<T> load_along_depth(const T* source, int count) {
  if constexpr (kPerWord<T> == 1) {
    return simd::load(source, count);
  } else {
    return Words<T>(simd::read<simd::Vec<uint16_t>>(source, count));
  }
}

// `count` words, from rows of contiguous elements that lie `stride` apart along k. `depth` rows are left.
template <class T>
SIMD_INLINE Words<T> load_across_depth(const T* source, int64_t stride, int64_t depth, int count) {
  if constexpr (kPerWord<T> == 1) {
    return simd::load(source, count);
  } else {
    using Bits = simd::Vec<uint32_t>;
    const Bits second = depth > 1 ? Bits(simd::load(source + stride, count)) : Bits{};
    return Words<T>(Bits(simd::load(source, count)) >> 16 | second);
  }
}

// Rows x Vectors of C, whose last vector has `last_lanes` columns. B is readable in whole vectors, and the
// column stride of A is that between its words.
template <class T, int Rows, int Vectors>
void tile(int64_t words, const Matrix<T>& a, const Word<T>* b, int64_t b_stride, Acc<T>* c, int64_t c_stride,
          int last_lanes, bool add, Prefetch::Run ahead) {
  Words<T> sums[Rows][Vectors];
  SIMD_UNROLLED for (int i = 0; i < Rows; ++i) {
    SIMD_UNROLLED for (int v = 0; v < Vectors; ++v) sums[i][v] = Words<T>{};
  }
  // A deep tile has time to fetch its part of C, which may have come from memory.
  for (int i = 0; words >= 96 && i < Rows; ++i) {
    SIMD_UNROLLED for (int v = 0; v < Vectors; ++v) __builtin_prefetch(c + i * c_stride + v * kLanes<T>, 1);
  }
  const T* column = a.data;
  const int64_t row_stride = a.row_stride, column_stride = a.column_stride;
  const auto add_product = [&](Words<T>(&sums)[Rows][Vectors]) SIMD_LAMBDA {
    Words<T> row[Vectors];
    SIMD_UNROLLED for (int v = 0; v < Vectors; ++v) row[v] = simd::load(b + v * kLanes<T>);
    SIMD_UNROLLED for (int i = 0; i < Rows; ++i) {
      const Words<T> factor = broadcast_word(column + i * row_stride);
      SIMD_UNROLLED for (int v = 0; v < Vectors; ++v) accumulate<T>(sums[i][v], factor, row[v]);
    }
    column += column_stride;
    b += b_stride;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead.start), 0, 2);
    ahead.start += ahead.stride;
  };
  if constexpr (Rows == 1) {
    // So few sums would wait for their own additions, so every other term goes to a second set.
    Words<T> others[Rows][Vectors];
    SIMD_UNROLLED for (int v = 0; v < Vectors; ++v) others[0][v] = Words<T>{};
    for (; words > 2; words -= 2) {
      add_product(sums);
      add_product(others);
    }
    SIMD_UNROLLED for (int v = 0; v < Vectors; ++v) sums[0][v] += others[0][v];
  }
  do add_product(sums);
  while (--words);
  SIMD_UNROLLED for (int i = 0; i < Rows; ++i) {
    SIMD_UNROLLED for (int v = 0; v < Vectors; ++v) {
      Acc<T>* target = c + i * c_stride + v * kLanes<T>;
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
  const Word<T>* data;
  int64_t row_stride, panel_stride;
};

// Writes B (k x n) as rows of words that lie `stride` apart, in whole vectors.
template <class T>
void write_words(Matrix<T> b, int64_t k, int64_t n, Word<T>* target, int64_t stride) {
  constexpr int kSquareDepth = kLanes<T> * kPerWord<T>;
  if (b.column_stride == 1) {
    for (int64_t p = 0; p < k; p += kPerWord<T>, target += stride) {
      simd::for_each_vector<Word<T>>(n, [&](int64_t j, int lanes) SIMD_LAMBDA {
        simd::store(target + j, load_across_depth(b.from(p, j).data, b.row_stride, k - p, lanes));
      });
    }
    return;
  }
  for (int64_t column = 0; column < n; column += kLanes<T>, target += kLanes<T>) {
    const int columns = std::min<int64_t>(n - column, kLanes<T>);
    const auto write_square = [&](int64_t p, int depth, int columns) SIMD_LAMBDA {
      Words<T> square[kLanes<T>];
      const T* source = b.data + p + column * b.column_stride;
      SIMD_UNROLLED for (int j = 0; j < kLanes<T>; ++j, source += j < columns ? b.column_stride : 0) {
        square[j] = j < columns ? load_along_depth(source, depth) : Words<T>{};
      }
      simd::transpose(square);
      Word<T>* words = target + p / kPerWord<T> * stride;
      SIMD_UNROLLED for (int i = 0; i < kLanes<T>; ++i) {
        if (i * kPerWord<T> < depth) simd::store(words + i * stride, square[i]);
      }
    };
    for (int64_t p = 0; p < k && b.row_stride == 1; p += kSquareDepth) {
      if (columns == kLanes<T> && p + kSquareDepth <= k) {
        write_square(p, kSquareDepth, kLanes<T>);
      } else {
        write_square(p, std::min<int64_t>(k - p, kSquareDepth), columns);
      }
    }
    for (int64_t p = 0; p < k && b.row_stride != 1; ++p) {
      Word<T>* words = target + p / kPerWord<T> * stride;
      if (p % kPerWord<T> == 0) simd::store(words, Words<T>{});
      for (int j = 0; j < columns; ++j) {
        std::memcpy(reinterpret_cast<T*>(words + j) + p % kPerWord<T>, b.from(p, column + j).data, sizeof(T));
      }
    }
  }
}

// A block of A with the column stride between its words: in place, or gathered into this thread's memory.
template <class T>
Matrix<T> block_of_words(Matrix<T> a, int64_t rows, int64_t depth, int64_t n) {
  // The columns of a wide transposed A would each need a page of their own, and share few cache sets.
  const bool is_scattered = a.row_stride == 1 && a.column_stride > kBlockRows && n > kTileColumns<T>;
  const bool has_whole_words = kPerWord<T> == 1 || (a.column_stride == 1 && depth % 2 == 0);
  if (has_whole_words && !is_scattered) return {a.data, a.row_stride, a.column_stride * kPerWord<T>};
  static thread_local Buffer<Word<T>> buffer;
  Word<T>* gathered = buffer.reserve(2 * kBlockRows * kBlockWords);
  write_words(a.transposed(), depth, rows, gathered, kBlockRows);
  if (kPerWord<T> == 1 || !has_matrix_unit()) {
    return {reinterpret_cast<const T*>(gathered), kPerWord<T>, kBlockRows * kPerWord<T>};
  }
  Word<T>* by_rows = gathered + kBlockRows * kBlockWords;
  write_words<Word<T>>({gathered, 1, kBlockRows}, rows, ceil_div(depth, kPerWord<T>), by_rows, kBlockWords);
  return {reinterpret_cast<const T*>(by_rows), kBlockWords * kPerWord<T>, kPerWord<T>};
}

template <class T>
void multiply_block(int64_t m, int64_t n, int64_t words, Matrix<T> a, Panels<T> b, Acc<T>* c,
                    int64_t c_stride, bool add, Prefetch* prefetch = nullptr) {
  for (int64_t column = 0; column < n; column += kTileColumns<T>, b.data += b.panel_stride) {
    const int width = std::min(n - column, kTileColumns<T>), vectors = ceil_div(width, kLanes<T>);
    if constexpr (kPerWord<T> == 2) {
      if (a.row_stride >= 2 * words && has_matrix_unit()) {
        matrix_unit_product(m, width, 2 * words, a.data, a.row_stride, reinterpret_cast<const T*>(b.data),
                            c + column, c_stride, add);
        continue;
      }
    }
    for (int64_t row = 0, rows; row < m; row += rows) {
      // The last two tiles share their rows evenly, since one of a row or two would wait on its own sums.
      rows = m - row <= kTileRows ? m - row : std::min<int64_t>((m - row + 1) / 2, kTileRows);
      const auto tile = kTiles<T>[(rows - 1) * kTileVectors + vectors - 1];
      const Prefetch::Run idle{uintptr_t(b.data), 0};
      tile(words, a.from(row, 0), b.data, b.row_stride, c + row * c_stride + column, c_stride,
           width - (vectors - 1) * kLanes<T>, add, prefetch ? prefetch->next(words, idle) : idle);
    }
  }
}

template <class T>
void multiply_panels(int64_t m, int64_t n, int64_t k, Matrix<T> a, Panels<T> b, Acc<T>* c, int64_t c_stride,
                     bool add, Prefetch* prefetch = nullptr) {
  if (k == 0 && !add) {
    for (int64_t row = 0; row < m; ++row) std::fill_n(c + row * c_stride, n, Acc<T>(0));
  }
  const int64_t depth_step = block_depth<T>(k);
  for (int64_t row = 0; row < m; row += kBlockRows) {
    const int64_t rows = std::min(m - row, kBlockRows);
    for (int64_t first = 0; first < k; first += depth_step) {
      const int64_t depth = std::min(k - first, depth_step);
      multiply_block<T>(rows, n, ceil_div(depth, kPerWord<T>),
                        block_of_words(a.from(row, first), rows, depth, n),
                        {b.data + first / kPerWord<T> * b.row_stride, b.row_stride, b.panel_stride},
                        c + row * c_stride, c_stride, add || first > 0, prefetch);
    }
  }
  if (kPerWord<T> == 2 && has_matrix_unit()) release_matrix_unit();
}

// multiply() in pieces that are short enough for Ctrl-C.
template <class T>
void multiply_in_pieces(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, Acc<T>* c,
                        int64_t c_stride, bool add) {
  constexpr int64_t kColumns = 2 * kBlockColumns<T>, kDepth = 32 * kBlockWords;
  // The first write to a row of a fresh result can fault in a whole huge page, so long rows go fewer at a
  // time.
  constexpr int64_t kMostSpanned = 1 << 26;
  const int64_t rows = std::clamp<int64_t>(kMostSpanned / (kBlockRows * c_stride + 1), 1, 32) * kBlockRows;
  for (int64_t row = 0; row < m; row += rows) {
    for (int64_t column = 0; column < n; column += kColumns) {
      for (int64_t first = 0; first == 0 || first < k; first += kDepth) {
        if (row + column + first > 0) check_interrupt();
        multiply(std::min(m - row, rows), std::min(n - column, kColumns), std::min(k - first, kDepth),
                 a.from(row, first), b.from(first, column), c + row * c_stride + column, c_stride,
                 add || first > 0);
      }
    }
  }
}

template <class T>
void sum_of_parts(int64_t parts, int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, Acc<T>* c,
                  int64_t c_stride, bool add) {
  Buffer<Acc<T>> buffer;
  const int64_t size = ceil_div(m * n, kLanes<T>) * kLanes<T>;
  Acc<T>* others = buffer.reserve((parts - 1) * size);
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t first = k * part / parts, depth = k * (part + 1) / parts - first;
      multiply_in_pieces(m, n, depth, a.from(0, first), b.from(first, 0),
                         part ? others + (part - 1) * size : c, part ? n : c_stride, add && !part);
    }
  });
  for (int64_t row = 0; row < m; ++row) {
    simd::for_each_vector<T>(n, [&](int64_t column, int lanes) SIMD_LAMBDA {
      Words<T> sum = simd::load(c + row * c_stride + column, lanes);
      for (int64_t i = 0; i < parts - 1; ++i) sum += simd::load(others + i * size + row * n + column, lanes);
      simd::store(c + row * c_stride + column, sum, lanes);
    });
  }
}

}  // namespace

template <class T>
void convert(Dtype from, const void* source, int64_t stride, int64_t count, Dtype operands, T* target) {
  dispatch(from, [&]<class S>() {
    const S* values = static_cast<const S*>(source);
    if constexpr (std::is_same_v<Acc<S>, Acc<T>>) {
      if (stride == 1) {
        return simd::for_each_vector<S>(count, [&](int64_t j, int lanes) SIMD_LAMBDA {
          store_operand(target + j, simd::load(values + j, lanes), lanes);
        });
      }
    }
    for (int64_t j = 0; j < count; ++j) target[j] = T(Acc<T>(Acc<S>(values[j * stride])));
  });
  if constexpr (std::is_same_v<T, float>) {
    const auto round_to = [&]<class H>() {
      simd::for_each_vector<T>(count, [&](int64_t j, int lanes) SIMD_LAMBDA {
        H rounded[kLanes<T>];
        simd::store(rounded, simd::load(target + j, lanes));
        simd::store(target + j, simd::load(rounded), lanes);
      });
    };
    if (operands != from && operands == Dtype::bfloat16) round_to.template operator()<BFloat16>();
    if (operands != from && operands == Dtype::float16) round_to.template operator()<Half>();
  }
}

template <class T>
void Packed<T>::pack(Matrix<T> b, int64_t k, int64_t n) {
  constexpr int64_t kWidth = kTileColumns<T>;
  const int64_t words = ceil_div(k, kPerWord<T>);
  Word<T>* panels = panels_.reserve(ceil_div(n, kWidth) * kWidth * words);
  k_ = k;
  n_ = n;
  // Rows of B are read a few at a time, so that each is fetched from memory in order.
  const int64_t step = b.column_stride == 1 ? 8 : k;
  for (int64_t p = 0; p < k; p += step) {
    for (int64_t column = 0; column < n; column += kWidth) {
      write_words(b.from(p, column), std::min(k - p, step), std::min(n - column, kWidth),
                  panels + column * words + p / kPerWord<T> * kWidth, kWidth);
    }
  }
}

template <class T>
void Packed<T>::multiply_columns(int64_t m, Matrix<T> a, int64_t begin, int64_t end, Acc<T>* c,
                                 int64_t c_stride, bool add, Prefetch* prefetch) const {
  const int64_t words = ceil_div(k_, kPerWord<T>);
  const Panels<T> panels{panels_.data() + begin * words, kTileColumns<T>, kTileColumns<T> * words};
  if (prefetch) prefetch->spread_over(m / kTileRows * ((end - begin) / kTileColumns<T>)*words * 7 / 8);
  multiply_panels<T>(m, end - begin, k_, a, panels, c, c_stride, add, prefetch);
}

template <class T>
void multiply_by_dots(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, Acc<T>* c, int64_t c_stride,
                      bool add) {
  constexpr int kStep = kLanes<T> * kPerWord<T>;
  constexpr int kTogether = std::min(kLanes<T>, 4);  // With more at once, memory is no longer read in order.
  for (int64_t column = 0; column < n; column += kLanes<T>) {
    const int columns = std::min<int64_t>(n - column, kLanes<T>);
    for (int64_t row = 0; row < m; ++row) {
      Words<T> sums[kLanes<T>];
      SIMD_UNROLLED for (int group = 0; group < kLanes<T>; group += kTogether) {
        const T* sources[kTogether];
        SIMD_UNROLLED for (int j = 0; j < kTogether; ++j) {
          sums[group + j] = Words<T>{};
          sources[j] = b.from(0, column + std::min(group + j, columns - 1)).data;
        }
        const auto add_products = [&](int64_t p, int depth) SIMD_LAMBDA {
          const Words<T> factors = load_along_depth(a.data + row * a.row_stride + p, depth);
          SIMD_UNROLLED for (int j = 0; j < kTogether; ++j) {
            accumulate<T>(sums[group + j], factors, load_along_depth(sources[j] + p, depth));
          }
        };
        int64_t p = 0;
        for (; p + kStep <= k; p += kStep) add_products(p, kStep);
        if (p < k) add_products(p, k - p);
      }
      Acc<T>* target = c + row * c_stride + column;
      const Words<T> totals = simd::sum_each(sums);
      simd::store(target, add ? totals + simd::load(target, columns) : totals, columns);
    }
  }
}

template <class T>
void multiply(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, Acc<T>* c, int64_t c_stride,
              bool add) {
  if (m == 0) return;
  if (m <= kTileRows && a.column_stride == 1 && b.row_stride == 1 && b.column_stride != 1) {
    return multiply_by_dots(m, n, k, a, b, c, c_stride, add);
  }
  if (k == 0) return multiply_panels<T>(m, n, k, a, {}, c, c_stride, add);
  int64_t in_place = 0;
  if constexpr (kPerWord<T> == 1) {
    if (m <= kFewRows && b.column_stride == 1) {
      in_place = n - n % kLanes<T>;
      multiply_panels<T>(m, in_place, k, a, {b.data, b.row_stride, kTileColumns<T>}, c, c_stride, add);
    }
  }
  static thread_local Packed<T> block;
  const int64_t depth_step = block_depth<T>(k);
  for (int64_t column = in_place; column < n; column += kBlockColumns<T>) {
    for (int64_t first = 0; first < k; first += depth_step) {
      block.pack(b.from(first, column), std::min(k - first, depth_step),
                 std::min(n - column, kBlockColumns<T>));
      block.multiply(m, a.from(0, first), c + column, c_stride, add || first > 0);
    }
  }
}

template <class T>
void parallel_multiply(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, Acc<T>* c, int64_t c_stride,
                       bool add) {
  constexpr double kWorthAThread = 1 << 19;  // multiplications; fetching B counts as a few more rows
  const double work = (m + 4.0) * std::max<int64_t>(n, kLanes<T>) * k;
  const int64_t parts = std::clamp<double>(work / kWorthAThread, 1, thread_count());
  if (parts == 1 || m == 0 || n == 0) return multiply_in_pieces(m, n, k, a, b, c, c_stride, add);
  if (m * n <= kSmallResult && k >= parts * kBlockWords)
    return sum_of_parts(parts, m, n, k, a, b, c, c_stride, add);
  // A grid of blocks of C. Each thread packs its own columns of B, which costs about as much as 16 rows.
  int64_t rows = m, columns = n;
  for (int64_t across = 1; across <= parts; ++across) {
    const int64_t height = ceil_div(m, parts / across);
    const int64_t width = std::min(n, ceil_div(n, across * kLanes<T>) * kLanes<T>);
    if ((height + 16) * (width + 16) < (rows + 16) * (columns + 16)) {
      rows = height;
      columns = width;
    }
  }
  const int64_t across = ceil_div(n, columns);
  parallel_for(ceil_div(m, rows) * across, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t row = part / across * rows, column = part % across * columns;
      multiply_in_pieces(std::min(m - row, rows), std::min(n - column, columns), k, a.from(row, 0),
                         b.from(0, column), c + row * c_stride + column, c_stride, add);
    }
  });
}

#define INSTANTIATE(T)                                                                                     \
  template class Packed<T>;                                                                                \
  template void convert(Dtype, const void*, int64_t, int64_t, Dtype, T*);                                  \
  template void multiply(int64_t, int64_t, int64_t, Matrix<T>, Matrix<T>, Acc<T>*, int64_t, bool);         \
  template void multiply_by_dots(int64_t, int64_t, int64_t, Matrix<T>, Matrix<T>, Acc<T>*, int64_t, bool); \
  template void parallel_multiply(int64_t, int64_t, int64_t, Matrix<T>, Matrix<T>, Acc<T>*, int64_t, bool);
INSTANTIATE(float)
INSTANTIATE(double)
#ifdef __AVX512F__
INSTANTIATE(BFloat16)
#endif

}  // namespace torch_ops::gemm

// Vectors of the widest registers that the build targets, as GCC and clang vector types.
//
// The compiler supplies the arithmetic on every architecture. Intrinsics appear only where it would do
// badly: partial loads and stores, float16, and fused sums. at::vec is not used, since its exp and log1p are
// calls that cannot be inlined and its headers would multiply the build time.
#pragma once

#define TORCH_OPS_SIMD

#include <algorithm>
#include <utility>

#include "common/scalar.h"

#ifdef __SSE2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define SIMD_INLINE inline __attribute__((always_inline))
#define SIMD_UNROLLED _Pragma("GCC unroll 16")

namespace torch_ops::simd {

#if defined(__AVX512F__)
constexpr int kBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kBytes = 16, kRegisters = 32;
#else
constexpr int kBytes = 16, kRegisters = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T>
constexpr int kLanes = kBytes / sizeof(T);
template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;
template <class V>
using Element = std::remove_cvref_t<decltype(std::declval<V>()[0])>;
// Signed integers as wide as T, which is also what comparing two Vec<T> gives.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

template <class T>
SIMD_INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};  // Unlike adding zero, this keeps -0 and compiles to nothing.
}

// 0, 1, 2, ... in lanes as wide as T.
template <class T>
SIMD_INLINE Vec<Bits<T>> lane_index() {
  return []<size_t... I>(std::index_sequence<I...>) {
    return Vec<Bits<T>>{I...};
  }(std::make_index_sequence<kLanes<T>>{});
}

// `values` in the first `count` lanes, and `fill` in the rest.
template <class V>
SIMD_INLINE V keep_first(V values, int64_t count, Element<V> fill = 0) {
  using T = Element<V>;
  return lane_index<T>() < Bits<T>(std::min<int64_t>(count, kLanes<T>)) ? values : broadcast(fill);
}

// Reads the first `count` elements of a V and no byte beyond them. The other lanes are zero.
template <class V>
SIMD_INLINE V read(const void* source, int count) {
  constexpr int kCount = sizeof(V) / sizeof(Element<V>);
  V values{};
  if (__builtin_constant_p(count) && count == kCount) {
    std::memcpy(&values, source, sizeof(V));
    return values;
  }
#if defined(__AVX512F__)
  const uint64_t words = _bzhi_u64(~0ull, count * sizeof(Element<V>) / 2);
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi16(words, source));
  if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi16(words, source));
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && sizeof(Element<V>) >= 4) {
    const auto mask = lane_index<float>() < int32_t(count * sizeof(Element<V>) / 4);
    return V(_mm256_maskload_epi32(static_cast<const int*>(source), __m256i(mask)));
  }
#endif
  if (count == kCount) {
    std::memcpy(&values, source, sizeof(V));
    return values;
  }
  for (int i = 0; i < count; ++i) {
    Element<V> value;
    std::memcpy(&value, static_cast<const char*>(source) + i * sizeof(value), sizeof(value));
    values[i] = value;
  }
  return values;
}

// Writes the first `count` elements of `values` and no byte beyond them.
template <class V>
SIMD_INLINE void write(void* target, V values, int count) {
  constexpr int kCount = sizeof(V) / sizeof(Element<V>);
  if (__builtin_constant_p(count) && count == kCount) return void(std::memcpy(target, &values, sizeof(V)));
#if defined(__AVX512F__)
  const uint64_t words = _bzhi_u64(~0ull, count * sizeof(Element<V>) / 2);
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi16(target, words, __m512i(values));
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi16(target, words, __m256i(values));
#endif
  // AVX2 has a masked store too, but AMD's processors take longer over it than over this loop.
  if (count == kCount) return void(std::memcpy(target, &values, sizeof(V)));
  for (int i = 0; i < count; ++i) {
    const Element<V> value = values[i];
    std::memcpy(static_cast<char*>(target) + i * sizeof(value), &value, sizeof(value));
  }
}

// The start of a row is enough, since the hardware follows a long one once that has begun.
template <bool ForWriting = false, class T>
SIMD_INLINE void prefetch(const T* row, int64_t count) {
  const char* bytes = reinterpret_cast<const char*>(row);
  const int64_t size = std::min<int64_t>(count * sizeof(T), 1024);
  for (int64_t offset = 0; offset < size; offset += 64) __builtin_prefetch(bytes + offset, ForWriting);
}
template <class T>
SIMD_INLINE void prefetch_for_writing(const T* row, int64_t count) {
  prefetch<true>(row, count);
}

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;
// The lane type that load() gives and store() takes: halves widen to float.
template <class T>
using Wide = std::conditional_t<kIsHalf<T>, float, T>;
using HalfBits = Vec<uint16_t, kLanes<float>>;

template <class T>
SIMD_INLINE Vec<Wide<T>> load(const T* source, int count = kLanes<Wide<T>>) {
  if constexpr (!kIsHalf<T>) {
    return read<Vec<T>>(source, count);
  } else {
    const HalfBits bits = read<HalfBits>(source, count);
    constexpr bool kIsBFloat = std::is_same_v<T, BFloat16>;
#if defined(__AVX512F__)
    return kIsBFloat ? Vec<float>(_mm512_slli_epi32(_mm512_cvtepu16_epi32(__m256i(bits)), 16))
                     : Vec<float>(_mm512_cvtph_ps(__m256i(bits)));
#elif defined(__AVX2__)
    return kIsBFloat ? Vec<float>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(__m128i(bits)), 16))
                     : Vec<float>(_mm256_cvtph_ps(__m128i(bits)));
#else
    if constexpr (kIsBFloat) return Vec<float>(__builtin_convertvector(bits, Vec<uint32_t>) << 16);
    Vec<float> values;
    for (int i = 0; i < kLanes<float>; ++i) values[i] = Half(bits[i], Half::from_bits());
    return values;
#endif
  }
}

template <class T>
SIMD_INLINE void store(T* target, Vec<Wide<T>> values, int count = kLanes<Wide<T>>) {
  if constexpr (!kIsHalf<T>) {
    write(target, values, count);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = Vec<uint32_t>(values);
    const auto nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    write(target, __builtin_convertvector(values == values ? nearest_even : 0x7FC0, HalfBits), count);
  } else {
#if defined(__AVX512F__)
    write(target, HalfBits(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)), count);
#elif defined(__AVX2__)
    write(target, HalfBits(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)), count);
#else
    for (int i = 0; i < count; ++i) target[i] = Half(values[i]);
#endif
  }
}

// Calls body(offset, count) over [0, size) in steps of one Vec<T>. Only the last count may be short.
template <class T, class Body>
SIMD_INLINE void for_each_vector(int64_t size, Body&& body) {
  constexpr int kStep = kLanes<Wide<T>>;
  int64_t offset = 0;
  for (; offset + kStep <= size; offset += kStep) body(offset, kStep);
  if (offset < size) body(offset, int(size - offset));
}
// Marks such a body, so that its full-width calls compile to plain loads and stores.
#define SIMD_LAMBDA __attribute__((always_inline))

// The greater of each pair of lanes, and b if either is NaN. g++ makes two instructions of the plain form.
template <class V>
SIMD_INLINE V maximum(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

// a b + c, rounded once wherever the processor can. Of several sums in a loop, g++ may leave one unfused,
// and a logit would then depend on where its class stands.
template <class V>
SIMD_INLINE V multiply_add(V a, V b, V c) {
  [[maybe_unused]] constexpr bool kIsFloat = sizeof(Element<V>) == 4;
#if defined(__AVX512F__)
  return kIsFloat ? V(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c)))
                  : V(_mm512_fmadd_pd(__m512d(a), __m512d(b), __m512d(c)));
#elif defined(__AVX2__)
  return kIsFloat ? V(_mm256_fmadd_ps(__m256(a), __m256(b), __m256(c)))
                  : V(_mm256_fmadd_pd(__m256d(a), __m256d(b), __m256d(c)));
#elif defined(__aarch64__)
  return kIsFloat ? V(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)))
                  : V(vfmaq_f64(float64x2_t(c), float64x2_t(a), float64x2_t(b)));
#else
  return a * b + c;
#endif
}

// Has the compiler compute `values` here. g++ would otherwise move each chain of steps to where it is used.
template <class V>
SIMD_INLINE void keep_in_order([[maybe_unused]] V& values) {
#ifdef __AVX2__
  V in_register = values;
  asm volatile("" : "+v"(in_register));
  values = in_register;
#endif
}

// Copies Count elements, which fill whole vectors. memcpy might make a slow string instruction of it.
template <int Count, class T>
SIMD_INLINE void copy(const T* source, T* target) {
  constexpr int kStep = kBytes / sizeof(T);
  static_assert(Count % kStep == 0);
#pragma GCC unroll 16
  for (int i = 0; i < Count; i += kStep)
    write(target + i, read<Vec<int32_t>>(source + i, kLanes<int32_t>), kLanes<int32_t>);
}

// A bit for each lane in which a comparison holds.
template <class Mask>
SIMD_INLINE uint32_t lane_bits(Mask holds) {
  [[maybe_unused]] constexpr bool kIsNarrow = sizeof(Element<Mask>) == 4;
#if defined(__AVX512F__)
  uint32_t bits = kIsNarrow ? _mm512_movepi32_mask(__m512i(holds)) : _mm512_movepi64_mask(__m512i(holds));
#elif defined(__AVX2__)
  uint32_t bits = kIsNarrow ? _mm256_movemask_ps(__m256(holds)) : _mm256_movemask_pd(__m256d(holds));
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes<Element<Mask>>; ++lane) bits |= holds[lane] & (1 << lane);
#endif
  return bits;
}

// Those that are above `limit`, or where either is NaN.
SIMD_INLINE uint32_t lanes_not_at_most(Vec<float> values, float limit) {
#ifdef __AVX512F__
  return _mm512_cmp_ps_mask(values, broadcast(limit), _CMP_NLE_UQ);
#else
  return lane_bits(~(values <= limit));
#endif
}

// Calls visit(lane) for the lanes in which a comparison holds, in order.
template <class Mask, class Visit>
SIMD_INLINE void for_each_lane(Mask holds, Visit visit) {
  for (uint32_t bits = lane_bits(holds); bits; bits &= bits - 1) visit(__builtin_ctz(bits));
}

// Combines the lanes pairwise, in a fixed order.
template <class V, class Combine>
SIMD_INLINE Element<V> reduce(V values, Combine combine) {
  constexpr int kCount = sizeof(V) / sizeof(Element<V>);
  if constexpr (kCount == 2) {
    return combine(values[0], values[1]);
  } else {
    Vec<Element<V>, kCount / 2> halves[2];
    std::memcpy(halves, &values, sizeof(V));
    return reduce(combine(halves[0], halves[1]), combine);
  }
}

template <class V>
SIMD_INLINE Element<V> sum(V values) {
  return reduce(values, [](auto a, auto b) SIMD_LAMBDA { return a + b; });
}

// NaN lanes may or may not win.
template <class V>
SIMD_INLINE Element<V> max(V values) {
  return reduce(values, [](auto a, auto b) SIMD_LAMBDA { return a > b ? a : b; });
}

}  // namespace torch_ops::simd

#include "common/math.h"

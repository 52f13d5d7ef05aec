/* Types and functions for the generated loops, in the vector extensions of GCC and Clang.
 * The generated file defines LANES, REAL_BYTES, and the lane numbers EVEN and ODD. */

typedef float f32;
typedef double f64;
typedef int i32;
typedef long long i64;
typedef unsigned char byte;
#if REAL_BYTES == 4
typedef i32 mask;
#else
typedef i64 mask;
#endif

#define INF __builtin_inf()
#define INLINE static inline __attribute__((always_inline, unused))
#define SHARED static __attribute__((noinline, unused))
#define VECTOR(T, count) __attribute__((vector_size(sizeof(T) * (count)), aligned(sizeof(T))))
#define CONVERT __builtin_convertvector
#define MASK(test) CONVERT(test, vmask)
#define EACH_LANE(V, value) \
  ({ \
    V lanes; \
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = value; \
    lanes; \
  })
#ifdef __clang__
#define SHUFFLE(I, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(I, a, b, ...) __builtin_shuffle(a, b, (I){__VA_ARGS__})
#endif

typedef f32 vf32 VECTOR(f32, LANES);
typedef f64 vf64 VECTOR(f64, LANES);
typedef i32 vi32 VECTOR(i32, LANES);
typedef i64 vi64 VECTOR(i64, LANES);
typedef mask vmask VECTOR(mask, LANES);

/* For each type T, whose bits fit the integer vector I. A NaN wins every maximum and minimum. */
#define FOR_TYPE(T, I) \
  typedef T four_##T VECTOR(T, 4); \
  INLINE v##T splat_v##T(T x) { return x - (v##T){0}; } \
  INLINE T where_##T(mask m, T a, T b) { return m ? a : b; } \
  INLINE v##T where_v##T(vmask m, v##T a, v##T b) { \
    return (v##T)((CONVERT(m, I) & (I)a) | (~CONVERT(m, I) & (I)b)); \
  } \
  INLINE T maximum_##T(T a, T b) { return a > b || a != a ? a : b; } \
  INLINE T minimum_##T(T a, T b) { return a < b || a != a ? a : b; } \
  INLINE v##T maximum_v##T(v##T a, v##T b) { \
    return where_v##T(MASK(a > b) | MASK(a != a), a, b); \
  } \
  INLINE v##T minimum_v##T(v##T a, v##T b) { \
    return where_v##T(MASK(a < b) | MASK(a != a), a, b); \
  } \
  SHARED v##T strided_v##T(const T *p, i64 step, i64 count) { \
    return EACH_LANE(v##T, lane < count ? p[lane * step] : 0); \
  } \
  INLINE four_##T quarters_v##T(v##T x) { \
    union { \
      v##T whole; \
      four_##T part[LANES / 4]; \
    } u = {x}; \
    for (int k = 1; k < LANES / 4; k++) u.part[0] += u.part[k]; \
    return u.part[0]; \
  } \
  INLINE T sum_v##T(v##T x) { \
    four_##T q = quarters_v##T(x); \
    return (q[0] + q[1]) + (q[2] + q[3]); \
  } \
  INLINE v##T pairs_v##T(v##T a, v##T b) { \
    return SHUFFLE(I, a, b, EVEN) + SHUFFLE(I, a, b, ODD); \
  } \
  INLINE four_##T four_sums_v##T(v##T a, v##T b, v##T c, v##T d) { \
    return quarters_v##T(pairs_v##T(pairs_v##T(a, b), pairs_v##T(c, d))); \
  } \
  SHARED T max_v##T(v##T x) { \
    T best = x[0]; \
    for (int lane = 1; lane < LANES; lane++) best = maximum_##T(best, x[lane]); \
    return best; \
  } \
  INLINE T min_v##T(v##T x) { return -max_v##T(-x); }

FOR_TYPE(f32, vi32)
FOR_TYPE(f64, vi64)
FOR_TYPE(i64, vi64)
FOR_TYPE(mask, vmask)

INLINE vmask first_lanes(i64 count) {
  static const mask window[32] = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1};
  return *(const vmask *)(window + 16 - (count < LANES ? count : LANES));
}

INLINE i64 relu_i64(i64 x) { return maximum_i64(x, 0); }
INLINE vi64 relu_vi64(vi64 x) { return maximum_vi64(x, (vi64){0}); }
INLINE i64 abs_i64(i64 x) { return x < 0 ? -x : x; }
INLINE vi64 abs_vi64(vi64 x) { return maximum_vi64(x, -x); }

/* The sign follows the divisor, as in Python. That is not 0, and -1 could trap. */
INLINE i64 remainder_i64(i64 a, i64 b) {
  i64 rest = b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
INLINE i64 floor_divide_i64(i64 a, i64 b) {
  return b == -1 ? a * b : (a - remainder_i64(a, b)) / b;
}

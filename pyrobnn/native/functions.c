/* Functions of real numbers, included once for each of f32 and f64. They are good to a few units in
 * the last place, and treat NaN, infinities and subnormal numbers as libm does.
 * T is the type, V its vector, I the integer vector of its bits, and OF(name) is name_V. */

#define SPLAT(x) OF(splat)((T)(x))
#define WHERE(test, a, b) ((V)(((I)(test) & (I)(a)) | (~(I)(test) & (I)(b))))
#if DIGITS == 23
#define LIBM(name) __builtin_##name##f
#define BIAS 127
#else
#define LIBM(name) __builtin_##name
#define BIAS 1023
#endif
#define LN2_HIGH ((T)0.693145751953125) /* so short that its multiples are exact */
#define LN2_LOW ((T)1.42860682030941723212e-6)
#define ROUNDER \
  ((T)(3LL << (DIGITS - 1))) /* adding it leaves the nearest integer in the low bits */

INLINE T SCALAR(abs)(T x) { return LIBM(fabs)(x); }
INLINE V OF(abs)(V x) { return (V)((I)x & ~(I)SPLAT(-0.0)); }
INLINE V OF(copysign)(V x, V sign) { return (V)((I)x | ((I)sign & (I)SPLAT(-0.0))); }

INLINE T SCALAR(relu)(T x) { return x < 0 ? 0 : x; }

/* Compilers do not find these two instructions by themselves. */
#if defined(__AVX__) && LANES == 8 && DIGITS == 23 && !defined(__clang__)
INLINE V OF(relu)(V x) { return __builtin_ia32_maxps256(SPLAT(0), x); }
INLINE V OF(sqrt)(V x) { return __builtin_ia32_sqrtps256(x); }
#else
INLINE V OF(relu)(V x) { return WHERE(x < 0, SPLAT(0), x); }
INLINE V OF(sqrt)(V x) { return EACH_LANE(V, LIBM(sqrt)(x[lane])); }
#endif

INLINE T SCALAR(remainder)(T a, T b) {
  T rest = LIBM(fmod)(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* exp(x) = 2^n (1 + the result), by Taylor's series of what is left of x after n ln 2. */
INLINE V OF(reduce_exp)(V x, I *n) {
  V shifted = x * (T)1.44269504088896340736 + ROUNDER, whole = shifted - ROUNDER;
  V r = (x - whole * LN2_HIGH) - whole * LN2_LOW, q = r * r, p = SPLAT(1.0 / 5040);
  *n = (I)shifted - (I)SPLAT(ROUNDER);
#if DIGITS > 23
  p += r * (1.0 / 40320 +
            r * (1.0 / 362880 +
                 r * (1.0 / 3628800 +
                      r * (1.0 / 39916800 + r * (1.0 / 479001600 + r * (1.0 / 6227020800))))));
#endif
  p = ((T)(1.0 / 24) + r * (T)(1.0 / 120)) + q * ((T)(1.0 / 720) + r * p);
  return r + q * (((T)0.5 + r * (T)(1.0 / 6)) + q * p);
}

INLINE V OF(power_of_two)(I n) { return (V)((n + BIAS) << DIGITS); }

/* Far below zero the result is set, since arithmetic that underflows is slow on some processors. */
SHARED V OF(exp)(V x) {
  const T limit = (BIAS + DIGITS + 1) * 0.6932;
  I n, vanishes = (I)(x < -limit);
  V p = OF(reduce_exp)(WHERE(x > limit, SPLAT(limit), (V)((I)x & ~vanishes)), &n);
  V y = (1 + p) * OF(power_of_two)(n >> 1) * OF(power_of_two)(n - (n >> 1));
  return (V)((I)y & ~vanishes);
}

INLINE V OF(moderate_expm1)(V x) {
  I n;
  V p = OF(reduce_exp)(x, &n), scale = OF(power_of_two)(n);
  return scale * p + (scale - 1);
}

INLINE int OF(any)(I test) { return sum_vmask(MASK(test)) != 0; }

SHARED V OF(expm1)(V x) {
  V y = OF(moderate_expm1)(WHERE(x < -40, SPLAT(-40), x));
  return OF(any)((I)(x > 80)) ? WHERE(x > 80, OF(exp)(x), y) : y;
}

SHARED V OF(tanh)(V x) {
  V size = OF(abs)(x), e = OF(moderate_expm1)(2 * WHERE(size > 20, SPLAT(20), size));
  return OF(copysign)(e / (e + 2), x);
}

/* x = 2^n m with m near 1, and log m = 2 atanh((m - 1) / (m + 1)). */
SHARED V OF(log)(V x) {
  I is_subnormal = (I)(x < OF(power_of_two)((I){0} + 1 - BIAS));
  I bits = (I)WHERE(is_subnormal, x * (T)0x1p60, x);
  I n = (bits - (I)SPLAT(0.70710678118654752)) >> DIGITS;
  V m = (V)(bits - (n << DIGITS)), s = (m - 1) / (m + 1), q = s * s, p = SPLAT(2.0 / 9);
  V whole = (V)(n - (is_subnormal & 60) + (I)SPLAT(ROUNDER)) - ROUNDER;
#if DIGITS > 23
  p += q * (2.0 / 11 +
            q * (2.0 / 13 + q * (2.0 / 15 + q * (2.0 / 17 + q * (2.0 / 19 + q * (2.0 / 21))))));
#endif
  p = (T)(2.0 / 3) + q * ((T)(2.0 / 5) + q * ((T)(2.0 / 7) + q * p));
  V y = whole * LN2_HIGH + (2 * s + (s * q * p + whole * LN2_LOW));
  V special = WHERE(x == 0, SPLAT(-INF), WHERE(x < 0, SPLAT(__builtin_nan("")), x));
  return WHERE((x > 0) & (x < (T)INF), y, special);
}

SHARED V OF(log1p)(V x) {
  V u = 1 + x, y = OF(log)(u);
  return WHERE((u > 0) & (u < (T)INF), y + (x - (u - 1)) / u, y);
}

/* The recurrence up to 10, then the asymptotic series. Below zero, the reflection formula. */
SHARED T SCALAR(digamma)(T given) {
  const f64 pi = 3.14159265358979323846;
  f64 x = given, y = 0;
  if (x == 0) return __builtin_copysign(INF, -x);
  if (x < 0) {
    if (x == __builtin_floor(x)) return __builtin_nan("");
    y = -pi / __builtin_tan(pi * (x - __builtin_rint(x)));
    x = 1 - x;
  }
  for (; x < 10; x++) y -= 1 / x;
  f64 q = 1 / (x * x);
  return y + __builtin_log(x) - 0.5 / x -
         q * (1.0 / 12 -
              q * (1.0 / 120 -
                   q * (1.0 / 252 -
                        q * (1.0 / 240 - q * (1.0 / 132 - q * (691.0 / 32760 - q / 12))))));
}

#if DIGITS == 23
/* These hand a vector with an unusual lane to the scalar function. Zero is usual, as padding is. */

/* Stirling's series at z, which is x + 4 for a small x. Near 1 and 2 the error is absolute. */
SHARED V OF(lgamma)(V x) {
  V z = WHERE(x < 4, x + 4, x), r = 1 / z, q = r * r;
  V skipped = WHERE(x < 4, x * (x + 1) * (x + 2) * (x + 3), SPLAT(1));
  V series = r * (1.0f / 12 - q * (1.0f / 360 - q * (1.0f / 1260 - q * (1.0f / 1680))));
  V y = (z - 0.5f) * (OF(log)(z) - 1) - OF(log)(skipped) + (0.41893853320467274f + series);
  y = WHERE((x == 1) | (x == 2), SPLAT(0), y);
  return OF(any)(x < 0) ? WHERE(x < 0, EACH_LANE(V, LIBM(lgamma)(x[lane])), y) : y;
}

SHARED V OF(digamma)(V x) {
  V z = WHERE(x < 4, x + 4, x), r = 1 / z, q = r * r;
  V skipped = WHERE(x < 4, 1 / x + 1 / (x + 1) + 1 / (x + 2) + 1 / (x + 3), SPLAT(0));
  V series = r / 2 + q * (1.0f / 12 - q * (1.0f / 120 - q * (1.0f / 252 - q * (1.0f / 240))));
  V y = OF(log)(z) - series - skipped;
  return OF(any)(x < 0) ? WHERE(x < 0, EACH_LANE(V, SCALAR(digamma)(x[lane])), y) : y;
}

/* Taylor's series below 1. Above, a least-squares fit of exp(x²) erfc(x) in 1 / (1 + x / 2). */
SHARED V OF(erf)(V x) {
  V size = WHERE(OF(abs)(x) > 4, SPLAT(4), OF(abs)(x)), q = size * size, t = 1 / (1 + size / 2);
  V near =
      1 - q * (1.0f / 3 -
               q * (1.0f / 10 -
                    q * (1.0f / 42 -
                         q * (1.0f / 216 -
                              q * (1.0f / 1320 -
                                   q * (1.0f / 9360 - q * (1.0f / 75600 -
                                                           q * (1.0f / 685440 - q / 6894720))))))));
  V far =
      0.00115271779f +
      t * (0.267030758f +
           t * (0.363566248f + t * (0.0154789412f +
                                    t * (0.529074265f + t * (-0.15391973f + t * -0.0227838925f)))));
  return OF(copysign)(WHERE(size < 1, 1.1283791670955126f * size * near, 1 - OF(exp)(-q) * far), x);
}

/* sin(x + quarter π / 2), by Taylor's series of what is left after a multiple of π / 2. */
SHARED V OF(wave)(V x, int quarter) {
  V shifted = x * 0.63661977236758134f + ROUNDER, whole = shifted - ROUNDER;
  V r = x - whole * 1.5703125f - whole * 4.837512969970703125e-4f - whole * 7.549789954891882e-8f;
  V q = r * r;
  V sine = r - r * q * (1.0f / 6 - q * (1.0f / 120 - q * (1.0f / 5040 - q * (1.0f / 362880))));
  V cosine = 1 - q * (0.5f - q * (1.0f / 24 - q * (1.0f / 720 - q * (1.0f / 40320 - q / 3628800))));
  I n = (I)shifted + quarter, is_far = OF(abs)(x) > 4000;
  V y = (V)((I)WHERE((n & 1) != 0, cosine, sine) ^ ((n & 2) << 30));
  if (!OF(any)(is_far)) return y;
  return WHERE(is_far, EACH_LANE(V, quarter ? LIBM(cos)(x[lane]) : LIBM(sin)(x[lane])), y);
}
INLINE V OF(sin)(V x) { return OF(wave)(x, 0); }
INLINE V OF(cos)(V x) { return OF(wave)(x, 1); }
#endif

/* Four rows of n numbers, where n is 4 or more, become columns of `out`. */
INLINE void SCALAR(transpose)(T *out, const T *a, const T *b, const T *c, const T *d, i64 pitch,
                              i64 n) {
  typedef T Four VECTOR(T, 4);
  typedef __typeof__((I){0}[0]) Lanes VECTOR(T, 4);
  for (i64 next = 0; next < n; next += 4) {
    i64 k = next + 4 < n ? next : n - 4;
    Four p = *(Four *)(a + k), q = *(Four *)(b + k), r = *(Four *)(c + k), s = *(Four *)(d + k);
    Four pq0 = SHUFFLE(Lanes, p, q, 0, 4, 1, 5), pq2 = SHUFFLE(Lanes, p, q, 2, 6, 3, 7);
    Four rs0 = SHUFFLE(Lanes, r, s, 0, 4, 1, 5), rs2 = SHUFFLE(Lanes, r, s, 2, 6, 3, 7);
    *(Four *)(out + k * pitch) = SHUFFLE(Lanes, pq0, rs0, 0, 1, 4, 5);
    *(Four *)(out + (k + 1) * pitch) = SHUFFLE(Lanes, pq0, rs0, 2, 3, 6, 7);
    *(Four *)(out + (k + 2) * pitch) = SHUFFLE(Lanes, pq2, rs2, 0, 1, 4, 5);
    *(Four *)(out + (k + 3) * pitch) = SHUFFLE(Lanes, pq2, rs2, 2, 3, 6, 7);
  }
}

/* Both read the lower triangles of `count` matrices. A factorisation that fails gives NaN. */
SHARED void SCALAR(cholesky)(T *out, const T *in, i64 n, i64 count) {
  for (; count--; out += n * n, in += n * n) {
    __builtin_memset(out, 0, n * n * sizeof(T));
    for (i64 i = 0; i < n; i++)
      for (i64 j = 0; j <= i; j++) {
        V sums = {0};
        for (i64 k = 0; k < j; k += LANES) {
          V terms = *(V *)(out + i * n + k) * *(V *)(out + j * n + k);
          sums += OF(where)(first_lanes(j - k), terms, SPLAT(0));
        }
        T rest = in[i * n + j] - OF(sum)(sums);
        out[i * n + j] = j < i      ? rest / out[j * n + j]
                         : rest > 0 ? LIBM(sqrt)(rest)
                                    : __builtin_nan("");
      }
  }
}

SHARED void SCALAR(invert_lower)(T *out, const T *in, i64 n, i64 count) {
  for (; count--; out += n * n, in += n * n)
    for (i64 i = 0; i < n; i++) {
      for (i64 j = 0; j < i; j += LANES) {
        V sums = {0};
        for (i64 k = j; k < i; k++) sums -= in[i * n + k] * *(V *)(out + k * n + j);
        *(V *)(out + i * n + j) = sums / in[i * n + i];
      }
      out[i * n + i] = 1 / in[i * n + i];
      for (i64 j = i + 1; j < n; j++) out[i * n + j] = 0;
    }
}

#undef T
#undef V
#undef I
#undef OF
#undef SCALAR
#undef DIGITS
#undef LIBM
#undef BIAS

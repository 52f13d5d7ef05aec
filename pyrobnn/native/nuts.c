/* The NUTS tree of kernels/trajectory.py, on the same tensors, for one chain and with real
 * branches. It follows runtime.c, and `real` is the type of the positions. */

typedef struct {
  real *position, *momentum, *gradient;
} End;
typedef struct {
  real *position, *gradient, *potential, *energy;
} Leaf;

/* One chain's part of each tensor of a `Tree`, and then of its `Controls`. */
typedef struct {
  End near, far;
  Leaf draw, candidate;
  real *start_energy, *log_weight, *branch_log_weight, *acceptance_sum;
  i64 *steps, *depth, *branch_size;
  real *first_position, *first_momentum;
  _Bool *diverging, *finished;
  const real *step_size, *scale, *momentum, *uniforms;
  real *potential; /* at the near end */
  i64 size, max_depth, divergence;
} Tree;

#define COPY(to, from) memcpy(to, from, tree->size * sizeof(real))

static real log_add_exp(real a, real b) {
  real larger = a > b ? a : b;
  return a == b ? a + 0.6931471805599453
                : larger + __builtin_log1p(__builtin_exp(-__builtin_fabs(a - b)));
}

static void copy_leaf(const Tree *tree, Leaf to, Leaf from) {
  COPY(to.position, from.position), COPY(to.gradient, from.gradient);
  *to.potential = *from.potential, *to.energy = *from.energy;
}

static void restart(const Tree *tree) {
  real squares = 0;
  for (i64 i = 0; i < tree->size; i++) {
    tree->far.momentum[i] = -tree->momentum[i];
    squares += tree->momentum[i] * tree->momentum[i];
  }
  COPY(tree->near.momentum, tree->momentum);
  COPY(tree->near.position, tree->draw.position), COPY(tree->far.position, tree->draw.position);
  COPY(tree->near.gradient, tree->draw.gradient), COPY(tree->far.gradient, tree->draw.gradient);
  *tree->start_energy = *tree->draw.energy = *tree->draw.potential + squares / 2;
  *tree->log_weight = *tree->branch_log_weight = *tree->acceptance_sum = 0;
  *tree->steps = *tree->depth = 0, *tree->branch_size = 1;
}

static void swap(real *a, real *b, i64 size) {
#pragma omp simd
  for (i64 i = 0; i < size; i++) {
    real kept = a[i];
    a[i] = b[i], b[i] = kept;
  }
}

/* Whether the path from a point, whose momentum times `sign` points along it, has turned back. */
static int has_turned(const Tree *tree, const real *position, const real *momentum, real sign) {
  const real *end = tree->near.position, *end_momentum = tree->near.momentum, *scale = tree->scale;
  real first = 0, last = 0;
#pragma omp simd reduction(+ : first, last)
  for (i64 i = 0; i < tree->size; i++) {
    real span = (end[i] - position[i]) / scale[i];
    first += span * momentum[i], last += span * end_momentum[i];
  }
  return sign * first <= 0 || last <= 0;
}

/* A half step of the momentum, and then a step of the position or none. Returns the kinetic energy.
 */
static real kick(const Tree *tree, int drifts) {
  real *position = tree->near.position, *momentum = tree->near.momentum, squares = 0;
  const real *gradient = tree->near.gradient, *scale = tree->scale, step_size = *tree->step_size;
#pragma omp simd reduction(+ : squares)
  for (i64 i = 0; i < tree->size; i++) {
    momentum[i] -= step_size * scale[i] / 2 * gradient[i];
    squares += momentum[i] * momentum[i];
  }
#pragma omp simd
  for (i64 i = 0; i < (drifts ? tree->size : 0); i++)
    position[i] += step_size * scale[i] * momentum[i];
  return squares / 2;
}

/* Takes the point at the near end into the growing branch, as its leaf number `leaf`. */
static void add_leaf(const Tree *tree, i64 leaf, real energy) {
  real merge = tree->uniforms[2 * *tree->depth + 1],
       pick = tree->uniforms[2 * tree->max_depth + *tree->steps];
  real log_weight = __builtin_isfinite(energy) ? *tree->start_energy - energy : -__builtin_inf();
  real branch = *tree->branch_log_weight =
      leaf ? log_add_exp(*tree->branch_log_weight, log_weight) : log_weight;
  int failed = *tree->diverging = log_weight < -tree->divergence;
  if (pick < __builtin_exp(log_weight - branch))
    copy_leaf(tree, tree->candidate,
              (Leaf){tree->near.position, tree->near.gradient, tree->potential, &energy});
  for (i64 length = 2, at = 0; length <= *tree->branch_size; length *= 2, at += tree->size) {
    if (leaf % length == 0) {
      COPY(tree->first_position + at, tree->near.position);
      COPY(tree->first_momentum + at, tree->near.momentum);
    } else if ((leaf + 1) % length == 0) {
      failed = failed || has_turned(tree, tree->first_position + at, tree->first_momentum + at, 1);
    } else {
      break;
    }
  }
  *tree->acceptance_sum += log_weight < 0 ? __builtin_exp(log_weight) : 1;
  *tree->steps += 1, *tree->finished = failed;
  if (failed || leaf + 1 < *tree->branch_size) return;
  if (merge < __builtin_exp(branch - *tree->log_weight))
    copy_leaf(tree, tree->draw, tree->candidate);
  *tree->log_weight = log_add_exp(*tree->log_weight, branch);
  *tree->depth += 1, *tree->branch_size *= 2;
  *tree->finished = *tree->depth == tree->max_depth ||
                    has_turned(tree, tree->far.position, tree->far.momentum, -1);
}

/* Leapfrog steps until the tree is finished, but no more than `most`. Returns their number, or -1
 * if an index is out of range. The plan reads the near position, and writes the potential and the
 * near gradient; `tensors` has its slots, and then the same without the position. */
i64 grow(const Plan *plan, char *work, char **tensors, const Tree *tree, i64 chain, i64 most,
         i64 threads) {
  if (*tree->finished) restart(tree);
  for (i64 taken = 1;; taken++) {
    i64 leaf = *tree->steps + 1 - *tree->branch_size;
    if (leaf == 0 && tree->uniforms[2 * *tree->depth] < 0.5) {
      swap(tree->near.position, tree->far.position, tree->size);
      swap(tree->near.momentum, tree->far.momentum, tree->size);
      swap(tree->near.gradient, tree->far.gradient, tree->size);
    }
    kick(tree, 1);
    read_inputs(plan, work, tensors, taken > 1 ? tensors + plan->slot_count : 0, chain);
    if (run_stages(plan, work, threads_of_a_chain(plan, threads))) return -1;
    write_results(plan, work, tensors, chain, 0);
    add_leaf(tree, leaf, *tree->potential + kick(tree, 0));
    if (*tree->finished || taken == most) return taken;
  }
}

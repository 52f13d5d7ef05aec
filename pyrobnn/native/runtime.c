/* Runs generated loops: stage by stage, tile by tile, step by step, and chains on several threads.
 * executable.py fills these structures. No result depends on the number of threads. */

#include <pthread.h>
#include <string.h>

typedef long long i64;

/* One generated loop. It returns 1 if an index is out of range. */
typedef int Loop(char *shared, char *local, const i64 *at, i64 first, i64 count);

typedef struct {
  Loop *loop;
  const i64 *at;
} Call;

/* The sums over rows of a stage lie together, the doubles and then the floats. */
typedef struct {
  i64 first_call, end_call, has_rows, sums, doubles, floats;
} Stage;

enum { READ, READ_ANEW, POINTED_TO, WRITTEN, WRITTEN_IF_A_NUMBER };

/* An input or a result: its place in the workspace, and the bytes from one chain's to the next. */
typedef struct {
  i64 role, offset, bytes, chain_stride;
} Slot;

/* A workspace is the first segment's local part, the shared part, and the other local parts. */
typedef struct {
  const Call *calls;
  const Stage *stages;
  const Slot *slots;
  i64 stage_count, slot_count, chains, rows, tile, segments, local_bytes, shared_end, work_bytes;
} Plan;

#define MOST_THREADS 64

typedef struct {
  void (*task)(void *, i64 item, i64 thread);
  void *job;
  i64 items, next;
} Queue;
typedef struct {
  Queue *queue;
  i64 thread;
} Worker;

static void *work_through(void *argument) {
  Worker *worker = argument;
  Queue *queue = worker->queue;
  for (i64 item; (item = __atomic_fetch_add(&queue->next, 1, __ATOMIC_RELAXED)) < queue->items;)
    queue->task(queue->job, item, worker->thread);
  return 0;
}

/* If a thread cannot be started, the others do its share. */
static void in_parallel(void (*task)(void *, i64, i64), void *job, i64 items, i64 threads) {
  Queue queue = {task, job, items, 0};
  Worker workers[MOST_THREADS] = {{&queue, 0}};
  pthread_t handles[MOST_THREADS];
  i64 started = 1;
  for (; started < threads && started < items && started < MOST_THREADS; started++) {
    workers[started] = (Worker){&queue, started};
    if (pthread_create(handles + started, 0, work_through, workers + started)) break;
  }
  work_through(workers);
  while (--started) pthread_join(handles[started], 0);
}

static int run_calls(const Plan *plan, const Stage *stage, char *shared, char *local, i64 first,
                     i64 count) {
  for (const Call *call = plan->calls + stage->first_call; call < plan->calls + stage->end_call;
       call++)
    if (call->loop(shared, local, call->at, first, count)) return 1;
  return 0;
}

typedef struct {
  const Plan *plan;
  const Stage *stage;
  char *work;
  int failed;
} Pass;

static char *local_part(const Pass *pass, i64 segment) {
  const Plan *plan = pass->plan;
  return segment ? pass->work + plan->shared_end + (segment - 1) * plan->local_bytes : pass->work;
}

static void run_segment(void *job, i64 segment, i64 thread) {
  Pass *pass = job;
  const Plan *plan = pass->plan;
  const Stage *stage = pass->stage;
  char *local = local_part(pass, segment);
  i64 tiles = (plan->rows + plan->tile - 1) / plan->tile;
  memset(local + stage->sums, 0, stage->doubles * sizeof(double) + stage->floats * sizeof(float));
  for (i64 t = tiles * segment / plan->segments; t < tiles * (segment + 1) / plan->segments; t++) {
    i64 first = t * plan->tile, left = plan->rows - first;
    if (run_calls(plan, stage, pass->work, local, first, left < plan->tile ? left : plan->tile))
      __atomic_store_n(&pass->failed, 1, __ATOMIC_RELAXED);
  }
}

static int run_stages(const Plan *plan, char *work, i64 threads) {
  for (const Stage *stage = plan->stages; stage < plan->stages + plan->stage_count; stage++) {
    if (!stage->has_rows) {
      if (run_calls(plan, stage, work, work, 0, 0)) return 1;
      continue;
    }
    Pass pass = {plan, stage, work, 0};
    if (plan->segments > 1)
      in_parallel(run_segment, &pass, plan->segments, threads);
    else
      run_segment(&pass, 0, 0);
    if (pass.failed) return 1;
    double *doubles = (double *)(work + stage->sums);
    float *floats = (float *)(doubles + stage->doubles);
    for (i64 segment = 1; segment < plan->segments; segment++) {
      const double *own = (double *)(local_part(&pass, segment) + stage->sums);
      for (i64 i = 0; i < stage->doubles; i++) doubles[i] += own[i];
      for (i64 i = 0; i < stage->floats; i++) floats[i] += ((float *)(own + stage->doubles))[i];
    }
  }
  return 0;
}

/* An input at the address that it had in the `previous` step is in the workspace already. */
static void read_inputs(const Plan *plan, char *work, char **tensors, char **previous, i64 chain) {
  for (i64 s = 0; s < plan->slot_count; s++) {
    const Slot *slot = plan->slots + s;
    char *own = tensors[s] + chain * slot->chain_stride;
    if (slot->role == POINTED_TO)
      *(char **)(work + slot->offset) = own;
    else if (slot->role == READ_ANEW ||
             (slot->role == READ && !(previous && previous[s] == tensors[s])))
      memcpy(work + slot->offset, own, slot->bytes);
  }
}

/* Writes nothing, and returns 1, if a result that must be a number is NaN. */
static int write_results(const Plan *plan, char *work, char **tensors, i64 chain, int may_refuse) {
  for (const Slot *slot = plan->slots; may_refuse && slot < plan->slots + plan->slot_count; slot++)
    if (slot->role == WRITTEN_IF_A_NUMBER) {
      char *at = work + slot->offset;
      if (__builtin_isnan(slot->bytes == sizeof(float) ? *(float *)at : *(double *)at)) return 1;
    }
  for (i64 s = 0; s < plan->slot_count; s++) {
    const Slot *slot = plan->slots + s;
    if (slot->role >= WRITTEN && (slot->chain_stride || !chain))
      memcpy(tensors[s] + chain * slot->chain_stride, work + slot->offset, slot->bytes);
  }
  return 0;
}

typedef struct {
  const Plan *plan;
  char *work, **tensors;
  i64 steps, threads, stops_at_nan, done;
} Scan;

static i64 threads_of_a_chain(const Plan *plan, i64 threads) {
  return threads > plan->chains ? threads / plan->chains : 1;
}

static void scan_chain(void *job, i64 chain, i64 thread) {
  Scan *scan = job;
  const Plan *plan = scan->plan;
  char *work = scan->work + thread * plan->work_bytes, **tensors = scan->tensors;
  i64 step = 0;
  for (; step < scan->steps; step++, tensors += plan->slot_count) {
    read_inputs(plan, work, tensors, step ? tensors - plan->slot_count : 0, chain);
    if (run_stages(plan, work, threads_of_a_chain(plan, scan->threads))) break;
    if (write_results(plan, work, tensors, chain, scan->stops_at_nan)) break;
  }
  i64 done = __atomic_load_n(&scan->done, __ATOMIC_RELAXED);
  while (step < done && !__atomic_compare_exchange_n(&scan->done, &done, step, 0, __ATOMIC_RELAXED,
                                                     __ATOMIC_RELAXED)) {
  }
}

/* `tensors` has each slot's address in each step. Returns the number of steps that all chains took.
 */
i64 scan(const Plan *plan, char *work, char **tensors, i64 steps, i64 threads, i64 stops_at_nan) {
  Scan job = {plan, work, tensors, steps, threads, stops_at_nan, steps};
  in_parallel(scan_chain, &job, plan->chains, threads);
  return job.done;
}

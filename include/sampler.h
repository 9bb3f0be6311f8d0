/* Markers for the sampler profiler: name a program's phases and requests, and see where each spent its time.
 *
 * Header only, for C99 and C++. Without a recorder, a marker costs a branch. Define SAMPLER_DISABLE to compile them away;
 * their arguments are then not evaluated. Texts are copied, up to 255 bytes each. SPDX-License-Identifier: MIT
 *
 *   sampler_begin("parse");  ...  sampler_end();               nested spans
 *   sampler_request_begin("id");  ...  sampler_request_end();  a tree of spans under an id
 *   sampler_field("table", "users");                           data on the open span or request
 *   sampler_fail("timeout");                                   the open span or request failed
 *   sampler_section("open window");                            a point that starts a new section
 *   sampler_point("rows loaded");                              a point; its time runs to the next one
 *   sampler_wait("user reads");                                a point whose time is waiting
 *   sampler::span guard("parse");                              C++: ends with its scope; so does sampler::request
 */
#ifndef SAMPLER_H
#define SAMPLER_H

#if defined(SAMPLER_DISABLE) || !defined(__linux__) || !defined(__LP64__) || !defined(__GNUC__)

#define sampler_begin(name) ((void)sizeof(name))
#define sampler_end() ((void)0)
#define sampler_request_begin(id) ((void)sizeof(id))
#define sampler_request_end() ((void)0)
#define sampler_field(key, value) ((void)sizeof(key), (void)sizeof(value))
#define sampler_fail(reason) ((void)sizeof(reason))
#define sampler_section(name) ((void)sizeof(name))
#define sampler_point(name) ((void)sizeof(name))
#define sampler_wait(name) ((void)sizeof(name))

#else

/* Nothing named sampler_v1 is for use by programs. docs/markers.md describes the shared memory, and
 * markers/src/layout.rs declares it. */
#include <errno.h>
#include <stdint.h>

#include <string.h>
#include <sys/syscall.h>

#ifdef __cplusplus
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wold-style-cast"
#pragma GCC diagnostic ignored "-Wzero-as-null-pointer-constant"
extern "C" {
#endif

/* Strict C99 hides these, and a header can't ask for them once another has been included. */
long sampler_v1_syscall(long, ...) __asm__("syscall");
int sampler_v1_clock(int, long *) __asm__("clock_gettime");

enum {
  SAMPLER_V1_BEGIN = 1, SAMPLER_V1_END, SAMPLER_V1_REQUEST_BEGIN, SAMPLER_V1_REQUEST_END, SAMPLER_V1_FIELD, SAMPLER_V1_FAIL,
  SAMPLER_V1_SECTION, SAMPLER_V1_POINT, SAMPLER_V1_WAIT, SAMPLER_V1_GAP, SAMPLER_V1_NOTHING,
  SAMPLER_V1_RINGS = 1024, SAMPLER_V1_RING_SIZE = 1 << 20, SAMPLER_V1_PAGE = 1 << 16,
  SAMPLER_V1_FIRST_RING = 3 * SAMPLER_V1_PAGE, SAMPLER_V1_STRIDE = SAMPLER_V1_RING_SIZE + SAMPLER_V1_PAGE,
  SAMPLER_V1_SIZE = SAMPLER_V1_FIRST_RING + SAMPLER_V1_RINGS * SAMPLER_V1_STRIDE,
  SAMPLER_V1_VERSION = 1, SAMPLER_V1_LONGEST_TEXT = 255, SAMPLER_V1_TIMER_SLACK = 50001,
  SAMPLER_V1_UNSEEN_TIME = 250000000, SAMPLER_V1_UNSEEN_BYTES = 1 << 16
};

struct sampler_v1_ring {
  uint64_t owner, head, dropped, pops, pushes, has_gap, is_busy, unused, tail, more_unused[7];
};

struct sampler_v1_shared {
  uint64_t magic, version, is_on, is_seen, deadline, rings_used, dropped, reader, unused[8];
  struct sampler_v1_ring rings[SAMPLER_V1_RINGS];
};

struct sampler_v1_thread {
  struct sampler_v1_ring *ring;
  unsigned char *bytes;
  uint64_t pid, refusals;
};

/* One of each for an executable or library, however many of its files include this. */
#define SAMPLER_V1_ONE __attribute__((weak, visibility("hidden")))
extern uint64_t sampler_v1_switch, *sampler_v1_flag, sampler_v1_seeker;
extern struct sampler_v1_shared *sampler_v1_memory;
extern __thread struct sampler_v1_thread sampler_v1_self;
SAMPLER_V1_ONE uint64_t sampler_v1_switch = 1, *sampler_v1_flag = &sampler_v1_switch, sampler_v1_seeker = 0;
SAMPLER_V1_ONE struct sampler_v1_shared *sampler_v1_memory = 0;
SAMPLER_V1_ONE __thread struct sampler_v1_thread sampler_v1_self = {0, 0, 0, 0};

#define SAMPLER_V1_MAGIC 0x4b52414d4c504d53u
#define SAMPLER_V1_NAME "sampler-markers-1"
#define SAMPLER_V1_ANNOUNCEMENT "sampler-markers"
#define SAMPLER_V1_LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define SAMPLER_V1_STORE(place, value) __atomic_store_n(&(place), (value), __ATOMIC_RELEASE)

static inline uint64_t sampler_v1_now(void) {
  long now[2];
  sampler_v1_clock(1 /* CLOCK_MONOTONIC */, now);
  return (uint64_t)now[0] * 1000000000u + (uint64_t)now[1];
}

static inline void sampler_v1_pause(void) {
  long pause[2] = {0, 100000};
  sampler_v1_syscall(SYS_nanosleep, pause, 0L);
}

static inline uint64_t sampler_v1_hex(const char *text, const char **rest) {
  uint64_t value = 0;
  for (; *text >= '0'; text++) value = value << 4 | (uint64_t)(*text > '9' ? *text - 'a' + 10 : *text - '0');
  return *rest = text, value;
}

/* The memory that another library of this process has made. Nothing here allocates, so an allocator can mark too. */
static inline struct sampler_v1_shared *sampler_v1_find(long maps) {
  struct sampler_v1_shared *found = 0;
  char piece[1024], line[128];
  const char *rest;
  size_t length = 0;
  long at, count;
  while (!found && (count = sampler_v1_syscall(SYS_read, maps, piece, sizeof piece)) > 0)
    for (at = 0; at < count && !found; at++) {
      if (length < sizeof line) line[length++] = piece[at];
      if (piece[at] != '\n') continue;
      line[length - 1] = 0;
      length = 0;
      if (strstr(line, " rw-s 00000000 ") && strstr(line, " /memfd:" SAMPLER_V1_NAME " ")) {
        uint64_t start = sampler_v1_hex(line, &rest);
        if (sampler_v1_hex(rest + 1, &rest) - start == SAMPLER_V1_FIRST_RING) found = (struct sampler_v1_shared *)start;
        /* Other copies of this header may map theirs before they fill it in. */
        if (found && SAMPLER_V1_LOAD(found->magic) != SAMPLER_V1_MAGIC) found = 0;
      }
    }
  return found;
}

/* Mapping the file is the last step, as a fork, another library or a recorder may use it from then on. */
static inline struct sampler_v1_shared *sampler_v1_map(long file) {
  /* Until a recorder answers, markers are kept for a moment, in case one is on its way. */
  uint64_t first_words[5] = {SAMPLER_V1_MAGIC, SAMPLER_V1_VERSION, 1 /* is_on */, 0 /* is_seen */, sampler_v1_now() + SAMPLER_V1_UNSEEN_TIME};
  long size = SAMPLER_V1_SIZE, header = SAMPLER_V1_FIRST_RING, page = SAMPLER_V1_PAGE, start;
  if (sampler_v1_syscall(SYS_ftruncate, file, size) != 0 ||
      sampler_v1_syscall(SYS_write, file, first_words, sizeof first_words) != (long)sizeof first_words)
    return 0;
  sampler_v1_syscall(SYS_flock, file, 1L /* LOCK_SH */);
  sampler_v1_syscall(SYS_fcntl, file, 1033L /* F_ADD_SEALS */, 7L /* SEAL, SHRINK, GROW */);
  /* After the header comes a private page that a fork wipes: the pid, and where each ring is mapped. */
  start = sampler_v1_syscall(SYS_mmap, 0L, header + page, 3L /* READ, WRITE */, 0x22L /* PRIVATE, ANONYMOUS */, -1L, 0L);
  if (start == -1) return 0;
  if (sampler_v1_syscall(SYS_madvise, start + header, page, 18L /* MADV_WIPEONFORK */) == 0 &&
      sampler_v1_syscall(SYS_mmap, start, header, 3L, 0x11L /* SHARED, FIXED */, file, 0L) == start)
    return (struct sampler_v1_shared *)start;
  sampler_v1_syscall(SYS_munmap, start, header + page);
  return 0;
}

static inline struct sampler_v1_shared *sampler_v1_create(void) {
  struct sampler_v1_shared *memory;
  char name[16];
  unsigned long most[2] = {0, 0};
  long low, file;
  sampler_v1_syscall(SYS_prlimit64, 0L, 1L /* RLIMIT_FSIZE */, 0L, most);
  if (most[0] < (unsigned long)SAMPLER_V1_SIZE) return 0;
  if ((low = sampler_v1_syscall(SYS_memfd_create, SAMPLER_V1_NAME, 3L /* CLOEXEC, SEALING */)) < 0) return 0;
  file = sampler_v1_syscall(SYS_fcntl, low, 1030L /* F_DUPFD_CLOEXEC */, 200L);
  if (file < 0) file = low;
  else sampler_v1_syscall(SYS_close, low);
  if (!(memory = sampler_v1_map(file))) return sampler_v1_syscall(SYS_close, file), memory;
  /* A recorder hears of every change of a thread's name. */
  sampler_v1_syscall(SYS_prctl, 16L /* PR_GET_NAME */, name, 0L, 0L, 0L);
  sampler_v1_syscall(SYS_prctl, 15L /* PR_SET_NAME */, SAMPLER_V1_ANNOUNCEMENT, 0L, 0L, 0L);
  sampler_v1_syscall(SYS_prctl, 15L, name, 0L, 0L, 0L);
  return memory;
}

/* Libraries share no variable, so they take turns by a lock on the process's list of mappings. A fork has another list. */
static inline void sampler_v1_find_or_create(uint64_t give_up) {
  struct sampler_v1_shared *memory, *none = 0;
  long maps = sampler_v1_syscall(SYS_openat, -100L /* AT_FDCWD */, "/proc/self/maps", 02000000L /* O_CLOEXEC */);
  while (sampler_v1_syscall(SYS_flock, maps, 6L /* LOCK_EX, LOCK_NB */) != 0 && errno == EWOULDBLOCK && sampler_v1_now() < give_up)
    sampler_v1_pause();
  if ((memory = sampler_v1_find(maps)) != 0 || (memory = sampler_v1_create()) != 0) {
    if (!__atomic_compare_exchange_n(&sampler_v1_memory, &none, memory, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) memory = none;
    SAMPLER_V1_STORE(sampler_v1_flag, &memory->is_on);
  } else {
    SAMPLER_V1_STORE(sampler_v1_switch, 0);
  }
  /* Closing isn't enough if a fork has copied the descriptor. */
  sampler_v1_syscall(SYS_flock, maps, 8L /* LOCK_UN */);
  sampler_v1_syscall(SYS_close, maps);
}

static inline int sampler_v1_is_settled(void) { return SAMPLER_V1_LOAD(sampler_v1_memory) || !SAMPLER_V1_LOAD(sampler_v1_switch); }

/* One thread seeks the memory, and the others wait. After a second they do it themselves: a spare memory beats a hang. */
static inline struct sampler_v1_shared *sampler_v1_obtain(void) {
  /* A handler would wait for the thread that it has interrupted. Blocking ILL, TRAP, BUS, FPE, SEGV or SYS makes them fatal. */
  uint64_t signals = ~(uint64_t)0x400004d8, mask, give_up = sampler_v1_now() + 1000000000u;
  long is_blocked = sampler_v1_syscall(SYS_rt_sigprocmask, 0L /* SIG_BLOCK */, &signals, &mask, sizeof mask) == 0;
  /* The seeker is noted by its pid, so that a fork doesn't wait for a thread of its parent. */
  uint64_t pid = (uint64_t)sampler_v1_syscall(SYS_getpid);
  if (__atomic_exchange_n(&sampler_v1_seeker, pid, __ATOMIC_RELAXED) == pid)
    while (!sampler_v1_is_settled() && sampler_v1_now() < give_up) sampler_v1_pause();
  if (!sampler_v1_is_settled()) sampler_v1_find_or_create(give_up);
  if (is_blocked) sampler_v1_syscall(SYS_rt_sigprocmask, 2L /* SIG_SETMASK */, &mask, 0L, sizeof mask);
  return SAMPLER_V1_LOAD(sampler_v1_memory);
}

static inline uint64_t *sampler_v1_pid(struct sampler_v1_shared *memory) {
  return (uint64_t *)(void *)((char *)memory + SAMPLER_V1_FIRST_RING);
}

/* The program may have closed the file, so a ring is mapped by duplicating the header and dropping what lies before it. */
static inline unsigned char *sampler_v1_ring_bytes(struct sampler_v1_shared *memory, uint64_t at) {
  uint64_t *known = sampler_v1_pid(memory) + 1 + at;
  long offset = SAMPLER_V1_FIRST_RING + (long)at * SAMPLER_V1_STRIDE, copy;
  if (!*known && (copy = sampler_v1_syscall(SYS_mremap, memory, 0L, offset + SAMPLER_V1_STRIDE, 1L /* MAYMOVE */)) != -1) {
    sampler_v1_syscall(SYS_munmap, copy, offset);
    *known = (uint64_t)(copy + offset);
  }
  return (unsigned char *)*known;
}

static inline size_t sampler_v1_length(const char *text) {
  size_t length = text ? strlen(text) : 0;
  return length < SAMPLER_V1_LONGEST_TEXT ? length : (size_t)SAMPLER_V1_LONGEST_TEXT;
}

/* Says whether there was room. A record may run over the ring's end, into the page after it. */
static inline int sampler_v1_put(struct sampler_v1_thread *self, uint64_t now, uint64_t kind, uint64_t number, const char *first, const char *second) {
  uint64_t head = self->ring->head, lengths[2] = {sampler_v1_length(first), sampler_v1_length(second)};
  uint64_t words[3] = {now, kind | lengths[0] << 16 | lengths[1] << 32, number}, size = (24 + lengths[0] + lengths[1] + 7) / 8 * 8;
  unsigned char *to = self->bytes + head % SAMPLER_V1_RING_SIZE;
  if (head + size - SAMPLER_V1_LOAD(self->ring->tail) > SAMPLER_V1_RING_SIZE) return 0;
  memcpy(to, words, 24);
  if (lengths[0]) memmove(to + 24, first, lengths[0]);
  if (lengths[1]) memmove(to + 24 + lengths[0], second, lengths[1]);
  SAMPLER_V1_STORE(self->ring->head, head + size);
  return 1;
}

/* A thread's first marker. Says whether it has a ring now. */
static __attribute__((noinline, cold, unused)) int sampler_v1_join(struct sampler_v1_thread *self) {
  struct sampler_v1_shared *memory = SAMPLER_V1_LOAD(sampler_v1_memory);
  uint64_t pid, owner, used, at;
  int saved_errno = errno;
  if (!memory && !(memory = sampler_v1_obtain())) return errno = saved_errno, 0;
  /* `sampler record` starts its command with a timer slack one above the usual, so that not even the first marker is missed. */
  if (!SAMPLER_V1_LOAD(memory->is_seen) && sampler_v1_syscall(SYS_prctl, 30L /* PR_GET_TIMERSLACK */, 0L, 0L, 0L, 0L) == SAMPLER_V1_TIMER_SLACK)
    while (!SAMPLER_V1_LOAD(memory->is_seen) && sampler_v1_now() < SAMPLER_V1_LOAD(memory->deadline))
      sampler_v1_pause();

  if (self->refusals % 1024 == 0) {
    pid = (uint64_t)sampler_v1_syscall(SYS_getpid);
    owner = pid << 32 | (uint64_t)sampler_v1_syscall(SYS_gettid);
    SAMPLER_V1_STORE(*sampler_v1_pid(memory), pid);
    used = SAMPLER_V1_LOAD(memory->rings_used);
    for (at = 0; at < used && at < SAMPLER_V1_RINGS && SAMPLER_V1_LOAD(memory->rings[at].owner) != owner;) at++;
    if (at == used)
      for (at = 0; at < SAMPLER_V1_RINGS && !__sync_bool_compare_and_swap(&memory->rings[at].owner, 0, owner);) at++;
    while (at < SAMPLER_V1_RINGS && used <= at && !__sync_bool_compare_and_swap(&memory->rings_used, used, at + 1))
      used = SAMPLER_V1_LOAD(memory->rings_used);
    if (at < SAMPLER_V1_RINGS && (self->bytes = sampler_v1_ring_bytes(memory, at)) != 0) {
      self->ring = &memory->rings[at];
      self->pid = pid;
      self->refusals = 0;
      return errno = saved_errno, 1;
    }
  }
  self->ring = 0;
  self->refusals++;
  __atomic_fetch_add(&memory->dropped, 1, __ATOMIC_RELAXED);
  return errno = saved_errno, 0;
}

static __attribute__((noinline, unused)) void sampler_v1_mark(int kind, const char *first, const char *second) {
  struct sampler_v1_thread *self = &sampler_v1_self;
  struct sampler_v1_ring *ring;
  struct sampler_v1_shared *memory;
  uint64_t now;
  int trial;
  if (!self->ring || self->pid != SAMPLER_V1_LOAD(*sampler_v1_pid(SAMPLER_V1_LOAD(sampler_v1_memory)))) {
    if (!sampler_v1_join(self)) return;
    /* The distances between these are what a marker costs in this build. */
    for (trial = 0; trial < 9; trial++) sampler_v1_mark(SAMPLER_V1_NOTHING, "trial", 0);
  }
  ring = self->ring;
  memory = SAMPLER_V1_LOAD(sampler_v1_memory);
  /* A signal handler has interrupted another marker. */
  if (SAMPLER_V1_LOAD(ring->is_busy)) {
    __atomic_fetch_add(&memory->dropped, 1, __ATOMIC_RELAXED);
    return;
  }
  __atomic_store_n(&ring->is_busy, 1, __ATOMIC_RELAXED);
  __atomic_signal_fence(__ATOMIC_SEQ_CST);
  now = sampler_v1_now();
  if (now > SAMPLER_V1_LOAD(memory->deadline) || (ring->head > SAMPLER_V1_UNSEEN_BYTES && !SAMPLER_V1_LOAD(memory->is_seen)))
    SAMPLER_V1_STORE(memory->is_on, 0);
  /* The recorder is told how the markers that were dropped changed the nesting. */
  if (ring->has_gap && sampler_v1_put(self, now, SAMPLER_V1_GAP, ring->pops << 32 | ring->pushes, 0, 0))
    ring->has_gap = ring->pops = ring->pushes = 0;
  if (ring->has_gap || !sampler_v1_put(self, now, (uint64_t)kind, 0, first, second)) {
    SAMPLER_V1_STORE(ring->dropped, ring->dropped + 1);
    ring->has_gap = 1;
    if (kind == SAMPLER_V1_BEGIN || kind == SAMPLER_V1_REQUEST_BEGIN) ring->pushes++;
    if (kind == SAMPLER_V1_END || kind == SAMPLER_V1_REQUEST_END) ring->pushes ? ring->pushes-- : ring->pops++;
  }
  SAMPLER_V1_STORE(ring->is_busy, 0);
}

#define SAMPLER_V1_MARK(kind, first, second) \
  if (__builtin_expect(__atomic_load_n(__atomic_load_n(&sampler_v1_flag, __ATOMIC_RELAXED), __ATOMIC_RELAXED) != 0, 0)) \
    sampler_v1_mark(SAMPLER_V1_##kind, first, second)
#define SAMPLER_V1_CALL static inline __attribute__((always_inline, unused)) void

SAMPLER_V1_CALL sampler_begin(const char *name) { SAMPLER_V1_MARK(BEGIN, name, 0); }
SAMPLER_V1_CALL sampler_end(void) { SAMPLER_V1_MARK(END, 0, 0); }
SAMPLER_V1_CALL sampler_request_begin(const char *id) { SAMPLER_V1_MARK(REQUEST_BEGIN, id, 0); }
SAMPLER_V1_CALL sampler_request_end(void) { SAMPLER_V1_MARK(REQUEST_END, 0, 0); }
SAMPLER_V1_CALL sampler_field(const char *key, const char *value) { SAMPLER_V1_MARK(FIELD, key, value); }
SAMPLER_V1_CALL sampler_fail(const char *reason) { SAMPLER_V1_MARK(FAIL, reason, 0); }
SAMPLER_V1_CALL sampler_section(const char *name) { SAMPLER_V1_MARK(SECTION, name, 0); }
SAMPLER_V1_CALL sampler_point(const char *name) { SAMPLER_V1_MARK(POINT, name, 0); }
SAMPLER_V1_CALL sampler_wait(const char *name) { SAMPLER_V1_MARK(WAIT, name, 0); }

#ifdef __cplusplus
}
#pragma GCC diagnostic pop
#endif
#endif

#ifdef __cplusplus
namespace sampler {

class span {
  span(const span &);
  span &operator=(const span &);

public:
  explicit span(const char *name) { sampler_begin(name); }
  ~span() { sampler_end(); }
};

class request {
  request(const request &);
  request &operator=(const request &);

public:
  explicit request(const char *id) { sampler_request_begin(id); }
  ~request() { sampler_request_end(); }
};

}
#endif

#endif

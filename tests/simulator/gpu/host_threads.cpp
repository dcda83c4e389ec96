// A mutex alone passes nothing on. Two threads that share an allocator or a queue are ordered by
// luck, and counting that would hide a missing wait. A mutex does pass on what a thread knew when
// it notified a condition variable, under that mutex or right after it.
#include "tests/simulator/gpu/host_threads.h"

#include <pthread.h>

#include <atomic>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>

namespace simulator {
namespace {

struct Threads {
  std::set<HostThread*> living;
  std::map<pthread_t, const HostThread*> ended;
  std::unordered_map<const void*, VectorClock> notified;  // by mutex
};

std::atomic<bool> watching = false;
std::mutex state_mutex;
thread_local int lock_depth = 0;
thread_local HostThread* own = nullptr;

bool is_watched() { return watching && lock_depth == 0; }

HostThread& identity() {
  if (own == nullptr) own = *the<Threads>().living.insert(new HostThread).first;
  return *own;
}

void has_locked(const void* mutex) {
  if (!is_watched()) return;
  const Lock lock;
  const Threads& threads = the<Threads>();
  HostThread& thread = identity();
  thread.locked = mutex;
  if (const auto found = threads.notified.find(mutex); found != threads.notified.end())
    thread.clock.learn(found->second);
  for (const HostThread* other : threads.living) {
    if (other->released == mutex) thread.clock.learn(other->clock);  // it may be about to notify
  }
}

void releases(const void* mutex) {
  if (!is_watched()) return;
  const Lock lock;
  identity().released = mutex;
}

void notifies() {
  if (!is_watched()) return;
  const Lock lock;
  const HostThread& thread = identity();
  for (const void* mutex : {thread.locked, thread.released})
    the<Threads>().notified[mutex].learn(thread.clock);
}

template <class Wait>
int waiting(const void* mutex, const Wait& wait) {
  releases(nullptr);
  const int status = wait();
  has_locked(mutex);
  return status;
}

struct Start {
  void* (*routine)(void*);
  void* argument;
  HostThread* thread;
  bool is_helper;  // an OpenMP worker
};

Start* prepare(void* (*routine)(void*), void* argument) {
  Dl_info library{};
  const bool is_helper = ::dladdr(reinterpret_cast<void*>(routine), &library) != 0 &&
                         std::strstr(library.dli_fname, "libgomp") != nullptr;
  const Lock lock;
  HostThread* thread = is_helper ? &identity() : new HostThread{.clock = identity().clock};
  the<Threads>().living.insert(thread);
  return new Start{routine, argument, thread, is_helper};
}

void* run_thread(void* prepared) {
  const std::unique_ptr<Start> start(static_cast<Start*>(prepared));
  own = start->thread;
  void* result = start->routine(start->argument);
  if (start->is_helper) return result;
  const Lock lock;
  the<Threads>().living.erase(own);
  the<Threads>().ended[::pthread_self()] = own;
  return result;
}

void has_joined(pthread_t other) {
  const Lock lock;
  if (const auto ended = the<Threads>().ended.extract(other))
    identity().clock.learn(ended.mapped()->clock);
}

// A child must not inherit the lock from a thread that it does not have.
const int kForkHandlers = ::pthread_atfork([] { ++lock_depth, state_mutex.lock(); },
                                           [] { state_mutex.unlock(), --lock_depth; },
                                           [] { state_mutex.unlock(), --lock_depth; });

}  // namespace

Lock::Lock() {
  if (lock_depth++ == 0) state_mutex.lock();
}

Lock::~Lock() {
  if (lock_depth == 1) state_mutex.unlock();
  --lock_depth;
}

HostThread& host_thread() {
  identity().released = nullptr;  // it has gone on to other things
  return identity();
}

void watch_host_threads() { watching = true; }

}  // namespace simulator

using namespace simulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*routine)(void*),
                   void* argument) noexcept {
  return CALL_REPLACED(pthread_create, thread, attributes, run_thread, prepare(routine, argument));
}

int pthread_join(pthread_t thread, void** result) {
  const int status = CALL_REPLACED(pthread_join, thread, result);
  has_joined(thread);
  return status;
}

int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  const int status = CALL_REPLACED(pthread_mutex_lock, mutex);
  has_locked(mutex);
  return status;
}

int pthread_mutex_unlock(pthread_mutex_t* mutex) noexcept {
  releases(mutex);
  return CALL_REPLACED(pthread_mutex_unlock, mutex);
}

int pthread_cond_signal(pthread_cond_t* condition) noexcept {
  notifies();
  return CALL_REPLACED(pthread_cond_signal, condition);
}

int pthread_cond_broadcast(pthread_cond_t* condition) noexcept {
  notifies();
  return CALL_REPLACED(pthread_cond_broadcast, condition);
}

int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex) {
  return waiting(mutex, [&] { return CALL_REPLACED(pthread_cond_wait, condition, mutex); });
}

int pthread_cond_timedwait(pthread_cond_t* condition, pthread_mutex_t* mutex,
                           const timespec* limit) {
  return waiting(mutex,
                 [&] { return CALL_REPLACED(pthread_cond_timedwait, condition, mutex, limit); });
}

int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                           const timespec* limit) {
  return waiting(
      mutex, [&] { return CALL_REPLACED(pthread_cond_clockwait, condition, mutex, clock, limit); });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

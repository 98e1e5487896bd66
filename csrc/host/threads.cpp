#include "host/threads.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

namespace zch {
namespace {

using Task = std::function<void(std::size_t, std::size_t)>;

struct Job {
  const Task& task;
  std::size_t size;
  std::size_t grain;
  std::atomic<std::size_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure = nullptr;

  void drain() {
    for (std::size_t begin; (begin = next.fetch_add(grain)) < size;) {
      try {
        task(begin, std::min(size, begin + grain));
      } catch (...) {
        if (!failed.exchange(true)) failure = std::current_exception();
      }
    }
  }
};

// A step's kernels follow each other closely, and to wake a thread takes as long as some of them.
template <class Done>
void linger(std::unique_lock<std::mutex>& lock, std::condition_variable& signal, const Done& done) {
  lock.unlock();
  const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (!done() && std::chrono::steady_clock::now() < until) std::this_thread::yield();
  lock.lock();
  signal.wait(lock, done);
}

class Pool {
 public:
  bool try_run(Job& job, int helpers) {
    std::unique_lock lock(mutex_);
    if (busy_) return false;
    busy_ = true;
    start_threads(helpers);
    job_ = &job;
    seats_ = helpers;
    lock.unlock();
    wake_.notify_all();
    job.drain();
    lock.lock();
    seats_ = 0;
    linger(lock, idle_, [&] { return working_ == 0; });
    busy_ = false;
    return true;
  }

 private:
  void start_threads(int wanted) {
    try {
      for (; threads_ < wanted; ++threads_) std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {
      // At the process's limit on threads or memory, fewer helpers give the same result.
    }
  }

  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      linger(lock, wake_, [&] { return seats_ > 0; });
      --seats_;
      ++working_;
      Job* job = job_;
      lock.unlock();
      job->drain();
      lock.lock();
      if (--working_ == 0) idle_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_, idle_;
  Job* job_ = nullptr;
  int threads_ = 0;
  std::atomic<int> seats_ = 0, working_ = 0;  // They change only under the mutex.
  bool busy_ = false;
};

// Never destroyed: its threads outlive `main`. A forked child has none of them, so it starts anew.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

std::atomic<int> configured_threads{1};

}  // namespace

int thread_count() { return configured_threads.load(std::memory_order_relaxed); }

void set_thread_count(int count) { configured_threads = std::max(1, count); }

void run_in_pool(std::size_t size, std::size_t grain, const Task& task) {
  const auto threads = std::min<std::size_t>(thread_count(), size / grain);
  Job job{task, size, grain};
  if (threads < 2 || !pool->try_run(job, static_cast<int>(threads) - 1)) task(0, size);
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace zch

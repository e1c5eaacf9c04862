// Threads that every session shares. ORT gives each session a pool of its own, and its pool for a
// whole process would have to serve the user's sessions too.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace ort_optim::cpu {

class Pool {
 public:
  // Never destroyed, since workers may outlive `main`. A forked child has none, and starts anew.
  static Pool& shared() {
    alignas(Pool) static char room[sizeof(Pool)];
    static Pool* const pool = [] {
#ifndef _WIN32
      pthread_atfork(nullptr, nullptr, [] { new (room) Pool; });
#endif
      return new (room) Pool;
    }();
    return *pool;
  }

  // Calls `body(data, i)` for each i < total, on this thread and up to `threads - 1` others.
  // It cannot fail, so it may come between two writes of a step.
  void run(int threads, void (*body)(void*, size_t), size_t total, void* data) {
    Job job{body, data, total, static_cast<int>(std::min<size_t>(threads, total)) - 1};
    if (!job.seats) return job.drain();
    offer(job);
    job.drain();
    withdraw(job);
    while (job.helpers.load(std::memory_order_acquire)) std::this_thread::yield();
  }

 private:
  // A worker stays awake between the parts of a step, sleeps between steps, and then ends.
  static constexpr std::chrono::microseconds kAwake{100};
  static constexpr std::chrono::seconds kAsleep{2};

  struct Job {
    void (*body)(void*, size_t);
    void* data;
    size_t total;
    int seats;  // For more helpers.
    Job* next = nullptr;
    std::atomic<size_t> taken{0};
    std::atomic<int> helpers{0};

    void drain() {
      for (size_t i; (i = taken.fetch_add(1, std::memory_order_relaxed)) < total;) body(data, i);
    }
  };

  void offer(Job& job) {
    const int wanted = job.seats;
    {
      const std::lock_guard lock(mutex_);
      try {
        for (; workers_ < wanted; ++workers_) std::thread([this] { work(); }).detach();
      } catch (const std::exception&) {
        // The system has no more threads to give. The results do not depend on their number.
      }
      job.next = jobs_;
      jobs_ = &job;
      seats_ += wanted;
    }
    for (int i = 0; i < wanted; ++i) offered_.notify_one();
  }

  void withdraw(Job& job) {
    const std::lock_guard lock(mutex_);
    Job** link = &jobs_;
    while (*link != &job) link = &(*link)->next;
    *link = job.next;
    seats_ -= job.seats;
  }

  void work() {
    while (Job* job = take_seat()) {
      job->drain();
      job->helpers.fetch_sub(1, std::memory_order_release);
    }
  }

  // Null if this worker has been idle for so long that it should end.
  Job* take_seat() {
    const auto bedtime = std::chrono::steady_clock::now() + kAwake;
    while (!seats_.load(std::memory_order_relaxed) && std::chrono::steady_clock::now() < bedtime) {
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    if (!offered_.wait_for(lock, kAsleep, [this] { return seats_ > 0; })) {
      --workers_;
      return nullptr;
    }
    Job* job = jobs_;
    while (!job->seats) job = job->next;
    --job->seats;
    --seats_;
    ++job->helpers;
    return job;
  }

  std::mutex mutex_;
  std::condition_variable offered_;
  Job* jobs_ = nullptr;
  int workers_ = 0;
  std::atomic<int> seats_{0};
};

}  // namespace ort_optim::cpu

// What a kernel is given by XLA: arrays, options and threads.
#pragma once

#include <atomic>
#include <memory>
#include <new>
#include <thread>

#include "vectors.h"
#include "xla/ffi/api/ffi.h"

namespace meshlm {

namespace ffi = xla::ffi;

// A dense array in row-major order. An optional operand that is absent has no elements.
template <class T>
struct Array {
  explicit Array(const ffi::AnyBuffer& buffer)
      : data(buffer.element_count() ? static_cast<T*>(buffer.untyped_data()) : nullptr),
        shape(buffer.dimensions().begin()) {}

  T* data;
  const Index* shape;
};

class Call {
 public:
  Call(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary options)
      : pool_(pool), operands_(operands), results_(results), options_(options) {}

  template <class T = float>
  Array<const T> Operand(int index) const {
    return Array<const T>(*operands_.get<ffi::AnyBuffer>(index));
  }
  Array<float> Result(int index) const { return Array<float>(**results_.get<ffi::AnyBuffer>(index)); }
  double Option(const char* name) const { return *options_.get<double>(name); }

  // The threads that repay waking, for work that takes as long as this many multiply-adds.
  Index Threads(Index work) const {
    return std::clamp<Index>(work >> 19, 1, std::max<Index>(1, pool_.num_threads()));
  }

  // Runs function(task) for each task. What a task computes must not depend on the number of threads.
  //
  // The caller works too, and waits only for tasks that have begun. So this returns even if every thread of
  // the pool is held up, as by a collective of simulated devices.
  template <class Function>
  void Parallel(Index tasks, Index work, const Function& function) const {
    struct Counts {
      std::atomic<Index> begun{0}, ended{0};
    };
    auto counts = std::make_shared<Counts>();
    auto worker = [counts, tasks, &function] {
      for (Index task; (task = counts->begun++) < tasks; ++counts->ended) function(task);
    };
    for (Index i = 1; i < std::min(tasks, Threads(work)); ++i) pool_.Schedule(decltype(worker)(worker));
    worker();
    while (counts->ended < tasks) std::this_thread::yield();
  }

 private:
  mutable ffi::ThreadPool pool_;
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary options_;
};

// Aligned working memory. Declared thread_local, it stays in the cache of the core that uses it.
template <class T = float>
class Scratch {
 public:
  ~Scratch() { operator delete(data_, kAlignment); }

  T* Get(Index size) {
    if (size > size_ || (kExact && size != size_)) {
      operator delete(std::exchange(data_, nullptr), kAlignment);
      size_ = 0;
      data_ = static_cast<T*>(operator new(size * sizeof(T), kAlignment));
      size_ = size;
    }
    return data_;
  }

 private:
#if defined(__SANITIZE_ADDRESS__)
  static constexpr bool kExact = true;  // Spare room would hide an overrun.
#else
  static constexpr bool kExact = false;
#endif
  static constexpr std::align_val_t kAlignment{64};
  T* data_ = nullptr;
  Index size_ = 0;
};

}  // namespace meshlm

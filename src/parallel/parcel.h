#pragma once

#include <algorithm>
#include <span>
#include <tuple>
#include <type_traits>
#include <vector>

namespace tonic {

template <class T>
concept PlainData = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T>;

// Plain values, and lists of them, on their way between ranks of one program. They are read in the order that
// they were written.
class Parcel {
 public:
  template <class... Fields>
  static Parcel of(const Fields&... fields) {
    Parcel parcel;
    (parcel.write(fields), ...);
    return parcel;
  }

  template <PlainData T>
  void write(const T& value) {
    append(std::as_bytes(std::span(&value, 1)));
  }

  template <PlainData T>
  void write(std::span<const T> list) {
    write(list.size());
    append(std::as_bytes(list));
  }

  template <PlainData T>
  void write(const std::vector<T>& list) {
    write(std::span(list));
  }

  template <PlainData T>
  void read(T& value) {
    take(std::as_writable_bytes(std::span(&value, 1)));
  }

  template <PlainData T>
  void read(std::vector<T>& list) {
    list.resize(next<size_t>());
    take(std::as_writable_bytes(std::span(list)));
  }

  template <class T>
  T next() {
    T value{};
    read(value);
    return value;
  }

  template <class First, class Second, class... Rest>
  std::tuple<First, Second, Rest...> next() {
    return {next<First>(), next<Second>(), next<Rest>()...};
  }

  std::vector<std::byte>& bytes() { return bytes_; }

 private:
  void append(std::span<const std::byte> source) {
    bytes_.insert(bytes_.end(), source.begin(), source.end());
  }

  void take(std::span<std::byte> target) {
    std::copy_n(bytes_.data() + taken_, target.size(), target.data());
    taken_ += target.size();
  }

  std::vector<std::byte> bytes_;
  size_t taken_ = 0;
};

}  // namespace tonic

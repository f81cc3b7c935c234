#pragma once

#include <memory>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "backend/cpu/cpu_backend.h"
#include "backend/open.h"
#include "core/error.h"

namespace tonic {

// Every back end but the reference: each instruction set that this CPU has, and the GPU, present or not.
inline std::vector<std::string> device_names() {
  std::vector<std::string> names;
  for (const CpuIsa isa : supported_cpu_isas()) names.emplace_back(name_of(isa));
  names.push_back(gpu_kind());
  return names;
}

inline std::unique_ptr<Backend> open_device(const std::string& name, int threads = 3) {
  for (const CpuIsa isa : supported_cpu_isas()) {
    if (name == name_of(isa)) return open_cpu_backend(threads, isa);
  }
  return open_backend(name);
}

// Tests at real sizes need one.
inline bool is_real_gpu(const Backend& backend) {
  return !backend.info().is_host && backend.info().description.find("emulated") == std::string::npos;
}

// A fixture whose parameter starts with a device name and a dtype. Without that device, its tests are
// skipped.
template <class... More>
class DeviceTest : public testing::TestWithParam<std::tuple<std::string, DType, More...>> {
 protected:
  void SetUp() override {
    try {
      backend_ = open_device(device());
    } catch (const Error& absence) {
      GTEST_SKIP() << absence.what();
    }
  }

  const std::string& device() const { return std::get<0>(this->GetParam()); }
  DType dtype() const { return std::get<1>(this->GetParam()); }
  Backend& backend() const { return *backend_; }

 private:
  std::unique_ptr<Backend> backend_;
};

template <class... More>
auto on_every_device(const More&... more) {
  return testing::Combine(testing::ValuesIn(device_names()), testing::Values(DType::bf16, DType::f32),
                          more...);
}

// Names a test "avx2_bf16_" and then after its further parameters, each of which has a `name`.
struct DeviceTestName {
  template <class Parameter>
  std::string operator()(const testing::TestParamInfo<Parameter>& info) const {
    const auto join = [](const std::string& device, DType dtype, const auto&... more) {
      return (fmt::format("{}_{}", device, name_of(dtype)) + ... + ("_" + more.name));
    };
    return std::apply(join, info.param);
  }
};

}  // namespace tonic

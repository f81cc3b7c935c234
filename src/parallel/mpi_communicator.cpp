#include "parallel/mpi_communicator.h"

#include <climits>
#include <future>
#include <unordered_map>
#include <utility>

#include "parallel/mpi.h"

namespace tonic {
namespace {

void add_bf16(void* addend, void* sum, int* count, MPI_Datatype* /*type*/) {
  const auto* addends = static_cast<const Bf16*>(addend);
  auto* sums = static_cast<Bf16*>(sum);
  for (int i = 0; i < *count; ++i)
    sums[i] = Bf16(static_cast<float>(sums[i]) + static_cast<float>(addends[i]));
}

// MPI makes progress only inside its calls. So an exchange that overlaps other ops gets a thread, which waits
// for the exchange before it.
class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(Backend& backend, const Ranks& ranks)
      : Communicator(ranks.rank(), ranks.size()), backend_(backend), ranks_(ranks) {
    mpi_.Op_create(add_bf16, /*commutes=*/1, &sum_of_bf16_);
  }

  Kernel prepare(const Collective& op) override {
    require(op.whole.count() <= INT_MAX, "MPI cannot exchange {}, which has over {} elements",
            op.whole.describe(), INT_MAX);
    return {"mpi", [this, op](std::byte* /*workspace*/) {
              if (op.phase != Collective::Phase::finish) start(op);
              if (op.phase != Collective::Phase::start) finish(op);
            }};
  }

 private:
  using Kind = Collective::Kind;

  struct Transfer {
    std::vector<std::byte> staged;  // The whole, if the device is not the host.
    std::vector<std::byte> part;    // As a result. MPI's buffers may not overlap, so it is always staged.
    std::shared_future<void> done;
  };

  void start(const Collective& op) {
    Transfer& transfer = transfers_[op.whole.data()];
    const bool is_host = backend_.info().is_host;
    if (!is_host) transfer.staged.resize(op.whole.bytes());
    std::byte* whole = is_host ? op.whole.data() : transfer.staged.data();
    if (op.kind == Kind::all_gather) {
      std::byte* own = whole + op.bounds[rank()] * op.whole.row_bytes();
      if (op.part && op.part.data() != own) backend_.download(op.part, own);
    } else {
      if (!is_host) backend_.download(op.whole, whole);
      transfer.part.resize(op.part.bytes());
    }

    auto work = [this, op, whole, part = transfer.part.data(), earlier = latest_]() mutable {
      if (earlier.valid()) std::exchange(earlier, {}).wait();
      exchange(op, whole, part);
    };
    const auto policy = op.phase == Collective::Phase::start ? std::launch::async : std::launch::deferred;
    latest_ = transfer.done = std::async(policy, std::move(work));
  }

  void finish(const Collective& op) {
    const Transfer transfer = std::move(transfers_.extract(op.whole.data()).mapped());
    transfer.done.get();
    ranks_.note_progress();
    if (!transfer.part.empty()) backend_.upload(op.part, transfer.part.data());
    if (!transfer.staged.empty() && (op.kind == Kind::all_gather || op.kind == Kind::all_reduce))
      backend_.upload(op.whole, transfer.staged.data());
  }

  void exchange(const Collective& op, std::byte* whole, std::byte* part) const {
    std::vector<int> counts;
    std::vector<int> offsets;
    for (size_t rank = 0; rank + 1 < op.bounds.size(); ++rank) {
      counts.push_back(static_cast<int>((op.bounds[rank + 1] - op.bounds[rank]) * op.whole.cols));
      offsets.push_back(static_cast<int>(op.bounds[rank] * op.whole.cols));
    }
    MPI_Datatype type = type_of(op.whole.dtype);
    MPI_Op sum = op.whole.dtype == DType::bf16 ? sum_of_bf16_ : mpi_.sum;
    const auto cols = static_cast<int>(op.whole.cols);
    switch (op.kind) {
      case Kind::all_reduce:
        mpi_.Allreduce(MPI_IN_PLACE, whole, static_cast<int>(op.whole.count()), type, sum, mpi_.world);
        break;
      case Kind::reduce_scatter:
        mpi_.Reduce_scatter(whole, part, counts.data(), type, sum, mpi_.world);
        break;
      case Kind::all_gather:
        mpi_.Allgatherv(MPI_IN_PLACE, 0, type, whole, counts.data(), offsets.data(), type, mpi_.world);
        break;
      case Kind::all_to_all:
        mpi_.Alltoall(whole, cols, type, part, cols, type, mpi_.world);
        break;
    }
  }

  MPI_Datatype type_of(DType dtype) const {
    if (dtype == DType::f64) return mpi_.f64;
    if (dtype == DType::f32) return mpi_.f32;
    if (dtype == DType::i32) return mpi_.i32;
    return size_of(dtype) == 2 ? mpi_.u16 : mpi_.u8;
  }

  const Mpi& mpi_ = Mpi::library();
  Backend& backend_;
  const Ranks& ranks_;
  MPI_Op sum_of_bf16_ = nullptr;
  std::unordered_map<const std::byte*, Transfer> transfers_;  // Those begun, by the address of their whole.
  std::shared_future<void> latest_;
};

}  // namespace

std::unique_ptr<Communicator> open_mpi_communicator(Backend& backend, const Ranks& ranks) {
  return std::make_unique<MpiCommunicator>(backend, ranks);
}

}  // namespace tonic

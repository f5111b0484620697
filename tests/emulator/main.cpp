// Serves calls of the CUDA entry points over a pipe. Each tensor gets an allocation of its exact size, for the
// sanitizer's sake. A request is a list of int64 values and tensors; the reply is one value and all the tensors.
#include <unistd.h>

#include "cuda/assignment.cu"
#include "cuda/matching.cu"

using namespace g2n2;

namespace {

std::vector<std::vector<char>> tensors;

int64_t number() {
  int64_t value;
  if (!std::fread(&value, sizeof value, 1, stdin)) std::exit(0);
  return value;
}

template <class T = void>
T* tensor() {
  std::vector<char>& bytes = tensors.emplace_back(number());
  if (!bytes.empty() && !std::fread(bytes.data(), bytes.size(), 1, stdin)) std::exit(1);
  return reinterpret_cast<T*>(bytes.data());
}

Graphs graphs() { return {tensor(), tensor<int64_t>(), number(), number(), int(number()), tensor<int16_t>()}; }

int64_t serve(int64_t call) {
  if (call == 0) {
    const AssignmentBatch batch{tensor(),          Dtype(number()),   number(),         int(number()),
                                int(number()),     tensor<int64_t>(), tensor<int64_t>(), bool(number()),
                                tensor<int64_t>(), tensor(),          tensor<int32_t>()};
    std::vector<char> workspace(cuda::needs_workspace(batch) ? tensors[0].size() : 0, -1);
    return cuda::solve_assignments(batch, workspace.data(), true, int(number()), 0);
  }
  const Matching matching{graphs(), graphs(), Dtype(number()), int(number()), int(number()), bool(number())};
  if (call == 1) {
    std::vector<double> workspace(cuda::matching_workspace(matching), NAN);
    cuda::matching_forward(matching, tensor(), workspace.data(), 0);
  } else {
    cuda::matching_backward(matching, {tensor(), number(), number(), tensor()}, 0);
  }
  return 0;
}

}  // namespace

int main() {
  while (true) {
    emulator::reversed = number();
    alarm(120);  // a kernel that hangs ends the process, which fails its test
    const int64_t result = serve(number());
    alarm(0);
    std::fwrite(&result, sizeof result, 1, stdout);
    for (const std::vector<char>& bytes : tensors)
      if (!bytes.empty()) std::fwrite(bytes.data(), bytes.size(), 1, stdout);
    std::fflush(stdout);
    tensors.clear();
  }
}

// Runs the kernels and their drivers under the sanitizers, on each backend that this CPU has.
//   check_native              the fixed checks
//   check_native --seconds N  new random cases for that long
//   check_native --case SEED  one case again, on every backend
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <ctime>

#include "backends/built_in.h"
#include "backends/verify/trial.h"
#include "base/threads.h"
#include "case.h"
#include "gemm/weight.h"
#include "sharing.h"

namespace mp {
namespace {

struct Kind {
  const char* name;
  void (*run)(Case&);
};

constexpr Kind kKinds[] = {{"gemm", try_gemm},
                           {"linear", try_linear},
                           {"layer", try_layer},
                           {"frozen linear", try_frozen_linear},
                           {"int8 linear", try_int8_linear},
                           {"int8 training", try_int8_training},
                           {"int4 linear", try_int4_linear},
                           {"experts", try_experts},
                           {"fused rows", try_fused_rows},
                           {"int8 matmul", try_int8_matmul},
                           {"convolution", try_convolution},
                           {"frozen convolution", try_frozen_convolution},
                           {"int8 convolution", try_int8_convolution},
                           {"cast", try_cast},
                           {"block cast", try_block_cast},
                           {"reductions", try_reductions},
                           {"update", try_update},
                           {"attention", try_attention},
                           {"program", try_program}};
constexpr uint64_t kKindCount = std::size(kKinds);
// So many seeds in a row give each kind every thread count.
constexpr uint64_t kRound = kKindCount * kMaxThreads;
constexpr int kCaught = 77;

std::string running;
bool fault_is_planted = false;

void name_the_case() {
  if (fault_is_planted) _exit(kCaught);
  std::fprintf(stderr, "FAILED: %s\n", running.c_str());
}

std::vector<const Backend*> all_backends() {
  std::vector<const Backend*> backends;
  for (const BackendStatus& status : usable_backends()) {
    running = printed("the self-check of %s", status.table.name);
    select_backend(status.table.name);
    backends.push_back(&current_backend());
  }
  return backends;
}

// A seed decides all but the backend. Odd rounds have few threads, and so larger tiles.
void run_case(const Backend& backend, uint64_t seed) {
  const Kind& kind = kKinds[seed % kKindCount];
  const uint64_t turn = seed / kKindCount;
  const auto threads = static_cast<int>(1 + turn % (seed / kRound % 2 == 0 ? kMaxThreads : 3));
  const int64_t work = turn % 11 == 0 ? 40'000'000 : 3'000'000;
  running =
      printed("case %" PRIu64 " (%s on %s, %d threads)", seed, kind.name, backend.name, threads);
  Case test({backend, threads, turn % 7 == 0}, seed, work);
  keep_team(turn % 5 == 0 ? threads : 1, [&](Team& /*team*/) { kind.run(test); });
}

template <class Fault>
void expect_caught(const std::string& name, Fault fault) {
  running = name;
  const pid_t child = fork();
  if (child == 0) {
    fault_is_planted = true;
    close(STDERR_FILENO);
    fault();
    _exit(0);
  }
  int status = 0;
  require(waitpid(child, &status, 0) == child && WEXITSTATUS(status) == kCaught, "went unseen");
}

// A run that passes means nothing unless these fail.
void plant_faults(const std::vector<const Backend*>& backends) {
  for (const Backend* backend : backends) {
    expect_caught(printed("a planted overrun of scratch memory on %s", backend->name), [&] {
      const Buffer from(MP_F32, 100);
      Scratch scratch;
      auto* to = scratch.take<float>(99);
      scratch.take<float>(99);
      cast({*backend}, from.array, {to, MP_F32, 100});
    });
  }
  expect_caught("a planted integer overflow",
                [] { static_cast<void>(packed_bytes(1, INT64_MAX / 2, 64)); });
}

void passed(const std::string& what) {
  std::printf("%6.1f CPU s: %s\n", static_cast<double>(std::clock()) / CLOCKS_PER_SEC,
              what.c_str());
  std::fflush(stdout);
}

void run_fixed_checks(const std::vector<const Backend*>& backends) {
  plant_faults(backends);
  passed("planted faults are caught");
  for (const Backend* backend : backends) {
    for (const mp_backend* table : built_in_tables()) {
      if (std::string(table->name) != backend->name) continue;
      running = printed("the table of %s", table->name);
      for (const std::string& failure : verify(*table, Effort::kThorough)) require(false, failure);
      passed(running);
    }
  }
  double balance = 1;
  for (int threads = 1; threads <= kMaxThreads; ++threads) {
    running = printed("sharing work among %d threads", threads);
    balance = std::min(balance, check_sharing({*backends[0], threads}));
  }
  passed(printed("sharing among 1 to %d threads, with a balance of %.2f or more", kMaxThreads,
                 balance));
  constexpr uint64_t kCases = kRound + kRound / 4;
  for (uint64_t seed = 0; seed < kCases; ++seed) {
    run_case(*backends[seed / kKindCount % backends.size()], seed);
  }
  passed(printed("%" PRIu64 " cases", kCases));
}

void fuzz(const std::vector<const Backend*>& backends, int seconds) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(seconds);
  std::mt19937_64 random(std::random_device{}());
  int64_t cases = 0;
  for (; std::chrono::steady_clock::now() < end; ++cases) {
    run_case(*backends[cases % backends.size()], random());
  }
  passed(printed("%" PRId64 " new cases", cases));
}

}  // namespace
}  // namespace mp

// NOLINTBEGIN(bugprone-reserved-identifier): the sanitizers call these by name.
// New memory is NaN, so a result shows any that was read unwritten. libomp leaks a little.
extern "C" const char* __asan_default_options() {
  return "malloc_fill_byte=255:max_malloc_fill_size=4194304:quarantine_size_mb=16:detect_leaks=0";
}
extern "C" const char* __ubsan_default_options() { return "halt_on_error=1:print_stacktrace=1"; }
extern "C" void __asan_on_error() { mp::name_the_case(); }
extern "C" void __ubsan_on_report() { mp::name_the_case(); }
// NOLINTEND(bugprone-reserved-identifier)

int main(int count, char** arguments) try {
  const std::vector<const mp::Backend*> backends = mp::all_backends();
  const std::string option = count == 3 ? arguments[1] : "";
  mp::running = "reading the arguments";
  if (option == "--seconds") {
    mp::fuzz(backends, std::stoi(arguments[2]));
  } else if (option == "--case") {
    for (const mp::Backend* backend : backends) mp::run_case(*backend, std::stoull(arguments[2]));
    mp::passed(mp::running);
  } else {
    mp::require(count == 1, "give none, or --seconds N, or --case SEED");
    mp::run_fixed_checks(backends);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "FAILED: %s: %s\n", mp::running.c_str(), error.what());
  return 1;
}

// Turns whatever goes wrong in a launch, crashes and endless loops included, into a message for Python.
// A position is written <at 1a2b 3c4d>: the return addresses in the kernel's image, which module.py turns into lines.
#include <csetjmp>
#include <csignal>
#include <ctime>
#include <sys/syscall.h>
#include <unistd.h>

#include "machine.h"

namespace emu {
void run_grid();

namespace {
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGXCPU};
struct sigaction previous[NSIG];
sigjmp_buf way_out;
std::string finding;
long launching_thread;

std::string format(const char* pattern, va_list arguments) {
  char text[1024];
  vsnprintf(text, sizeof text, pattern, arguments);
  return text;
}

__attribute__((format(printf, 1, 2))) std::string text(const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  std::string result = format(pattern, arguments);
  va_end(arguments);
  return result;
}

template <class Visit> void walk(const Thread& thread, void* innermost, Visit visit) {
  const char* floor = thread.stack;
  for (char** frame = (char**)innermost; (char*)frame > floor && (char*)(frame + 2) <= thread.stack + STACK_BYTES;) {
    visit(frame[1]);
    floor = (char*)frame, frame = (char**)frame[0];
  }
}

std::string trace(const Thread& thread, void* frame, const char* instruction = nullptr) {
  std::string result = "<at";
  auto add = [&](const char* address) {
    if (address > launch.kernel->image && address < launch.kernel->image_end)
      result += text(" %zx", address - 1 - launch.kernel->image);
  };
  if (instruction) add(instruction + 1);
  walk(thread, frame, add);
  return result + ">";
}

std::string name(const Block& block) { return text("block (%u, %u, %u)", block.index.x, block.index.y, block.index.z); }
std::string name(const Thread& thread) { return text("thread %u of ", thread.rank) + name(*thread.block); }

std::string describe(const Thread& thread) {
  const Block& block = *thread.block;
  std::string what = text(thread.doing, thread.detail);
  const size_t offset = (const char*)thread.awaited - block.shared;
  if (offset < launch.shared_bytes) what += describe_mbarrier(block, offset);
  return what + " " + trace(thread, thread.frame);
}

void on_signal(int number, siginfo_t* info, void* context) {
  if (syscall(SYS_gettid) != launching_thread) {  // not ours: the fault recurs under the handler it had
    sigaction(number, &previous[number], nullptr);
    return;
  }
  finding = number == SIGXCPU  ? text("the kernel is still running after %u seconds", launch.seconds)
            : number == SIGFPE ? "integer division by zero, or of the least integer by -1"
            : number == SIGSEGV || number == SIGBUS ? text("illegal access to address %p", info->si_addr)
                                                    : "illegal instruction";
  if (self) finding += "\n  in " + name(*self);
#ifdef __x86_64__
  const greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  if (self) finding += " " + trace(*self, (void*)registers[REG_RBP], (char*)registers[REG_RIP]);
#endif
  siglongjmp(way_out, 1);
}
}  // namespace

std::string position() { return name(*self) + " " + trace(*self, __builtin_frame_address(0)); }

// Wrappers are not inlined, so an instruction is known by its whole chain of callers.
u64 call_site() {
  u64 hash = 0;
  walk(*self, __builtin_frame_address(0), [&](const char* address) { hash = hash * 1000003 + (u64)address; });
  return hash;
}

void fail(const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  finding = format(pattern, arguments);
  va_end(arguments);
  if (self) finding += "\n  in " + position();
  siglongjmp(way_out, 1);
}

void fail_stuck(const char* title, const Cluster& cluster) {
  finding = title;
  bool divergent = false;
  for (const Block& block : cluster.blocks) {
    for (const Warp& warp : block.warps) divergent |= warp.gathered != 0;
    // The lanes that a leader holds in a collective wait for what it waits for.
    auto state = [](const Thread& thread) -> std::string {
      const Warp& warp = *thread.warp;
      if (!(warp.live >> thread.lane & 1)) return "exited";
      if (!thread.doing) return "can run";
      if (!thread.awaited && !(warp.gathered >> thread.lane & 1))
        for (u32 rest = warp.live; rest; rest &= rest - 1)
          if (const Thread& leader = warp.lanes[__builtin_ctz(rest)];
              leader.awaited && leader.site == thread.site && thread.mask)
            return describe(leader);
      return describe(thread);
    };
    for (size_t first = 0, end; first < block.threads.size(); first = end) {
      const std::string what = state(block.threads[first]);
      for (end = first + 1; end < block.threads.size() && state(block.threads[end]) == what;) end++;
      finding += "\n  " + name(block) +
                 (end - first > 1 ? text(", threads %zu-%zu: ", first, end - 1) : text(", thread %zu: ", first));
      finding += what;
    }
  }
  if (divergent) finding += "\n  A warp is divergent: only some of its lanes reached a collective.";
  siglongjmp(way_out, 1);
}
}  // namespace emu

#pragma GCC visibility push(default)
extern "C" void emu_assert(const char* message, const char* file, unsigned line, const char*, size_t) {
  emu::fail("trap: assertion failed at %s:%u: %s", file, line, message);
}

// Returns the finding, or null.
extern "C" const char* emu_launch(const emu::Launch* request) {
  using namespace emu;
  static char signal_stack[256 << 10];
  launch = *request, self = nullptr, launching_thread = syscall(SYS_gettid);
  finding.clear();

  stack_t stack = {signal_stack, 0, sizeof signal_stack}, previous_stack;
  sigaltstack(&stack, &previous_stack);
  struct sigaction action = {};
  action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (int number : SIGNALS) sigaction(number, &action, &previous[number]);
  sigevent event = {};
  event.sigev_notify = SIGEV_THREAD_ID, event.sigev_signo = SIGXCPU, event._sigev_un._tid = launching_thread;
  timer_t watchdog;
  const itimerspec limit = {{}, {launch.seconds, 0}};
  const bool watched = timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &watchdog) == 0;
  if (watched) timer_settime(watchdog, 0, &limit, nullptr);

  if (!sigsetjmp(way_out, 1)) run_grid();

  if (watched) timer_delete(watchdog);
  for (int number : SIGNALS) sigaction(number, &previous[number], nullptr);
  sigaltstack(&previous_stack, nullptr);
  fflush(stdout);
  return finding.empty() ? nullptr : finding.c_str();
}

// What -fsanitize=signed-integer-overflow calls.
extern "C" {
void __ubsan_handle_add_overflow() { emu::fail("a signed sum overflows, which C++ leaves undefined"); }
void __ubsan_handle_sub_overflow() { emu::fail("a signed difference overflows, which C++ leaves undefined"); }
void __ubsan_handle_mul_overflow() { emu::fail("a signed product overflows, which C++ leaves undefined"); }
void __ubsan_handle_negate_overflow() { emu::fail("a signed negation overflows, which C++ leaves undefined"); }
void __ubsan_handle_divrem_overflow() { emu::fail("a signed quotient overflows, which C++ leaves undefined"); }
}
#pragma GCC visibility pop

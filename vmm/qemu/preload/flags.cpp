// sandpool-qemu-flags.so: preloaded into QEMU 7.2, it makes the emulation of cmpxchg8b and cmpxchg16b right.
//
// QEMU computes a guest's flags only when they are needed, from the last operation's operands and a note of which
// operation that was. It calls a helper for these two instructions without bringing the note up to date. The helper
// then takes an operand for the flags themselves, so that any bit of EFLAGS can change, such as those for traps and
// interrupts. No option avoids that, except translating one instruction at a time.
//
// As QEMU translates a call to a helper, it looks the helper up with GLib. This library stands in for that lookup, and
// adds a call before the faulty one that writes the note. All that it assumes of QEMU is from version 7.2.
#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>

namespace sandpool::vmm::qemu {
namespace {

/// The start of QEMU's CPUX86State.
struct Processor {
  std::array<uint64_t, 21> registers_and_operands;
  uint32_t flags_operation;
};

/// The start of its TCGHelperInfo.
struct Helper {
  void* function;
  const char* name;
};

/// The start of its TCGOp: one step of the code that is being translated.
struct Step {
  struct Link {
    Step* next;
    Link* previous;
  };

  uint8_t opcode;
  Link link;
  std::array<uint64_t, 2> arguments;

  const Step* before() const { return link.previous->previous->next; }
};

/// Its TCGOpDef.
struct Opcode {
  const char* name;
  std::array<uint64_t, 2> rest;
};

constexpr int kDiscardOpcode = 0;
constexpr int kType64 = 1;
/// The translator has this in place of an operation while the processor's own note is the right one.
constexpr uint64_t kAlreadyNoted = 0;

template <class T>
T* exported(const char* name, void* from = RTLD_DEFAULT) {
  if (void* found = dlsym(from, name)) return reinterpret_cast<T*>(found);
  std::fprintf(stderr,
               "this build of QEMU 7.2 does not export %s, so its emulation of cmpxchg16b cannot be corrected; use "
               "Debian's build, or QEMU 8.0 or later\n",
               name);
  _exit(1);
}

using Lookup = void*(void* table, const void* key);
using AddCall = void(void* function, void* result, int count, void** arguments);

/// These are set by the first lookup, which QEMU makes before it has threads that translate.
Lookup* glib_lookup = nullptr;
AddCall* add_call = nullptr;
size_t add_call_size = 0;
/// The faulty helper for which this thread is adding a call.
[[gnu::tls_model("initial-exec")]] thread_local void* correcting = nullptr;

void find_functions() {
  add_call = exported<AddCall>("tcg_gen_callN");
  Dl_info ignored{};
  void* symbol = nullptr;
  dladdr1(reinterpret_cast<void*>(add_call), &ignored, &symbol, RTLD_DL_SYMENT);
  add_call_size = static_cast<const Elf64_Sym*>(symbol)->st_size;
  glib_lookup = exported<Lookup>("g_hash_table_lookup", RTLD_NEXT);
}

void note_operation(Processor* processor, uint64_t operation) { processor->flags_operation = operation; }

/// The first step of each instruction records it, for use after a fault. Adding a step is the way to find the last.
uint64_t current_operation(void* translator) {
  Step* const added = exported<Step*(int)>("tcg_emit_op")(kDiscardOpcode);
  const Opcode* const opcodes = exported<Opcode>("tcg_op_defs");
  const Step* step = added;
  while (std::strcmp(opcodes[step->opcode].name, "insn_start") != 0) step = step->before();
  exported<void(void*, Step*)>("tcg_op_remove")(translator, added);
  return step->arguments[1];
}

void add_note_before(Helper* faulty) {
  char* const translator = *exported<char*>("tcg_ctx");
  const uint64_t operation = current_operation(translator);
  if (operation == kAlreadyNoted) return;
  std::array<void*, 2> arguments{translator + *exported<uintptr_t>("cpu_env"),
                                 exported<void*(int, uint64_t)>("tcg_constant_internal")(kType64, operation)};
  correcting = faulty;
  add_call(reinterpret_cast<void*>(note_operation), nullptr, arguments.size(), arguments.data());
  correcting = nullptr;
}

}  // namespace

extern "C" void* g_hash_table_lookup(void* table, const void* key) {
  if (glib_lookup == nullptr) find_functions();
  const auto caller = reinterpret_cast<uintptr_t>(__builtin_return_address(0));
  if (caller - reinterpret_cast<uintptr_t>(add_call) >= add_call_size) return glib_lookup(table, key);
  if (correcting != nullptr) return correcting;  // its description also fits `note_operation`
  auto* const helper = static_cast<Helper*>(glib_lookup(table, key));
  if (std::strncmp(helper->name, "cmpxchg", std::strlen("cmpxchg")) == 0) add_note_before(helper);
  return helper;
}

}  // namespace sandpool::vmm::qemu

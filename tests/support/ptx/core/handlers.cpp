// The table of all instructions, by name.
#include "warp.h"

static std::unordered_map<std::string, Handler> handlers;

void define_handler(const std::string& name, Handler handler) { handlers[name] = handler; }

// Returns null for an instruction that is not implemented.
extern "C" Handler find_handler(const char* name) {
  if (handlers.empty()) {
    define_integer_instructions();
    define_float_instructions();
    define_conversions();
    define_memory_instructions();
    define_warp_instructions();
    define_matrix_instructions();
  }
  auto found = handlers.find(name);
  return found == handlers.end() ? nullptr : found->second;
}

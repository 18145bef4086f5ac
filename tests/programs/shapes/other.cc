#include "shapes.h"

namespace shapes {

// Nothing calls this. It is long enough to reach real code from address 0, where the linker leaves it.
void discarded() {
    sink = 1;
    asm volatile(".fill 20000, 1, 0x90");
    sink = 2;
}

__attribute__((noinline)) unsigned Grid::far_from_its_class(unsigned limit) {
    unsigned count = shared(*this, limit);
    while (next() % 8 < limit && count % 64) count++;
    return count;
}

__attribute__((noinline)) unsigned first_twin(unsigned value) {
    if (value % 3 == 0) sink = value;
    return value * 31 + sink;
}

__attribute__((noinline)) unsigned second_twin(unsigned value) {
    if (value % 3 == 0) sink = value;
    return value * 31 + sink;
}

__attribute__((noinline)) void complain(unsigned value) { sink = value; }

}  // namespace shapes

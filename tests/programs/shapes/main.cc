#include "shapes.h"

volatile unsigned sink;

namespace shapes {

__attribute__((always_inline)) static inline unsigned mix(Grid &grid, unsigned value) {
    if (value == 0xdeadbeef) {
        complain(grid.next());
        complain(grid.next());
        abort();
    }
    return grid.next() % 3 ? value + grid.next() : value ^ sink;
}

__attribute__((noinline)) unsigned with_cold_part(Grid &grid, unsigned rounds) {
    unsigned sum = 0;
    for (unsigned i = 0; i < rounds; i++) sum = mix(grid, sum);
    return sum;
}

__attribute__((noinline)) unsigned with_lambda(Grid &grid) {
    auto apart = [&](unsigned i) __attribute__((noinline)) { return grid.next() + i; };
    return apply(apart, 5) + apply([&](unsigned i) { return mix(grid, i); }, 3);
}

}  // namespace shapes

int main(int argc, char **) {
    shapes::Grid grid(argc);
    for (unsigned round = 0; round < 3000000; round++) {
        sink = shapes::with_cold_part(grid, round % 9) + shapes::with_lambda(grid);
        sink = shapes::shared(grid, round % 5) + grid.far_from_its_class(round % 6);
        sink = shapes::first_twin(round) + shapes::second_twin(sink) + plain_step(round);
    }
}

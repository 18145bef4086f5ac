// A small program with the constructs that make debug information hard to read.
extern "C" unsigned plain_step(unsigned value);
extern "C" void abort();
extern volatile unsigned sink;

namespace shapes {

struct Grid {
    explicit Grid(unsigned seed) : state(seed | 1) {}
    unsigned next();
    unsigned far_from_its_class(unsigned limit);
    unsigned state;
};

inline unsigned Grid::next() {
    state = state * 1664525 + 1013904223;
    return state >> 16 & 1 ? state >> 8 : state >> 9;
}

// Both units emit this, and the linker keeps one copy.
template <typename T> __attribute__((noinline)) T shared(Grid &grid, T rounds) {
    T sum = 0;
    for (T i = 0; i < rounds; i++) sum += grid.next() % 7 ? i : sink;
    return sum;
}

template <typename F> __attribute__((noinline)) unsigned apply(F step, unsigned times) {
    unsigned sum = 0;
    while (times--) sum += step(times);
    return sum;
}

unsigned first_twin(unsigned value);
unsigned second_twin(unsigned value);
__attribute__((cold)) void complain(unsigned value);

}  // namespace shapes

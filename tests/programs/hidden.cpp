// Functions of internal linkage that are inlined late, and so leave no symbol and no mangled name.
extern "C" long atol(const char *);

volatile long sink;

namespace game {
namespace {

struct Dice {
    long state;

    long roll() {
        for (long left = state % 16; left > 0; left--) {
            state = state * 7 % 1001 + 1;
            if (state % 3 == 0)
                sink = state;
        }
        return state;
    }
};

long halve(long value) {
    while (value > 9) {
        if (value & 1)
            sink = value;
        value /= 2;
    }
    return value;
}

} // namespace

static long third(long value) {
    while (value > 9) {
        if (value & 2)
            sink = value;
        value /= 3;
    }
    return value;
}

__attribute__((noinline)) long play(long turn) {
    long first = Dice{turn}.roll();
    long second = halve(turn);
    return first + second + third(turn);
}

} // namespace game

// The first argument is the number of turns, in thousands.
int main(int count, char **arguments) {
    for (long turn = atol(arguments[count - 1]) * 10000; turn > 0; turn--)
        sink = game::play(turn);
    return 0;
}

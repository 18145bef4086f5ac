// Recursion by way of inlined handlers, whose tail calls become jumps, and a constructor that is cloned.
extern "C" long atol(const char *);

volatile long sink;

struct Walker {
    long state;
    void visit(long node);

    void single(long node) {
        state = state * 7 % 1001 + node;
        if (state % 3 == 0)
            sink = state;
        visit(node - 1);
    }

    void both(long node) {
        visit(node / 4);
        state = state * 5 % 997 + node;
        if (state % 5 == 0)
            sink = state;
        visit(node - 1);
    }
};

void Walker::visit(long node) {
    switch (node % 6) {
    case 0:
        return;
    case 1:
    case 2:
    case 4:
        return single(node);
    default:
        return both(node);
    }
}

template <typename Number> struct Seed {
    Number value;
    __attribute__((noinline)) Seed(Number start, int rounds) {
        for (; rounds > 0; rounds--)
            sink = start = start * 3 % 1013;
        value = start;
    }
};

// The first argument is the number of turns, in thousands.
int main(int count, char **arguments) {
    for (long turn = atol(arguments[count - 1]) * 3000; turn > 0; turn--)
        Walker{turn}.visit(Seed<long>(turn, 30).value);
    return 0;
}

// Templates, lambdas, constructors, virtual calls, internal linkage and exceptions, with few headers.
#include <cstdlib>

volatile long sink;

struct Overflow {
    long value;
};

class Shape {
public:
    __attribute__((noinline)) explicit Shape(long seed);
    virtual ~Shape();
    virtual long area(long scale) const = 0;

protected:
    long sides[4];
};

Shape::Shape(long seed) {
    for (long &side : sides) {
        if (seed % 3 == 0)
            sink = seed;
        side = seed = seed * 7 % 1001;
    }
}

Shape::~Shape() {
    for (long side : sides)
        if (side & 1)
            sink = side;
}

struct Square final : Shape {
    using Shape::Shape;
    long area(long scale) const override {
        if (scale % 5 == 0)
            sink = scale;
        return sides[0] * sides[0] * scale;
    }
};

struct Kite final : Shape {
    explicit Kite(long seed) : Shape(seed + 1) {
        if (sides[1] % 4 == 0)
            sink = sides[2];
    }
    long area(long scale) const override {
        return sides[1] * sides[2] * scale / 2;
    }
};

template <typename Number, int Rounds, typename Step> Number repeat(Number value, Step step) {
    for (int round = 0; round < Rounds; round++)
        value = step(value, round);
    return value;
}

template <typename Number> __attribute__((noinline)) Number digits(Number value) {
    Number sum = 0;
    for (; value > 0; value /= 10)
        sum += value % 10;
    return sum;
}

namespace {

__attribute__((noinline)) long checked(long value) {
    if (value % 40009 == 1)
        throw Overflow{value};
    while (value > 999)
        sink = value /= 3;
    return value;
}

} // namespace

__attribute__((noinline)) long measure(const Shape &shape, long scale) {
    return repeat<long, 20>(0, [&](long sum, int round) {
        if (round % 4 == 0)
            sum += digits<int>(sum & 0xffff);
        return sum + shape.area(scale + round);
    });
}

// The first argument is the number of turns, in thousands.
int main(int count, char **arguments) {
    for (long turn = std::atol(arguments[count - 1]) * 1000; turn > 0; turn--) {
        try {
            long area = turn % 8 ? measure(Square(turn), turn) : measure(Kite(turn), turn);
            sink = digits<long>(area) + checked(area);
        } catch (const Overflow &overflow) {
            sink = overflow.value;
        }
    }
    return 0;
}

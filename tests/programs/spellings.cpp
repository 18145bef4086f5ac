// Functions of internal linkage, whose demangled names spell out lambdas, types and values.
namespace {

enum class Side { left, right };

template <typename Item, unsigned long Size> struct Row {
    Item items[Size];
    template <typename Test> int count(Test test) const {
        return test(items[0]) + [this] { return sizeof items; }();
    }
    bool operator<(const Row &other) const {
        return items[0] < other.items[0];
    }
};

template <Side Way, bool Wraps, typename... Numbers> long total(Numbers... numbers) {
    return (numbers + ...);
}

template <typename Signature> int ignore(Signature *) {
    return 0;
}

} // namespace

static long twice(const char *const *words, unsigned short count) {
    auto first = [&](char letter) { return letter + count; };
    auto second = [&](long number) mutable { return [](char letter) { return letter; }(number); };
    auto third = [&](char letter) { return letter - count; };
    return first(**words) + second(1) + third(2);
}

#define BOTH(x) ([&](long a) { return a + x; }(1) + [&](long a) { return a * x; }(2))

static long numbered(long x) {
    auto never = [](auto a) { return a; };
    return BOTH(x);
}

long visible(const long &seed) {
    Row<unsigned long, 2> row{};
    return row.count([&](const auto &item) { return item > 0u + seed; }) + (row < row) + numbered(seed);
}

int main(int count, char **arguments) {
    struct Local {
        int get() const { return 1; }
    };
    auto forward = [](auto &&number) { return number; };
    return total<Side::right, true>(1, 2L) + twice(arguments, count) + visible(forward(count)) + Local().get() + ignore(twice);
}

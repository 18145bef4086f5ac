extern volatile unsigned sink;

static unsigned halve_or_triple(unsigned value) { return value % 2 ? 3 * value + 1 : value / 2; }

unsigned plain_step(unsigned value) {
    for (int i = 0; i < 4 && value > 1; i++) sink = value = halve_or_triple(value);
    return value;
}
